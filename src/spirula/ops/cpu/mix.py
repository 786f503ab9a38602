"""The end of a residual block in one pass: GELU, dropout, a product, a gate and the sum.

A tile of rows goes through all of it while in cache. Backward makes the tile's values again, which
costs less than keeping them in memory.
"""

from collections.abc import Iterator
from typing import NamedTuple, cast

from torch import Tensor

from spirula.ops.codegen import Index, Type, Value, integer, kernel, loop, minimum, pointer, type_of
from spirula.ops.codegen.activations import normal, sigmoid
from spirula.ops.cpu import runtime
from spirula.ops.cpu.linear import Matrix, emit_backward, multiply, product_cycles, vectors
from spirula.ops.cpu.runtime import addresses, dense
from spirula.ops.cpu.threads import launch, split, threads_for

_TILE = 120


class _Form(NamedTuple):
    dtype: Type
    gelu: bool
    glu: bool
    inner: bool  # whether there is such a mask
    outer: bool


class _Job:
    """The parameters that both kernels start with. `sharing` rows have one row of `outer`."""

    def __init__(self, form: _Form) -> None:
        self.form, dtype = form, form.dtype
        self.depth, self.width, self.sharing = integer("depth"), integer("width"), integer()
        self.outputs = self.width * (1 + form.glu)
        self.hidden, self.inner = (Matrix(pointer(dtype), self.depth) for _ in range(2))
        self.outer, self.x = (Matrix(pointer(dtype), self.width) for _ in range(2))
        self.weight, self.bias = pointer(dtype, "weight"), pointer(dtype, "bias")

    def tiles(self) -> Iterator[tuple[Value, Value]]:
        """It reads the last parameters: room for two narrow tiles and a wide one, and the rows."""
        space, start, stop = pointer(self.form.dtype, "space"), integer("start"), integer("stop")
        narrow, wide = _pitch(self.depth), _pitch(self.outputs)
        self.values, self.slopes = Matrix(space, narrow), Matrix(space + _TILE * narrow, narrow)
        self.both = Matrix(space + 2 * _TILE * narrow, wide)
        for first in loop(start, stop, _TILE):
            yield first, minimum(stop - first, _TILE)

    def activate(self, first: Value, count: Value, keeps_slopes: bool) -> Matrix:
        """The Linear's input."""
        form, hidden = self.form, self.hidden.at(first)
        if not (form.gelu or form.inner):
            return hidden
        for place in vectors(form.dtype, count, self.depth):
            x = hidden.load(*place)
            if form.gelu:
                share, density = normal(x)
                gain, slope = share, share + x * density
            if form.inner:
                mask = self.inner.at(first).load(*place)
                gain, slope = (gain * mask, slope * mask) if form.gelu else (mask, mask)
            self.values.store(*place, x * gain)
            if keeps_slopes:
                self.slopes.store(*place, slope)
        return self.values

    def project(self, values: Matrix, count: Value) -> None:
        weight, sizes = Matrix(self.weight, self.depth), (count, self.depth, self.outputs)
        multiply(values, weight.T, self.both, sizes, Matrix(self.bias, 0))

    def dropped(self, x: Value, first: Value, row: Value, column: Index, count: Index) -> Value:
        if not self.form.outer:
            return x
        return x * self.outer.load((first + row) // self.sharing, column, count)


def _pitch(size: Index) -> Index:
    return ((size + 15) // 16 | 1) * 16  # an odd number of lines, for the cache


@kernel
def _mix(form: _Form) -> None:
    job = _Job(form)
    y = Matrix(pointer(form.dtype, "y"), job.width)
    for first, count in job.tiles():
        job.project(job.activate(first, count, keeps_slopes=False), count)
        for place in vectors(form.dtype, count, job.width):
            change = job.dropped(job.both.load(*place), first, *place)
            if form.glu:
                change *= sigmoid(job.both.at(0, job.width).load(*place))
            y.at(first).store(*place, job.x.at(first).load(*place) + change)


@kernel
def _mix_backward(form: _Form) -> None:
    """The output's gradient takes the place of x."""
    job = _Job(form)
    dhidden, sums = Matrix(pointer(form.dtype, "dhidden"), job.depth), pointer(form.dtype, "sums")
    for first, count in job.tiles():
        values, dy = job.activate(first, count, keeps_slopes=True), job.x.at(first)
        if form.glu:
            job.project(values, count)
        if form.glu or form.outer:
            for place in vectors(form.dtype, count, job.width):
                gradient, gates = (
                    job.dropped(dy.load(*place), first, *place),
                    job.both.at(0, job.width),
                )
                if form.glu:
                    gate = sigmoid(gates.load(*place))
                    gradient *= gate
                    gates.store(*place, gradient * job.both.load(*place) * (1.0 - gate))
                job.both.store(*place, gradient)
            dy = job.both
        is_direct = values is not job.values
        sizes = count, job.depth, job.outputs
        emit_backward(
            dy, values, job.weight, dhidden.at(first) if is_direct else values, sums, sizes
        )
        if not is_direct:
            for place in vectors(form.dtype, count, job.depth):
                dhidden.at(first).store(*place, values.load(*place) * job.slopes.load(*place))


class _Call:
    def __init__(
        self, x: Tensor, hidden: Tensor, weight: Tensor, bias: Tensor, inner: Tensor | None,
        outer: Tensor | None, gelu: bool,
    ) -> None:  # fmt: skip
        (batch, time, width), depth = x.shape, weight.shape[1]
        outputs = width if len(weight) == width else 2 * width
        sharing = time if outer is not None and outer.shape[1] == 1 else 1
        runtime.expect(
            hidden=(hidden, (batch, time, depth)),
            weight=(weight, (outputs, depth)),
            bias=(bias, (outputs,)),
            inner=(inner, hidden.shape),
            outer=(outer, (batch, time // sharing, width)),
        )
        masks = inner is not None, outer is not None
        self.form = _Form(type_of(x.dtype), gelu, outputs > width, *masks)
        given = hidden, inner, outer, x, weight, bias
        self.tensors = [part if part is None else dense(part) for part in given]
        self.shared = depth, width, sharing, *addresses(*self.tensors)
        cycles = product_cycles(x.dtype, batch * time, depth, outputs) + hidden.numel()
        rows = split(batch * time, threads_for(cycles))
        size = _TILE * cast(int, 2 * _pitch(depth) + _pitch(outputs))
        self.space = runtime.output((len(rows), size), x.dtype)
        self.jobs = [(row.data_ptr(), *job) for row, job in zip(self.space, rows, strict=True)]


def forward(
    x: Tensor, hidden: Tensor, weight: Tensor, bias: Tensor, inner: Tensor | None,
    outer: Tensor | None, gelu: bool,
) -> Tensor:  # fmt: skip
    call, y = _Call(x, hidden, weight, bias, inner, outer, gelu), runtime.output(x.shape, x.dtype)
    launch(_mix(call.form), (*call.shared, y.data_ptr()), call.jobs)
    return y


def backward(
    dy: Tensor, x: Tensor, hidden: Tensor, weight: Tensor, bias: Tensor, inner: Tensor | None,
    outer: Tensor | None, gelu: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:  # fmt: skip
    call = _Call(dy, hidden, weight, bias, inner, outer, gelu)
    dhidden = runtime.output(hidden.shape, x.dtype)
    sums = runtime.Sums(call.jobs, x.dtype, weight.shape, bias.shape)
    launch(_mix_backward(call.form), (*call.shared, dhidden.data_ptr()), sums.jobs)
    dweight, dbias = sums.totals()
    return dy, dhidden, dweight, dbias
