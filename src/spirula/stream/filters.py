"""Filters for which the recurrence alone will not do: unstable ones, and those of high order."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from spirula import ops
from spirula.errors import SpirulaError
from spirula.layers.rtf import RTF, without
from spirula.ops.cpu.jit import Array
from spirula.ops.cpu.program import Program
from spirula.stream.lowering import filter_graph

HIGHEST_ORDER = 128  # above this, an FFT filters a long block faster than the recurrence
_LONG_BLOCK = 8192
_HEAD, _GROWTH = 64, 8


class LongFilters:
    def __init__(self, layer: RTF, batch_size: int) -> None:
        self._unstable, (b, a) = layer.unstable_channels(), layer.coefficients()
        self._b, self._a = without(self._unstable, b, a)
        self._recurrence = Program(filter_graph(self._b, self._a), batch_size, torch.float64)
        self._inverse: Tensor | None = None
        self._online: OnlineConvolution | None = None
        if self._unstable.any():
            taps = layer.kernel(layer.period, torch.float64)[self._unstable]
            self._online = OnlineConvolution(taps, batch_size)

    def __call__(self, x: Tensor) -> Tensor:
        order = self._a.shape[1] - 1
        if order > HIGHEST_ORDER and x.shape[1] >= 1024:
            y = torch.cat([self._by_fft(block) for block in x.split(_LONG_BLOCK, dim=1)], dim=1)
        else:
            y = self._recurrence(x)
        if self._online is not None:
            y[..., self._unstable] = self._online(x[..., self._unstable])
        return y

    def _by_fft(self, x: Tensor) -> Tensor:
        """A times the past w is an input that, from rest, brings the filter to its state."""
        (channels, terms), past = self._a.shape, self._recurrence.filter_history()
        if self._inverse is None:
            one = F.pad(self._a.new_ones(channels, 1), (0, terms - 1))
            self._inverse = ops.impulse_response(
                one, self._a[:, 1:], terms + _LONG_BLOCK
            ).contiguous()
        time, order = terms - 1 + x.shape[1], terms - 1
        joined = torch.cat([ops.convolve(past, self._a[None, :, :order]), x], dim=1)
        w = ops.convolve(joined, self._inverse[None, :, :time])
        self._recurrence.set_filter_history(w[:, -order:])
        return ops.convolve(w, F.pad(self._b, (0, time - terms))[None])[:, order:].to(x.dtype)

    def reset(self, rows: Array) -> None:
        self._recurrence.reset(rows)
        if self._online is not None:
            self._online.reset(rows)

    @property
    def state(self) -> list[Array]:
        return self._recurrence.state + (self._online.state if self._online else [])

    def set_state(self, state: list[Array]) -> None:
        self._recurrence.set_state(state[:2])
        if self._online is not None:
            self._online.set_state(state[2:])


class OnlineConvolution:
    """The first taps are applied directly. Taps [u, 8u) are not needed until u steps after an
    input, so they are applied to u inputs at a time, by FFT. A step costs O(log² taps) on average.
    """

    def __init__(self, taps: Tensor, batch_size: int) -> None:
        """taps is (channels, length), in float64."""
        (channels, length), head = taps.shape, taps[:, :_HEAD]
        self._head = Program(filter_graph(head, torch.zeros_like(head)), batch_size, torch.float64)
        self._levels: list[tuple[int, Tensor]] = []
        block = largest = _HEAD
        while block < length:
            piece = F.pad(taps[None, :, block : _GROWTH * block], (0, block - 1))
            self._levels.append((block, piece))
            largest, block = block, _GROWTH * block
        self._inputs = np.zeros((batch_size, largest, channels))
        self._pending = np.zeros((batch_size, -(-length // largest) * largest, channels))
        self._clock = 0

    def __call__(self, signal: Tensor) -> Tensor:
        x, y, done = signal.numpy(), self._head(signal).numpy(), 0
        while done < x.shape[1]:
            count = min(x.shape[1] - done, _HEAD - self._clock % _HEAD)
            at, due = self._clock % self._inputs.shape[1], slice(self._clock, self._clock + count)
            self._inputs[:, at : at + count] = x[:, done : done + count]
            y[:, done : done + count] += self._pending[:, due]
            self._pending[:, due] = 0
            done, self._clock = done + count, (self._clock + count) % self._pending.shape[1]
            for block, piece in self._levels:
                if self._clock % block == 0:
                    self._look_ahead(self._inputs[:, at + count - block : at + count], piece)
        return torch.from_numpy(y)

    def _look_ahead(self, inputs: Array, piece: Tensor) -> None:
        padded = F.pad(torch.from_numpy(inputs), (0, 0, 0, piece.shape[2] - inputs.shape[1]))
        echo = ops.convolve(padded, piece).numpy()
        straight = min(echo.shape[1], self._pending.shape[1] - self._clock)
        self._pending[:, self._clock : self._clock + straight] += echo[:, :straight]
        self._pending[:, : echo.shape[1] - straight] += echo[:, straight:]

    def reset(self, rows: Array) -> None:
        self._head.reset(rows)
        self._inputs[rows] = self._pending[rows] = 0

    @property
    def state(self) -> list[Array]:
        return [
            *self._head.state,
            self._inputs,
            self._pending,
            np.full(len(self._inputs), self._clock),
        ]

    def set_state(self, state: list[Array]) -> None:
        inputs, pending, clock = state[2:]
        if (inputs.shape[1:], pending.shape[1:]) != (
            self._inputs.shape[1:],
            self._pending.shape[1:],
        ):
            raise SpirulaError("This state is not of this model.")
        self._head.set_state(state[:2])
        self._inputs, self._pending, self._clock = inputs.copy(), pending.copy(), int(clock[0])
