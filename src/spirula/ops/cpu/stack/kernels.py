"""The kernels that take a span of a row through a fused stack while it is in cache.

A stack's stages are its entry, its blocks and its exit. A job is a range of rows, of time and of
stages. Batch norm needs the sums of every row between two stages, so it takes a launch for each.
"""

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import NamedTuple

from spirula.ops.codegen import (
    FLOAT64,
    INT64,
    UINT8,
    Index,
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
from spirula.ops.cpu.linear import Matrix, add_rows, emit_backward, multiply
from spirula.ops.cpu.stack.filters import Bank, filter_span, filter_span_backward
from spirula.ops.cpu.stack.memory import Call, Shape
from spirula.ops.cpu.stack.norm import add_input_gradient, add_moments
from spirula.ops.cpu.stack.steps import step_span, step_span_backward

_ENTRY, _EXIT = 0, 2  # in the table of weights


class _Span(NamedTuple):
    at: Value  # its first step, among all rows' steps
    size: Value
    goes_on: Value  # whether its filters have a state to start from
    starts_row: Value
    carried: Pointer  # its row's part of the carried states


class _Job(Call):
    """`carried` is null, or (batch, blocks, state). `bits` are the filters' possible precisions."""

    def __init__(self, shape: Shape, bits: frozenset[int], is_backward: bool) -> None:
        super().__init__(shape)
        self.bits, self.is_backward, self.pitch = bits, is_backward, self.layout.pitch
        self.x, self.y, self.dx, self.kept = (pointer(self.layout.dtype) for _ in range(4))
        self.lengths, self.carried = pointer(INT64, "lengths"), pointer(FLOAT64, "carried")
        self.index, self.group = integer("index"), integer("group")
        self.rows, self.steps, self.stages = ((integer(), integer()) for _ in range(3))
        self.is_carried, self.blocks = ~self.carried.address.to(INT64).equals(0), self.sizes.blocks

    def spans(self) -> Iterator[_Span]:
        for row in loop(*self.rows):
            length = self.lengths[row]
            start, stop = self.steps[0], minimum(self.steps[1], length)
            for done in loop(0, stop - start, self.sizes.span):
                size = minimum(self.sizes.span, stop - start - done)
                first = stop - done - size if self.is_backward else start + done
                goes_on = (
                    first + size < length if self.is_backward else (first > 0) | self.is_carried
                )
                carried = self.carried + row * self.blocks * self.shape.state_size
                yield _Span(row * self.sizes.time + first, size, goes_on, first.equals(0), carried)

    def has_stage(self, stage: Index) -> Value:
        return (self.stages[0] <= stage) & (self.stages[1] > stage)

    def block_range(self) -> tuple[Value, Value]:
        return maximum(self.stages[0] - 1, 0), minimum(self.stages[1] - 1, self.blocks)

    def in_group(self, block: Index) -> Value:
        """A block's index in a region that has every block for each group."""
        return self.group * self.blocks + block

    def planes(self, block: Index, at: Value) -> Pointer:
        return self.kept + (block * self.sizes.stride + at * self.pitch)

    def step_weights(self, block: Value) -> Pointer:
        return self.weights + self.shape.first_weight(block, "step")

    def outer(self, x: Pointer, size: Value, at: Value) -> Matrix:
        """Rows of the stack's input or output, whose end has this size."""
        return Matrix(x, where(size > 0, size, self.layout.width)).at(at)

    def filters(self, block: Value, span: _Span) -> Iterator[tuple[int, Callable[..., None]]]:
        """Each direction, and its kernel with the arguments that both passes start with.

        The second direction reads from the next step on, so it has one step less.
        """
        shape, memory = self.shape, self.forward
        state = self.own.region(self.own.at.states) + self.in_group(block) * shape.state_size
        if not self.is_backward:
            carried = span.carried + block * shape.state_size
            state = Pointer(where(self.is_carried, carried.address, state.address), FLOAT64)
        for direction, bits in itertools.product(range(shape.step.directions), sorted(self.bits)):
            b, a = (
                x + direction * self.layout.width
                for x in memory.coefficients(memory.at.lags, block)
            )
            travel = (
                span.goes_on.to(INT64),
                span.size - direction,
                -1 if direction != self.is_backward else 1,
            )
            bank = Bank(self.layout, shape.order, Type("float", bits), shape.normed)
            run = (filter_span_backward if self.is_backward else filter_span)(bank)
            with when(memory.region(memory.at.bits, UINT8)[block].equals(bits)):
                yield (
                    direction,
                    functools.partial(
                        run, b, a, shape.channels, memory.terms(block), state, *travel
                    ),
                )

    def at_rest(self, block: Value) -> tuple[Pointer, Pointer]:
        """The planes of one step of zeros through a block's step function, and its output."""
        planes = local(self.layout.dtype, (self.shape.planes + 1) * self.pitch)
        rest = planes + self.shape.planes * self.pitch
        if self.shape.step.rests:
            self.clear(planes, self.shape.planes + 1)
            step_span(self.shape.step)(self.step_weights(block), planes, self.pitch, rest, 1, rest)
        return planes, rest

    def copy(self, source: Matrix, target: Matrix, size: Index) -> None:
        for row in loop(size):
            for column, count in tiles(self.layout.width, self.layout.lanes):
                value = source.at(row).data.load(column, self.layout.lanes, count)
                target.at(row).data.store(column, value, count)

    def clear(self, x: Pointer, rows: Index) -> None:
        for at in loop(0, rows * self.pitch, self.layout.lanes):
            x.store(at, constant(0, self.layout.dtype.vector(self.layout.lanes)))


@kernel
def run_forward(shape: Shape, bits: frozenset[int]) -> None:
    job = _Job(shape, bits, is_backward=False)
    width, pitch, sizes = job.layout.width, job.pitch, job.sizes

    def take_moments(block: Index, x: Pointer, size: Value) -> None:
        if shape.measures:
            with when(job.blocks > block):
                add_moments(job.layout)(x, x, job.own.sums(job.in_group(block)), size)

    def through_end(
        end: int, x: Matrix, y: Matrix, size: Value, inputs: Index, outputs: Index
    ) -> None:
        with when(minimum(inputs, outputs) > 0):
            weight, bias = Matrix(job.weight(end), inputs), Matrix(job.weight(end + 1), 0)
            multiply(x, weight.T, y, (size, inputs, outputs), bias)
        with otherwise():
            job.copy(x, y, size)

    for span in job.spans():
        at, size = span.at, span.size
        with when(job.has_stage(0)):
            x, entered = job.outer(job.x, sizes.inputs, at), Matrix(job.planes(0, at), pitch)
            if pitch > width:
                job.clear(entered.data, size)
            through_end(_ENTRY, x, entered, size, sizes.inputs, width)
            take_moments(0, entered.data, size)
        for block in loop(*job.block_range()):
            planes, after = job.planes(block, at), job.planes(block + 1, at)
            for direction, run in job.filters(block, span):
                run(planes + direction * pitch, planes + (1 + direction) * sizes.plane)
            if shape.step.directions > 1:
                job.clear(planes + (2 * sizes.plane + (size - 1) * pitch), 1)
            rest = job.at_rest(block)[1]
            step_span(shape.step)(job.step_weights(block), planes, sizes.plane, after, size, rest)
            take_moments(block + 1, after, size)
        with when(job.has_stage(job.blocks + 1)):
            last, y = Matrix(job.planes(job.blocks, at), pitch), job.outer(job.y, sizes.outputs, at)
            through_end(_EXIT, last, y, size, width, sizes.outputs)


@kernel
def run_backward(shape: Shape, bits: frozenset[int]) -> None:
    """`y` is the output's gradient, and `carried` the states as they were before the call."""
    job = _Job(shape, bits, is_backward=True)
    (dtype, width), pitch, sizes, memory = job.layout, job.pitch, job.sizes, job.own
    running, normed = (
        memory.region(start, dtype) for start in (memory.at.running, memory.at.normed)
    )
    filtered = memory.region(memory.at.filtered, dtype) + job.index * sizes.span * pitch
    sums = local(INT64, 2 * len(shape.step.activations))

    def through_norm(block: Index, span: _Span) -> None:
        """It waits for the launch after its block's, as it needs the sums of every row."""
        if shape.normed:
            with when(job.blocks > block):
                given = job.planes(block, span.at), normed + span.at * pitch, memory.terms(block)
                add_input_gradient(job.layout)(*given, running + span.at * pitch, span.size)

    def through_end(end: int, dy: Matrix, x: Matrix, dx: Matrix, *lengths: Index) -> None:
        size, inputs, outputs = lengths
        with when(minimum(inputs, outputs) > 0):
            emit_backward(
                dy, x, job.weight(end), dx, job.gradient(end, job.group), (size, inputs, outputs)
            )
        with otherwise():
            job.copy(dy, dx, size)

    def through_step(block: Value, d: Pointer, span: _Span) -> None:
        for i in range(2 * len(shape.step.activations)):
            sums[i] = job.gradient(shape.first_weight(block, "step") + i, job.group).address.to(
                INT64
            )
        run = functools.partial(step_span_backward(shape.step), job.step_weights(block))
        if shape.step.rests:
            zeros, drest = job.at_rest(block)
            job.clear(drest, 1)
            add_rows(dtype)(d, pitch, drest, span.size, pitch)
            for j in loop(pitch):
                drest[j] = -drest[j]
            run(zeros, pitch, drest, filtered, sums, 1)
        run(job.planes(block, span.at), sizes.plane, d, filtered, sums, span.size)

    def through_filters(block: Value, dx: Pointer, span: _Span) -> None:
        planes, past = job.planes(block, span.at), span.carried + block * shape.state_size
        reached = where(span.starts_row & job.is_carried, past.address, 0)
        gradients = memory.coefficients(memory.at.dlags, job.in_group(block))
        for direction, run in job.filters(block, span):
            x, y = planes + direction * pitch, planes + (1 + direction) * sizes.plane
            db, da = (part + direction * width for part in gradients)
            run(x, y, filtered, dx + direction * pitch, db, da, reached)

    for span in job.spans():
        at, size, d = span.at, span.size, Matrix(running, pitch).at(span.at)
        with when(job.has_stage(job.blocks + 1)):
            last, dy = (
                Matrix(job.planes(job.blocks, at), pitch),
                job.outer(job.y, sizes.outputs, at),
            )
            if pitch > width:
                job.clear(d.data, size)
            through_end(_EXIT, dy, last, d, size, width, sizes.outputs)
        first, stop = job.block_range()
        for block in loop(stop - 1, first - 1, -1):
            through_norm(block + 1, span)
            through_step(block, d.data, span)
            if shape.normed:
                job.clear(dnormed := normed + at * pitch, size)
                through_filters(block, dnormed, span)
                given = dnormed, job.planes(block, at), memory.sums(job.in_group(block))
                add_moments(job.layout)(*given, size)
            else:
                through_filters(block, d.data, span)
        with when(job.has_stage(0)):
            through_norm(0, span)
            x, dx = (job.outer(part, sizes.inputs, at) for part in (job.x, job.dx))
            through_end(_ENTRY, d, x, dx, size, sizes.inputs, width)
