"""SNAIL's gate, appended to its block's input in one pass."""

from torch import Tensor

from spirula.ops.codegen import Type, integer, kernel, loop, pointer, type_of
from spirula.ops.codegen.activations import sigmoid, tanh
from spirula.ops.cpu import runtime
from spirula.ops.cpu.linear import Matrix, copy, vectors
from spirula.ops.cpu.runtime import addresses, dense
from spirula.ops.cpu.threads import launch, split_rows


@kernel
def _append(dtype: Type, is_backward: bool) -> None:
    """Backward, x and y are gradients."""
    width, filters = integer("width"), integer("filters")
    x, y = Matrix(pointer(dtype, "x"), width), Matrix(pointer(dtype, "y"), width + filters)
    pre, dpre = (Matrix(pointer(dtype, name), 2 * filters) for name in ("pre", "dpre"))
    for row in loop(integer("start"), integer("stop")):
        copy(*((y.at(row), x.at(row)) if is_backward else (x.at(row), y.at(row))), 1, width)
        for _, column, count in vectors(dtype, 1, filters):
            value = tanh(pre.load(row, column, count))
            opening = sigmoid(pre.load(row, filters + column, count))
            if is_backward:
                gradient = y.load(row, width + column, count) * opening
                dpre.store(row, column, count, gradient * (1.0 - value * value))
                dpre.store(row, filters + column, count, gradient * value * (1.0 - opening))
            else:
                y.store(row, width + column, count, value * opening)


def _launch(x: Tensor, y: Tensor, pre: Tensor, dpre: Tensor | None) -> None:
    shared = x.shape[-1], pre.shape[-1] // 2, *addresses(x, y, pre, dpre)
    launch(_append(type_of(x.dtype), dpre is not None), shared, split_rows(y))


def output_shape(x: Tensor, pre: Tensor) -> tuple[int, ...]:
    return *x.shape[:-1], x.shape[-1] + pre.shape[-1] // 2


def forward(x: Tensor, pre: Tensor) -> Tensor:
    runtime.expect(gates=(pre, (*x.shape[:-1], pre.shape[-1] // 2 * 2)))
    y = runtime.output(output_shape(x, pre), x.dtype)
    _launch(dense(x), y, dense(pre), None)
    return y


def backward(dy: Tensor, x: Tensor, pre: Tensor) -> tuple[Tensor, Tensor]:
    dx, dpre = runtime.output(x.shape, x.dtype), runtime.output(pre.shape, x.dtype)
    _launch(dx, dense(dy), dense(pre), dpre)
    return dx, dpre
