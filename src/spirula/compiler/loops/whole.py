"""The loops of nodes that need a whole sequence in one call."""

from functools import reduce
from operator import add

import numpy as np

from spirula.compiler.graph import Array, Bank, Reverse, State, numpy_type
from spirula.compiler.loops.machine import Machine, Routine, View
from spirula.ops import BankWeights
from spirula.ops.codegen import Kernel, constant, integer, kernel, loop, pointer, variable
from spirula.ops.cpu import bank
from spirula.ops.reference.bank import STATISTICS

_CHAINS = 4  # of a sum, so that its additions overlap


class ReverseRoutine(Routine[Reverse]):
    def kernel(self) -> Kernel:
        return _reverse(self.machine, self.x, self.y)


@kernel
def _reverse(machine: Machine, source: View, target: View) -> None:
    """Copies the steps from the last to the first."""
    x, y, steps = pointer(source.type, "x"), pointer(target.type, "y"), integer("steps")
    lanes = machine.lanes(source.width, source.type)
    for t in loop(steps, name="t"):
        for j in machine.columns(0, source.width, lanes):
            y.store(t * target.pitch + j, x.load((steps - 1 - t) * source.pitch + j, lanes))


class BankRoutine(Routine[Bank]):
    def kernel(self) -> Kernel:
        return _bank(self.machine, self.x, self.y, self.node.intervals, self.node.backward)

    def weights(self, node: Bank) -> dict[str, Array]:
        return {name: getattr(node, name) for name in (*BankWeights._fields, "weight", "bias")}

    def pack(self, state: State) -> State:
        scratch = np.zeros((len(state["features"]), bank.SCRATCH), numpy_type(self.node.dtype))
        return {"features": state["features"].copy(), "scratch": scratch}

    def unpack(self, own: State) -> State:
        return {"features": own["features"].copy()}


@kernel
def _bank(machine: Machine, source: View, target: View, intervals: int, backward: int) -> None:
    """A bank of filters, pooled over the sequence, and a linear head."""
    type, channels = source.type, source.width
    x, y = pointer(type, "x"), pointer(type, "y")
    weights = [pointer(type, name) for name in BankWeights._fields]
    weight, bias = pointer(type, "weight"), pointer(type, "bias")
    features, scratch = pointer(type, "features"), pointer(type, "scratch")
    steps, lanes = integer("steps"), machine.lanes(channels, type)
    sizes = {"channels": channels, "intervals": intervals, "backward": backward}
    bank.pool(x, features, weights, scratch, steps, pitch=source.pitch, lanes=lanes, **sizes)
    count = (1 + intervals) * STATISTICS * channels
    for label in loop(target.width, name="label"):
        sums = [variable(constant(0, type.vector(lanes)), "sum") for _ in range(_CHAINS)]
        for j in machine.columns(0, count // _CHAINS, lanes):
            for chain, total in enumerate(sums):
                at = j + chain * (count // _CHAINS)
                total += features.load(at, lanes) * weight.load(label * count + at, lanes)
        y[(steps - 1) * target.pitch + label] = (
            bias[label] + reduce(add, (s.get() for s in sums)).sum()
        )
