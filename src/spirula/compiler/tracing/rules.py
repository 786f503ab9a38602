"""The ops that are nodes of the graph. A rule takes the builder, and then torch's arguments."""

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from spirula.compiler.builder import Builder, frozen, graph_type
from spirula.compiler.graph import (
    Embedding,
    Filter,
    Function,
    Node,
    Normalize,
    Recurrent,
    Reduce,
)
from spirula.compiler.tracing import movement
from spirula.compiler.tracing.signals import (
    MIXES,
    NoRuleError,
    Signal,
    Steps,
    UnstreamableError,
    along,
    common_steps,
    delayed_node,
    in_order,
    per_step,
)


class FinalState:
    """Stands for the last state that an LSTM or a GRU returns. A stream keeps that itself."""

    def __init__(self, values: Tensor) -> None:
        self.values = values


def values_of(x: Any) -> Any:
    return x.values if isinstance(x, Signal) else x


def _only_first_is_signal(x: Any, *weights: Any) -> None:
    if not isinstance(x, Signal) or any(isinstance(weight, Signal) for weight in weights):
        raise NoRuleError


def _elementwise(build: Builder, function: Function, values: Tensor, *operands: Any) -> Signal:
    signals = [x for x in operands if isinstance(x, Signal)]
    steps, lags, moved_by = common_steps(signals, values.dim())
    compared = torch.result_type(*map(values_of, operands)) if "less" in function else values.dtype
    if not compared.is_floating_point or any(x.values.is_complex() for x in signals):
        raise NoRuleError
    dtype, nodes = graph_type(compared), []
    shape = [1 if n > 1 else size for size, n in zip(values.shape, steps.shape, strict=True)]
    width, lag = math.prod(shape), iter(lags)
    for x in operands:
        if isinstance(x, Signal):
            node = delayed_node(build, x, next(lag))
            if node.width not in (1, width):
                places = np.arange(node.width).reshape(x.channel_shape)
                node = build.select(node, np.broadcast_to(places, shape))
            nodes.append(build.cast(node, dtype))
        else:
            value = per_step(x, steps, dtype) if isinstance(x, Tensor) else np.array(x)
            value = value if value.size in (1, width) else np.broadcast_to(value, shape)
            nodes.append(build.constant(value, dtype))
    node = build.cast(build.map(function, *nodes), graph_type(values.dtype))
    picks = None if node.width == width else np.zeros(shape, int)
    return Signal(values, node, steps, picks, moved_by)


def _unary(
    function: Function, op: Callable[[Tensor], Tensor], build: Builder, input: Signal
) -> Signal:
    return _elementwise(build, function, op(input.values), input)


def _binary(
    function: Function, op: Callable[..., Tensor], build: Builder, input: Any, other: Any
) -> Signal:
    values = op(values_of(input), values_of(other))
    is_neutral = not isinstance(other, Signal | Tensor) and other == _NEUTRAL.get(function)
    if is_neutral and values.dtype == input.values.dtype:
        same: Signal = replace(input, values=values)
        return same
    return _elementwise(build, function, values, input, other)


_NEUTRAL = {"add": 0, "sub": 0, "mul": 1, "div": 1}


def _where(build: Builder, condition: Any, input: Any, other: Any) -> Signal:
    values = torch.where(*map(values_of, (condition, input, other)))
    return _elementwise(build, "where", values, condition, input, other)


def _gelu(build: Builder, input: Signal, approximate: str = "none") -> Signal:
    if approximate != "none":
        raise NoRuleError
    return _unary("gelu", F.gelu, build, input)


def _softplus(build: Builder, input: Signal, beta: float = 1, threshold: float = 20) -> Signal:
    if beta != 1 or threshold < 20:
        raise NoRuleError
    return _unary("softplus", F.softplus, build, input)


def cast(build: Builder, x: Signal, values: Tensor) -> Signal:
    """x as `values`, which is the same but for its type."""
    source, target = x.values.dtype, values.dtype
    stays_whole = target == torch.int64 and graph_type(source) == target
    if not (
        source == target or stays_whole or (target.is_floating_point and not source.is_complex)
    ):
        raise NoRuleError
    return replace(x, values=values, source=build.cast(x.source, graph_type(target)))


def _reduce(
    function: str, build: Builder, input: Signal, dim: Any = None, keepdim: bool = False
) -> Signal:
    if dim is None:
        raise UnstreamableError(MIXES)
    if not input.values.is_floating_point():
        raise NoRuleError
    x, axes = input, [axis % input.values.dim() for axis in np.atleast_1d(dim).tolist()]
    for axis in axes:
        if x.steps.shape[axis] > 1:
            raise UnstreamableError(MIXES)
        picks: Any = None
        if x.channel_shape[axis] ** 2 <= x.channels.size:  # few terms, of many channels each
            node, *others = (build.select(x.source, g) for g in np.moveaxis(x.channels, axis, 0))
            for other in others:
                node = build.map("add" if function == "sum" else "maximum", node, other)
        else:
            node, picks = along(
                build, x, [axis], partial(build.add, Reduce, function=function, width=1)
            )
        values = (x.values.sum if function == "sum" else x.values.amax)(axis, keepdim=True)
        x = Signal(values, node, x.steps, picks, x.moved_by)
    result: Signal = x if keepdim else movement.move(build, x, lambda t: t.squeeze(axes), "squeeze")
    return result


def _linear(build: Builder, input: Signal, weight: Tensor, bias: Tensor | None = None) -> Signal:
    _only_first_is_signal(input, weight, bias)
    values = F.linear(input.values, weight, bias)
    if input.steps.is_held and input.steps.shape[-1] > 1:
        input = movement.with_channels_on(input, values.dim() - 1)
    node, picks = along(build, input, [values.dim() - 1], lambda x: build.linear(x, weight, bias))
    return Signal(values, node, input.steps, picks, input.moved_by)


def _embedding(
    build: Builder, input: Signal, weight: Tensor, padding_idx: int | None = None,
    max_norm: float | None = None, norm_type: float = 2.0, scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Signal:  # fmt: skip
    _only_first_is_signal(input, weight)
    if max_norm is not None:
        weight = weight.renorm(norm_type, 0, max_norm)
    values, dtype = F.embedding(input.values, weight), graph_type(weight.dtype)
    table = frozen(weight, dtype)
    ids = (build.select(input.source, channel) for channel in input.channels.reshape(-1, 1))
    nodes = [build.add(Embedding, x, width=table.shape[1], dtype=dtype, table=table) for x in ids]
    steps = Steps(input.steps.rows[..., None], input.steps.times[..., None], input.steps.is_held)
    return Signal(values, build.concat(nodes), steps, None, input.moved_by)


def _normalize(
    centred: bool,
    build: Builder,
    input: Signal,
    shape: Sequence[int],
    weight: Any,
    bias: Any,
    eps: float,
) -> Signal:
    norm = F.layer_norm if centred else F.rms_norm
    values, axes = (
        norm(input.values, list(shape), eps=eps),
        range(input.values.dim())[-len(shape) :],
    )
    node, picks = along(
        build, input, axes, partial(build.add, Normalize, centred=centred, epsilon=eps)
    )
    y = Signal(values, node, input.steps, picks, input.moved_by)
    y = y if weight is None else _binary("mul", torch.mul, build, y, weight)
    return y if bias is None else _binary("add", torch.add, build, y, bias)


def _layer_norm(
    build: Builder, input: Signal, normalized_shape: Sequence[int], weight: Any = None,
    bias: Any = None, eps: float = 1e-5, cudnn_enable: bool = True,
) -> Signal:  # fmt: skip
    return _normalize(True, build, input, normalized_shape, weight, bias, eps)


def _rms_norm(
    build: Builder, input: Signal, normalized_shape: Sequence[int], weight: Any = None,
    eps: float | None = None,
) -> Signal:  # fmt: skip
    eps = torch.finfo(graph_type(input.values.dtype)).eps if eps is None else eps
    return _normalize(False, build, input, normalized_shape, weight, None, eps)


def _delayed(build: Builder, x: Signal, steps: int, age: Any) -> Signal:
    if age is not None:
        raise NoRuleError
    x = in_order(build, x, 0, 1)
    node = x.node(build)
    return Signal(x.values, build.delay(node, steps, np.zeros(node.width)), x.steps)


def _cumsum(build: Builder, input: Signal, dim: int) -> Signal:
    axis, rows = dim % input.values.dim(), input.steps.rows
    if input.steps.shape[axis] == 1 or not input.values.is_floating_point():
        raise NoRuleError
    x = in_order(
        build, input, int(np.argmax([np.ptp(rows, i).max() for i in range(rows.ndim)])), axis
    )
    node = x.node(build)
    b, a = (np.tile(terms, (node.width, 1)) for terms in ([1.0, 0.0], [-1.0]))
    return Signal(x.values, build.add(Filter, node, b=b, a=a), x.steps)


def _recurrent(
    cell: str, build: Builder, input: Signal, hx: Any, weights: list[Tensor], has_biases: bool,
    layers: int, dropout: float, train: bool, bidirectional: bool, batch_first: bool,
) -> tuple[Signal | FinalState, ...]:  # fmt: skip
    starts = list(hx) if cell == "lstm" else [hx]
    if bidirectional:
        raise UnstreamableError("is bidirectional, so it reads the future")
    if any(isinstance(start, Signal) for start in starts):
        raise UnstreamableError("starts from a state that is made from the input")
    if len(weights) != layers * (2 + 2 * has_biases):
        raise UnstreamableError("has a proj_size, which streams lack")
    if any((start != start[:, :1]).any() for start in starts):
        raise UnstreamableError("starts each row from another state")
    values = getattr(torch, cell)(
        input.values, hx, weights, has_biases, layers, 0.0, False, False, batch_first
    )
    x = in_order(build, input, *((0, 1) if batch_first else (1, 0)))
    node: Node = x.node(build)
    for layer in range(layers):
        own = weights[layer * (size := len(weights) // layers) : (layer + 1) * size]
        biases = own[2:] or [own[1].new_zeros(len(own[1]))] * 2
        node = build.add(
            Recurrent,
            build.linear(node, own[0], biases[0]),
            width=own[1].shape[1],
            cell=cell,
            weight=frozen(own[1], node.dtype),
            bias=frozen(biases[1], node.dtype),
            start=frozen(torch.stack([start[layer, 0] for start in starts]), node.dtype),
        )
    return Signal(values[0], node, x.steps), *map(FinalState, values[1:])


def _cat(build: Builder, tensors: Sequence[Any], dim: int = 0, axis: int | None = None) -> Signal:
    return movement.concatenate(build, tensors, dim if axis is None else axis)


def _swapped(rule: Callable[..., Signal]) -> Callable[..., Signal]:
    return lambda build, input, other: rule(build, other, input)


_UNARY: tuple[Function, ...] = "abs", "sqrt", "exp", "expm1", "log", "tanh", "sigmoid"
_BINARY: tuple[Function, ...] = "add", "sub", "mul", "div", "minimum", "maximum"
_less, _less_equal = (
    partial(_binary, "less", operator.lt),
    partial(_binary, "less_equal", operator.le),
)
RULES: dict[str, Callable[..., Any]] = {
    **{name: partial(_unary, name, getattr(torch, name)) for name in _UNARY},
    **{name: partial(_binary, name, getattr(torch, name)) for name in _BINARY},
    **{"lt": _less, "le": _less_equal, "gt": _swapped(_less), "ge": _swapped(_less_equal)},
    **dict.fromkeys(["cat", "concat", "concatenate"], _cat),
    "where": _where,
    "gelu": _gelu,
    "softplus": _softplus,
    "sum": partial(_reduce, "sum"),
    "amax": partial(_reduce, "max"),
    "linear": _linear,
    "embedding": _embedding,
    "layer_norm": _layer_norm,
    "rms_norm": _rms_norm,
    "pad": movement.pad,
    "delayed": _delayed,
    "cumsum": _cumsum,
    "gru": partial(_recurrent, "gru"),
    "lstm": partial(_recurrent, "lstm"),
}
