"""The kernels that take a span of a row through a fused stack while it is in cache.

A stack's stages are its entry, its blocks and its exit. A job is a range of rows, of time and of
stages. Batch norm needs the sums of every row between two stages, so it takes a launch for each.
"""

import functools
from collections.abc import Iterator
from typing import NamedTuple

from spirula.ops.codegen import (
    FLOAT64,
    INT64,
    Index,
    Kernel,
    Pointer,
    Type,
    Value,
    constant,
    integer,
    kernel,
    local,
    loop,
    maximum,
    minimum,
    otherwise,
    pointer,
    tiles,
    when,
    where,
)
from spirula.ops.cpu.batch_norm import TERMS, add_moments, apply_terms
from spirula.ops.cpu.linear import Matrix, add_rows, emit_backward, multiply
from spirula.ops.cpu.stack_filters import Bank, filter_span, filter_span_backward
from spirula.ops.cpu.stack_steps import Step, step_span, step_span_backward


class Shape(NamedTuple):
    """What a stack's kernels are built for. `precisions` are the types that its filters may use."""

    step: Step
    order: int
    normed: bool
    precisions: tuple[Type, ...]

    @property
    def planes(self) -> int:
        return self.step.first_plane(len(self.step.activations))

    @property
    def state_size(self) -> int:
        """The float64 values that hold one block's state."""
        return 2 * self.order * self.step.layout.pitch

    def sums_size(self) -> int:
        """The values in the gradients of one block's step function."""
        width = self.step.layout.width
        return sum(layer.inputs * width * (width + 1) for layer in self.step.layers)


class _Job:
    """The parameters that both kernels start with. `weights` is a table of addresses: two for the
    entry, two for the exit, and then those of the step functions. An end of size 0 only copies.
    """

    def __init__(self, shape: Shape) -> None:
        self.shape, self.layout = shape, shape.step.layout
        dtype, self.pitch = self.layout.dtype, self.layout.pitch
        self.x, self.lengths = pointer(dtype, "x"), pointer(INT64, "lengths")
        self.time, self.span, self.blocks = integer("time"), integer("span"), integer("blocks")
        self.inputs, self.outputs = integer("inputs"), integer("outputs")
        self.weights, self.precisions = pointer(INT64, "weights"), pointer(INT64, "precisions")
        self.b, self.a, self.terms = pointer(FLOAT64), pointer(FLOAT64), pointer(dtype, "terms")
        self.kept, self.plane, self.stride = pointer(dtype, "kept"), integer(), integer()
        self.past, self.is_carried = pointer(FLOAT64, "past"), integer("is_carried")
        self.y = pointer(dtype, "y")
        self.channels = self.blocks * (shape.step.directions * self.layout.width)

    def read_job(self) -> None:
        self.states, self.moments = pointer(FLOAT64, "states"), pointer(FLOAT64, "moments")
        self.rows, self.steps, self.stages = ((integer(), integer()) for _ in range(3))

    def spans(self, backward: bool) -> Iterator[tuple[Value, Value, Value]]:
        """The first step of each span among all rows' steps, its size, and whether it goes on."""
        for row in loop(*self.rows):
            length = self.lengths[row]
            start, stop = self.steps[0], minimum(self.steps[1], length)
            for done in loop(0, stop - start, self.span):
                size = minimum(self.span, stop - start - done)
                first = stop - done - size if backward else start + done
                goes_on = first + size < length if backward else first + self.is_carried > 0
                self.row_state = row * self.is_carried * self.blocks * self.shape.state_size
                self.starts_row = first.equals(0)
                yield row * self.time + first, size, goes_on.to(INT64)

    def has_stage(self, stage: Index) -> Value:
        return (self.stages[0] <= stage) & (self.stages[1] > stage)

    def block_range(self) -> tuple[Value, Value]:
        return maximum(self.stages[0] - 1, 0), minimum(self.stages[1] - 1, self.blocks)

    def planes(self, block: Index, at: Value) -> Pointer:
        return self.kept + (block * self.stride + at * self.pitch)

    def step_weights(self, block: Value) -> Pointer:
        return self.weights + (4 + block * 2 * len(self.shape.step.activations))

    def end(self, side: int, part: int) -> Pointer:
        return self.weights.pointer_at(2 * side + part, self.layout.dtype)

    def outer(self, x: Pointer, size: Value, at: Value) -> Matrix:
        """Rows of the stack's input or output, whose end has this size."""
        return Matrix(x, size + size.equals(0).to(INT64) * self.layout.width).at(at)

    def filters(
        self, block: Value, size: Value, goes_on: Value, backward: bool
    ) -> Iterator[tuple[int, Value, Kernel, tuple[Value | int | Pointer, ...]]]:
        """Each direction, its first channel, its kernel, and the arguments that it starts with.

        The second direction reads from the next step on, so it has one step less.
        """
        shape, build = self.shape, filter_span_backward if backward else filter_span
        states = self.states if backward else self.states + self.row_state
        for direction in range(shape.step.directions):
            channel = (block * shape.step.directions + direction) * self.layout.width
            arguments = (
                *(self.b + channel, self.a + channel, self.channels),
                *(
                    self.terms + block * (TERMS * self.pitch),
                    states + block * shape.state_size,
                ),
                *(goes_on, size - direction, -1 if direction != backward else 1),
            )
            for exact in shape.precisions:
                with when(self.precisions[block].equals(exact.bits)):
                    bank = Bank(self.layout, shape.order, exact, shape.normed)
                    yield direction, channel, build(bank), arguments

    def at_rest(self, block: Value) -> tuple[Pointer, Pointer]:
        """The planes of one step of zeros through a block's step function, and its output."""
        planes = local(self.layout.dtype, (self.shape.planes + 1) * self.pitch)
        rest = planes + self.shape.planes * self.pitch
        if self.shape.step.rests:
            self.clear(planes, self.shape.planes + 1)
            step_span(self.shape.step)(self.step_weights(block), planes, self.pitch, rest, 1, rest)
        return planes, rest

    def copy(self, source: Matrix, target: Matrix, size: Value) -> None:
        for row in loop(size):
            for column, count in tiles(self.layout.width, self.layout.lanes):
                value = source.at(row).data.load(column, self.layout.lanes, count)
                target.at(row).data.store(column, value, count)

    def clear(self, x: Pointer, rows: Index) -> None:
        for at in loop(0, rows * self.pitch, self.layout.lanes):
            x.store(at, constant(0, self.layout.dtype.vector(self.layout.lanes)))


@kernel
def run_forward(shape: Shape) -> None:
    job, dtype, width = _Job(shape), shape.step.layout.dtype, shape.step.layout.width
    job.read_job()
    pitch = job.pitch

    def take_moments(block: Index, x: Pointer, size: Value) -> None:
        if shape.normed:
            with when(job.blocks > block):
                add_moments(dtype)(x, x, job.moments + block * 2 * pitch, size, pitch)

    for at, size, goes_on in job.spans(backward=False):
        with when(job.has_stage(0)):
            x, entered = job.outer(job.x, job.inputs, at), Matrix(job.planes(0, at), pitch)
            if pitch > width:
                job.clear(entered.data, size)
            with when(job.inputs > 0):
                weight, bias = Matrix(job.end(0, 0), job.inputs), Matrix(job.end(0, 1), 0)
                multiply(x, weight.T, entered, (size, job.inputs, width), bias)
            with otherwise():
                job.copy(x, entered, size)
            take_moments(0, entered.data, size)
        for block in loop(*job.block_range()):
            planes, after = job.planes(block, at), job.planes(block + 1, at)
            for direction, _, run, arguments in job.filters(block, size, goes_on, backward=False):
                run(*arguments, planes + direction * pitch, planes + (1 + direction) * job.plane)
            if shape.step.directions > 1:
                job.clear(planes + (2 * job.plane + (size - 1) * pitch), 1)
            rest = job.at_rest(block)[1]
            step_span(shape.step)(job.step_weights(block), planes, job.plane, after, size, rest)
            take_moments(block + 1, after, size)
        with when(job.has_stage(job.blocks + 1)):
            last, y = Matrix(job.planes(job.blocks, at), pitch), job.outer(job.y, job.outputs, at)
            with when(job.outputs > 0):
                weight, bias = Matrix(job.end(1, 0), width), Matrix(job.end(1, 1), 0)
                multiply(last, weight.T, y, (size, width, job.outputs), bias)
            with otherwise():
                job.copy(last, y, size)


@kernel
def run_backward(shape: Shape) -> None:
    """`y` is the output's gradient. `running` is that of a stage's output, and `normed` that of a
    norm's output, which the next launch turns into its input's, by the terms in `slopes`.

    `sums` holds the gradients of each step function, of the entry and of the exit, in that order.
    """
    job, dtype, width = _Job(shape), shape.step.layout.dtype, shape.step.layout.width
    dx, running, normed, slopes = (pointer(dtype, name) for name in ("dx", "d", "dn", "slopes"))
    filtered, sums, db = pointer(dtype, "dh"), pointer(dtype, "sums"), pointer(FLOAT64, "db")
    job.read_job()
    pitch, da = job.pitch, db + (shape.order + 1) * job.channels
    entry_sums = sums + job.blocks * shape.sums_size()
    table = local(INT64, 2 * len(shape.step.activations))

    def finish_norm(block: Index, at: Value, size: Value) -> None:
        if shape.normed:
            with when(job.blocks > block):
                given = job.planes(block, at), normed + at * pitch, slopes + block * TERMS * pitch
                apply_terms(dtype, True, True)(*given, running + at * pitch, size, pitch)

    for at, size, goes_on in job.spans(backward=True):
        d = Matrix(running, pitch).at(at)
        with when(job.has_stage(job.blocks + 1)):
            last, dy = Matrix(job.planes(job.blocks, at), pitch), job.outer(job.y, job.outputs, at)
            if pitch > width:
                job.clear(d.data, size)
            with when(job.outputs > 0):
                exit_sums = entry_sums + width * (job.inputs + 1)
                emit_backward(dy, last, job.end(1, 0), d, exit_sums, (size, width, job.outputs))
            with otherwise():
                job.copy(dy, d, size)
        first, stop = job.block_range()
        for block in loop(stop - 1, first - 1, -1):
            finish_norm(block + 1, at, size)
            planes, place = job.planes(block, at), sums + block * shape.sums_size()
            for i, layer in enumerate(shape.step.layers):
                for side, count in enumerate((layer.inputs * width * width, layer.inputs * width)):
                    table[2 * i + side] = place.address.to(INT64)
                    place += count
            step_back = functools.partial(step_span_backward(shape.step), job.step_weights(block))
            if shape.step.rests:
                zeros, drest = job.at_rest(block)
                job.clear(drest, 1)
                add_rows(dtype)(*d[:2], drest, size, pitch)
                for j in loop(pitch):
                    drest[j] = -drest[j]
                step_back(zeros, pitch, drest, filtered, table, 1)
            step_back(planes, job.plane, d.data, filtered, table, size)
            past = (job.past + (job.row_state + block * shape.state_size)).address
            past = where(job.starts_row & (job.is_carried > 0), past, 0)
            target = normed + at * pitch if shape.normed else d.data
            if shape.normed:
                job.clear(target, size)
            for direction, j, run, arguments in job.filters(block, size, goes_on, backward=True):
                x, y = planes + direction * pitch, planes + (1 + direction) * job.plane
                run(*arguments, x, y, filtered, target + direction * pitch, db + j, da + j, past)
            if shape.normed:
                add_moments(dtype)(target, planes, job.moments + block * 2 * pitch, size, pitch)
        with when(job.has_stage(0)):
            finish_norm(0, at, size)
            x, out = (job.outer(part, job.inputs, at) for part in (job.x, dx))
            with when(job.inputs > 0):
                emit_backward(d, x, job.end(0, 0), out, entry_sums, (size, job.inputs, width))
            with otherwise():
                job.copy(d, out, size)
