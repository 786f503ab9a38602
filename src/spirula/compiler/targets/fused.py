"""Joins the nodes of one step into a few GPU kernels, as each launch costs more than its work."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from spirula import ops
from spirula.compiler.graph import Constant, Delay, Filter, Linear, Map, Node, Normalize, Select

_FUNCTIONS = {"add", "sub", "mul", "maximum", "sigmoid", "gelu"}
_MOST_ROWS = 4  # for a Linear, as each row reads the weights again
_WIDEST_NORM, _HIGHEST_ORDER = 16_384, 256  # what a program's registers hold


def can_fuse(node: Node, rows: int) -> bool:
    if any(part.dtype != torch.float32 for part in (node, *node.inputs)):
        return False
    match node:
        case Map():
            return node.function in _FUNCTIONS
        case Linear():
            return rows <= _MOST_ROWS
        case Normalize():
            return node.width <= _WIDEST_NORM
        case Filter():
            return node.order <= _HIGHEST_ORDER
        case Select(channels=range(step=1)) | Delay(steps=1):
            return True
    return False


def groups(nodes: Sequence[Node], rows: int) -> list[list[Node]]:
    """The nodes in order. Those that share a list make one kernel, which splits their lanes."""
    found: list[list[Node]] = []
    for node in (node for node in nodes if node.inputs):
        if (
            found
            and can_fuse(node, rows)
            and can_fuse(found[-1][0], rows)
            and _joins(node, found[-1])
        ):
            found[-1].append(node)
        else:
            found.append([node])
    return found


def _joins(node: Node, group: list[Node]) -> bool:
    if node.width != group[0].width or isinstance(node, Linear | Normalize):
        return False
    if isinstance(node, Select):
        return node.inputs[0] not in group
    return not (isinstance(node, Filter) and isinstance(group[0], Normalize))


def run_group(
    group: Sequence[Node], values: Mapping[Node, Tensor], wanted: set[Node],
    tensors_of: Callable[[Node], Mapping[str, Tensor]], like: Tensor,
) -> dict[Node, Tensor]:  # fmt: skip
    """Launch a group on the `values` before it, and return those of its own that are `wanted`.

    `tensors_of` gives a node's weights and state. `like` has the rows and the device.
    """
    program: list[tuple[Any, ...]] = []
    tensors: list[Tensor] = []
    places, outputs = dict[Node, int](), dict[Node, Tensor]()

    def emit(*instruction: Any) -> int:
        program.append(instruction)
        return len(program) - 1

    def given(tensor: Tensor) -> int:
        tensors.append(tensor)
        return len(tensors) - 1

    def whole(source: Node) -> int:
        return given(ops.cast(values[source], torch.float32).contiguous())

    def load(source: Node, first: int = 0) -> int:
        is_wide = int(source.width > 1)
        if isinstance(source, Constant):
            return emit("load", given(tensors_of(source)["value"]), 0, first, is_wide)
        return emit("load", whole(source), source.width, first, is_wide)

    def value(source: Node) -> int:
        return places[source] if source in places else load(source)

    for node in group:
        x, own = node.inputs[0], tensors_of(node)
        match node:
            case Select():
                places[node] = load(x, node.channels[0])
            case Map():
                operands = [value(source) for source in node.inputs]
                places[node] = emit(node.function, operands[0], operands[-1])
            case Linear():
                weights = given(own["weight"]), given(own["bias"])
                places[node] = emit("linear", whole(x), *weights, x.width)
            case Normalize():
                places[node] = emit("normalize", value(x), node.centred, node.epsilon)
            case Delay():
                places[node] = emit("delay", value(x), given(own["history"]))
            case Filter():
                parts = (given(own[name]) for name in ("b", "a", "history"))
                places[node] = emit("filter", value(x), *parts, node.order)
        if node in wanted:
            outputs[node] = like.new_empty((len(like), 1, node.width), dtype=torch.float32)
            emit("store", places[node], given(outputs[node]))
    ops.run_step(tuple(program), tensors, len(like), group[0].width)
    return outputs
