"""Each layer's live form: its frozen weights and its state, behind one call."""

from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from spirula import ops
from spirula.layers import RTF, Composite, Layer, reset_rows
from spirula.ops import Array, LiveFilter
from spirula.stream.online import OnlineConvolution


class Runner(Protocol):
    def __call__(self, x: Tensor) -> Tensor:
        """Advance by (batch, channels) or (batch, time, channels)."""

    def reset(self, rows: Array) -> None:
        """Put at rest the rows marked in a boolean (batch,)."""


def make_runner(layer: Layer, batch_size: int) -> Runner:
    if isinstance(layer, Composite):
        return _Flow(layer, batch_size)
    if isinstance(layer, RTF) and layer.direct.is_cpu:
        return _Filters(layer, batch_size)
    return _Chunks(layer, batch_size)


class _Flow:
    def __init__(self, layer: Composite, batch_size: int) -> None:
        self._layer = layer
        self._parts = [make_runner(part, batch_size) for part in layer.parts()]

    def __call__(self, x: Tensor) -> Tensor:
        if x.dim() == 1 + x.is_floating_point():
            return self(x[:, None])[:, 0]
        parts = iter(self._parts)
        return self._layer.flow(x, lambda _, x: next(parts)(x))

    def reset(self, rows: Array) -> None:
        for part in self._parts:
            part.reset(rows)


class _Chunks:
    """Any layer on any device, through its own `chunk`."""

    def __init__(self, layer: Layer, batch_size: int) -> None:
        self._layer, self._state = layer, layer.init_state(batch_size)

    def __call__(self, x: Tensor) -> Tensor:
        advance = self._layer.step if x.dim() == 2 else self._layer.chunk
        y, self._state = advance(x, self._state)
        return y

    def reset(self, rows: Array) -> None:
        self._state = reset_rows(self._state, torch.from_numpy(rows))


class _Filters:
    def __init__(self, layer: RTF, batch_size: int) -> None:
        unstable, (b, a) = layer.unstable_channels(), layer.coefficients()
        b, a = (part.masked_fill(unstable[:, None], 0) for part in (b, a[:, 1:]))
        self._recurrence, self._unstable = (
            LiveFilter(b, a, batch_size),
            np.flatnonzero(unstable.numpy()),
        )
        self._online = None
        if unstable.any():
            taps = layer.kernel(layer.period, torch.float64)[unstable]
            self._online = OnlineConvolution(taps, batch_size)

    def __call__(self, x: Tensor) -> Tensor:
        if x.dtype is not ops.working_dtype(x.dtype):
            return self(x.float()).to(x.dtype)
        values = np.ascontiguousarray(x.numpy())
        y = self._recurrence(values)
        if self._online is not None:
            picked = values.take(self._unstable, axis=-1)
            convolved = self._online(picked if x.dim() == 3 else picked[:, None])
            y[..., self._unstable] = convolved.reshape(picked.shape)
        return torch.from_numpy(y)

    def reset(self, rows: Array) -> None:
        self._recurrence.reset(rows)
        if self._online is not None:
            self._online.reset(rows)
