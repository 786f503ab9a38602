"""Filters with given coefficients, which are not trained by gradients."""

import math
from abc import abstractmethod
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


class _Recurrence(Layer, Wide):
    """A float64 recurrence of some order on each channel, with the denominator `a`."""

    in_channels: int
    out_channels: int

    def __init__(self, channels: int, order: int) -> None:
        super().__init__()
        self.channels = self.in_channels = self.out_channels = check_count("channels", channels)
        self.order = check_count("order", order)
        self.a = fixed(channels, order)

    @property
    def receptive_field(self) -> float:
        return math.inf

    def extra_repr(self) -> str:
        return f"{self.channels}, {self.order}"

    @abstractmethod
    def _recur(self, x: Tensor, memory: Tensor, *masks: Tensor | None) -> tuple[Tensor, Tensor]: ...

    def _forward(self, x: Tensor, lengths: Tensor | None, reset: Tensor | None) -> Tensor:
        return self._chunk(x, self._init_state(len(x)), lengths, reset)[0]

    def _init_state(self, batch_size: int) -> State:
        return (self.a.new_zeros(batch_size, self.order, self.channels),)

    def _chunk(
        self, x: Tensor, state: State, lengths: Tensor | None, reset: Tensor | None
    ) -> tuple[Tensor, State]:
        check_state(state, (len(x), self.order, self.channels))
        y, memory = self._recur(x, state[0], lengths, reset)
        return y, (memory,)


class FixedFilter(_Recurrence):
    """`scipy.signal.lfilter(b[c], [1, *a[c]], x)` on each channel c.

    Unlike an RTF it folds nothing, so it may have a pole on the unit circle, as a running sum does.
    `b` is (channels, order + 1) and `a` is (channels, order). Both start as zeros.
    """

    def __init__(self, channels: int, order: int) -> None:
        super().__init__(channels, order)
        self.b = fixed(channels, order + 1)

    def coefficients(self) -> tuple[Tensor, Tensor]:
        """(b, a), each (channels, order + 1), for `scipy.signal.lfilter`."""
        return self.b, F.pad(self.a, (1, 0), value=1.0)

    def _recur(self, x: Tensor, memory: Tensor, *masks: Tensor | None) -> tuple[Tensor, Tensor]:
        return ops.recur(x, self.b, self.a, memory, *masks)


class RunningSum(FixedFilter):
    """Each output is the sum of its channel's inputs so far, so counts stay exact."""

    def __init__(self, channels: int) -> None:
        super().__init__(channels, 1)
        self.b.data[:, 0], self.a.data[:] = 1, -1


class FeedbackLoop(_Recurrence):
    """v = x + C/A f(v) on each channel. `a`, `c` and `curve` are as in `ops.feed_back`."""

    def __init__(self, channels: int, order: int) -> None:
        super().__init__(channels, order)
        self.c, self.curve = fixed(channels, order), fixed(7, channels)

    def _recur(self, x: Tensor, memory: Tensor, *masks: Tensor | None) -> tuple[Tensor, Tensor]:
        return ops.feed_back(x, self.a, self.c, self.curve, memory, *masks)
