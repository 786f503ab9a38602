"""Filters with given coefficients, which are not trained by gradients."""

import math
from collections.abc import Callable
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from spirula import ops
from spirula.errors import check_count
from spirula.layers.base import Layer, check_state
from spirula.layers.state import State


class Wide(nn.Module):
    """A module whose values stay float64 when a model is cast. They follow it to another device."""

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        def keep_wide(value: Tensor) -> Tensor:
            moved = fn(value)
            if moved.dtype == value.dtype:
                return moved
            return value.to(ops.wide_dtype(moved.device)).to(moved.device)

        super()._apply(keep_wide, recurse)  # type: ignore[no-untyped-call]
        return self


def fixed(*shape: int) -> nn.Parameter:
    """Zeros in float64, for a weight that is fitted by other means than an optimiser."""
    return nn.Parameter(torch.zeros(shape, dtype=torch.float64), requires_grad=False)


class FixedFilter(Layer, Wide):
    """`scipy.signal.lfilter(b[c], [1, *a[c]], x)` on each channel c, run as a float64 recurrence.

    Unlike an RTF it folds nothing, so it may have a pole on the unit circle, as a running sum does.
    `b` is (channels, order + 1) and `a` is (channels, order). Both start as zeros.
    """

    in_channels: int
    out_channels: int

    def __init__(self, channels: int, order: int) -> None:
        super().__init__()
        self.channels = self.in_channels = self.out_channels = check_count("channels", channels)
        self.order = check_count("order", order)
        self.b, self.a = fixed(channels, order + 1), fixed(channels, order)

    @property
    def receptive_field(self) -> float:
        return math.inf

    def coefficients(self) -> tuple[Tensor, Tensor]:
        """(b, a), each (channels, order + 1), for `scipy.signal.lfilter`."""
        return self.b, F.pad(self.a, (1, 0), value=1.0)

    def extra_repr(self) -> str:
        return f"{self.channels}, {self.order}"

    def _forward(self, x: Tensor, lengths: Tensor | None, reset: Tensor | None) -> Tensor:
        return self._chunk(x, self._init_state(len(x)), lengths, reset)[0]

    def _init_state(self, batch_size: int) -> State:
        return (self.a.new_zeros(batch_size, self.order, self.channels),)

    def _chunk(
        self, x: Tensor, state: State, lengths: Tensor | None, reset: Tensor | None
    ) -> tuple[Tensor, State]:
        check_state(state, (len(x), self.order, self.channels))
        y, memory = ops.recur(x, self.b, self.a, state[0], lengths, reset)
        return y, (memory,)
