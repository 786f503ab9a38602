"""The loops of a linear layer."""

import numpy as np

from spirula.compiler.graph import Array, Linear
from spirula.compiler.loops.machine import Machine, Routine, View, in_panels, padded, row_product
from spirula.compiler.loops.stepwise import Operation, evaluate, read, total_of
from spirula.ops.codegen import (
    Index,
    Kernel,
    Pointer,
    Value,
    integer,
    kernel,
    loop,
    pointer,
    product_tile,
)


def _panel_vectors(machine: Machine, target: View) -> int:
    return min(-(-target.width // machine.lanes(target.width, target.type)), 4)


class LinearRoutine(Routine[Linear]):
    def kernel(self) -> Kernel:
        return (linear if self.y.width > 1 else _dot)(self.machine, self.x, self.y)

    def weights(self, node: Linear) -> dict[str, Array]:
        """The last panel is only as wide as it needs to be."""
        lanes = self.machine.lanes(node.width, self.y.type)
        columns, width = (
            lanes * _panel_vectors(self.machine, self.y),
            -(-node.width // lanes) * lanes,
        )
        whole, weight = width // columns * columns, node.weight.T
        panels = in_panels(weight[:, :whole], columns), padded(weight[:, whole:], width - whole)
        return {"weight": np.concatenate(panels, axis=None), "bias": padded(node.bias, width)}


@kernel
def _dot(machine: Machine, source: View, target: View) -> None:
    """A linear layer with one output."""
    x, y, weight, bias = (pointer(target.type, name) for name in ("x", "y", "weight", "bias"))

    def dot(row: Pointer) -> Value:
        return total_of(machine, source, lambda j, n: row.load(j, n) * weight.load(j, n))

    for t in loop(integer("steps"), name="t"):
        y[t * target.pitch] = bias[0] + dot(x + t * source.pitch)


@kernel
def linear(
    machine: Machine, source: View, target: View, others: tuple[View, ...] = (),
    operations: tuple[Operation, ...] = (),
) -> None:  # fmt: skip
    """A linear layer, and any functions of each channel that follow it.

    Tiles of steps share each weight that is loaded. The operations read the product, then `others`.
    """
    x, y = pointer(source.type, "x"), pointer(target.type, "y")
    weight, bias = pointer(target.type, "weight"), pointer(target.type, "bias")
    zs, steps = [pointer(view.type, "other") for view in others], integer("steps")
    depth, lanes = source.width, machine.lanes(target.width, target.type)
    vectors, across = -(-target.width // lanes), _panel_vectors(machine, target)

    def tile(column: Index, panel: Pointer, size: int, t: Value, rows: int, part: range) -> None:
        def right(k: Index, j: int) -> Value:
            return panel.load(k * (size * lanes) + part[j] * lanes, lanes)

        start, first = [bias.load(column + j * lanes, lanes) for j in part], x + t * source.pitch
        if rows == 1:
            sums = [row_product(start, depth, first.__getitem__, right)]
        else:
            sums = product_tile(
                [start] * rows, depth, lambda i, k: first[k + i * source.pitch], right
            )
        out = y + (t * target.pitch + column)
        for i, row in enumerate(sums):
            for j, value in zip(part, row, strict=True):
                values = [value, *read(zs, others, t + i, column + j * lanes, lanes)]
                out.store(i * target.pitch + j * lanes, evaluate(operations, values, lanes)[-1])

    def apply_panel(column: Index, size: int, span: int) -> None:
        most = min(size, machine.registers // 8)
        rows = 8 if most <= machine.registers // 16 else 6 if machine.steps % 6 == 0 else 4
        # The last tile may pass the last step, as the buffers have room, unless few steps are left.
        tall = (steps + (rows - 3)) // rows * rows
        for lane in machine.columns(0, span, lanes, "lane"):
            at = column + lane, weight + (column * depth + lane), size
            for first in range(0, size, most):
                for t in loop(0, tall, rows, name="t"):
                    tile(*at, t, rows, range(first, min(first + most, size)))
            for t in loop(tall, steps, name="t"):
                tile(*at, t, 1, range(size))

    whole, span = vectors // across * across * lanes, min(target.width, lanes)
    for column in loop(0, whole, across * lanes, name="column") if vectors >= 2 * across else [0]:
        apply_panel(column, across, span)
    if vectors % across:
        apply_panel(whole, vectors % across, span)
