"""The loops of GRUs and LSTMs."""

from spirula.compiler.graph import Array, Recurrent, State
from spirula.compiler.loops.machine import (
    Machine,
    Routine,
    View,
    flushed,
    in_panels,
    padded,
    panel_at,
    row_product,
)
from spirula.ops.codegen import (
    Index,
    Kernel,
    Pointer,
    Value,
    integer,
    kernel,
    loop,
    pointer,
    tiles,
)
from spirula.ops.codegen.activations import gate, tanh


class RecurrentRoutine(Routine[Recurrent]):
    def kernel(self) -> Kernel:
        return _recurrent(self.machine, self.x, self.y, self.node.cell)

    def weights(self, node: Recurrent) -> dict[str, Array]:
        """A panel holds one vector of every gate, for each hidden value and then for the bias."""
        width, lanes = node.width, self.machine.lanes(node.width, self.y.type)
        rows = padded(node.weight, width + 1)
        rows[:, width] = node.bias
        return {
            "weight": in_panels(rows.T.reshape(-1, width), lanes),
            "start": padded(node.start, self.machine.pitch(width, self.y.type)),
        }

    def pack(self, state: State) -> State:
        return {"hidden": padded(state["hidden"], self.machine.pitch(self.y.width, self.y.type))}

    def unpack(self, own: State) -> State:
        return {"hidden": own["hidden"][..., : self.y.width].copy()}


@kernel
def _recurrent(machine: Machine, source: View, target: View, cell: str) -> None:
    """A GRU or an LSTM. x is the inputs' share of each gate."""
    x, y, weight = (
        pointer(source.type, "x"),
        pointer(target.type, "y"),
        pointer(target.type, "weight"),
    )
    start, hidden, steps = (
        pointer(target.type, "start"),
        pointer(target.type, "hidden"),
        integer("steps"),
    )
    width, gates = target.width, source.width // target.width
    lanes, pitch = machine.lanes(width, target.type), machine.pitch(width, target.type)
    remembered = pitch * (1 + (cell == "lstm"))

    def update(given: list[Value], sums: list[Value], j: Index, before: Pointer) -> Value:
        if cell == "gru":
            new = tanh(given[2] + gate(sums[0]) * sums[2])
            return new + gate(sums[1]) * (before.load(j, lanes) - new)
        kept = gate(sums[1]) * hidden.load(j + pitch, lanes) + gate(sums[0]) * tanh(sums[2])
        hidden.store(j + pitch, kept)
        return gate(sums[3]) * tanh(kept)

    def advance_columns(t: Index, column: Index, count: int, before: Pointer) -> None:
        """All gates of `count` vectors share each hidden value that is loaded."""
        panel, row = panel_at(weight, column, (width + 1) * gates, lanes), x + t * source.pitch

        def right(k: Index, i: int) -> Value:
            return panel.load(
                k * (gates * lanes) + (i // gates * (width + 1) * gates + i % gates) * lanes, lanes
            )

        def given(i: int) -> Value:
            return row.load(column + (i // gates * lanes + i % gates * width), lanes)

        first = [
            right(width, i) + (0 if cell == "gru" and i % gates == 2 else given(i))
            for i in range(count * gates)
        ]
        sums = row_product(first, width, before.__getitem__, right)
        for vector in range(count):
            own, j = range(vector * gates, (vector + 1) * gates), column + vector * lanes
            y.store(
                t * target.pitch + j, update([*map(given, own)], [sums[i] for i in own], j, before)
            )

    def advance(t: Index, before: Pointer) -> None:
        together = machine.registers * 3 // 4 // gates
        for vector, count in tiles(-(-width // lanes), together):
            assert isinstance(count, int)
            for lane in machine.columns(0, min(width, lanes), lanes, "lane"):
                advance_columns(t, lane + vector * lanes, count, before)

    for j in machine.columns(0, remembered, lanes):
        hidden.store(j, hidden.load(j, lanes) + start.load(j, lanes))
    advance(0, hidden)
    for t in loop(1, steps, name="t"):
        advance(t, y + (t - 1) * target.pitch)
    for j in machine.columns(0, width, lanes):
        hidden.store(j, y.load((steps - 1) * target.pitch + j, lanes))
    for j in machine.columns(0, remembered, lanes):
        hidden.store(j, flushed(hidden.load(j, lanes) - start.load(j, lanes)))
