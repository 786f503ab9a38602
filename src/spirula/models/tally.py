"""An actor that counts what each action has earned, and scores all actions with one network."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from spirula.errors import SpirulaError, check_count
from spirula.layers import Composite, Layer, Through, call_linear
from spirula.layers.fixed import RunningSum
from spirula.models.snail import SNAIL

_STATISTICS = 7  # that `_statistics` gives
_GAIN = 4.0  # a decided policy needs large logits, which small steps would take long to reach


class Tally(Composite):
    """The logits of discrete actions, from how often each was taken and what it earned.

    One small network scores every action, so what is learned about one holds for all. It reads
    the action's count and mean reward, how they compare with the others', and the time left.
    It maps `Policy.tokens` (batch, time, in_channels) to (batch, time, actions).

    Args:
        in_channels: The size of a token.
        actions: The number of actions.
        states: The number of discrete observations, for each of which a further tally is kept.
            With 0, there is only the tally of the whole trial.
        seq_len: One more than the steps in a trial. Any later step counts as its last.
        width: The hidden units in each of the network's two layers.
        snail: A stack on the same tokens, whose logits are added.
    """

    in_channels: int
    out_channels: int

    def __init__(
        self, in_channels: int, actions: int, states: int, seq_len: int, width: int,
        snail: SNAIL | None = None,
    ) -> None:  # fmt: skip
        super().__init__()
        self.actions = self.out_channels = check_count("actions", actions)
        self.states, self.seq_len = (
            check_count("states", states, 0),
            check_count("seq_len", seq_len),
        )
        self.in_channels = check_count("in_channels", in_channels, 2 * (states + actions + 1))
        if snail and (snail.in_channels, snail.out_channels) != (in_channels, actions):
            raise SpirulaError(f"The stack must have {in_channels} inputs and {actions} outputs.")
        self.width, self.snail = check_count("width", width), snail
        self.enter = nn.Linear(_STATISTICS * (2 if states else 1) + 1, width)
        self.hidden, self.leave = nn.Linear(width, width), nn.Linear(width, 1)
        self.sums = RunningSum(2 * actions * (states + 1) + 1)

    def parts(self) -> list[Layer]:
        return [self.sums] if self.snail is None else [self.sums, self.snail]

    def flow(self, x: Tensor, through: Through) -> Tensor:
        states, size = self.states, 2 * self.actions
        taken = x[..., -2 - size : -2]  # the last action, plain and weighted by its reward
        terms = [x[..., -1:] * 0 + 1, taken]
        if states:
            terms.append((x[..., states : 2 * states, None] * taken[..., None, :]).flatten(2))
        sums = through(self.sums, torch.cat(terms, dim=2))
        left = (self.seq_len - sums[..., :1]).clamp(min=1) / self.seq_len
        features = [*_statistics(sums[..., 1 : 1 + size]), left.log() / 2 + 0.5]
        if states:
            by_state = sums[..., 1 + size :].unflatten(2, (states, size))
            features += _statistics((by_state * x[..., :states, None]).sum(2))
        y = torch.stack([feature.expand_as(features[0]) for feature in features], dim=3)
        y = F.silu(call_linear(self.hidden, F.silu(call_linear(self.enter, y))))
        logits = _GAIN * call_linear(self.leave, y)[..., 0]
        return logits if self.snail is None else logits + through(self.snail, x)


def _statistics(sums: Tensor) -> list[Tensor]:
    """Features of about unit size, from each action's count and then each one's total reward.

    Rewards are centred on those of random play, and a mean starts from one such reward.
    """
    counts, totals = sums.chunk(2, dim=2)
    counts = counts.clamp(min=0) + 1
    means, roots = totals / counts, counts.sqrt()
    best = means.amax(2, keepdim=True)
    return [
        means,
        2 / roots - 1,
        counts.log() / 2 - 1,
        (4 * (means - best)).tanh(),
        2 * (1 + (best - means) * roots).log() - 1,  # the same gap, in standard errors
        best,
        counts.sum(2, keepdim=True).log() / 2 - 2,
    ]
