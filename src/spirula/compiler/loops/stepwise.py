"""The loops of nodes that have no state."""

import operator
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from spirula.compiler.graph import Array, Embedding, Normalize, Reduce, Select
from spirula.compiler.loops.machine import (
    Machine,
    Routine,
    View,
)
from spirula.ops.codegen import (
    INT32,
    Index,
    Kernel,
    Pointer,
    Type,
    Value,
    activations,
    constant,
    integer,
    kernel,
    loop,
    maximum,
    minimum,
    pointer,
    variable,
    where,
)


def _exp(x: Value) -> Value:
    half = activations.exp(x * 0.5)  # squared, it overflows and vanishes where torch's does
    return half * half


def _log(x: Value) -> Value:
    edges = where(x > 0.0, x, where(x.equals(0.0), constant(-np.inf, x.type), np.nan))
    return where((x > 0.0) & (x < np.inf), activations.log(x), edges)


def _truth(test: Value, like: Value) -> Value:
    return where(test, constant(1, like.type), 0.0)


_FUNCTIONS: dict[str, Callable[..., Value]] = {
    "cast": lambda x: x,
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "abs")},
    **{name: getattr(activations, name) for name in ("tanh", "sigmoid", "softplus", "gelu")},
    "div": operator.truediv,
    "minimum": lambda a, b: where(a.equals(a), minimum(a, b), a),
    "maximum": lambda a, b: where(a.equals(a), maximum(a, b), a),
    "less": lambda a, b: _truth(a < b, a),
    "less_equal": lambda a, b: _truth(a <= b, a),
    "where": lambda test, a, b: where(test.equals(0.0), b, a),
    "sqrt": Value.sqrt,
    "exp": _exp,
    "expm1": lambda x: where(x > 20.0, _exp(x), activations.expm1(x)),
    "log": _log,
}


class Operation(NamedTuple):
    function: str
    type: Type
    operands: tuple[int, ...]  # places among the sources, and then the earlier operations


def read(
    xs: Sequence[Pointer], views: Sequence[View], t: Index, j: Index, lanes: int
) -> Iterator[Value]:
    """A vector of each source, or its one number."""
    for x, view in zip(xs, views, strict=True):
        yield x[t * view.pitch] if view.width == 1 else x.load(t * view.pitch + j, lanes)


def evaluate(operations: Sequence[Operation], values: list[Value], lanes: int) -> list[Value]:
    """The sources' values, and then each operation's."""
    for function, type, operands in operations:
        given = (values[i].to(type).broadcast(lanes) for i in operands)
        values.append(_FUNCTIONS[function](*given))
    return values


@kernel
def elementwise(
    machine: Machine, sources: tuple[View, ...], operations: tuple[Operation, ...],
    targets: tuple[tuple[int, View], ...],
) -> None:  # fmt: skip
    """Functions of each channel alone."""
    xs = [pointer(view.type, f"x{i}") for i, view in enumerate(sources)]
    ys = [pointer(view.type, f"y{i}") for i, (_, view) in enumerate(targets)]
    width = targets[0][1].width
    lanes = machine.lanes(width, *(x.type for x in sources), *(x.type for x in operations))
    for t in loop(integer("steps"), name="t"):
        for j in machine.columns(0, width, lanes):
            values = evaluate(operations, list(read(xs, sources, t, j, lanes)), lanes)
            for y, (place, view) in zip(ys, targets, strict=True):
                y.store(t * view.pitch + j, values[place])


@kernel
def copy(machine: Machine, source: View, target: View, is_exact: bool) -> None:
    """Copies each step. The caller's own memory has no padding, so that copy is exact."""
    x, y = pointer(source.type, "x"), pointer(target.type, "y")
    lanes = (
        machine.lanes(source.width, source.type, target.type) if source.type.kind == "float" else 1
    )
    for t in loop(integer("steps"), name="t"):
        whole = ((j, lanes) for j in machine.columns(0, source.width, lanes))
        for j, count in machine.exactly(source.width, lanes) if is_exact else whole:
            y.store(t * target.pitch + j, x.load(t * source.pitch + j, count).to(target.type))


class SelectRoutine(Routine[Select]):
    def kernel(self) -> Kernel:
        return _select(self.x, self.y)

    def weights(self, node: Select) -> dict[str, Array]:
        return {"channels": np.array(node.channels, np.int32)}


@kernel
def _select(source: View, target: View) -> None:
    """Picks channels."""
    x, y, channels = (
        pointer(source.type, "x"),
        pointer(target.type, "y"),
        pointer(INT32, "channels"),
    )
    for t in loop(integer("steps"), name="t"):
        for j in loop(target.width, name="j"):
            y[t * target.pitch + j] = x[t * source.pitch + channels[j].to(t.type)]


class EmbeddingRoutine(Routine[Embedding]):
    def kernel(self) -> Kernel:
        return _embedding(self.machine, self.x, self.y, len(self.node.table))

    def weights(self, node: Embedding) -> dict[str, Array]:
        return {"table": node.table}


@kernel
def _embedding(machine: Machine, source: View, target: View, ids: int) -> None:
    """Looks up each token. An id out of range takes the nearest row."""
    x, y, table = (
        pointer(source.type, "x"),
        pointer(target.type, "y"),
        pointer(target.type, "table"),
    )
    for t in loop(integer("steps"), name="t"):
        row = table + minimum(maximum(x[t * source.pitch].to(t.type), 0), ids - 1) * target.width
        for j, lanes in machine.exactly(target.width, machine.lanes(target.width, target.type)):
            y.store(t * target.pitch + j, row.load(j, lanes))


def total_of(machine: Machine, view: View, term: Callable[[Index, int], Value]) -> Value:
    """The sum over a step's channels. `term` gets a column and a number of lanes."""
    lanes = machine.lanes(view.width, view.type)
    sums = {n: variable(constant(0, view.type.vector(n)), "total") for n in {1, lanes}}
    for j, count in machine.exactly(view.width, lanes):
        sums[count] += term(j, count)
    return sums[lanes].get().sum() + sums[1].get() if lanes > 1 else sums[1].get()


class ReduceRoutine(Routine[Reduce]):
    def kernel(self) -> Kernel:
        return _reduce(self.machine, self.x, self.y, self.node.function)


@kernel
def _reduce(machine: Machine, source: View, target: View, function: str) -> None:
    """The sum or the largest of each step's channels."""
    x, y = pointer(source.type, "x"), pointer(target.type, "y")
    lanes = machine.lanes(source.width, source.type)

    def largest_of(row: Pointer) -> Value:
        largest = {n: variable(row[0].broadcast(n), "largest") for n in {1, lanes}}
        for j, count in machine.exactly(source.width, lanes):
            largest[count].set(maximum(largest[count].get(), row.load(j, count)))
        lost = total_of(
            machine, source, lambda j, n: where((v := row.load(j, n)).equals(v), 0.0, v)
        )
        return maximum(largest[lanes].get().max(), largest[1].get()) + lost

    for t in loop(integer("steps"), name="t"):
        row = x + t * source.pitch
        y[t * target.pitch] = (
            total_of(machine, source, row.load) if function == "sum" else largest_of(row)
        )


class NormalizeRoutine(Routine[Normalize]):
    def kernel(self) -> Kernel:
        return _normalize(self.machine, self.x, self.y, self.node.centred, self.node.epsilon)


@kernel
def _normalize(machine: Machine, source: View, target: View, centred: bool, epsilon: float) -> None:
    """Scales each step to a root mean square of 1."""
    x, y, width = pointer(source.type, "x"), pointer(target.type, "y"), source.width
    lanes = machine.lanes(width, source.type)

    def normalize(row: Pointer, out: Pointer) -> None:
        mean = total_of(machine, source, row.load) * (1 / width) if centred else 0
        power = total_of(machine, source, lambda j, n: (rest := row.load(j, n) - mean) * rest)
        scale = 1.0 / (power * (1 / width) + epsilon).sqrt()
        for j in machine.columns(0, width, lanes):
            out.store(j, (row.load(j, lanes) - mean) * scale)

    for t in loop(integer("steps"), name="t"):
        normalize(x + t * source.pitch, y + t * target.pitch)
