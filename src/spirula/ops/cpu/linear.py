"""Matrix products of any size and strides, and the linear layer.

Kernels need a product that they can call without leaving compiled code. It also uses the full
vector width on every processor, where torch's BLAS uses half of it on AMD's.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from spirula.ops.codegen import (
    HOST,
    INT64,
    Index,
    Pointer,
    Type,
    Value,
    constant,
    integer,
    kernel,
    local,
    loop,
    minimum,
    otherwise,
    pointer,
    product_tile,
    tile_shape,
    tiles,
    transpose,
    type_of,
    variable,
    when,
    where,
)
from spirula.ops.cpu import runtime
from spirula.ops.cpu.runtime import dense
from spirula.ops.cpu.threads import launch, split, threads_for

_VECTORS = tile_shape(HOST.registers)[1]  # across a panel of b
# A panel of b fits the first-level cache, and a band of a the second.
_DEPTH = min(256, 2**15 // (_VECTORS * HOST.vector_bytes))
_BAND, _WHOLE_TILES = 288, 24
_FEW_ROWS = 48  # they do not earn back the copying of a panel


class Matrix(NamedTuple):
    """A matrix inside a kernel. Its strides count elements."""

    data: Pointer
    down: Index
    across: Index = 1

    @property
    def T(self) -> "Matrix":
        return Matrix(self.data, self.across, self.down)

    def at(self, row: Index, column: Index = 0) -> "Matrix":
        """The part from this element on."""
        return self._replace(data=self.data + (row * self.down + column * self.across))

    def load(self, row: Index, column: Index, count: Index) -> Value:
        """A vector of a contiguous row, of which `count` lanes are real."""
        return self.at(row, column).data.load(count=count)

    def store(self, row: Index, column: Index, count: Index, x: Value) -> None:
        self.at(row, column).data.store(0, x, count)


def vectors(dtype: Type, rows: Index, columns: Index) -> Iterator[tuple[Value, Index, Index]]:
    """The row, the column and the real lanes of each vector of a matrix."""
    for row in loop(rows):
        for column, count in tiles(columns, dtype.vector().lanes):
            yield row, column, count


def copy(source: Matrix, target: Matrix, rows: Index, columns: Index) -> None:
    for place in vectors(source.data.element, rows, columns):
        target.store(*place, source.load(*place))


def clear(target: Matrix, rows: Index, columns: Index) -> None:
    dtype = target.data.element
    for place in vectors(dtype, rows, columns):
        target.store(*place, constant(0, dtype.vector()))


def multiply(
    a: Matrix, b: Matrix, c: Matrix, sizes: tuple[Index, Index, Index], start: Matrix | None = None
) -> None:
    """Inside a kernel: c = start + a @ b, where `sizes` are (rows, depth, columns), all above 0.

    Rows of c and of `start` are contiguous, and so are b's rows or its columns. `start` may be c,
    and with a stride of zero it is one row for all.
    """
    first = (0, 0) if start is None else start[:2]
    product(c.data.element)(*a, *b, *c[:2], *first, *sizes)


@kernel
def product(dtype: Type) -> None:
    a = Matrix(pointer(dtype, "a"), integer(), integer())
    b = Matrix(pointer(dtype, "b"), integer(), across := integer())
    c, start = (Matrix(pointer(dtype, name), integer()) for name in ("c", "start"))
    rows, depth, columns = integer("rows"), integer("depth"), integer("columns")
    lanes = dtype.vector().lanes
    width = _VECTORS * lanes
    panel, zeros = local(dtype, _DEPTH * width), local(dtype, width)
    for at in range(0, width, lanes):
        zeros.store(at, constant(0, dtype.vector()))
    has_start = ~start.data.address.to(INT64).equals(0)

    for row in loop(0, rows, _BAND):
        for k in loop(0, depth, _DEPTH):
            for column in loop(0, columns, width):
                sizes = minimum(rows - row, _BAND), minimum(depth - k, _DEPTH)
                count = minimum(columns - column, width)
                vectors, part, out = (
                    (count + lanes - 1) // lanes,
                    b.at(k, column),
                    c.at(row, column),
                )
                in_place = across.equals(1) & (count % lanes).equals(0) & (rows <= _FEW_ROWS)
                with when(~in_place):
                    pack(dtype)(*part, panel, sizes[1], count)
                right = _either(in_place, part, Matrix(panel, vectors * lanes))
                given = _either(has_start, start.at(row, column), Matrix(zeros, 0))
                arguments = *a.at(row, k), *right[:2], *out[:2], *_either(k > 0, out, given)[:2]
                for size in range(1, _VECTORS + 1):
                    with when(vectors.equals(size)):
                        _apply_panel(dtype, size)(*arguments, *sizes, count)


def _either(condition: Value, a: Matrix, b: Matrix) -> Matrix:
    address = where(condition, a.data.address, b.data.address)
    return Matrix(Pointer(address, a.data.element), where(condition, a.down, b.down))


@kernel
def pack(dtype: Type) -> None:
    """Copy a part of b into rows of whole vectors."""
    b = Matrix(pointer(dtype, "b"), integer(), across := integer())
    panel = pointer(dtype, "panel")
    depth, columns, lanes = integer("depth"), integer("columns"), dtype.vector().lanes
    width = (columns + lanes - 1) // lanes * lanes
    with when(across.equals(1) | columns.equals(1)):
        for k in loop(depth):
            for column, count in tiles(columns, lanes):
                panel.store(k * width + column, b.data.load(k * b.down + column, count=count))
    with otherwise():
        for column in loop(0, columns, lanes):
            lines = [b.at(0, minimum(column + i, columns - 1)).data for i in range(lanes)]
            for top, count in tiles(depth, lanes):
                for i, line in enumerate(transpose([x.load(top, count=count) for x in lines])):
                    panel.store((top + i) * width + column, line)


@kernel
def _apply_panel(dtype: Type, vectors: int) -> None:
    a = Matrix(pointer(dtype, "a"), integer(), integer())
    b, c, start = (Matrix(pointer(dtype, name), integer()) for name in ("b", "c", "start"))
    rows, depth, columns = integer("rows"), integer("depth"), integer("columns")
    lanes, height = dtype.vector().lanes, tile_shape(vectors)[0]
    last = (vectors - 1) * lanes

    def finish(row: Value, sums: list[Value]) -> None:
        out, first = c.at(row).data, start.at(row).data
        for j, total in enumerate(sums[:-1]):
            out.store(j * lanes, total + first.load(j * lanes))
        with when(columns.equals(last + lanes)):  # a masked store is slow on some processors
            out.store(last, sums[-1] + first.load(last))
        with otherwise():
            out.store(last, sums[-1] + first.load(last, count=columns - last), columns - last)

    def tile(row: Value, height: int) -> None:
        lines = [a.at(minimum(row + i, rows - 1)).data for i in range(height)]
        sums = product_tile(
            [[constant(0, dtype.vector())] * vectors] * height,
            depth,
            lambda i, k: lines[i][k * a.across],
            lambda k, j: b.data.load(k * b.down + j * lanes),
        )
        for i in range(height):
            with when(row + i < rows):
                finish(row + i, sums[i])

    tall = (rows + height - 3) // height * height  # one or two last rows go faster alone
    for row in loop(0, tall, height):
        tile(row, height)
    for row in loop(tall, rows):
        tile(row, 1)


@kernel
def add_rows(dtype: Type) -> None:
    """Add every row of a matrix to `sums`."""
    x, sums = Matrix(pointer(dtype, "x"), integer()), pointer(dtype, "sums")
    rows, columns = integer("rows"), integer("columns")
    for first in loop(0, rows, 32):
        for column, count in tiles(columns, dtype.vector().lanes):
            total = variable(constant(0, dtype.vector()))
            for row in loop(first, minimum(first + 32, rows)):
                total += x.at(row, column).data.load(count=count)
            sums.store(column, sums.load(column, count=count) + total.get(), count)


def product_cycles(dtype: torch.dtype, *sizes: int) -> float:
    """About how long a product of (rows, depth, columns) takes."""
    rows, depth, columns = sizes
    return rows * (depth + 4) * (columns * dtype.itemsize / HOST.vector_bytes + 1) / 2


def multiply_in_parallel(
    dtype: torch.dtype,
    a: tuple[int, int, int],
    b: tuple[int, int, int],
    c: tuple[int, int],
    sizes: tuple[int, int, int],
    start: tuple[int, int] = (0, 0),
) -> None:
    """`multiply`, from Python and on torch's threads. A matrix is its address and its strides."""
    (rows, depth, columns), size = sizes, dtype.itemsize
    threads = threads_for(product_cycles(dtype, *sizes))
    if rows >= min(columns, 2 * _WHOLE_TILES * threads):
        parts = [(i, 0, stop - i, columns) for i, stop in split(rows, threads, 6)]
    else:
        parts = [(0, j, rows, stop - j) for j, stop in split(columns, threads, 16)]
    jobs = [
        (
            *(a[0] + i * a[1] * size, *a[1:], b[0] + j * b[2] * size, *b[1:]),
            *(c[0] + (i * c[1] + j) * size, c[1]),
            *(start[0] and start[0] + (i * start[1] + j) * size, start[1], height, depth, width),
        )
        for i, j, height, width in parts
    ]
    launch(product(type_of(dtype)), (), jobs)


def forward(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    outputs, inputs = weight.shape
    runtime.expect(input=(x, (*x.shape[:-1], inputs)), bias=(bias, (outputs,)))
    y = runtime.output((*x.shape[:-1], outputs), x.dtype)
    x, weight, bias = dense(x), dense(weight), dense(bias)
    multiply_in_parallel(
        x.dtype,
        (x.data_ptr(), inputs, 1),
        (weight.data_ptr(), 1, inputs),
        (y.data_ptr(), outputs),
        (x.numel() // inputs, inputs, outputs),
        (bias.data_ptr(), 0),
    )
    return y


def emit_backward(
    dy: Matrix, x: Matrix, weight: Pointer, dx: Matrix, sums: Pointer,
    sizes: tuple[Index, Index, Index], start: Matrix | None = None,
) -> None:  # fmt: skip
    """Inside a kernel: a linear layer's gradients, for (rows, inputs, outputs).

    dx = start + dy @ weight. The weight's gradient is added to `sums`, and the bias's after it.
    """
    rows, inputs, outputs = sizes
    dweight = Matrix(sums, inputs)
    multiply(dy.T, x, dweight, (outputs, rows, inputs), dweight)
    add_rows(weight.element)(*dy[:2], sums + outputs * inputs, rows, outputs)
    multiply(dy, Matrix(weight, inputs), dx, (rows, outputs, inputs), start)


@kernel
def _backward(dtype: Type) -> None:
    dy, x, weight, dx = (pointer(dtype, name) for name in ("dy", "x", "weight", "dx"))
    inputs, outputs = integer("inputs"), integer("outputs")
    start = Matrix(pointer(dtype, "start"), integer())
    sums, first, stop = pointer(dtype, "sums"), integer("first"), integer("stop")
    for row in loop(first, stop, 2 * _DEPTH):
        emit_backward(
            Matrix(dy, outputs).at(row),
            Matrix(x, inputs).at(row),
            weight,
            Matrix(dx, inputs).at(row),
            sums,
            (minimum(stop - row, 2 * _DEPTH), inputs, outputs),
            start.at(row),
        )


def backward(dy: Tensor, x: Tensor, weight: Tensor, bias: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    return backward_onto((0, 0), dy, x, weight)


def backward_onto(
    start: tuple[int, int], dy: Tensor, x: Tensor, weight: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """The input's gradient begins as `start`, which is an address and a stride, or two zeros."""
    (outputs, inputs), dtype = weight.shape, x.dtype
    dy, x, weight = dense(dy), dense(x), dense(weight)
    rows, dx = x.numel() // inputs, runtime.output(x.shape, dtype)
    threads = threads_for(2 * product_cycles(dtype, rows, inputs, outputs))
    if rows >= threads * min(inputs, outputs):  # then a gradient for each thread costs little
        sums = runtime.Sums(split(rows, threads), dtype, weight.shape, (outputs,))
        shared = dy.data_ptr(), x.data_ptr(), weight.data_ptr(), dx.data_ptr(), inputs, outputs
        launch(_backward(type_of(dtype)), (*shared, *start), sums.jobs)
        dweight, dbias = sums.totals()
        return dx, dweight, dbias
    dweight, gradient = runtime.output(weight.shape, dtype), dy.data_ptr()
    for left, right, out, sizes, first in (
        ((gradient, outputs, 1), weight, dx, (rows, outputs, inputs), start),
        ((gradient, 1, outputs), x, dweight, (outputs, rows, inputs), (0, 0)),
    ):
        multiply_in_parallel(
            dtype, left, (right.data_ptr(), inputs, 1), (out.data_ptr(), inputs), sizes, first
        )
    return dx, dweight, dy.view(rows, outputs).sum(0)
