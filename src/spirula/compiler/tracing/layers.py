"""Spirula's layers whose arithmetic is a node of its own. All others are traced like any module."""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from spirula.compiler.builder import Builder, frozen, graph_type
from spirula.compiler.graph import (
    Attention,
    Bank,
    Chunked,
    Convolution,
    Delay,
    Feedback,
    Filter,
    Mean,
    Node,
    Reverse,
)
from spirula.compiler.tracing.signals import Signal, UnstreamableError, in_order
from spirula.compiler.tracing.tensor import Traced, example_of, recording, spoil
from spirula.layers import RTF, AttentionBlock, Composite, Layer, RunningMean
from spirula.layers.bank import FilterBank
from spirula.layers.fixed import FeedbackLoop, FixedFilter
from spirula.layers.wrappers import stand_in

Rule = Callable[[Any, Builder, Node], Node]


class Use(NamedTuple):
    """One call of a layer, and the nodes that it made."""

    name: str
    is_subclass: bool  # of the user's
    nodes: list[Node]


def _rtf(layer: RTF, build: Builder, x: Node) -> Node:
    b, a = (frozen(part, torch.float64) for part in layer.coefficients())
    unstable = layer.unstable_channels().numpy(force=True).nonzero()[0]
    b[unstable] = a[unstable] = 0
    y = build.add(Filter, x, b=b, a=np.ascontiguousarray(a[:, 1:]))
    if not len(unstable):
        return y
    # An unstable recurrence amplifies its own rounding, so those channels convolve instead.
    taps = frozen(layer.kernel(layer.period, torch.float64), torch.float64)[unstable]
    chosen = build.select(x, unstable)
    convolved = build.add(Convolution, chosen, taps=taps, channels=tuple(unstable.tolist()))
    places = np.arange(x.width)
    places[unstable] = x.width + np.arange(len(unstable))
    return build.select(build.concat([y, convolved]), places)


def _both_ways(layer: RTF, build: Builder, x: Node) -> Node:
    if len(unstable := layer.unstable_channels().nonzero()):
        raise UnstreamableError(
            f"has {len(unstable)} unstable filters, which have no usable recurrence. "
            'Train with constraint="stable"'
        )
    b, a = (frozen(part, torch.float64) for part in layer.coefficients())
    (b, b_back), (a, a_back) = np.split(b, 2), np.split(np.ascontiguousarray(a[:, 1:]), 2)
    # The backward filters start at the next step.
    ahead = build.add(Filter, build.add(Delay, build.add(Reverse, x), steps=1), b=b_back, a=a_back)
    return build.map("add", build.add(Reverse, ahead), build.add(Filter, x, b=b, a=a))


def _bank(layer: FilterBank, build: Builder, x: Node) -> Node:
    weights = {**layer.weights()._asdict(), "weight": layer.head.weight, "bias": layer.head.bias}
    arrays = {name: frozen(values, x.dtype) for name, values in weights.items()}
    sizes = {"width": layer.outputs, "intervals": layer.intervals, "backward": layer.backward}
    return build.add(Bank, x, **arrays, **sizes)


def _reads_ahead(layer: Layer, build: Builder, x: Node) -> Node:
    raise UnstreamableError(
        "is bidirectional, so it reads the future. Build it with bidirectional=False, or fit a "
        "classifier with --causal"
    )


def _fixed(layer: FixedFilter, build: Builder, x: Node) -> Node:
    return build.add(Filter, x, b=frozen(layer.b, torch.float64), a=frozen(layer.a, torch.float64))


def _loop(layer: FeedbackLoop, build: Builder, x: Node) -> Node:
    a, c, curve = (frozen(part, torch.float64) for part in (layer.a, layer.c, layer.curve))
    return build.add(Feedback, x, a=a, c=c, curve=curve)


def _attention(layer: AttentionBlock, build: Builder, x: Node) -> Node:
    sizes = {"heads": layer.heads, "key_size": layer.k_size, "window": layer.window}
    return build.add(Attention, x, width=layer.v_size, **sizes)


def _mean(layer: RunningMean, build: Builder, x: Node) -> Node:
    return build.add(Mean, x)


def _chunked(layer: Layer, build: Builder, x: Node) -> Node:
    own = stand_in(layer)
    for module in own.modules():
        for name in ("forward", "_forward", "_read_from_rest"):
            vars(module).pop(name, None)  # the patches of `prepare`
    own = copy.deepcopy(own).requires_grad_(False)
    device = next(own.parameters(), torch.empty(0)).device
    y = own.chunk(torch.zeros(1, 1, x.width, dtype=x.dtype, device=device), own.init_state(1))[0]
    return build.add(Chunked, x, width=y.shape[2], dtype=graph_type(y.dtype), layer=own)


def _as_node(layer: Layer, rule: Rule, own: Callable[..., Tensor], x: Tensor, *masks: Any) -> Any:
    """Stands in for a layer's method. The example's values do not matter, so none is computed."""
    if not isinstance(x, Traced):
        return own(x, *masks)
    if x.signal is None:
        return spoil(own(x.example, *map(example_of, masks)), x.problem)
    active, given = recording.get(), x.signal

    def record() -> Signal:
        if any(mask is not None for mask in masks):
            raise UnstreamableError("is given lengths or resets. A stream has its own reset()")
        signal = in_order(active.build, given, 0, 1)
        node = rule(layer, active.build, signal.node(active.build))
        return Signal(signal.values.new_ones(*x.shape[:2], node.width), node, signal.steps)

    return active.run(type(layer).__name__, record, lambda: own(x.example, *map(example_of, masks)))


def _noting(layer: Layer, own: Callable[..., Tensor], uses: list[Use], *given: Any) -> Tensor:
    build = recording.get().build
    build.forget_delays()
    start = len(build.nodes)
    y = own(*given)
    kind = type(layer)
    uses.append(Use(kind.__name__, not kind.__module__.startswith("spirula."), build.nodes[start:]))
    return y


def _is_ours(module: nn.Module) -> bool:
    """Whether it is a layer whose arithmetic is Spirula's own."""
    return isinstance(module, Layer) and type(module)._forward.__module__.startswith("spirula.")


def prepare(model: nn.Module, whole: bool = False) -> list[Use]:
    """Make a model's stand-in traceable. The result will list each layer's nodes, by use.

    Only for `whole` sequences may a layer read the future.
    """
    uses: list[Use] = []
    for module in model.modules():
        patches = vars(module)
        rule: Rule
        if _is_ours(module) and isinstance(module, RTF | FilterBank) and module.bidirectional:
            rule = (_both_ways if isinstance(module, RTF) else _bank) if whole else _reads_ahead
            patches["_forward"] = partial(_as_node, module, rule, module._forward)
        elif isinstance(module, Layer) and not isinstance(module, Composite):
            if not _is_ours(module):
                patches["_forward"] = partial(_as_node, module, _chunked, module._forward)
            elif isinstance(module, RTF | RunningMean):
                rule = _rtf if isinstance(module, RTF) else _mean
                patches["_forward"] = partial(_as_node, module, rule, module._forward)
            elif isinstance(module, FixedFilter | FeedbackLoop):
                rule = _fixed if isinstance(module, FixedFilter) else _loop
                patches["_forward"] = partial(_as_node, module, rule, module._forward)
            elif isinstance(module, AttentionBlock):
                own = module._read_from_rest
                patches["_read_from_rest"] = partial(_as_node, module, _attention, own)
            patches["_forward"] = partial(_noting, module, module._forward, uses)
        patches["forward"] = module.forward  # so it is not plain, and its parent calls it
    return uses
