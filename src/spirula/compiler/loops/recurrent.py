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
from spirula.ops.codegen import Index, Kernel, Value, integer, kernel, loop, pointer
from spirula.ops.codegen.activations import tanh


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


def _gate(x: Value) -> Value:
    """A sigmoid that is sooner ready. A gate's small values need no relative accuracy."""
    return tanh(x * 0.5) * 0.5 + 0.5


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

    def advance(t: Value, j: Index) -> Value:
        panel = panel_at(weight, j, (width + 1) * gates, lanes)

        def right(k: Index, gate: int) -> Value:
            return panel.load(k * (gates * lanes) + gate * lanes, lanes)

        given = [x.load(t * source.pitch + j + gate * width, lanes) for gate in range(gates)]
        first = [
            right(width, gate) + (0 if cell == "gru" and gate == 2 else given[gate])
            for gate in range(gates)
        ]
        sums = row_product(first, width, hidden.__getitem__, right)
        if cell == "gru":
            new = tanh(given[2] + _gate(sums[0]) * sums[2])
            return new + _gate(sums[1]) * (hidden.load(j, lanes) - new)
        kept = _gate(sums[1]) * hidden.load(j + pitch, lanes) + _gate(sums[0]) * tanh(sums[2])
        hidden.store(j + pitch, kept)
        return _gate(sums[3]) * tanh(kept)

    for j in machine.columns(0, remembered, lanes):
        hidden.store(j, hidden.load(j, lanes) + start.load(j, lanes))
    for t in loop(steps, name="t"):
        for j in machine.columns(0, width, lanes):
            y.store(t * target.pitch + j, advance(t, j))
        for j in machine.columns(0, width, lanes):
            hidden.store(j, y.load(t * target.pitch + j, lanes))
    for j in machine.columns(0, remembered, lanes):
        hidden.store(j, flushed(hidden.load(j, lanes) - start.load(j, lanes)))
