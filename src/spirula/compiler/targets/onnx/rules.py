"""The ONNX operators of each kind of node."""

import numpy as np
from onnx import TensorProto

from spirula.compiler import graph as nodes
from spirula.compiler.graph import Array, Node, no_form
from spirula.compiler.targets.onnx.filters import write_feedback, write_filter
from spirula.compiler.targets.onnx.writer import Writer, type_code


def write_node(writer: Writer, node: Node, x: str = "", *others: str) -> str:
    op = writer.op
    match node:
        case nodes.Constant():
            return writer.constant(node.value)
        case nodes.Cast():
            return op("Cast", x, to=type_code(node.dtype))
        case nodes.Select(channels=range(start=start, stop=stop)):
            return writer.cut(x, 2, start, stop)
        case nodes.Select():
            return op("Gather", x, writer.ints(*node.channels), axis=2)
        case nodes.Concat():
            pairs = zip((x, *others), node.inputs, strict=True)
            return op(
                "Concat",
                *(writer.over_time(p) if isinstance(n, nodes.Constant) else p for p, n in pairs),
                axis=2,
            )
        case nodes.Map():
            return _map(writer, node.function, x, *others)
        case nodes.Reduce(function="sum"):
            return op("ReduceSum", x, writer.ints(2))
        case nodes.Reduce():
            return op("ReduceMax", x, axes=[2])
        case nodes.Normalize():
            x = op("Sub", x, op("ReduceMean", x, axes=[2])) if node.centred else x
            power = op("ReduceMean", op("Mul", x, x), axes=[2])
            return op("Div", x, op("Sqrt", op("Add", power, node.epsilon)))
        case nodes.Linear():
            return op("Add", op("MatMul", x, node.weight.T), node.bias)
        case nodes.Embedding():
            return op("Gather", node.table, writer.reshape(x, 0, 0))
        case nodes.Delay():
            return writer.cut(writer.with_history(x, node.steps, node.width), 1, 0, -node.steps)
        case nodes.Mean():
            return _mean(writer, node, x)
        case nodes.Filter():
            return write_filter(writer, node, x)
        case nodes.Feedback():
            return write_feedback(writer, node, x)
        case nodes.Recurrent():
            return _recur(writer, node, x)
        case nodes.Attention(window=int(window)):
            return _attend(writer, node, x, window)
    raise no_form(node, "ONNX")


def _map(writer: Writer, function: str, x: str, *others: str) -> str:
    op = writer.op
    match function:
        case "gelu":
            return op("Mul", op("Mul", x, 0.5), op("Add", op("Erf", op("Mul", x, 0.5**0.5)), 1.0))
        case "expm1":  # as tanh(x/2) (exp(x) + 1), which does not cancel near zero
            return op("Mul", op("Tanh", op("Mul", x, 0.5)), op("Add", op("Exp", x), 1.0))
        case "less" | "less_equal":
            test = op("Less" if function == "less" else "LessOrEqual", x, *others)
            return op("Cast", test, to=TensorProto.FLOAT)
        case "where":
            return op("Where", op("Cast", x, to=TensorProto.BOOL), *others)
    return op({"minimum": "Min", "maximum": "Max"}.get(function, function.title()), x, *others)


def _mean(writer: Writer, node: nodes.Mean, x: str) -> str:
    op, wide = writer.op, TensorProto.DOUBLE
    total, count = writer.read_state(1, node.width, kind=wide), writer.read_state(kind=wide)
    sums = op("Add", total, op("CumSum", op("Cast", x, to=wide), writer.constant(1, "i8")))
    counts = op(
        "Add", writer.reshape(count, -1, 1), op("Cast", op("Add", writer.steps(), 1.0), to=wide)
    )
    writer.write_state(total, writer.cut(sums, 1, -1))
    writer.write_state(count, writer.reshape(writer.cut(counts, 1, -1), -1))
    return op("Cast", op("Div", sums, writer.reshape(counts, 0, 0, 1)), to=TensorProto.FLOAT)


def _recur(writer: Writer, node: nodes.Recurrent, x: str) -> str:
    op, gates, is_lstm = writer.op, node.inputs[0], node.cell == "lstm"
    assert isinstance(gates, nodes.Linear)
    order = [0, 3, 1, 2] if is_lstm else [1, 0, 2]  # ONNX's gates, among torch's

    def reordered(values: Array) -> Array:
        return values.reshape(len(order), node.width, -1)[order].reshape(1, *values.shape)

    state = writer.read_state(*node.start.shape)
    starts = op("Transpose", op("Add", state, node.start), perm=[1, 0, 2])
    y, *ends = writer.several(
        2 + is_lstm,
        node.cell.upper(),
        *(op("Transpose", x, perm=[1, 0, 2]), reordered(gates.weight), reordered(node.weight)),
        *(np.concatenate([reordered(gates.bias), reordered(node.bias)], axis=1), ""),
        *(writer.cut(starts, 0, i, i + 1) for i in range(1 + is_lstm)),
        hidden_size=node.width,
        **({} if is_lstm else {"linear_before_reset": 1}),
    )
    after = op("Transpose", op("Concat", *ends, axis=0), perm=[1, 0, 2])
    writer.write_state(state, op("Sub", after, node.start))
    return op("Transpose", op("Squeeze", y, writer.ints(1)), perm=[1, 0, 2])


def _attend(writer: Writer, node: nodes.Attention, qkv: str, window: int) -> str:
    op, heads, keys = writer.op, node.heads, node.key_size
    memory = writer.with_history(writer.cut(qkv, 2, keys), window - 1, keys + node.width)
    count = writer.read_state()
    later = op("Add", count, op("Cast", writer.time, to=TensorProto.FLOAT))
    writer.write_state(count, op("Min", later, window - 1))

    def by_head(x: str, start: int, width: int, order: list[int]) -> str:
        own = writer.cut(x, 2, start, start + width)
        return op("Transpose", writer.reshape(own, 0, 0, heads, width // heads), perm=order)

    q = op("Mul", by_head(qkv, 0, keys, [0, 2, 1, 3]), (keys // heads) ** -0.5)
    scores = op("MatMul", q, by_head(memory, 0, keys, [0, 2, 3, 1]))
    times, now = (
        op("Sub", writer.steps(window - 1), window - 1),
        writer.reshape(writer.steps(), -1, 1),
    )
    first = op("Max", op("Sub", now, window - 1), op("Neg", writer.reshape(count, -1, 1, 1, 1)))
    is_seen = op("And", op("GreaterOrEqual", times, first), op("LessOrEqual", times, now))
    weights = op("Softmax", op("Where", is_seen, scores, -np.inf), axis=3)
    values = by_head(memory, keys, node.width, [0, 2, 1, 3])
    if writer.block != 1:  # a later NaN would pass a zero weight; its key still spoils its readers
        values = op("Where", op("IsNaN", op("Sub", values, values)), 0.0, values)
    return writer.reshape(
        op("Transpose", op("MatMul", weights, values), perm=[0, 2, 1, 3]), 0, 0, -1
    )
