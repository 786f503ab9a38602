"""A graph as a list of kernel calls on buffers, weights and state."""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from spirula.compiler import graph as nodes
from spirula.compiler.graph import (
    Array,
    Cast,
    Concat,
    Constant,
    Graph,
    Input,
    Linear,
    Map,
    Node,
    Select,
)
from spirula.compiler.loops import attention, feedback, filters, linear, recurrent, stepwise, whole
from spirula.compiler.loops.machine import Machine, Routine, View, padded
from spirula.compiler.passes import before_widening
from spirula.ops.codegen import Kernel, Type, type_of

ROUTINES: dict[type[Node], type[Routine[Any]]] = {
    Select: stepwise.SelectRoutine,
    nodes.Reduce: stepwise.ReduceRoutine,
    nodes.Normalize: stepwise.NormalizeRoutine,
    Linear: linear.LinearRoutine,
    nodes.Embedding: stepwise.EmbeddingRoutine,
    nodes.Delay: filters.DelayRoutine,
    nodes.Filter: filters.FilterRoutine,
    nodes.Feedback: feedback.FeedbackRoutine,
    nodes.Mean: filters.MeanRoutine,
    nodes.Recurrent: recurrent.RecurrentRoutine,
    nodes.Attention: attention.AttentionRoutine,
    nodes.Reverse: whole.ReverseRoutine,
    nodes.Bank: whole.BankRoutine,
}
_LONGEST_FUSED = 48  # operations
_WIDEST_FUSED = 64  # channels; beside a wider product, a pass over its outputs costs nothing


def has_loops(node: Node) -> bool:
    if any(value.dtype.is_complex for value in (node, *node.inputs)):
        return False
    return type(node) in ROUTINES or isinstance(node, Input | Constant | Cast | Map | Concat)


@dataclass(eq=False)
class Buffer:
    """Room for `machine.steps` steps of a value. It is reused once that value is dead."""

    type: Type
    width: int
    slack: bool = False
    pitch: int = 0
    index: int = -1  # among the plan's arrays


class Slot(NamedTuple):
    buffer: Buffer
    column: int = 0


class Weights(NamedTuple):
    """All the arrays of one of the plan's `packers`."""

    place: int


class Memories(NamedTuple):
    """All the arrays of a routine's own state."""

    routine: Routine[Any]


class Scores(NamedTuple):
    """Attention's working memory."""


class Outside(NamedTuple):
    """The caller's memory, among the inputs and then the outputs."""

    place: int


Argument = Slot | Weights | Memories | Scores | Outside


class Call(NamedTuple):
    kernel: Kernel
    arguments: list[Argument]  # the count of steps follows them


class Plan:
    """`ports` are the views of the caller's inputs and outputs."""

    def __init__(self, graph: Graph, machine: Machine, ports: Sequence[View]) -> None:
        self.machine, self.calls = machine, list[Call]()
        self.routines: dict[str, Routine[Any]] = {}  # of the nodes with a state, by name
        self.packers: list[tuple[int, Callable[[Any], dict[str, Array]]]] = []
        self.arrays: list[Buffer] = []
        self._graph, self._places = graph, {node: i for i, node in enumerate(graph.nodes)}
        self._constants: dict[Node, Weights] = {}
        self._outputs = [before_widening(node) for node in graph.outputs]
        self._readers: dict[Node, list[Node]] = defaultdict(list)
        live = self._live_nodes()
        self._slots = self._assign_slots(live)
        for i, node in enumerate(graph.inputs):
            self._copy(Outside(i), ports[i], self._slots[node], self._view(node))
        self._emit([node for node in live if not isinstance(node, Input | Constant)])
        for i, node in enumerate(self._outputs, len(graph.inputs)):
            self._copy(self._argument(node), self._view(node), Outside(i), ports[i])
        self._share_arrays()

    def weights(self, graph: Graph) -> list[dict[str, Array]]:
        """Those of this graph, or of one with the same structure."""
        return [pack(graph.nodes[place]) for place, pack in self.packers]

    def _live_nodes(self) -> list[Node]:
        needed = {*self._graph.inputs, *self._outputs, *self._graph.names}
        for node in reversed(self._graph.nodes):
            for source in node.inputs if node in needed else ():
                needed.add(source)
                self._readers[source].append(node)
        return [node for node in self._graph.nodes if node in needed]

    def _assign_slots(self, live: list[Node]) -> dict[Node, Slot]:
        """Neighbouring channels are a view, and a concatenation grows its first input."""
        slots: dict[Node, Slot] = {}
        for node in live:
            type, readers = type_of(node.dtype), self._readers[node]
            first = slots.get(node.inputs[0]) if node.inputs else None
            if isinstance(node, Constant):
                continue
            if isinstance(node, Input) and node not in self._outputs and readers:
                wanted = {type_of(x.dtype) if isinstance(x, Cast) else type for x in readers}
                type = wanted.pop() if len(wanted) == 1 else type  # it is cast as it is copied in
            if first and isinstance(node, Cast) and first.buffer.type == type:
                slots[node] = first
            elif first and isinstance(node, Select) and isinstance(node.channels, range):
                slots[node] = Slot(first.buffer, first.column + node.channels.start)
            elif first and isinstance(node, Concat) and first.buffer.width == node.inputs[0].width:
                slots[node], first.buffer.width, first.buffer.slack = first, node.width, True
            else:
                slack = isinstance(node, Concat) or getattr(node, "heads", 1) > 1
                slots[node] = Slot(Buffer(type, node.width, slack))
        for buffer, _ in slots.values():
            buffer.pitch = self.machine.pitch(buffer.width, buffer.type, buffer.slack)
        return slots

    def _view(self, node: Node) -> View:
        if isinstance(node, Constant):
            return View(type_of(node.dtype), node.width, 0)
        buffer = self._slots[node].buffer
        return View(buffer.type, node.width, buffer.pitch)

    def _argument(self, node: Node) -> Argument:
        if not isinstance(node, Constant):
            return self._slots[node]
        if node not in self._constants:
            width = self.machine.pitch(node.width, type_of(node.dtype))
            self._constants[node] = self._pack(node, partial(_constant, width))
        return self._constants[node]

    def _pack(self, node: Node, packer: Callable[[Any], dict[str, Array]]) -> Weights:
        self.packers.append((self._places[node], packer))
        return Weights(len(self.packers) - 1)

    def _copy(self, x: Argument, source: View, y: Argument, target: View) -> None:
        is_exact = isinstance(x, Outside) or isinstance(y, Outside)
        code = stepwise.copy(self.machine, source, target, is_exact)
        self.calls.append(Call(code, [x, y]))

    def _is_view(self, node: Node) -> bool:
        source = self._slots.get(node.inputs[0])
        return source is not None and source.buffer is self._slots[node].buffer

    def _emit(self, live: list[Node]) -> None:
        fused: list[Node] = []
        for node in live:
            is_view = self._is_view(node) and not isinstance(node, Concat)
            is_elementwise = isinstance(node, Map | Cast) and not is_view
            if is_elementwise:
                goes_on = not fused or (
                    node.width == fused[0].width and len(fused) < _LONGEST_FUSED
                )
            else:
                goes_on = is_view and node.inputs[0] not in fused
            if not goes_on:
                self._emit_fused(fused)
                fused = []
            if is_elementwise or (isinstance(node, Linear) and 1 < node.width <= _WIDEST_FUSED):
                fused.append(node)
            elif isinstance(node, Concat):
                self._emit_concat(node)
            elif not is_view:
                self._emit_routine(node)
        self._emit_fused(fused)

    def _emit_fused(self, fused: list[Node]) -> None:
        """Functions of each channel alone share one loop, and only needed values are stored.

        If they follow a narrow linear layer and leave one value, that is the layer's own loop.
        """
        kept = [
            n for n in fused if n in self._outputs or any(x not in fused for x in self._readers[n])
        ]
        head = [node for node in fused[:1] if isinstance(node, Linear)]
        maps = fused[len(head) :]
        if head and not (maps and kept == maps[-1:] and len({n.dtype for n in fused}) == 1):
            self._emit_routine(head[0])
            self._emit_fused(maps)
            return
        if not maps:
            return
        sources = list(dict.fromkeys(x for node in maps for x in node.inputs if x not in fused))
        places = {node: i for i, node in enumerate([*head, *sources, *maps])}
        operations = tuple(
            stepwise.Operation(
                node.function if isinstance(node, Map) else "cast",
                type_of(node.dtype),
                tuple(places[x] for x in node.inputs),
            )
            for node in maps
        )
        views, arguments = tuple(map(self._view, sources)), [*map(self._argument, sources)]
        if head:
            x, y = head[0].inputs[0], kept[0]
            routine = linear.LinearRoutine(head[0], self.machine, self._view(x), self._view(y))
            code = linear.linear(self.machine, routine.x, routine.y, views, operations)
            weights = self._pack(head[0], routine.weights)
            arguments = [self._argument(x), self._slots[y], weights, *arguments]
        else:
            targets = tuple((places[node], self._view(node)) for node in kept)
            code = stepwise.elementwise(self.machine, views, operations, targets)
            arguments += map(self._argument, kept)
        self.calls.append(Call(code, arguments))

    def _emit_concat(self, node: Node) -> None:
        column = 0
        for part in node.inputs:
            if column or not self._is_view(node):
                target = self._view(node)._replace(width=part.width)
                slot = Slot(self._slots[node].buffer, column)
                self._copy(self._argument(part), self._view(part), slot, target)
            column += part.width

    def _emit_routine(self, node: Node) -> None:
        routine = ROUTINES[type(node)](
            node, self.machine, self._view(node.inputs[0]), self._view(node)
        )
        arguments = [
            self._argument(node.inputs[0]),
            self._slots[node],
            self._pack(node, routine.weights),
        ]
        if node in self._graph.names:
            self.routines[self._graph.names[node]] = routine
            arguments.append(Memories(routine))
        if isinstance(node, nodes.Attention):
            arguments.append(Scores())
        self.calls.append(Call(routine.kernel(), arguments))

    def _share_arrays(self) -> None:
        used = [[x.buffer for x in call.arguments if isinstance(x, Slot)] for call in self.calls]
        left = Counter(buffer for buffers in used for buffer in buffers)
        free: dict[tuple[Type, int], list[int]] = defaultdict(list)
        for buffers in used:
            for buffer in buffers:
                if buffer.index < 0 and (spare := free[buffer.type, buffer.pitch]):
                    buffer.index = spare.pop()
                elif buffer.index < 0:
                    buffer.index = len(self.arrays)
                    self.arrays.append(buffer)
            for buffer in buffers:
                left[buffer] -= 1
                if not left[buffer]:
                    free[buffer.type, buffer.pitch].append(buffer.index)

    def length(self, buffer: Buffer) -> int:
        """A view from an odd column reads one vector past the last step."""
        return self.machine.steps * buffer.pitch + self.machine.lanes(2, buffer.type)


def _constant(width: int, node: Constant) -> dict[str, Array]:
    return {"constant": padded(node.value, width)}
