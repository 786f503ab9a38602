"""A graph as an ONNX model: standard real operators, with the state passed in and out."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx
import torch
from onnx import TensorProto, helper, numpy_helper

from spirula import ops
from spirula.compiler import graph as nodes
from spirula.compiler.graph import Array, Graph, Node, no_form, numpy_type
from spirula.compiler.tracing import Port

_OPSET, _IR_VERSION = 17, 8
_FILTER_BLOCK = 32  # the most steps that one product advances a filter by
_MOST_UNROLLED = 16  # such products
_PROBE_STEPS = 2048
_END = 2**62


def to_onnx(
    graph: Graph, inputs: Sequence[Port], outputs: Sequence[Port], block: int | None
) -> onnx.ModelProto:
    """`block` fixes the steps of a call. The graph's values are float32 or int64."""
    writer, time = _Writer(block), block or "time"
    sources = [
        _info(name, port, time) for name, port in zip(_names("input", inputs), inputs, strict=True)
    ]
    targets = [
        _info(name, port, time)
        for name, port in zip(_names("output", outputs), outputs, strict=True)
    ]
    writer.start(next(x.name for x, port in zip(sources, inputs, strict=True) if not port.is_held))
    values = {
        node: writer.flatten(source.name, port, node)
        for node, source, port in zip(graph.inputs, sources, inputs, strict=True)
    }
    gates = {node.inputs[0] for node in graph.nodes if isinstance(node, nodes.Recurrent)}
    for node in graph.nodes:
        if node in gates:  # ONNX's own cells hold this product
            values[node] = values[node.inputs[0]]
        elif node not in values:
            values[node] = writer.write(node, *(values[x] for x in node.inputs))
    for node, target, port in zip(graph.outputs, targets, outputs, strict=True):
        y = (
            values[node]
            if len(port.shape) == 1
            else writer.reshape(values[node], 0, 0, *port.shape)
        )
        writer.name_as(y, target.name)
    body = helper.make_graph(
        writer.nodes,
        "spirula",
        sources + writer.states,
        targets + writer.next_states,
        [constant for constant in writer.constants if constant.name in writer.used],
    )
    opsets = [helper.make_opsetid("", _OPSET)]
    return helper.make_model(
        body, opset_imports=opsets, ir_version=_IR_VERSION, producer_name="spirula"
    )


def _names(stem: str, ports: Sequence[Port]) -> list[str]:
    return [f"{stem}_{i}" if i else stem for i in range(len(ports))]


def _info(name: str, port: Port, time: int | str) -> onnx.ValueInfoProto:
    is_real = port.dtype.is_floating_point or port.dtype == torch.bool
    shape = ("batch", *([] if port.is_held else [time]), *port.shape)
    return helper.make_tensor_value_info(
        name, TensorProto.FLOAT if is_real else TensorProto.INT64, shape
    )


def _kind(dtype: torch.dtype) -> int:
    return int(helper.np_dtype_to_tensor_dtype(numpy_type(dtype)))


class _Writer:
    def __init__(self, block: int | None) -> None:
        self.block, self._count = block, 0
        self.nodes: list[onnx.NodeProto] = []
        self.constants: list[TensorProto] = []
        self.used: set[str] = set()  # runtimes warn of any other constant
        self.states: list[onnx.ValueInfoProto] = []
        self.next_states: list[onnx.ValueInfoProto] = []

    def start(self, timed: str) -> None:
        """`timed` is an input whose first two sizes are the batch and the time."""
        self.sizes = self.op("Shape", timed, end=2)
        self.time = self.ints(self.block) if self.block else self.cut(self.sizes, 0, 1, 2)

    def flatten(self, x: str, port: Port, node: Node) -> str:
        if port.is_held:
            return self.over_time(self.reshape(x, 0, 1, node.width))
        return x if len(port.shape) == 1 else self.reshape(x, 0, 0, node.width)

    def write(self, node: Node, x: str = "", *others: str) -> str:
        op = self.op
        match node:
            case nodes.Constant():
                return self.constant(node.value)
            case nodes.Cast():
                return op("Cast", x, to=_kind(node.dtype))
            case nodes.Select(channels=range(start=start, stop=stop)):
                return self.cut(x, 2, start, stop)
            case nodes.Select():
                return op("Gather", x, self.ints(*node.channels), axis=2)
            case nodes.Concat():
                pairs = zip((x, *others), node.inputs, strict=True)
                return op(
                    "Concat",
                    *(self.over_time(p) if isinstance(n, nodes.Constant) else p for p, n in pairs),
                    axis=2,
                )
            case nodes.Map():
                return self.map(node.function, x, *others)
            case nodes.Reduce(function="sum"):
                return op("ReduceSum", x, self.ints(2))
            case nodes.Reduce():
                return op("ReduceMax", x, axes=[2])
            case nodes.Normalize():
                x = op("Sub", x, op("ReduceMean", x, axes=[2])) if node.centred else x
                power = op("ReduceMean", op("Mul", x, x), axes=[2])
                return op("Div", x, op("Sqrt", op("Add", power, node.epsilon)))
            case nodes.Linear():
                return op("Add", op("MatMul", x, node.weight.T), node.bias)
            case nodes.Embedding():
                return op("Gather", node.table, self.reshape(x, 0, 0))
            case nodes.Delay():
                return self.cut(self.with_history(x, node.steps, node.width), 1, 0, -node.steps)
            case nodes.Mean():
                return self.mean(node, x)
            case nodes.Filter():
                return self.filter(node, x)
            case nodes.Feedback():
                return self.feed_back(node, x)
            case nodes.Recurrent():
                return self.recur(node, x)
            case nodes.Attention(window=int(window)):
                return self.attend(node, x, window)
        raise no_form(node, "ONNX")

    def map(self, function: str, x: str, *others: str) -> str:
        op = self.op
        match function:
            case "gelu":
                return op(
                    "Mul", op("Mul", x, 0.5), op("Add", op("Erf", op("Mul", x, 0.5**0.5)), 1.0)
                )
            case "expm1":  # as tanh(x/2) (exp(x) + 1), which does not cancel near zero
                return op("Mul", op("Tanh", op("Mul", x, 0.5)), op("Add", op("Exp", x), 1.0))
            case "less" | "less_equal":
                test = op("Less" if function == "less" else "LessOrEqual", x, *others)
                return op("Cast", test, to=TensorProto.FLOAT)
            case "where":
                return op("Where", op("Cast", x, to=TensorProto.BOOL), *others)
        return op({"minimum": "Min", "maximum": "Max"}.get(function, function.title()), x, *others)

    def name(self) -> str:
        self._count += 1
        return f"value_{self._count}"

    def op(self, kind: str, *inputs: Any, **attributes: Any) -> str:
        """An input that is not a name becomes a float32 constant."""
        return self.several(1, kind, *inputs, **attributes)[0]

    def several(self, count: int, kind: str, *inputs: Any, **attributes: Any) -> list[str]:
        names = [x if isinstance(x, str) else self.constant(x, "f4") for x in inputs]
        results = [self.name() for _ in range(count)]
        self.used.update(names)
        self.nodes.append(helper.make_node(kind, names, results, **attributes))
        return results

    def constant(self, values: Any, dtype: Any = None) -> str:
        self.constants.append(
            numpy_helper.from_array(np.array(values, dtype, order="C"), self.name())
        )
        return str(self.constants[-1].name)

    def ints(self, *values: int) -> str:
        return self.constant(values, "i8")

    def cut(self, x: str, axis: int, start: int | str, stop: int | str = _END) -> str:
        return self.op(
            "Slice", x, *(n if isinstance(n, str) else self.ints(n) for n in (start, stop, axis))
        )

    def reshape(self, x: str, *shape: int) -> str:
        return self.op("Reshape", x, self.ints(*shape))

    def over_time(self, x: str) -> str:
        return self.op("Expand", x, self.op("Concat", self.sizes, self.ints(1), axis=0))

    def steps(self, more: int = 0) -> str:
        """0, 1, ... in float32, for the steps of a call and some more."""
        stop = self.op("Cast", self.op("Squeeze", self.time), to=TensorProto.FLOAT)
        return self.op("Range", 0.0, self.op("Add", stop, more), 1.0)

    def read_state(self, *shape: int, kind: int = TensorProto.FLOAT) -> str:
        name = f"state_{len(self.states)}"
        self.states.append(helper.make_tensor_value_info(name, kind, ("batch", *shape)))
        self.next_states.append(
            helper.make_tensor_value_info(f"next_{name}", kind, ("batch", *shape))
        )
        return name

    def write_state(self, state: str, value: str) -> None:
        self.name_as(value, f"next_{state}")

    def name_as(self, value: str, name: str) -> None:
        self.used.add(value)
        self.nodes.append(helper.make_node("Identity", [value], [name]))

    def with_history(self, x: str, length: int, width: int) -> str:
        """The last `length` steps of earlier calls, then x."""
        state = self.read_state(length, width)
        joined = self.op("Concat", state, x, axis=1)
        self.write_state(state, self.cut(joined, 1, self.time))
        return joined

    def mean(self, node: nodes.Mean, x: str) -> str:
        op, wide = self.op, TensorProto.DOUBLE
        total, count = self.read_state(1, node.width, kind=wide), self.read_state(kind=wide)
        sums = op("Add", total, op("CumSum", op("Cast", x, to=wide), self.constant(1, "i8")))
        counts = op(
            "Add", self.reshape(count, -1, 1), op("Cast", op("Add", self.steps(), 1.0), to=wide)
        )
        self.write_state(total, self.cut(sums, 1, -1))
        self.write_state(count, self.reshape(self.cut(counts, 1, -1), -1))
        return op("Cast", op("Div", sums, self.reshape(counts, 0, 0, 1)), to=TensorProto.FLOAT)

    def filter(self, node: nodes.Filter, x: str) -> str:
        """Its state is the history of w and then, where float32 needs one, the level."""
        op, kind, dtype = self.op, _kind(node.precision), numpy_type(node.precision)
        b, a = torch.from_numpy(node.b), torch.from_numpy(node.a)
        has_level = kind == TensorProto.FLOAT and not ops.state_fits_float32(b, a)
        state = self.read_state(node.order + has_level, node.width, kind=kind)
        x, gains = op("Cast", x, to=kind), node.level_terms.T.astype(dtype) if has_level else None
        if self.block == 1:

            def weighted(values: str, terms: Array) -> str:
                products = op("Mul", values, self.constant(terms.T[::-1], dtype))
                return op("ReduceSum", products, self.ints(1))

            def one_step(past: str, x: str) -> tuple[str, str]:
                w = op("Concat", past, op("Sub", x, weighted(past, node.a)), axis=1)
                return w, weighted(w, node.b)

            w, y = self.about_level(one_step, gains, state, x)
            self.write_state(state, self.cut(w, 1, 1))
            return op("Cast", y, to=TensorProto.FLOAT)

        # The products below would carry a NaN into the past, so it goes around them.
        spoiled = op("CumSum", op("Sub", x, x), self.constant(1, "i8"))
        is_spoiled = op("IsNaN", op("Cast", spoiled, to=TensorProto.FLOAT))
        x = op("Where", is_spoiled, self.constant(0, dtype), x)
        turned = (op("Transpose", value, perm=[2, 1, 0]) for value in (state, x))
        after, y = self.filter_blocks(node, gains, *turned)
        self.write_state(state, op("Add", after, self.cut(spoiled, 1, -1)))
        return op("Cast", op("Add", y, spoiled), to=TensorProto.FLOAT)

    def about_level(
        self, run: Callable[[str, str], tuple[str, str]], gains: Array | None, state: str, x: str
    ) -> tuple[str, str]:
        """`run` gives all of w, and y, from the history and x. A level ends the state and w."""
        if gains is None:
            return run(state, x)
        op, before = self.op, self.cut(state, 1, -1)
        level = op("Add", before, self.cut(state, 1, -2, -1))
        past = op("Sub", self.cut(state, 1, 0, -1), op("Sub", level, before))
        w, y = run(past, op("Sub", x, op("Mul", level, gains[1])))
        return op("Concat", w, level, axis=1), op("Add", y, op("Mul", level, gains[0]))

    def filter_blocks(
        self, node: nodes.Filter, gains: Array | None, state: str, x: str
    ) -> tuple[str, str]:
        """The next state and y, from the state and x as (channels, time, batch)."""
        op, size = self.op, min(_accurate_block(node), self.block or _END)
        step, gains = (
            self.constant(_block_map(node, size)),
            gains if gains is None else gains[..., None, None],
        )
        missing = op("Mod", op("Neg", self.time), self.ints(size))
        x = op("Pad", x, op("Concat", self.ints(0, 0, 0, 0), missing, self.ints(0), axis=0))

        def product(past: str, inputs: str) -> tuple[str, str]:
            both = op("MatMul", step, op("Concat", past, inputs, axis=1))
            return op("Concat", past, self.cut(both, 1, size), axis=1), self.cut(both, 1, 0, size)

        def advance(w: str, inputs: str) -> tuple[str, str]:
            return self.about_level(product, gains, self.cut(w, 1, size), inputs)

        w = op("Pad", state, self.ints(0, size, 0, 0, 0, 0))
        if self.block and self.block <= _MOST_UNROLLED * size:
            parts = []
            for start in range(0, self.block, size):
                w, y = advance(w, self.cut(x, 1, start, start + size))
                parts.append(y)
            y = op("Transpose", op("Concat", *parts, axis=1), perm=[2, 1, 0])
        else:
            shape = self.ints(node.width, -1, size), self.cut(self.sizes, 0, 0, 1)
            x = op("Transpose", op("Reshape", x, op("Concat", *shape, axis=0)), perm=[1, 0, 2, 3])
            w, blocks = self.scan(advance, w, x, _kind(node.precision))
            y = self.reshape(op("Transpose", blocks, perm=[3, 0, 2, 1]), 0, -1, node.width)
        # The last block may have run past the last step.
        used = op("Sub", self.ints(size), missing)
        after = self.cut(w, 1, used, op("Add", used, self.ints(node.order)))
        if gains is not None:
            after = op("Concat", after, self.cut(w, 1, -1), axis=1)
        return op("Transpose", after, perm=[2, 1, 0]), self.cut(y, 1, 0, self.time)

    def feed_back(self, node: nodes.Feedback, x: str) -> str:
        op, wide = self.op, TensorProto.DOUBLE
        a, c, lowest = map(self.constant, (node.a.T, node.c.T, -node.curve[6]))
        square, cube, step, kink, sharpness, level, reach = map(self.constant, node.curve)

        def bend(v: str) -> str:
            spring = op("Mul", op("Mul", v, v), op("Add", square, op("Mul", cube, v)))
            sign = op("Tanh", op("Mul", sharpness, v))
            return op("Add", spring, op("Mul", op("Add", step, op("Mul", kink, v)), sign))

        def advance(state: str, now: str) -> tuple[str, str]:
            v = op("Add", now, echo := self.cut(state, 1, 0, 1))
            force = op(
                "Sub", bend(op("Add", level, op("Min", op("Max", v, lowest), reach))), resting
            )
            later = op("Pad", self.cut(state, 1, 1), self.ints(0, 0, 0, 0, 1, 0))
            return op("Add", later, op("Sub", op("Mul", c, force), op("Mul", a, echo))), v

        state, resting = self.read_state(*node.a.T.shape, kind=wide), bend(level)
        x = op("Unsqueeze", op("Transpose", op("Cast", x, to=wide), perm=[1, 0, 2]), self.ints(2))
        after, v = self.scan(advance, state, x, wide)
        self.write_state(state, after)
        v = op("Transpose", op("Squeeze", v, self.ints(2)), perm=[1, 0, 2])
        return op("Cast", v, to=TensorProto.FLOAT)

    def scan(
        self, advance: Callable[[str, str], tuple[str, str]], state: str, x: str, kind: int
    ) -> list[str]:
        """The last state and all outputs of `advance`, which maps 3-D values, along x."""
        outer, self.nodes, given = self.nodes, [], (self.name(), self.name())
        starts, ends = [
            [helper.make_tensor_value_info(n, kind, [None] * 3) for n in names]
            for names in (given, advance(*given))
        ]
        body, self.nodes = helper.make_graph(self.nodes, "step", starts, ends), outer
        return self.several(2, "Scan", state, x, body=body, num_scan_inputs=1)

    def recur(self, node: nodes.Recurrent, x: str) -> str:
        op, gates, is_lstm = self.op, node.inputs[0], node.cell == "lstm"
        assert isinstance(gates, nodes.Linear)
        order = [0, 3, 1, 2] if is_lstm else [1, 0, 2]  # ONNX's gates, among torch's

        def reordered(values: Array) -> Array:
            return values.reshape(len(order), node.width, -1)[order].reshape(1, *values.shape)

        state = self.read_state(*node.start.shape)
        starts = op("Transpose", op("Add", state, node.start), perm=[1, 0, 2])
        y, *ends = self.several(
            2 + is_lstm,
            node.cell.upper(),
            *(op("Transpose", x, perm=[1, 0, 2]), reordered(gates.weight), reordered(node.weight)),
            *(np.concatenate([reordered(gates.bias), reordered(node.bias)], axis=1), ""),
            *(self.cut(starts, 0, i, i + 1) for i in range(1 + is_lstm)),
            hidden_size=node.width,
            **({} if is_lstm else {"linear_before_reset": 1}),
        )
        after = op("Transpose", op("Concat", *ends, axis=0), perm=[1, 0, 2])
        self.write_state(state, op("Sub", after, node.start))
        return op("Transpose", op("Squeeze", y, self.ints(1)), perm=[1, 0, 2])

    def attend(self, node: nodes.Attention, qkv: str, window: int) -> str:
        op, heads, keys = self.op, node.heads, node.key_size
        memory = self.with_history(self.cut(qkv, 2, keys), window - 1, keys + node.width)
        count = self.read_state()
        later = op("Add", count, op("Cast", self.time, to=TensorProto.FLOAT))
        self.write_state(count, op("Min", later, window - 1))

        def by_head(x: str, start: int, width: int, order: list[int]) -> str:
            own = self.cut(x, 2, start, start + width)
            return op("Transpose", self.reshape(own, 0, 0, heads, width // heads), perm=order)

        q = op("Mul", by_head(qkv, 0, keys, [0, 2, 1, 3]), (keys // heads) ** -0.5)
        scores = op("MatMul", q, by_head(memory, 0, keys, [0, 2, 3, 1]))
        times, now = (
            op("Sub", self.steps(window - 1), window - 1),
            self.reshape(self.steps(), -1, 1),
        )
        first = op("Max", op("Sub", now, window - 1), op("Neg", self.reshape(count, -1, 1, 1, 1)))
        is_seen = op("And", op("GreaterOrEqual", times, first), op("LessOrEqual", times, now))
        weights = op("Softmax", op("Where", is_seen, scores, -np.inf), axis=3)
        values = by_head(memory, keys, node.width, [0, 2, 1, 3])
        if (
            self.block != 1
        ):  # a later NaN would pass a zero weight; its key still spoils its readers
            values = op("Where", op("IsNaN", op("Sub", values, values)), 0.0, values)
        return self.reshape(
            op("Transpose", op("MatMul", weights, values), perm=[0, 2, 1, 3]), 0, 0, -1
        )


def _block_map(node: nodes.Filter, count: int) -> Array:
    """For each channel, the matrix from the history and `count` inputs to their y and then w."""
    basis = torch.eye(node.order + count, dtype=torch.float64)[..., None].expand(-1, -1, node.width)
    b, a = torch.from_numpy(node.b), torch.from_numpy(node.a)
    one = torch.eye(1, node.order + 1, dtype=b.dtype).expand_as(b)
    both = [
        ops.recur(basis[:, node.order :], top, a, basis[:, : node.order])[0] for top in (b, one)
    ]
    return torch.cat(both, dim=1).permute(2, 1, 0).to(node.precision).numpy()


def _accurate_block(node: nodes.Filter) -> int:
    """Clustered poles make a long block's matrix amplify rounding. One step is the recurrence."""
    dtype = numpy_type(node.precision)
    x = np.random.default_rng(0).standard_normal((node.width, _PROBE_STEPS, 1))
    rest = torch.zeros(1, node.order, node.width, dtype=torch.float64)
    signal, b, a = map(torch.from_numpy, (x.T, node.b, node.a))
    exact = ops.recur(signal, b, a, rest)[0].numpy().T
    size = _FILTER_BLOCK
    while size > 1:
        step, w, outputs = _block_map(node, size), np.zeros((node.width, node.order, 1), dtype), []
        for part in np.split(x.astype(dtype), _PROBE_STEPS // size, axis=1):
            both = step @ np.concatenate([w, part], axis=1)
            outputs.append(both[:, :size])
            w = np.concatenate([w, both[:, size:]], axis=1)[:, size:]
        error = np.linalg.norm(np.concatenate(outputs, axis=1) - exact, axis=1)
        if (error <= 1e-5 * np.linalg.norm(exact, axis=1)).all():
            break
        size //= 2
    return size
