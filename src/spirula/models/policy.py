"""A SNAIL actor and critic, and how observations, actions and rewards become their input."""

from collections.abc import Sequence
from typing import Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from spirula.errors import SpirulaError
from spirula.layers import AttentionBlock
from spirula.models.inputs import Scaling
from spirula.models.snail import SNAIL
from spirula.models.spaces import Array, Spaces
from spirula.models.tally import Tally

_RECALL = 6.0  # the attention score of a step in the same state
_FARTHEST = 10.0  # spreads from the mean; a good agent goes where random play did not


class Policy(nn.Module):
    """The actor and the critic of an agent, with the scaling of their inputs.

    `fit_policy` makes one, and `Agent` plays it. The actor maps the tokens of a trial to the
    distributions of its actions. The critic serves only in training.

    Args:
        spaces: What the agent observes, and what it can do.
        actor: Maps (batch, time, channels) to (batch, time, spaces.actions): a logit for each
            option of each discrete choice, and then the mean of each continuous action.
        critic: Maps the same input, and what only it is told, to a value (batch, time, 1).
        embedding: Turns images (batch, channels, rows, columns), from 0 to 1, into vectors.
        environment: The name of the environment that it was trained on.
        sizes: That environment's options, as pairs such as ("arms", 5).

    Example:
        >>> import torch
        >>> from spirula.tasks import fit_policy
        >>> policy = fit_policy("bandit", pulls=10, arms=3, steps=2, trials=16, quiet=True)
        >>> tokens = torch.zeros(1, 10, len(policy.token_names()))
        >>> policy.actor(tokens).shape
        torch.Size([1, 10, 3])
    """

    def __init__(
        self,
        spaces: Spaces,
        actor: SNAIL | Tally,
        critic: SNAIL,
        embedding: nn.Module | None = None,
        environment: str = "",
        sizes: Sequence[tuple[str, int]] = (),
    ) -> None:
        super().__init__()
        if actor.out_channels != spaces.actions or critic.out_channels != 1:
            raise SpirulaError(f"The actor must have {spaces.actions} outputs, and the critic one.")
        self.spaces, self.actor, self.critic, self.embedding = spaces, actor, critic, embedding
        self.environment, self.sizes = environment, sizes
        self.scaling = Scaling(spaces.scaled_size)
        self.value_scaling = Scaling(1)
        self.reward_scaling = Scaling(1)
        if spaces.numbers:
            self.log_spread = nn.Parameter(torch.full((spaces.numbers,), -0.5))

    def train(self, mode: bool = True) -> Self:
        """The embedding stays in evaluation mode, so that updates see what rollouts saw."""
        super().train(mode)
        if self.embedding is not None:
            self.embedding.eval()
        return self

    def tokens(
        self, observation: Array, last: tuple[Array, Array] | None, reward: Array, ended: Array
    ) -> Array:
        """Make one step of input for a batch of trials.

        Args:
            observation: The flat observations, (batch, size). A discrete one is one-hot.
            last: The tokens (batch, token_size) and the actions of the step before, or None at
                the first step. Actions are (batch,) or (batch, choices + numbers).
            reward: What those actions earned, (batch,).
            ended: Whether they ended an episode, (batch,).

        Returns:
            The tokens, (batch, token_size), whose channels `token_names` lists. A discrete action
            comes twice, once weighted by its reward. A discrete observation is repeated in the
            next step, beside the action that was taken in it.
        """
        spaces, size = self.spaces, self.spaces.size
        tokens = np.zeros((len(observation), spaces.token_size), np.float32)
        tokens[:, :size] = (
            _scaled(self.scaling, observation) if self.scaling.in_channels else observation
        )
        if spaces.kind == "structured" and (image := spaces.pixels):
            tokens[:, image.start : image.stop] = observation[:, image.start : image.stop]
        if last is None:
            return tokens
        before, (picks, numbers) = last[0], spaces.split(last[1])
        tokens[:, -2], tokens[:, -1] = _scaled(self.reward_scaling, reward), ended
        if spaces.kind == "index":
            tokens[:, size : 2 * size] = before[:, :size]
        if spaces.choices:
            rows = np.arange(len(picks))[:, None]
            places = picks + (spaces.choice_starts - 2 - spaces.actions)
            tokens[rows, places - spaces.options], tokens[rows, places] = 1, tokens[:, -2:-1]
        if spaces.numbers:
            tokens[:, -2 - spaces.numbers : -2] = numbers.clip(-_FARTHEST, _FARTHEST)
        return tokens

    def token_names(self) -> list[str]:
        """Describe the actor's input, for a program that must make it without Python.

        Returns:
            The formula of each channel, in order.
        """
        spaces, bound = self.spaces, f", within +-{_FARTHEST:g}"

        def scaled(scaling: Scaling, i: int, name: str) -> str:
            return f"({name} - {scaling.mean[i]:.9g}) / {scaling.spread[i]:.9g}{bound}"

        sizes, is_index = range(spaces.size), spaces.kind == "index"
        names = [f"observation == {i}" if is_index else f"observation[{i}]" for i in sizes]
        if self.scaling.in_channels:
            names = [scaled(self.scaling, i, name) for i, name in enumerate(names)]
        earlier = [f"last {name}" for name in names if is_index]
        if self.embedding is not None and (image := spaces.pixels):
            count = self.actor.in_channels - spaces.token_size + image.stop - image.start
            names[image.start : image.stop] = [f"embedding(image)[{i}]" for i in range(count)]
        picks = [f"last {name}" for name in self.output_names()[: spaces.options]]
        picks = [name.replace("logit of ", "") for name in picks]
        later = [
            *(*earlier, *picks, *(f"({name}) * scaled reward" for name in picks)),
            *(f"last number[{i}] as drawn{bound}" for i in range(spaces.numbers)),
            *(
                "scaled reward: " + scaled(self.reward_scaling, 0, "reward"),
                "an episode just ended",
            ),
        ]
        return names + [f"{name}; 0 at first" for name in later]

    def output_names(self) -> list[str]:
        """Describe the actor's output.

        Returns:
            The meaning of each channel, in order.
        """
        choices, ends = (
            enumerate(self.spaces.choices),
            enumerate(zip(*self.spaces.ends, strict=True)),
        )
        logits = [f"logit of choice[{c}] == {i}" for c, count in choices for i in range(count)]
        return logits + [
            f"mean of number[{i}]; -1 is {a:.9g} and 1 is {b:.9g}" for i, (a, b) in ends
        ]

    @torch.no_grad()
    def start_with_recall(self) -> None:
        """Point a first attention block at the steps that were taken in the present state.

        Rewards alone take very long to find that match. What to do with it is left to learn.

        :meta private:
        """
        snail = self.actor.snail if isinstance(self.actor, Tally) else self.actor
        size, first = self.spaces.size, snail.network[0] if snail else None
        if self.spaces.kind == "index" and isinstance(first, AttentionBlock):
            keys = first.k_size // first.heads
            codes = F.normalize(nn.init.orthogonal_(torch.empty(keys, size)), dim=0)
            codes *= (_RECALL * keys**0.5) ** 0.5
            first.project.weight[:keys, :size] = codes
            first.project.weight[first.k_size : first.k_size + keys, size : 2 * size] = codes

    def embed(self, tokens: Tensor) -> Tensor:
        """Turn the images within tokens into vectors.

        Args:
            tokens: What `tokens` gave, (..., token_size).

        Returns:
            The actor's input, (..., actor.in_channels). Without an image, it is the tokens.
        """
        if self.embedding is None or (image := self.spaces.pixels) is None:
            return tokens
        before, pixels, after = tokens.tensor_split([image.start, image.stop], dim=-1)
        pixels = pixels.reshape(-1, image.leading, image.rows, image.columns, image.trailing)
        vectors = encode(self.embedding, pixels.movedim(4, 2).flatten(1, 2) / image.white)
        return torch.cat([before, vectors.reshape(*after.shape[:-1], -1), after], dim=-1)

    def likelihood(self, outputs: Tensor, actions: Tensor) -> tuple[Tensor, Tensor]:
        """Score actions under the distributions that the actor gave.

        Args:
            outputs: The actor's outputs, (..., spaces.actions).
            actions: The actions, (..., choices + numbers), or (...) for one discrete choice.

        Returns:
            The actions' log-probabilities and the distributions' entropies, each of shape (...).
        """
        spaces, terms = self.spaces, []
        actions = actions.reshape(*outputs.shape[:-1], -1)
        for index, options in enumerate(spaces.choice_slices):
            # Torch's softmax is slow on a short last axis.
            logs = outputs[..., options].movedim(-1, 0).log_softmax(0)
            picked = logs.gather(0, actions[None, ..., index].long())[0]
            terms.append((picked, -(logs.exp() * logs).sum(0)))
        if spaces.numbers:
            means, numbers = outputs[..., spaces.options :], actions[..., len(spaces.choices) :]
            normal = torch.distributions.Normal(means, self.log_spread.exp(), validate_args=False)
            terms.append((normal.log_prob(numbers).sum(-1), normal.entropy().sum(-1)))
        likelihoods, entropies = zip(*terms, strict=True)
        return sum(likelihoods[1:], likelihoods[0]), sum(entropies[1:], entropies[0])


def encode(embedding: nn.Module, images: Tensor) -> Tensor:
    """The embedding's vectors, whatever its own device and precision."""
    vectors = embedding(images.to(next(embedding.parameters(), images)))
    if not isinstance(vectors, Tensor) or vectors.dim() != 2:
        found = tuple(vectors.shape) if isinstance(vectors, Tensor) else type(vectors).__name__
        raise SpirulaError(f"The embedding must return (batch, features), not {found}.")
    return vectors.to(images)


def _scaled(scaling: Scaling, values: Array) -> Array:
    mean, spread = scaling.mean.numpy(force=True), scaling.spread.numpy(force=True)
    scaled: Array = np.minimum(np.maximum((values - mean) / spread, -_FARTHEST), _FARTHEST)
    return scaled
