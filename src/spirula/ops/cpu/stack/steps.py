"""A fused stack's step function: small products whose activations stay in registers.

A block keeps its values in planes of (rows, pitch): its input, each direction's filtered input,
and then whatever its activations need for their gradients.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from spirula.ops.codegen import (
    HOST,
    INT64,
    Index,
    Pointer,
    Value,
    activations,
    constant,
    integer,
    kernel,
    local,
    loop,
    minimum,
    pointer,
    product_tile,
    tile_shape,
    tiles,
    variable,
)
from spirula.ops.cpu.linear import pack
from spirula.ops.cpu.stack.layout import Layout

Values = Sequence[Value]


class Activation(NamedTuple):
    """`forward` gives the output and then the rest that is kept. `backward` takes what is kept."""

    inputs: int  # for each output
    kept: int
    forward: Callable[[Values], Values]
    backward: Callable[[Value, Values], Values]


def _glu(halves: Values) -> Values:
    gate = activations.sigmoid(halves[1])
    return halves[0] * gate, gate


ACTIVATIONS = {
    "glu": Activation(2, 2, _glu, lambda dy, kept: (dy * kept[1], dy * kept[0] * (1.0 - kept[1]))),
    "tanh": Activation(
        1, 1, lambda x: [activations.tanh(x[0])], lambda dy, y: [dy * (1.0 - y[0] * y[0])]
    ),
    "none": Activation(1, 0, lambda x: x, lambda dy, _: [dy]),  # only for the last Linear
}


class Step(NamedTuple):
    layout: Layout
    activations: tuple[str, ...]
    gelu: bool
    rests: bool
    directions: int

    @property
    def layers(self) -> list[Activation]:
        return [ACTIVATIONS[name] for name in self.activations]

    @property
    def tile(self) -> int:
        """The rows that go through every layer together."""
        return 96 if self.layout.pitch <= 32 else 48

    def first_plane(self, layer: int) -> int:
        """Where a layer's kept values start. Past the last layer, it is the number of planes."""
        return 1 + self.directions + sum(other.kept for other in self.layers[:layer])


class _Panel:
    """A square part of a weight, or its transpose, copied into rows of whole vectors."""

    def __init__(self, layout: Layout, weight: Pointer, transposed: bool) -> None:
        width, lanes = layout.width, layout.dtype.vector().lanes
        self.layout, self.pitch = layout, -(-width // lanes) * lanes
        self.data = local(layout.dtype, self.pitch**2)
        pack(layout.dtype)(
            weight, *((1, width) if transposed else (width, 1)), self.data, width, width
        )

    def load(self, row: Index, column: Index) -> Value:
        return self.data.load(row * self.pitch + column, self.layout.lanes)


def _tiles(
    layout: Layout, rows: Index, parts: int = 1
) -> Iterator[tuple[list[Index], list[Index]]]:
    """The rows and the columns of each tile of a product, with `parts` sums for each element."""
    vectors, most = layout.pitch // layout.lanes, tile_shape(HOST.registers)[1] // parts
    across = max(size for size in range(1, most + 1) if vectors % size == 0)
    height = tile_shape(across * parts)[0]
    for column in loop(0, layout.pitch, across * layout.lanes):
        columns: list[Index] = [column + j * layout.lanes for j in range(across)]
        for row, count in tiles(rows, height):
            if isinstance(count, int):
                yield [row + i for i in range(count)], columns
            else:
                for single in loop(row, rows):
                    yield [single], columns


def _vectors(layout: Layout, rows: Value) -> Iterator[Value]:
    return loop(0, rows * layout.pitch, layout.lanes)


def _filtered(step: Step, planes: Pointer, plane: Value, at: Value) -> Value:
    first, *rest = (
        planes.load(plane * (1 + i) + at, step.layout.lanes) for i in range(step.directions)
    )
    return first + rest[0] if rest else first


def _layer_forward(
    layout: Layout, x: Pointer, panels: list[_Panel], bias: Pointer, count: Value
) -> Iterator[tuple[Index, Index, Values]]:
    """The row and the column of each vector of outputs, and its activation's inputs."""
    parts, width, lanes = len(panels), layout.width, layout.lanes
    for rows, columns in _tiles(layout, count, parts):
        lines = [x + row * layout.pitch for row in rows]
        start = [
            bias.load(p * width + j, lanes, layout.real(j)) for j in columns for p in range(parts)
        ]
        sums = product_tile(
            [start] * len(rows),
            width,
            lambda i, k: lines[i][k],  # noqa: B023
            lambda k, j: panels[j % parts].load(k, columns[j // parts]),  # noqa: B023
            unroll=2,
        )
        for row, line in zip(rows, sums, strict=True):
            for j, column in enumerate(columns):
                yield row, column, line[j * parts : (j + 1) * parts]


def _panels(step: Step, weights: Pointer, transposed: bool) -> list[list[_Panel]]:
    layout = step.layout
    return [
        [
            _Panel(
                layout, weights.pointer_at(2 * i, layout.dtype) + p * layout.width**2, transposed
            )
            for p in range(layer.inputs)
        ]
        for i, layer in enumerate(step.layers)
    ]


@kernel
def step_span(step: Step) -> None:
    """y = x + step(filtered x) - rest. `weights` is a table of each Linear's two addresses."""
    layout, lanes = step.layout, step.layout.lanes
    weights, span, plane = pointer(INT64, "weights"), pointer(layout.dtype), integer("plane")
    output, steps = pointer(layout.dtype, "y"), integer("steps")
    rest = pointer(layout.dtype, "rest")
    panels = _panels(step, weights, transposed=True)
    for first in loop(0, steps, step.tile):
        count = minimum(steps - first, step.tile)
        planes, y = span + first * layout.pitch, output + first * layout.pitch
        x = planes + plane
        if step.gelu or step.directions > 1:
            x = local(layout.dtype, step.tile * layout.pitch)
            for at in _vectors(layout, count):
                value = _filtered(step, planes, plane, at)
                x.store(at, activations.gelu(value) if step.gelu else value)
        for i, layer in enumerate(step.layers):
            kept = planes + step.first_plane(i) * plane
            bias = weights.pointer_at(2 * i + 1, layout.dtype)
            for row, column, sums in _layer_forward(layout, x, panels[i], bias, count):
                place, values = row * layout.pitch + column, layer.forward(sums)
                for slot in range(layer.kept):
                    kept.store(slot * plane + place, values[slot])
                if i == len(step.layers) - 1:
                    change = values[0] - rest.load(column, lanes) if step.rests else values[0]
                    y.store(place, planes.load(place, lanes) + change)
            x = kept


def _activation_backward(
    step: Step, layer: Activation, dy: Pointer, kept: Pointer, plane: Value, dbias: Pointer,
    count: Value,
) -> list[Pointer]:  # fmt: skip
    """The gradients of the activation's inputs. Their sums are added to `dbias`."""
    layout, lanes = step.layout, step.layout.lanes
    parts = [local(layout.dtype, step.tile * layout.pitch) for _ in range(layer.inputs)]
    for column in loop(0, layout.pitch, lanes):
        totals = [variable(constant(0, layout.dtype.vector(lanes))) for _ in parts]
        for at in loop(column, count * layout.pitch, layout.pitch):
            values = [kept.load(slot * plane + at, lanes) for slot in range(layer.kept)]
            gradients = layer.backward(dy.load(at, lanes), values)
            for part, total, gradient in zip(parts, totals, gradients, strict=True):
                part.store(at, gradient)
                total += gradient
        for p, total in enumerate(totals):
            _add(layout, dbias + p * layout.width, column, total.get())
    return parts


def _add(layout: Layout, row: Pointer, column: Index, x: Value) -> None:
    real = layout.real(column)
    row.store(column, row.load(column, layout.lanes, real) + x, real)


def _weight_gradient(
    layout: Layout, dy: Pointer, x: Pointer, dweight: Pointer, count: Value
) -> None:
    zero = constant(0, layout.dtype.vector(layout.lanes))
    for rows, columns in _tiles(layout, layout.width):
        sums = product_tile(
            [[zero] * len(columns)] * len(rows),
            count,
            lambda i, t: dy[t * layout.pitch + rows[i]],  # noqa: B023
            lambda t, j: x.load(t * layout.pitch + columns[j], layout.lanes),  # noqa: B023
        )
        for row, line in zip(rows, sums, strict=True):
            for column, total in zip(columns, line, strict=True):
                _add(layout, dweight + row * layout.width, column, total)


def _input_gradient(
    layout: Layout, parts: list[Pointer], panels: list[_Panel], count: Value
) -> Iterator[tuple[Index, Value]]:
    zero = constant(0, layout.dtype.vector(layout.lanes))
    for rows, columns in _tiles(layout, count):
        sums = [[zero] * len(columns)] * len(rows)
        for part, panel in zip(parts, panels, strict=True):
            lines = [part + row * layout.pitch for row in rows]
            sums = product_tile(
                sums,
                layout.width,
                lambda i, k: lines[i][k],  # noqa: B023
                lambda k, j: panel.load(k, columns[j]),  # noqa: B023
                unroll=2,
            )
        for row, line in zip(rows, sums, strict=True):
            for column, total in zip(columns, line, strict=True):
                yield row * layout.pitch + column, total


@kernel
def step_span_backward(step: Step) -> None:
    """It writes the filtered input's gradient, and adds to the gradients that `sums` points to."""
    layout, dtype, lanes = step.layout, step.layout.dtype, step.layout.lanes
    weights, span, plane = pointer(INT64, "weights"), pointer(dtype), integer("plane")
    incoming, outgoing, sums = pointer(dtype, "dy"), pointer(dtype, "dx"), pointer(INT64, "sums")
    steps, panels = integer("steps"), _panels(step, weights, transposed=False)
    activated, slopes = (local(dtype, step.tile * layout.pitch) for _ in range(2))
    for first in loop(0, steps, step.tile):
        count, offset = minimum(steps - first, step.tile), first * layout.pitch
        planes, dy, dx = span + offset, incoming + offset, outgoing + offset
        inputs = [planes + step.first_plane(i) * plane for i in range(len(step.layers))]
        inputs.insert(0, activated if step.gelu or step.directions > 1 else planes + plane)
        if inputs[0] is activated:
            for at in _vectors(layout, count):
                value = _filtered(step, planes, plane, at)
                if step.gelu:
                    share, density = activations.normal(value)
                    slopes.store(at, share + value * density)
                    value *= share
                activated.store(at, value)
        for i, layer in reversed(list(enumerate(step.layers))):
            dweight, dbias = (sums.pointer_at(2 * i + side, dtype) for side in range(2))
            parts = _activation_backward(step, layer, dy, inputs[i + 1], plane, dbias, count)
            for p, part in enumerate(parts):
                _weight_gradient(layout, part, inputs[i], dweight + p * layout.width**2, count)
            for place, total in _input_gradient(layout, parts, panels[i], count):
                dx.store(place, total * slopes.load(place, lanes) if step.gelu and not i else total)
            dy = dx
