"""The end of a residual block in one pass: GELU, dropout, a product, a gate and the sum.

A tile of rows goes through all of it while in cache. Backward makes the tile's values again, which
costs less than keeping them in memory.
"""

import numpy as np
import torch
from torch import Tensor

from spirula.ops.cpu import runtime
from spirula.ops.cpu.activations import normal, sigmoid
from spirula.ops.cpu.jit import Array, inline, kernel, routine, view
from spirula.ops.cpu.matmul import panel_shape, pitch, product
from spirula.ops.cpu.runtime import array, rows
from spirula.ops.cpu.simd import (
    VECTOR_BYTES,
    Vector,
    lanes,
    load,
    load_some,
    splat,
    store,
    store_some,
)

_TILE = 120


@inline
def _mask_start(mask: Array, row: int, total: int) -> int:
    """Where this row's factors start. Neighbouring rows may share them."""
    return row // (total // len(mask)) * mask.shape[1] if len(mask) else 0


@inline
def _kept(mask: Array, at: int, count: int) -> Vector:
    return load_some(mask, mask, at, count) if len(mask) else splat(mask, 1)


@routine
def _activate(
    hidden: Array, mask: Array, gelu: bool, first: int, values: Array, slopes: Array
) -> None:
    width = hidden.shape[1]
    for i in range(len(values)):
        at = _mask_start(mask, first + i, len(hidden))
        for j in range(0, width, lanes(hidden)):
            x = load_some(hidden, hidden, (first + i) * width + j, width - j)
            gain = slope = _kept(mask, at + j, width - j)
            if gelu:
                share, density = normal(hidden, x)
                gain, slope = gain * share, slope * (share + x * density)
            store(values, i * pitch(values) + j, x * gain)
            if len(slopes):
                store(slopes, i * pitch(slopes) + j, slope)


@inline
def _halves(both: Array, bias: Array, row: int, column: int, width: int) -> tuple[Vector, Vector]:
    """The value, and how far its gate is open."""
    at, left = row * pitch(both) + column, width - column
    value = load_some(both, both, at, left) + load_some(both, bias, column, left)
    if len(bias) == width:
        return value, splat(both, 1)
    gate = load_some(both, both, at + width, left) + load_some(both, bias, width + column, left)
    return value, sigmoid(both, gate)


@view
def _tile(space: Array, count: int, width: int) -> Array:
    return space[:count, :width]


@kernel
def _mix(
    x: Array, hidden: Array, transposed: Array, bias: Array, inner: Array, outer: Array, gelu: bool,
    y: Array, start: int, stop: int, narrow: Array, wide: Array, panel: Array,
) -> None:  # fmt: skip
    width = x.shape[1]
    for first in range(start, stop, _TILE):
        count = min(_TILE, stop - first)
        values, both = _tile(narrow, count, hidden.shape[1]), _tile(wide, count, len(bias))
        _activate(hidden, inner, gelu, first, values, _tile(narrow, 0, 0))
        product(values, transposed, both, False, panel)
        for i in range(count):
            at, kept = (first + i) * width, _mask_start(outer, first + i, len(x))
            for j in range(0, width, lanes(x)):
                value, gate = _halves(both, bias, i, j, width)
                change = value * gate * _kept(outer, kept + j, width - j)
                store_some(y, at + j, width - j, load_some(x, x, at + j, width - j) + change)


@inline
def _deposit(both: Array, dbias: Array, row: int, column: int, count: int, value: Vector) -> None:
    store_some(both, row * pitch(both) + column, count, value)
    store_some(dbias, column, count, load_some(both, dbias, column, count) + value)


@kernel
def _mix_backward(
    dy: Array, hidden: Array, weight: Array, transposed: Array, bias: Array, inner: Array,
    outer: Array, gelu: bool, dhidden: Array, dweight: Array, dbias: Array, start: int, stop: int,
    narrow: Array, wide: Array, panel: Array,
) -> None:  # fmt: skip
    width, depth = dy.shape[1], hidden.shape[1]
    for first in range(start, stop, _TILE):
        count = min(_TILE, stop - first)
        values, slopes = _tile(narrow, count, depth), _tile(narrow[_TILE:], count, depth)
        both = _tile(wide, count, len(bias))
        _activate(hidden, inner, gelu, first, values, slopes)
        if len(bias) > width:
            product(values, transposed, both, False, panel)
        for i in range(count):
            at, kept = (first + i) * width, _mask_start(outer, first + i, len(dy))
            for j in range(0, width, lanes(dy)):
                left = width - j
                gradient = load_some(dy, dy, at + j, left) * _kept(outer, kept + j, left)
                if len(bias) > width:
                    value, gate = _halves(both, bias, i, j, width)
                    gradient *= gate
                    _deposit(both, dbias, i, width + j, left, gradient * (value - value * gate))
                _deposit(both, dbias, i, j, left, gradient)
        product(both.T, values, dweight, True, panel)
        product(both, weight, values, False, panel)
        for i in range(count):
            for j in range(0, depth, lanes(dy)):
                at = i * pitch(values) + j
                gradient = load_some(dy, values, at, depth - j) * load(slopes, at)
                store_some(dhidden, (first + i) * depth + j, depth - j, gradient)


def _jobs(hidden: Tensor, weight: Tensor) -> list[tuple[int, int]]:
    cycles = hidden.numel() * (1 + len(weight) * weight.element_size() / VECTOR_BYTES)
    return runtime.split(hidden.numel() // hidden.shape[-1], runtime.threads_for(cycles))


def _workspace(weight: Array) -> list[Array]:
    size = VECTOR_BYTES // weight.itemsize
    wide, narrow = ((-(-side // size) | 1) * size for side in weight.shape)  # odd, for the cache
    return runtime.scratch(weight.dtype, (2 * _TILE, narrow), (_TILE, wide), panel_shape(weight))


def _masks(dtype: np.dtype[np.generic], *masks: Tensor | None) -> tuple[Array, Array]:
    inner, outer = (np.empty((0, 0), dtype) if mask is None else rows(mask) for mask in masks)
    return inner, outer


def forward(
    x: Tensor, hidden: Tensor, weight: Tensor, bias: Tensor, inner: Tensor | None,
    outer: Tensor | None, gelu: bool,
) -> Tensor:  # fmt: skip
    batch, time, width = x.shape
    outputs = width if len(weight) == width else 2 * width
    runtime.expect(
        hidden=(hidden, (batch, time, weight.shape[1])),
        weight=(weight, (outputs, weight.shape[1])),
        bias=(bias, (outputs,)),
        inner=(inner, hidden.shape),
        outer=(outer, (batch, 1 if outer is not None and outer.shape[1] == 1 else time, width)),
    )
    y, matrix = runtime.output(x.shape, x.dtype), array(weight)
    masks = _masks(matrix.dtype, inner, outer)
    given = rows(x), rows(hidden), matrix.T.copy(), array(bias), *masks, gelu, rows(y)
    runtime.run(lambda job: _mix(*given, *job, *_workspace(matrix)), _jobs(hidden, weight))
    return y


def backward(
    dy: Tensor, x: Tensor, hidden: Tensor, weight: Tensor, bias: Tensor, inner: Tensor | None,
    outer: Tensor | None, gelu: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:  # fmt: skip
    jobs, dhidden, matrix = (
        _jobs(hidden, weight),
        runtime.output(hidden.shape, x.dtype),
        array(weight),
    )
    shares = [(torch.zeros(matrix.shape, dtype=x.dtype), torch.zeros_like(bias)) for _ in jobs]
    masks, sums = _masks(matrix.dtype, inner, outer), [(array(a), array(b)) for a, b in shares]
    given = (
        rows(dy),
        rows(hidden),
        matrix,
        matrix.T.copy(),
        array(bias),
        *masks,
        gelu,
        rows(dhidden),
    )
    runtime.run(
        lambda i: _mix_backward(*given, *sums[i], *jobs[i], *_workspace(matrix)), range(len(jobs))
    )
    dweight, dbias = (sum(parts[1:], parts[0]) for parts in zip(*shares, strict=True))
    return dy, dhidden, dweight, dbias
