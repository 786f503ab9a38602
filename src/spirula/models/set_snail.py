"""SNAIL for examples that have no order, such as the rows of a table."""

import itertools

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from spirula.errors import SpirulaError
from spirula.layers import AttentionBlock, Composite, Layer, Norm, Through, call_linear
from spirula.models.block import FeedForward
from spirula.models.snail import parse_stack

_LEAST_PENALTY = 1e-4
_PENALTY_RATE = 3  # a penalty spans orders of magnitude, so its logarithm moves faster than weights


class RidgeBlock(nn.Module):
    """Attention that reads by least squares, and not by a softmax.

    It fits a ridge regression from the examples' keys to their values, and appends to each step
    what that predicts from the step's own key, and the logarithm of the prediction's variance. A
    softmax can only average the values, so it cannot extrapolate.

    Args:
        in_channels: The number of input channels.
        k_size: The size of the keys.
        v_size: The size of the values. The output has `in_channels + v_size + 1` channels.
    """

    def __init__(self, in_channels: int, k_size: int, v_size: int) -> None:
        super().__init__()
        self.in_channels, self.k_size, self.v_size = in_channels, k_size, v_size
        self.out_channels = in_channels + v_size + 1
        self.project = nn.Linear(in_channels, k_size + v_size)
        self.log_penalty = nn.Parameter(torch.zeros(()))

    def forward(self, x: Tensor, examples: int, first: int) -> Tensor:
        """The steps of x (batch, steps, channels) from `first` on. It starts with `examples`."""
        # The penalty may be a millionth of the keys' energy, which float32 would lose.
        projected = call_linear(self.project, x).double()
        keys, asked = projected[:, :examples, : self.k_size], projected[:, first:, : self.k_size]
        penalty = (_PENALTY_RATE * self.log_penalty).exp() + _LEAST_PENALTY
        gram, moments = (keys.mT @ projected[:, :examples]).split([self.k_size, self.v_size], 2)
        inverse = torch.linalg.inv_ex(gram + penalty * torch.eye(self.k_size, device=x.device))[0]
        solved = asked @ inverse
        variance = (solved * asked).sum(2, keepdim=True)
        read = torch.cat([solved @ moments, variance.log1p()], dim=2)
        return torch.cat([x[:, first:], read.to(x.dtype)], dim=2)


class SetSNAIL(Composite):
    """A SNAIL whose attention reads all of an episode's examples, and not only the earlier ones.

    Rows of a table have no order, so none should come first. Called as a layer, it takes every
    step as an example. It does not stream.

    Args:
        in_channels: The number of input channels.
        out_channels: The number of output channels.
        stack: Blocks among attention(keys, values[, heads]), ridge(keys, values), linear(width)
            and mlp(width). A linear output follows them.
    """

    in_channels: int
    out_channels: int

    def __init__(self, in_channels: int, out_channels: int, stack: str) -> None:
        super().__init__()
        self.in_channels, self.out_channels, self.stack = in_channels, out_channels, stack
        width, modules = in_channels, list[nn.Module]()
        for kind, (size, *more) in parse_stack(stack, ridge=True):
            if kind == "attention":
                heads = more[1] if len(more) > 1 else 1
                modules.append(AttentionBlock(width, size, more[0], heads=heads))
            elif kind == "ridge":
                modules.append(RidgeBlock(width, size, more[0]))
            elif kind in ("linear", "mlp"):
                modules += [nn.Linear(width, size), *([FeedForward(size)] if kind == "mlp" else [])]
            else:
                raise SpirulaError(
                    f"A task's rows have no order, so its stack can have no {kind}() block."
                )
            width = getattr(modules[-1], "out_channels", size)
        self.network = nn.ModuleList([*modules, nn.Linear(width, out_channels)])

    def reset_parameters(self) -> None:
        """Draw new weights. The Linear after a block that appends starts by keeping its input."""
        for module in self.modules():
            if isinstance(module, nn.Linear):
                module.reset_parameters()
            elif isinstance(module, Norm):
                nn.init.ones_(module.weight)
                nn.init.zeros_(module.bias)
            elif isinstance(module, RidgeBlock):
                nn.init.zeros_(module.log_penalty)
        for block, after in itertools.pairwise(self.network):
            if isinstance(block, AttentionBlock | RidgeBlock) and isinstance(after, nn.Linear):
                kept = block.in_channels if after.out_features >= block.in_channels else 0
                nn.init.eye_(after.weight[:, :kept])

    def parts(self) -> list[Layer]:
        return []

    @property
    def receptive_field(self) -> float:
        return torch.inf

    def check_streamable(self) -> None:
        raise SpirulaError(
            "This model reads its examples all at once, so it does not stream. Use a Learner or, "
            "for vectors, fit it with --window."
        )

    def flow(self, x: Tensor, through: Through) -> Tensor:
        return self.read(x, x.shape[1], first=0)

    def _forward(self, x: Tensor, lengths: Tensor | None, reset: Tensor | None) -> Tensor:
        if lengths is not None or reset is not None:
            self.check_streamable()
        return super()._forward(x, None, None)

    def read(self, x: Tensor, examples: int, first: int | None = None) -> Tensor:
        """The outputs for the steps of x (batch, steps, channels) from `first` on.

        The steps start with so many `examples`, which are all that any step sees beside itself.
        By default `first` is the first query.
        """
        first = examples if first is None else first
        readers = [m for m in self.network if isinstance(m, AttentionBlock | RidgeBlock)]
        for module in self.network:
            if not isinstance(module, AttentionBlock | RidgeBlock):
                x = module(x)
                continue
            start = first if module is readers[-1] else 0  # nothing will read the examples again
            if isinstance(module, RidgeBlock):
                x = module(x, examples, start)
            else:
                x = _attend(module, x, examples, start)
        return x if readers else x[:, first:]


def _attend(block: AttentionBlock, x: Tensor, examples: int, first: int) -> Tensor:
    parts = call_linear(block.project, x).split([block.k_size, block.k_size, block.v_size], dim=2)
    q, k, v = (part.unflatten(2, (block.heads, -1)).transpose(1, 2) for part in parts)
    read = F.scaled_dot_product_attention(q[:, :, first:], k[:, :, :examples], v[:, :, :examples])
    return torch.cat([x[:, first:], read.transpose(1, 2).flatten(2)], dim=2)
