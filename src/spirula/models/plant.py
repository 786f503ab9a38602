"""A transfer function, with or without a nonlinear feedback from each output to itself."""

import torch
from torch import Tensor

from spirula.errors import check_count
from spirula.layers import Composite, Layer, Through
from spirula.layers.fixed import FixedFilter, Wide, fixed
from spirula.models.block import MOST_BLOCKS


class Plant(Composite, Wide):
    """v = B/A x + C/A f(v), from x (batch, time, in_channels) to v (batch, time, out_channels).

    The curve f is that of a spring or of friction: a cubic, plus a line times tanh(sharpness v).
    A loop cannot run in parallel over time, so it is unrolled: each of `passes` feeds the whole of
    the last estimate of v back once more. Without passes the plant is linear.

    Attributes:
        response: B/A, with a channel for each input and, within that, each output.
        loop: C/A, for each output.
        level: v at rest, where x is zero.
        curve: the factors of v, v², v³, tanh and v tanh, and the sharpness.
        reach: beyond this distance from `level` the curve is flat, which keeps every pass bounded.
        relaxation: how far a pass moves the estimate towards what it found.
        error: the spread of what the plant left unexplained. A network adds to v in these units.
    """

    in_channels: int
    out_channels: int

    def __init__(self, in_channels: int, out_channels: int, order: int, passes: int = 0) -> None:
        super().__init__()
        self.in_channels = check_count("in_channels", in_channels)
        self.out_channels = check_count("out_channels", out_channels)
        self.order, self.passes = order, check_count("passes", passes, 0, most=MOST_BLOCKS)
        self.response = FixedFilter(in_channels * out_channels, order)
        self.level, self.error = fixed(out_channels), fixed(out_channels)
        if passes:
            self.loop, self.curve = FixedFilter(out_channels, order), fixed(6, out_channels)
            self.reach, self.relaxation = fixed(out_channels), fixed(out_channels)

    def parts(self) -> list[Layer]:
        return [self.response, *(self.loop for _ in range(self.passes))]

    def flow(self, x: Tensor, through: Through) -> Tensor:
        paths = through(self.response, x.repeat_interleave(self.out_channels, dim=2))
        first, *others = paths.split(self.out_channels, dim=2)  # type: ignore[no-untyped-call]
        v = forced = sum(others, first)
        for _ in range(self.passes):
            bounded = torch.minimum(torch.maximum(v, -self.reach), self.reach)
            force = self._bend(self.level + bounded) - self._bend(self.level)
            v = v + self.relaxation * (forced + through(self.loop, force) - v)
        result: Tensor = (self.level + v).to(x.dtype)
        return result

    def _bend(self, v: Tensor) -> Tensor:
        line, square, cube, step, kink, sharpness = self.curve
        return v * (line + v * (square + v * cube)) + (step + kink * v) * (sharpness * v).tanh()
