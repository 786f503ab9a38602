"""SNAIL's gate, appended to its block's input in one pass."""

from torch import Tensor

from spirula.ops.cpu import runtime
from spirula.ops.cpu.activations import sigmoid, tanh
from spirula.ops.cpu.jit import Array, inline, kernel
from spirula.ops.cpu.live import copy_row
from spirula.ops.cpu.runtime import rows
from spirula.ops.cpu.simd import Vector, lanes, load_some, splat, store_some


@inline
def _halves(pre: Array, row: int, column: int) -> tuple[Vector, Vector]:
    filters = pre.shape[1] // 2
    at, left = 2 * row * filters + column, filters - column
    return tanh(pre, load_some(pre, pre, at, left)), sigmoid(
        pre, load_some(pre, pre, at + filters, left)
    )


@kernel
def _append(x: Array, pre: Array, y: Array, start: int, stop: int) -> None:
    width, filters = x.shape[1], pre.shape[1] // 2
    for row in range(start, stop):
        copy_row(x, row * width, y, row * y.shape[1], width)
        for j in range(0, filters, lanes(x)):
            value, opening = _halves(pre, row, j)
            store_some(y, row * y.shape[1] + width + j, filters - j, value * opening)


@kernel
def _append_backward(dy: Array, pre: Array, dx: Array, dpre: Array, start: int, stop: int) -> None:
    width, filters, one = dx.shape[1], pre.shape[1] // 2, splat(dy, 1)
    for row in range(start, stop):
        copy_row(dy, row * dy.shape[1], dx, row * width, width)
        for j in range(0, filters, lanes(dy)):
            (value, opening), at, left = _halves(pre, row, j), 2 * row * filters + j, filters - j
            gradient = load_some(dy, dy, row * dy.shape[1] + width + j, left) * opening
            store_some(dpre, at, left, gradient * (one - value * value))
            store_some(dpre, at + filters, left, gradient * value * (one - opening))


def output_shape(x: Tensor, pre: Tensor) -> tuple[int, ...]:
    return *x.shape[:-1], x.shape[-1] + pre.shape[-1] // 2


def forward(x: Tensor, pre: Tensor) -> Tensor:
    runtime.expect(gates=(pre, (*x.shape[:-1], pre.shape[-1] // 2 * 2)))
    y = runtime.output(output_shape(x, pre), x.dtype)
    given = rows(x), rows(pre), rows(y)
    runtime.run(lambda job: _append(*given, *job), runtime.split_rows(pre))
    return y


def backward(dy: Tensor, x: Tensor, pre: Tensor) -> tuple[Tensor, Tensor]:
    dx, dpre = runtime.output(x.shape, x.dtype), runtime.output(pre.shape, x.dtype)
    given = rows(dy), rows(pre), rows(dx), rows(dpre)
    runtime.run(lambda job: _append_backward(*given, *job), runtime.split_rows(pre))
    return dx, dpre
