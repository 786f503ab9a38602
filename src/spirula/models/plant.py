"""A transfer function, with any curves on its inputs and feedback from each output to itself."""

import torch
from torch import Tensor

from spirula.errors import check_count
from spirula.layers import Composite, Layer, Through
from spirula.layers.fixed import FeedbackLoop, FixedFilter, Wide, fixed

CURVES = 3  # that `curved` makes of each input
_REACH = 3.0  # in spreads; further out, only the straight line goes on rising


def curved(x: Tensor) -> Tensor:
    """Scaled inputs, and after them a bowl and a step of each, which add up to a valve's curve."""
    return torch.cat([x, x.clamp(-_REACH, _REACH).square(), x.tanh()], dim=-1)


class Plant(Composite, Wide):
    """v = B/A x + C/A f(v), from x (batch, time, inputs) to v (batch, time, outputs).

    Args:
        order: of the filters.
        has_loop: whether there is a term in f, the curve of a spring or of friction.
        has_curves: whether each input acts through a curve: x then stands for `curved(x)`.

    Attributes:
        response: B/A, with a channel for each input and, within that, each output.
        origin: the inputs at rest, counted from the curves' centre.
        loop: C/A and f, for each output. Without it the plant is linear.
        level: the outputs at rest, where x and v are zero. It is for the caller to add.
        error: the spread of what the plant left unexplained. A network adds to v in these units.
    """

    in_channels: int
    out_channels: int

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        order: int,
        has_loop: bool = False,
        has_curves: bool = False,
    ) -> None:
        super().__init__()
        self.in_channels = check_count("in_channels", in_channels)
        self.out_channels = check_count("out_channels", out_channels)
        self.order, self.has_loop, self.has_curves = order, has_loop, has_curves
        paths = in_channels * out_channels * (CURVES if has_curves else 1)
        self.response = FixedFilter(paths, order)
        self.origin = fixed(in_channels) if has_curves else None
        self.loop = FeedbackLoop(out_channels, order) if has_loop else None
        self.level, self.error = fixed(out_channels), fixed(out_channels)

    @property
    def is_linear(self) -> bool:
        return not (self.has_loop or self.has_curves)

    def parts(self) -> list[Layer]:
        return [self.response, self.loop] if self.loop else [self.response]

    def flow(self, x: Tensor, through: Through) -> Tensor:
        if self.origin is not None:
            x = (curved(self.origin + x) - curved(self.origin)).to(x.dtype)
        paths = through(self.response, x.repeat_interleave(self.out_channels, dim=2))
        first, *others = paths.split(self.out_channels, dim=2)
        v: Tensor = sum(others, first)
        return through(self.loop, v) if self.loop else v
