"""Graphs as an ONNX model: standard operators on real numbers, with the state passed in and out.

Every state is all zeros at rest. Filters keep theirs in float64, and everything else is float32.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
import torch
from onnx import TensorProto, helper, numpy_helper

from spirula.ops.filters import recur
from spirula.ops.graph import Constant, Graph, Node, Op

_OPSET, _IR_VERSION = 17, 8
_FILTER_BLOCK = 32  # the most steps that one product advances a filter by
_PROBE_STEPS = 2048
_SIMPLE = {
    Op.ADD: "Add",
    Op.MULTIPLY: "Mul",
    Op.SIGMOID: "Sigmoid",
    Op.TANH: "Tanh",
    Op.RELU: "Relu",
}


def to_onnx(graphs: Sequence[Graph], block: int, table: Constant | None) -> onnx.ModelProto:
    """The graphs in turn, from `input` (batch, block, channels) to `output`.

    With an embedding `table`, the input is token ids (batch, block).
    """
    writer, x = _Writer(block), "input"
    if table is not None:
        x = writer.op("Gather", table, x)
    for graph in graphs:
        names: dict[Node, str] = {}
        for node in graph.nodes:
            names[node] = writer.write(node, *([names[source] for source in node.inputs] or [x]))
        x = names[graph.nodes[-1]]
    writer.nodes.append(helper.make_node("Identity", [x], ["output"]))
    ends = ("input", graphs[0].nodes[0].width), ("output", graphs[-1].nodes[-1].width)
    source, target = (
        helper.make_tensor_value_info(name, TensorProto.FLOAT, ["batch", block, width])
        for name, width in ends
    )
    if table is not None:
        source = helper.make_tensor_value_info("input", TensorProto.INT64, ["batch", block])
    body = helper.make_graph(
        writer.nodes,
        "spirula",
        [source, *writer.states],
        [target, *writer.next_states],
        writer.constants,
    )
    opsets = [helper.make_opsetid("", _OPSET)]
    return helper.make_model(
        body, opset_imports=opsets, ir_version=_IR_VERSION, producer_name="spirula"
    )


class _Writer:
    def __init__(self, block: int) -> None:
        self.block = block
        self.nodes: list[onnx.NodeProto] = []
        self.constants: list[TensorProto] = []
        self.states: list[onnx.ValueInfoProto] = []
        self.next_states: list[onnx.ValueInfoProto] = []

    def write(self, node: Node, x: str, *others: str) -> str:
        op, constants = self.op, node.constants
        match node.op:
            case Op.INPUT | Op.OUTPUT:
                if (constants[0] == 1).all() and not constants[1].any():
                    return x
                x, (scale, shift) = (
                    op("Cast", x, to=TensorProto.DOUBLE),
                    (self.constant(c, "f8") for c in constants),
                )
                x = (
                    op("Mul", op("Sub", x, shift), scale)
                    if node.op == Op.INPUT
                    else op("Add", op("Mul", x, scale), shift)
                )
                return op("Cast", x, to=TensorProto.FLOAT)
            case Op.SLICE:
                return self.cut(x, 2, node.sizes[0], node.width)
            case Op.CONCAT:
                return op("Concat", x, *others, axis=2)
            case Op.GELU:
                return op(
                    "Mul", op("Mul", x, 0.5), op("Add", op("Erf", op("Mul", x, 0.5**0.5)), 1.0)
                )
            case Op.LINEAR:
                return op("Add", op("MatMul", x, constants[0].T), constants[1])
            case Op.SCALE:
                return op("Add", op("Mul", x, constants[0]), constants[1])
            case Op.MEAN:
                x = op("Cast", x, to=TensorProto.DOUBLE)
                counts = self.running_sum(self.constant(np.ones((1, self.block, 1)), "f8"), 1)
                mean = op("Div", self.running_sum(x, node.width), counts)
                return op("Cast", mean, to=TensorProto.FLOAT)
            case Op.NORM:
                x = op("Sub", x, op("ReduceMean", x, axes=[2])) if node.sizes[0] else x
                spread = op(
                    "Sqrt", op("Add", op("ReduceMean", op("Mul", x, x), axes=[2]), constants[2])
                )
                return op("Add", op("Mul", op("Div", x, spread), constants[0]), constants[1])
            case Op.DELAY:
                return self.cut(self.with_history(x, node.sizes[0], node.width), 1, 0, self.block)
            case Op.FILTER:
                return self.filter(node, x)
            case Op.ATTEND:
                return self.attend(node, x)
        return op(_SIMPLE[node.op], x, *others)

    def op(self, kind: str, *inputs: Any, **attributes: Any) -> str:
        """An input that is not a name becomes a float32 constant."""
        names = [x if isinstance(x, str) else self.constant(x, "f4") for x in inputs]
        self.nodes.append(helper.make_node(kind, names, [f"value_{len(self.nodes)}"], **attributes))
        return str(self.nodes[-1].output[0])

    def constant(self, values: Any, dtype: str) -> str:
        name = f"constant_{len(self.constants)}"
        self.constants.append(numpy_helper.from_array(np.array(values, dtype, order="C"), name))
        return name

    def cut(self, x: str, axis: int, start: int, count: int) -> str:
        return self.op(
            "Slice", x, *(self.constant([n], "i8") for n in (start, start + count, axis))
        )

    def read_state(self, length: int, width: int, kind: int = TensorProto.FLOAT) -> str:
        name, shape = f"state_{len(self.states)}", ("batch", length, width)
        self.states.append(helper.make_tensor_value_info(name, kind, shape))
        self.next_states.append(helper.make_tensor_value_info(f"next_{name}", kind, shape))
        return name

    def write_state(self, state: str, value: str) -> None:
        self.nodes.append(helper.make_node("Identity", [value], [f"next_{state}"]))

    def with_history(self, x: str, length: int, width: int) -> str:
        """The last `length` steps of earlier calls, then x."""
        if not length:
            return x
        state = self.read_state(length, width)
        joined = self.op("Concat", state, x, axis=1)
        self.write_state(state, self.cut(joined, 1, self.block, length))
        return joined

    def running_sum(self, x: str, width: int) -> str:
        state = self.read_state(1, width, TensorProto.DOUBLE)
        sums = self.op("Add", state, self.op("CumSum", x, self.constant(1, "i8")))
        self.write_state(state, self.cut(sums, 1, self.block - 1, 1))
        return sums

    def filter(self, node: Node, x: str) -> str:
        op, (b, a), order = self.op, node.constants, node.constants[0].shape[1] - 1
        state, x = (
            self.read_state(order, node.width, TensorProto.DOUBLE),
            op("Cast", x, to=TensorProto.DOUBLE),
        )
        if self.block == 1:

            def weighted(values: str, terms: Any) -> str:
                return op(
                    "ReduceSum",
                    op("Mul", values, self.constant(terms.T, "f8")),
                    self.constant([1], "i8"),
                )

            w = op("Concat", state, op("Sub", x, weighted(state, a[:, :0:-1])), axis=1)
            self.write_state(state, self.cut(w, 1, 1, order))
            return op("Cast", weighted(w, b[:, ::-1]), to=TensorProto.FLOAT)

        # The products below would carry a NaN into the past, so it goes around them.
        spoiled, size = op("CumSum", op("Sub", x, x), self.constant(1, "i8")), _accurate_block(b, a)
        x = op(
            "Where",
            op("IsNaN", op("Cast", spoiled, to=TensorProto.FLOAT)),
            self.constant(0, "f8"),
            x,
        )
        w, x = (op("Transpose", value, perm=[2, 1, 0]) for value in (state, x))
        counts, outputs = np.diff([*range(0, self.block, size), self.block]).tolist(), []
        maps = {
            count: self.constant(_block_map(b, a, count), "f8") for count in dict.fromkeys(counts)
        }
        for index, count in enumerate(counts):
            known = op("Concat", w, self.cut(x, 1, index * size, count), axis=1)
            both, fresh = op("MatMul", maps[count], known), min(count, order)
            outputs.append(self.cut(both, 1, 0, count))
            kept = [self.cut(w, 1, fresh, order - fresh)] if fresh < order else []
            w = op("Concat", *kept, self.cut(both, 1, count, fresh), axis=1)
        w, y = (op("Transpose", v, perm=[2, 1, 0]) for v in (w, op("Concat", *outputs, axis=1)))
        self.write_state(state, op("Add", w, self.cut(spoiled, 1, self.block - 1, 1)))
        return op("Cast", op("Add", y, spoiled), to=TensorProto.FLOAT)

    def attend(self, node: Node, qkv: str) -> str:
        op, (heads, key_size, window), size = self.op, node.sizes, node.sizes[1] + node.width
        # A channel of ones tells the steps that were read from the zeros of a state at rest.
        marked = op(
            "Pad", self.cut(qkv, 2, key_size, size), self.constant([0, 0, 0, 0, 0, 1], "i8"), 1.0
        )
        memory = self.with_history(marked, window - 1, size + 1)

        def by_head(x: str, start: int, width: int, order: list[int]) -> str:
            shape = self.constant([0, 0, heads, width // heads], "i8")
            return op("Transpose", op("Reshape", self.cut(x, 2, start, width), shape), perm=order)

        q = op("Mul", by_head(qkv, 0, key_size, [0, 2, 1, 3]), (key_size // heads) ** -0.5)
        scores = op("MatMul", q, by_head(memory, 0, key_size, [0, 2, 3, 1]))
        lag = np.arange(self.block)[:, None] + window - 1 - np.arange(window - 1 + self.block)
        is_read = op("Reshape", self.cut(memory, 2, size, 1), self.constant([0, 1, 1, -1], "i8"))
        is_seen = op(
            "And", op("Greater", is_read, 0.5), self.constant((lag >= 0) & (lag < window), "?")
        )
        weights = op("Softmax", op("Where", is_seen, scores, -np.inf), axis=3)
        values = by_head(memory, key_size, node.width, [0, 2, 1, 3])
        if self.block > 1:  # a later NaN would pass a zero weight; its key still spoils its readers
            values = op("Where", op("IsNaN", op("Sub", values, values)), 0.0, values)
        read = op("MatMul", weights, values)
        return op(
            "Reshape", op("Transpose", read, perm=[0, 2, 1, 3]), self.constant([0, 0, -1], "i8")
        )


def _block_map(b: Any, a: Any, count: int) -> Any:
    """For each channel, the matrix from (state, inputs) to (outputs, the state's new values)."""
    channels, order = b.shape[0], b.shape[1] - 1
    basis = torch.eye(order + count, dtype=torch.float64)[..., None].expand(-1, -1, channels)
    y, state = recur(
        basis[:, order:], torch.from_numpy(b), torch.from_numpy(a[:, 1:]), basis[:, :order]
    )
    return torch.cat([y, state[:, -count:]], dim=1).permute(2, 1, 0).numpy()


def _accurate_block(b: Any, a: Any) -> int:
    """Clustered poles make a long block's matrix amplify rounding. One step is the recurrence."""
    channels, order = b.shape[0], b.shape[1] - 1
    x = np.random.default_rng(0).standard_normal((channels, _PROBE_STEPS, 1))
    rest = torch.zeros(1, order, channels, dtype=torch.float64)
    exact = (
        recur(torch.from_numpy(x.T), torch.from_numpy(b), torch.from_numpy(a[:, 1:]), rest)[0]
        .numpy()
        .T
    )
    size = _FILTER_BLOCK
    while size > 1:
        step, w, outputs = _block_map(b, a, size), np.zeros((channels, order, 1)), []
        for part in np.split(x, _PROBE_STEPS // size, axis=1):
            both = step @ np.concatenate([w, part], axis=1)
            outputs.append(both[:, :size])
            w = np.concatenate([w, both[:, size:]], axis=1)[:, -order:]
        error = np.linalg.norm(np.concatenate(outputs, axis=1) - exact, axis=1)
        if (error <= 1e-6 * np.linalg.norm(exact, axis=1)).all():
            break
        size //= 2
    return size
