"""Recursive filters in ONNX, as a matrix product for each block of steps, and feedback loops."""

from collections.abc import Callable

import numpy as np
import torch
from onnx import TensorProto

from spirula import ops
from spirula.compiler import graph as nodes
from spirula.compiler.graph import Array, numpy_type
from spirula.compiler.targets.onnx.writer import END, Writer, type_code

_FILTER_BLOCK = 32  # the most steps that one product advances a filter by
_MOST_UNROLLED = 16  # such products
_PROBE_STEPS = 2048


def write_filter(writer: Writer, node: nodes.Filter, x: str) -> str:
    """Its state is the history of w and then, where float32 needs one, the level."""
    op, kind, dtype = writer.op, type_code(node.precision), numpy_type(node.precision)
    b, a = torch.from_numpy(node.b), torch.from_numpy(node.a)
    has_level = kind == TensorProto.FLOAT and not ops.state_fits_float32(b, a)
    state = writer.read_state(node.order + has_level, node.width, kind=kind)
    x, gains = op("Cast", x, to=kind), node.level_terms.T.astype(dtype) if has_level else None
    if writer.block == 1:

        def weighted(values: str, terms: Array) -> str:
            products = op("Mul", values, writer.constant(terms.T[::-1], dtype))
            return op("ReduceSum", products, writer.ints(1))

        def one_step(past: str, x: str) -> tuple[str, str]:
            w = op("Concat", past, op("Sub", x, weighted(past, node.a)), axis=1)
            return w, weighted(w, node.b)

        w, y = _about_level(writer, one_step, gains, state, x)
        writer.write_state(state, writer.cut(w, 1, 1))
        return op("Cast", y, to=TensorProto.FLOAT)

    # The products below would carry a NaN into the past, so it goes around them.
    spoiled = op("CumSum", op("Sub", x, x), writer.constant(1, "i8"))
    is_spoiled = op("IsNaN", op("Cast", spoiled, to=TensorProto.FLOAT))
    x = op("Where", is_spoiled, writer.constant(0, dtype), x)
    turned = (op("Transpose", value, perm=[2, 1, 0]) for value in (state, x))
    after, y = _filter_blocks(writer, node, gains, *turned)
    writer.write_state(state, op("Add", after, writer.cut(spoiled, 1, -1)))
    return op("Cast", op("Add", y, spoiled), to=TensorProto.FLOAT)


def _about_level(
    writer: Writer,
    run: Callable[[str, str], tuple[str, str]],
    gains: Array | None,
    state: str,
    x: str,
) -> tuple[str, str]:
    """`run` gives all of w, and y, from the history and x. A level ends the state and w."""
    if gains is None:
        return run(state, x)
    op, before = writer.op, writer.cut(state, 1, -1)
    level = op("Add", before, writer.cut(state, 1, -2, -1))
    past = op("Sub", writer.cut(state, 1, 0, -1), op("Sub", level, before))
    w, y = run(past, op("Sub", x, op("Mul", level, gains[1])))
    return op("Concat", w, level, axis=1), op("Add", y, op("Mul", level, gains[0]))


def _filter_blocks(
    writer: Writer, node: nodes.Filter, gains: Array | None, state: str, x: str
) -> tuple[str, str]:
    """The next state and y, from the state and x as (channels, time, batch)."""
    op, size = writer.op, min(_accurate_block(node), writer.block or END)
    step, gains = (
        writer.constant(_block_map(node, size)),
        gains if gains is None else gains[..., None, None],
    )
    missing = op("Mod", op("Neg", writer.time), writer.ints(size))
    x = op("Pad", x, op("Concat", writer.ints(0, 0, 0, 0), missing, writer.ints(0), axis=0))

    def product(past: str, inputs: str) -> tuple[str, str]:
        both = op("MatMul", step, op("Concat", past, inputs, axis=1))
        return op("Concat", past, writer.cut(both, 1, size), axis=1), writer.cut(both, 1, 0, size)

    def advance(w: str, inputs: str) -> tuple[str, str]:
        return _about_level(writer, product, gains, writer.cut(w, 1, size), inputs)

    w = op("Pad", state, writer.ints(0, size, 0, 0, 0, 0))
    if writer.block and writer.block <= _MOST_UNROLLED * size:
        parts = []
        for start in range(0, writer.block, size):
            w, y = advance(w, writer.cut(x, 1, start, start + size))
            parts.append(y)
        y = op("Transpose", op("Concat", *parts, axis=1), perm=[2, 1, 0])
    else:
        shape = writer.ints(node.width, -1, size), writer.cut(writer.sizes, 0, 0, 1)
        x = op("Transpose", op("Reshape", x, op("Concat", *shape, axis=0)), perm=[1, 0, 2, 3])
        w, blocks = writer.scan(advance, w, x, type_code(node.precision))
        y = writer.reshape(op("Transpose", blocks, perm=[3, 0, 2, 1]), 0, -1, node.width)
    # The last block may have run past the last step.
    used = op("Sub", writer.ints(size), missing)
    after = writer.cut(w, 1, used, op("Add", used, writer.ints(node.order)))
    if gains is not None:
        after = op("Concat", after, writer.cut(w, 1, -1), axis=1)
    return op("Transpose", after, perm=[2, 1, 0]), writer.cut(y, 1, 0, writer.time)


def write_feedback(writer: Writer, node: nodes.Feedback, x: str) -> str:
    op, wide = writer.op, TensorProto.DOUBLE
    a, c, lowest = map(writer.constant, (node.a.T, node.c.T, -node.curve[6]))
    square, cube, step, kink, sharpness, level, reach = map(writer.constant, node.curve)

    def bend(v: str) -> str:
        spring = op("Mul", op("Mul", v, v), op("Add", square, op("Mul", cube, v)))
        sign = op("Tanh", op("Mul", sharpness, v))
        return op("Add", spring, op("Mul", op("Add", step, op("Mul", kink, v)), sign))

    def advance(state: str, now: str) -> tuple[str, str]:
        v = op("Add", now, echo := writer.cut(state, 1, 0, 1))
        force = op("Sub", bend(op("Add", level, op("Min", op("Max", v, lowest), reach))), resting)
        later = op("Pad", writer.cut(state, 1, 1), writer.ints(0, 0, 0, 0, 1, 0))
        return op("Add", later, op("Sub", op("Mul", c, force), op("Mul", a, echo))), v

    state, resting = writer.read_state(*node.a.T.shape, kind=wide), bend(level)
    x = op("Unsqueeze", op("Transpose", op("Cast", x, to=wide), perm=[1, 0, 2]), writer.ints(2))
    after, v = writer.scan(advance, state, x, wide)
    writer.write_state(state, after)
    v = op("Transpose", op("Squeeze", v, writer.ints(2)), perm=[1, 0, 2])
    return op("Cast", v, to=TensorProto.FLOAT)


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
