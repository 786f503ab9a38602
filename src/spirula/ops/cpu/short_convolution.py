"""A few causal taps for each channel, applied directly."""

from torch import Tensor

from spirula.ops.codegen import (
    INT64,
    Type,
    constant,
    integer,
    kernel,
    loop,
    minimum,
    pointer,
    tiles,
    type_of,
    variable,
    when,
)
from spirula.ops.cpu import runtime
from spirula.ops.cpu.linear import Matrix
from spirula.ops.cpu.runtime import addresses, dense
from spirula.ops.cpu.threads import launch, split_rows


@kernel
def _convolve(dtype: Type) -> None:
    width, lags, seen = integer("width"), integer("lags"), pointer(INT64, "seen")
    x, taps, bias, y = (Matrix(pointer(dtype, name), width) for name in ("x", "taps", "bias", "y"))
    for row in loop(integer("start"), integer("stop")):
        reach = minimum(lags, seen[row] + 1)
        for column, count in tiles(width, dtype.vector().lanes):
            total = variable(bias.load(0, column, count))
            for lag in loop(reach):
                total += x.load(row - lag, column, count) * taps.load(lag, column, count)
            y.store(row, column, count, total.get())


@kernel
def _convolve_backward(dtype: Type) -> None:
    """`sums` gets the gradients of the taps, and then the bias's."""
    width, lags, rows, seen = integer("width"), integer("lags"), integer("rows"), pointer(INT64)
    x, taps, dy, dx, sums = (Matrix(pointer(dtype), width) for _ in range(5))
    for row in loop(integer("start"), integer("stop")):
        for column, count in tiles(width, dtype.vector().lanes):
            value, total = x.load(row, column, count), variable(constant(0, dtype.vector()))
            for lag in loop(minimum(lags, rows - row)):
                with when(seen[row + lag] >= lag):
                    later = dy.load(row + lag, column, count)
                    total += later * taps.load(lag, column, count)
                    sums.store(lag, column, count, sums.load(lag, column, count) + later * value)
            dx.store(row, column, count, total.get())
            own = dy.load(row, column, count)
            sums.store(lags, column, count, sums.load(lags, column, count) + own)


def forward(x: Tensor, taps: Tensor, bias: Tensor, age: Tensor | None) -> Tensor:
    batch, time, width = x.shape
    runtime.expect(taps=(taps, (len(taps), width)), bias=(bias, (width,)), age=(age, (batch, time)))
    y = runtime.output(x.shape, x.dtype)
    tensors = runtime.steps_seen(age, batch, time), dense(x), dense(taps), dense(bias), y
    launch(_convolve(type_of(x.dtype)), (width, len(taps), *addresses(*tensors)), split_rows(x))
    return y


def backward(
    dy: Tensor, x: Tensor, taps: Tensor, bias: Tensor, age: Tensor | None
) -> tuple[Tensor, Tensor, Tensor]:
    (batch, time, width), dx = x.shape, runtime.output(x.shape, x.dtype)
    tensors = runtime.steps_seen(age, batch, time), dense(x), dense(taps), dense(dy), dx
    sums = runtime.Sums(split_rows(x), x.dtype, taps.shape, bias.shape)
    shared = width, len(taps), batch * time, *addresses(*tensors)
    launch(_convolve_backward(type_of(x.dtype)), shared, sums.jobs)
    dtaps, dbias = sums.totals()
    return dx, dtaps, dbias
