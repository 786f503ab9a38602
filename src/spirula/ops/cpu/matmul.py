"""Matrix products on strided views, and the linear layer.

Kernels need a product that they can call without leaving compiled code. It also uses the full
vector width on every processor, where torch's BLAS uses half of it on AMD's.
"""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from torch import Tensor

from spirula.ops.cpu import runtime
from spirula.ops.cpu.jit import Array, entry_point, inline, kernel, routine, view
from spirula.ops.cpu.runtime import array, rows
from spirula.ops.cpu.simd import (
    VECTOR_BYTES,
    Vector,
    broadcast,
    intrinsic,
    lanes,
    load,
    load_some,
    registers,
    splat,
    store,
    store_some,
    transpose,
)

ROWS, VECTORS = 6, VECTOR_BYTES // 16  # the block of the result that stays in registers
_DEPTH, _BAND = 128, 384  # a panel of b fits the first-level cache, and a band of a the second
PANEL_VECTORS = _DEPTH * VECTORS


@intrinsic
def strided(_: Any, matrix: Any) -> Any:
    """Forget the layout, so that the product is compiled once for all of them."""
    return matrix.copy(layout="A")(matrix), lambda context, builder, _, arguments: arguments[0]


@inline
def pitch(matrix: Array) -> int:
    return matrix.strides[0] // matrix.itemsize


@inline
def _finish(c: Array, start: Array, row: int, column: int, value: Vector) -> None:
    count = c.shape[1] - column
    if len(start):
        value += load_some(c, start, (row * pitch(start) if len(start) > 1 else 0) + column, count)
    store_some(c, row * pitch(c) + column, count, value)


def _make_block(height: int, vectors: int) -> Callable[[Array, Array, Array, Array, int], None]:
    @inline
    def block(a: Array, panel: Array, c: Array, start: Array, row: int) -> None:
        size, across = lanes(c), a.strides[1] // a.itemsize
        sums, results, offsets = registers(splat(c, 0)), registers(splat(c, 0)), registers(row)
        for i in range(height):
            offsets[i] = min(row + i, len(c) - 1) * pitch(a)  # rows past the end repeat the last
        for i in range(height * vectors):
            sums[i] = splat(c, 0)
        for k in range(a.shape[1]):
            for i in range(height):
                left = broadcast(a, offsets[i] + k * across)
                for j in range(vectors):
                    right = load(panel, (k * vectors + j) * size)
                    sums[i * vectors + j] = sums[i * vectors + j] + left * right
        for i in range(height * vectors):
            results[i] = sums[i]  # indexing `sums` by a variable would keep it out of registers
        for i in range(min(height, len(c) - row)):
            for j in range(vectors):
                _finish(c, start, row + i, j * size, results[i * vectors + j])

    return block


def _make_blocks(vectors: int) -> Callable[[Array, Array, Array, Array], None]:
    tall_block, single_row = _make_block(ROWS, vectors), _make_block(1, vectors)

    @inline
    def blocks(a: Array, panel: Array, c: Array, start: Array) -> None:
        tall = (len(c) + ROWS - 3) // ROWS * ROWS  # one or two last rows go faster alone
        for row in range(0, tall, ROWS):
            tall_block(a, panel, c, start, row)
        for row in range(tall, len(c)):
            single_row(a, panel, c, start, row)

    return blocks


_blocks1, _blocks2, _blocks3, _blocks4 = map(_make_blocks, (1, 2, 3, 4))


@routine
def apply_panel(a: Array, panel: Array, c: Array, start: Array) -> None:
    """c = start + a @ panel, where `start` has no rows, one for all, or one for each."""
    vectors = -(-c.shape[1] // lanes(c))
    if vectors == 1:
        _blocks1(a, panel, c, start)
    elif vectors == 2 or VECTORS == 2:
        _blocks2(a, panel, c, start)
    elif vectors == 3:
        _blocks3(a, panel, c, start)
    else:
        _blocks4(a, panel, c, start)


@routine
def _pack(b: Array, panel: Array) -> None:
    """Copy b, or the transpose that it is a view of, into rows of whole vectors."""
    (depth, columns), size = b.shape, lanes(b)
    down, across = b.strides[0] // b.itemsize, b.strides[1] // b.itemsize
    width = -(-columns // size) * size
    for j in range(0, columns, size):
        if across == 1 or columns == 1:
            for k in range(depth):
                store(panel, k * width + j, load_some(b, b, k * down + j, columns - j))
            continue
        whole = depth - depth % size if down == 1 and j + size <= columns else 0
        for k in range(0, whole, size):
            transpose(b, j * across + k, across, panel, k * width + j, width)
        for k in range(whole, depth):
            store(panel, k * width + j, splat(b, 0))
            for column in range(j, min(j + size, columns)):
                panel[np.uint64(k * width + column)] = b[np.uint64(k), np.uint64(column)]


@routine
def _product(a: Array, b: Array, c: Array, start: Array, panel: Array) -> None:
    width = VECTORS * lanes(c)
    for row in range(0, len(c), _BAND):
        band = slice(row, row + _BAND)
        first = start[band] if len(start) > 1 else start
        for k in range(0, len(b), _DEPTH):
            for j in range(0, c.shape[1], width):
                _pack(b[k : k + _DEPTH, j : j + width], panel)
                part = c[band, j : j + width]
                apply_panel(a[band, k : k + _DEPTH], panel, part, part if k else first[:, j:])


@view
def product(a: Array, b: Array, c: Array, add: bool, panel: Array) -> None:
    """c = a @ b, or c += a @ b. The rows of c are contiguous."""
    _product(strided(a), strided(b), strided(c), strided(c[: len(c) * add]), panel)


@kernel
def _multiply(a: Array, b: Array, c: Array, start: Array, panel: Array) -> None:
    _product(a, b, c, start, panel)


@functools.cache
def _compiled(dtype: np.dtype[Any]) -> Callable[..., None]:
    any_layout = np.empty((4, 4), dtype)[::2, ::2]
    return entry_point(_multiply, *[any_layout] * 4, np.empty(1, dtype))


def panel_shape(x: Array) -> tuple[int]:
    return (PANEL_VECTORS * VECTOR_BYTES // x.itemsize,)


def multiply(a: Array, b: Array, c: Array, start: Array | None = None) -> None:
    """c = start + a @ b, on torch's threads. `start` may be c itself, or a single row."""
    compiled, first = _compiled(c.dtype), c[:0] if start is None else start
    threads = runtime.threads_for(c.size * len(b) * c.itemsize / VECTOR_BYTES)
    by_rows = len(c) >= min(c.shape[1], 8 * ROWS * threads)

    def work(span: tuple[int, int]) -> None:
        (panel,), part = runtime.scratch(c.dtype, panel_shape(c)), slice(*span)
        if by_rows:
            compiled(a[part], b, c[part], first[part] if len(first) > 1 else first, panel)
        else:
            compiled(a, b[:, part], c[:, part], first[:, part], panel)

    runtime.run(work, runtime.split(c.shape[not by_rows], threads, ROWS if by_rows else 16))


def forward(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    runtime.expect(input=(x, (*x.shape[:-1], weight.shape[1])), bias=(bias, (len(weight),)))
    y = runtime.output((*x.shape[:-1], len(weight)), x.dtype)
    multiply(rows(x), array(weight).T, rows(y), array(bias)[None])
    return y


def backward(dy: Tensor, x: Tensor, weight: Tensor, bias: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    dx, dweight = runtime.output(x.shape, x.dtype), runtime.output(weight.shape, x.dtype)
    gradient = rows(dy)
    multiply(gradient, array(weight), rows(dx))
    multiply(gradient.T, rows(x), array(dweight))
    return dx, dweight, dy.reshape(-1, len(bias)).sum(0)
