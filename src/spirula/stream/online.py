"""Convolution with a long kernel as the inputs arrive, for filters with no usable recurrence."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from spirula import ops
from spirula.ops import Array, LiveFilter

_HEAD = 64
_GROWTH = 8


class OnlineConvolution:
    """The first taps are applied directly. Taps [u, 8u) are not needed until u steps after an
    input, so they are applied to u inputs at a time, by FFT. A step costs O(log² taps) on average.
    """

    def __init__(self, taps: Tensor, batch_size: int) -> None:
        """taps is (channels, length), in float64."""
        channels, length = taps.shape
        head = taps[:, :_HEAD]
        self._head = LiveFilter(head, torch.zeros_like(head[:, 1:]), batch_size)
        self._levels: list[tuple[int, Tensor]] = []
        block = largest = _HEAD
        while block < length:
            piece = F.pad(taps[None, :, block : _GROWTH * block], (0, block - 1))
            self._levels.append((block, piece))
            largest, block = block, _GROWTH * block
        self._inputs = np.zeros((batch_size, largest, channels))
        self._pending = np.zeros((batch_size, -(-length // largest) * largest, channels))
        self._clock = 0

    def __call__(self, x: Array) -> Array:
        """x is contiguous, (batch, time, channels)."""
        y, done = self._head(x), 0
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
        return y

    def _look_ahead(self, inputs: Array, piece: Tensor) -> None:
        padded = F.pad(torch.from_numpy(inputs), (0, 0, 0, piece.shape[2] - inputs.shape[1]))
        echo = ops.convolve(padded, piece).numpy()
        straight = min(echo.shape[1], self._pending.shape[1] - self._clock)
        self._pending[:, self._clock : self._clock + straight] += echo[:, :straight]
        self._pending[:, : echo.shape[1] - straight] += echo[:, straight:]

    def reset(self, rows: Array) -> None:
        self._head.reset(rows)
        self._inputs[rows] = self._pending[rows] = 0
