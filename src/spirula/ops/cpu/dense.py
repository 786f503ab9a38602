"""A stack of dense blocks in one buffer, with one product for each layer.

A job takes a few whole sequences through every layer while they are in cache. If there are too few
to share, jobs split them, and wait for each other wherever a step needs another's result. So a
stage is the second half of one layer and the first half of the next.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from torch import Tensor

from spirula.ops.codegen import (
    INT64,
    Kernel,
    Pointer,
    Type,
    Value,
    integer,
    kernel,
    loop,
    minimum,
    pointer,
    tiles,
    type_of,
    when,
    where,
)
from spirula.ops.codegen.activations import sigmoid, tanh
from spirula.ops.cpu import runtime
from spirula.ops.cpu.linear import Matrix, add_rows, copy, multiply, product_cycles, vectors
from spirula.ops.cpu.runtime import addresses, dense
from spirula.ops.cpu.threads import launch, split, threads_for

_GROUP, _FEWEST_ROWS = 384, 48  # steps that go through the layers together, and for a thread
_SKEW = 16  # it keeps a column's elements out of each other's cache sets


class _Layer(NamedTuple):
    number: Value
    width: Value  # of its input
    dilation: Value
    offset: Value  # of its weights
    z: Matrix  # its products: the past tap's, and then the present one's
    gates: Matrix


class _Job:
    """The parameters that both kernels start with."""

    def __init__(self, dtype: Type) -> None:
        self.dtype, self.channels, self.filters = dtype, integer("channels"), integer("filters")
        self.layers, self.dilation, self.rows = integer("layers"), integer(), integer("rows")
        self.group, self.room = integer("group"), integer("room")
        self.width = self.channels + self.layers * self.filters
        self.x, self.y = Matrix(pointer(dtype), self.channels), Matrix(pointer(dtype), self.width)
        self.weights, self.biases, self.gates = (pointer(dtype) for _ in range(3))
        self.seen = pointer(INT64, "seen")

    def groups(self) -> Iterator[tuple[Value, Value]]:
        """It reads the last parameters: room for two layers' products, the rows and the stages."""
        self.space, self.start, stop = pointer(self.dtype, "space"), integer("start"), integer()
        self.stages = integer("first_stage"), integer("stop_stage")
        for first in loop(self.start, stop, self.group):
            yield first, minimum(stop - first, self.group)

    def layer(self, index: Value, first: Value) -> _Layer:
        inputs = index * self.channels + index * (index - 1) // 2 * self.filters
        pitch = 4 * self.filters + _SKEW
        return _Layer(
            index,
            self.channels + index * self.filters,
            # No row is this long, and a larger shift would wrap.
            minimum(self.dilation << minimum(index, 31), 1 << 31),
            4 * self.filters * inputs,
            Matrix(self.space + (index & 1) * self.room * pitch, pitch),
            Matrix(self.gates, self.filters).at(index * self.rows + first),
        )


def _masked(is_real: Value, x: Matrix, row: Value, other: Value) -> Callable[..., Value]:
    """Reads a row, or zeros if it is not real. `other` is a row that is safe to touch."""
    line = x.at(where(is_real, row, other))
    return lambda column, count: where(is_real, line.load(0, column, count), 0.0)


@kernel
def _forward(dtype: Type) -> None:
    job = _Job(dtype)
    filters = job.filters
    for first, count in job.groups():
        y = job.y.at(first)
        for stage in loop(*job.stages):
            with when(stage.equals(0)):
                copy(job.x.at(first), y, count, job.channels)
            with when(stage > 0):
                layer = job.layer(stage - 1, first)
                bias = Matrix(job.biases + layer.number * 2 * filters, 0)
                for row in loop(count):
                    is_real = job.seen[first + row] >= layer.dilation
                    past = _masked(is_real, layer.z, row - layer.dilation, row)
                    for column, lanes in tiles(filters, dtype.vector().lanes):
                        value, gate = (
                            layer.z.load(row, 2 * filters + j, lanes)
                            + bias.load(0, j, lanes)
                            + past(j, lanes)
                            for j in (column, filters + column)
                        )
                        opening = sigmoid(gate)
                        y.store(row, layer.width + column, lanes, tanh(value) * opening)
                        layer.gates.store(row, column, lanes, opening)
            with when(stage < job.layers):
                layer = job.layer(stage, first)
                weight = Matrix(job.weights + layer.offset, layer.width)
                multiply(y, weight.T, layer.z, (count, layer.width, 4 * filters))


@kernel
def _backward(dtype: Type) -> None:
    """`x` gets the input's gradient. A job's first group writes `dweights`, and the others add."""
    job = _Job(dtype)
    filters, dy = job.filters, Matrix(pointer(dtype, "dy"), job.width)
    dbiases, dweights = pointer(dtype, "dbiases"), pointer(dtype, "dweights")
    running = Matrix(pointer(dtype, "running"), job.width)
    for first, count in job.groups():
        y = job.y.at(first)
        for stage in loop(*job.stages):
            with when(stage.equals(0)):
                copy(dy.at(first), running, count, job.width)
            with when(stage > 0):
                layer = job.layer(job.layers - stage, first)
                for row in loop(count):
                    later = minimum(first + row + layer.dilation, job.rows)
                    is_real = (later < job.rows) & (job.seen[later % job.rows] >= layer.dilation)
                    present = _masked(is_real, layer.z.at(0, 2 * filters), later - first, row)
                    for column, lanes in tiles(2 * filters, dtype.vector().lanes):
                        layer.z.store(row, column, lanes, present(column, lanes))
                weight, dweight = (
                    Matrix(part + layer.offset, layer.width) for part in (job.weights, dweights)
                )
                so_far = Pointer(where(first > job.start, dweight.data.address, 0), dtype)
                sizes = 4 * filters, count, layer.width
                multiply(layer.z.T, y, dweight, sizes, Matrix(so_far, layer.width))
                multiply(layer.z, weight, running, (count, 4 * filters, layer.width), running)
            with when(stage < job.layers):
                layer = job.layer(job.layers - stage - 1, first)
                dz = layer.z.at(0, 2 * filters)
                for place in vectors(dtype, count, filters):
                    gradient, output = (
                        part.at(0, layer.width).load(*place) for part in (running, y)
                    )
                    opening = layer.gates.load(*place)
                    dz.store(*place, gradient * (opening - output * (output / opening)))
                    dz.at(0, filters).store(*place, gradient * (output - output * opening))
                add_rows(dtype)(*dz[:2], dbiases + layer.number * 2 * filters, count, 2 * filters)
            with when(stage.equals(job.layers)):
                copy(running, job.x.at(first), count, job.channels)


class _Call:
    def __init__(self, x: Tensor, weights: Tensor, biases: Tensor, dilation: int) -> None:
        (batch, time, channels), self.layers, filters = x.shape, len(biases), biases.shape[1] // 2
        rows = batch * time
        cycles = product_cycles(x.dtype, rows, len(weights) // (4 * filters), 4 * filters)
        threads = min(threads_for(cycles), -(-rows // _FEWEST_ROWS))
        self.is_split = batch % threads > 0 and batch < 8 * threads
        self.rows = split(rows, threads, 1 if self.is_split else time)
        if self.is_split:
            group = self.room = rows
            self.origins = [start for start, _ in self.rows]
        else:
            longest = max(stop - start for start, stop in self.rows) // time
            group = time * -(-longest // -(-longest * time // max(time, _GROUP)))
            self.room = group * len(self.rows)
            self.origins = list(range(0, self.room, group))
        self.sizes = channels, filters, self.layers, min(dilation, time), rows, group, self.room
        self.space = runtime.output((2 * self.room, 4 * filters + _SKEW), x.dtype)

    def own_rows(self, room: Tensor) -> list[int]:
        """Where each job's part of some room starts."""
        return [room.data_ptr() + at * room.stride(0) * room.itemsize for at in self.origins]

    def launch(self, work: Kernel, tensors: list[Tensor], own: list[tuple[int, ...]]) -> None:
        stages = split(self.layers + 1, self.layers + 1 if self.is_split else 1)
        jobs = list(zip(own, self.own_rows(self.space), self.rows, strict=True))
        for part in stages:
            launch(
                work,
                (*self.sizes, *addresses(*tensors)),
                [(*extra, space, *rows, *part) for extra, space, rows in jobs],
            )


def forward(
    x: Tensor, weights: Tensor, biases: Tensor, dilation: int, age: Tensor | None
) -> tuple[Tensor, Tensor]:
    (batch, time, channels), layers, filters = x.shape, len(biases), biases.shape[1] // 2
    size = sum(4 * filters * (channels + layer * filters) for layer in range(layers))
    runtime.expect(
        weights=(weights, (size,)),
        biases=(biases, (layers, 2 * filters)),
        age=(age, (batch, time)),
    )
    y = runtime.output((batch, time, channels + layers * filters), x.dtype)
    gates = runtime.output((layers, batch * time, filters), x.dtype)
    call, seen = _Call(x, weights, biases, dilation), runtime.steps_seen(age, batch, time)
    tensors = [dense(x), y, dense(weights), dense(biases), gates, seen]
    call.launch(_forward(type_of(x.dtype)), tensors, [()] * len(call.rows))
    return y, gates


def backward(
    dy: Tensor, y: Tensor, gates: Tensor, x: Tensor, weights: Tensor, biases: Tensor,
    dilation: int, age: Tensor | None,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    call, dx = _Call(x, weights, biases, dilation), runtime.output(x.shape, x.dtype)
    running = runtime.output((call.room, y.shape[2]), x.dtype)
    dweights, *others = shares = [runtime.output(weights.shape, x.dtype) for _ in call.rows]
    pairs = list(zip(addresses(*shares), call.own_rows(running), strict=True))
    dbiases, seen = (
        runtime.Sums(pairs, x.dtype, biases.shape),
        runtime.steps_seen(age, *x.shape[:2]),
    )
    tensors = [dx, dense(y), dense(weights), biases, dense(gates), seen, dense(dy)]
    call.launch(_backward(type_of(x.dtype)), tensors, dbiases.jobs)
    for share in others:
        dweights += share
    return dx, dweights, dbiases.totals()[0]


def outputs_like(x: Tensor, _: Tensor, biases: Tensor, *__: object) -> tuple[Tensor, Tensor]:
    (batch, time, channels), layers, filters = x.shape, biases.shape[0], biases.shape[1] // 2
    y = x.new_empty(batch, time, channels + layers * filters)
    return y, x.new_empty(layers, batch * time, filters)
