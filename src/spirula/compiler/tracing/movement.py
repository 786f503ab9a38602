"""Ops that only move elements. Each is run on the elements' rows, steps and channels too."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from spirula.compiler.builder import Builder, graph_type
from spirula.compiler.graph import Array, Node
from spirula.compiler.tracing.signals import (
    MIXES,
    NoRuleError,
    Signal,
    Steps,
    UnstreamableError,
    common_steps,
    delayed_node,
    per_step,
)

_SPLITS = frozenset({"chunk", "split", "split_with_sizes", "tensor_split"})
NAMES = _SPLITS | frozenset(
    {"indexing", "narrow", "select", "index_select"}
    | {"unbind", "transpose", "swapaxes", "swapdims", "permute", "movedim", "mT"}
    | {"moveaxis", "T", "t", "view", "reshape", "view_as", "reshape_as", "flatten", "unflatten"}
    | {"squeeze", "unsqueeze", "expand", "expand_as", "broadcast_to", "repeat", "tile", "flip"}
    | {"repeat_interleave", "roll"}
)


def move(build: Builder, x: Signal, op: Callable[[Tensor], Any], name: str) -> Any:
    """`op` gives a tensor or several."""

    def moved(labels: Array) -> list[Array]:
        whole = torch.from_numpy(np.array(labels, order="C")).expand(x.values.shape)
        results = op(whole.contiguous() if name.startswith("view") else whole)
        return [part.numpy() for part in ([results] if isinstance(results, Tensor) else results)]

    values = op(x.values)
    if name in _SPLITS and len(values) > 1 and _cuts_channels(x, values[0]):  # a common case
        picks = op(torch.from_numpy(np.array(x.channels)))
        return tuple(
            Signal(part, x.source, x.steps, own.numpy(), x.moved_by) if part.numel() else part
            for part, own in zip(values, picks, strict=True)
        )
    labels = zip(moved(x.steps.rows), moved(x.steps.times), moved(x.channels), strict=True)
    if isinstance(values, Tensor):
        if values.dtype != x.values.dtype:
            raise NoRuleError
        return _resolve(build, x, values, *next(labels))
    return tuple(_resolve(build, x, part, *own) for part, own in zip(values, labels, strict=True))


def _cuts_channels(x: Signal, part: Tensor) -> bool:
    sizes = zip(x.values.shape, part.shape, x.steps.shape, strict=True)
    return [steps for whole, own, steps in sizes if whole != own] == [1]


def _compact(labels: Array) -> Array:
    """With 1 on each axis along which they do not change."""
    labels = labels[tuple(slice(None if stride else 1) for stride in labels.strides)]
    for axis in range(labels.ndim):
        if labels.shape[axis] > 1 and (labels == (first := labels.take([0], axis))).all():
            labels = first
    return labels


def _resolve(
    build: Builder, x: Signal, values: Tensor, rows: Array, times: Array, channels: Array
) -> Signal | Tensor:
    if not values.numel():
        return values
    rows, times, channels = map(_compact, (rows, times, channels))
    if times.size == 1 and not x.steps.is_held:
        raise UnstreamableError("picks out one step of the whole sequence")
    shape = np.broadcast_shapes(rows.shape, times.shape)
    if any(steps > 1 and size > 1 for steps, size in zip(shape, channels.shape, strict=True)):
        raise UnstreamableError("puts steps and channels on one axis")
    if x.steps.is_held:  # copies of a held value stand for its steps
        shape = tuple(n if c == 1 else 1 for n, c in zip(values.shape, channels.shape, strict=True))
    steps = Steps(np.broadcast_to(rows, shape), np.broadcast_to(times, shape), x.steps.is_held)
    is_same = shape == x.steps.shape and all(map(np.array_equal, steps[:2], x.steps[:2]))
    first, was = times.flat[0], x.steps.times.flat[0]
    keeps_time = first == was and np.array_equal(np.unique(times)[:2], times.ravel()[:2])
    moved_by = x.moved_by if is_same or (keeps_time and x.moved_by) else build.origin
    result = Signal(values, x.source, x.steps if is_same else steps, None, moved_by)
    return replace(result, picks=np.broadcast_to(channels, result.channel_shape))


def concatenate(build: Builder, parts: Sequence[Signal | Tensor], axis: int) -> Signal:
    values = torch.cat([x.values if isinstance(x, Signal) else x for x in parts], axis)
    axis, dtype = axis % values.dim(), graph_type(values.dtype)
    parts = [x for x in parts if isinstance(x, Signal) or x.numel()]
    signals = [x for x in parts if isinstance(x, Signal)]
    if any(x.steps.shape[axis] > 1 and not x.steps.is_held for x in signals):
        if len(signals) > 1:
            raise UnstreamableError("joins pieces along time or rows")
        before = sum(
            x.shape[axis] for x in parts[: _place(signals[0], parts)] if isinstance(x, Tensor)
        )
        return _padded(build, signals[0], values, axis, before)
    signals = [with_channels_on(x, axis) for x in signals]
    steps, lags, moved_by = common_steps(signals, values.dim())
    # Delays are made shortest first, so that each can go on from the last.
    nodes = {
        x: delayed_node(build, x, lag)
        for lag, x in sorted(zip(lags, signals, strict=True), key=lambda p: p[0])
    }
    sources, picks, remaining = list[Node](), [], iter(signals)
    for part in parts:
        if isinstance(part, Signal):
            signal = next(remaining)
            source, shape = build.cast(nodes[signal], dtype), signal.values.shape
            places = np.arange(source.width).reshape(signal.channel_shape)
        else:
            source, shape = build.constant(own := per_step(part, steps, dtype), dtype), part.shape
            places = np.arange(source.width).reshape(own.shape)
        wanted = [1 if n > 1 else size for size, n in zip(shape, steps.shape, strict=True)]
        picks.append(np.broadcast_to(places, wanted) + sum(node.width for node in sources))
        sources.append(source)
    return Signal(values, build.concat(sources), steps, np.concatenate(picks, axis), moved_by)


def _place(signal: Signal, parts: Sequence[Signal | Tensor]) -> int:
    return next(i for i, part in enumerate(parts) if part is signal)


def with_channels_on(x: Signal, axis: int) -> Signal:
    """Copies of a held value along this axis are channels after all."""
    if x.steps.shape[axis] == 1:
        return x
    steps = Steps(x.steps.rows.take([0], axis), x.steps.times.take([0], axis), True)
    if (steps.rows != x.steps.rows).any():
        raise UnstreamableError(MIXES)
    return replace(x, steps=steps, picks=x.channels.repeat(x.steps.shape[axis], axis))


def pad(
    build: Builder,
    x: Signal,
    pad: Sequence[int],
    mode: str = "constant",
    value: float | None = None,
) -> Signal:
    if mode != "constant":
        raise NoRuleError
    for i, (before, after) in enumerate(zip(pad[::2], pad[1::2], strict=True)):
        axis = x.values.dim() - 1 - i
        if min(before, after) < 0:
            kept = max(-before, 0), x.values.shape[axis] + min(before, 0) + min(after, 0)
            x = move(build, x, lambda t: t.narrow(axis, *kept), "narrow")  # noqa: B023
        if max(before, after) > 0:
            ends = [
                F.pad(x.values.narrow(axis, 0, 0), [0, 0] * i + [max(size, 0), 0], value=value)
                for size in (before, after)
            ]
            x = concatenate(build, [ends[0], x, ends[1]], axis)
    return x


def _padded(build: Builder, x: Signal, values: Tensor, axis: int, before: int) -> Signal:
    """x between constants along time. They stand for the steps before and after its own."""
    rows, times = x.steps.rows.take([0], axis), x.steps.times.take([0], axis)
    places = np.arange(values.shape[axis]).reshape(-1, *[1] * (values.dim() - 1 - axis))
    own = places[: x.values.shape[axis]]
    if (rows != x.steps.rows).any() or (times + own != x.steps.times).any():
        raise UnstreamableError(MIXES)
    if before and times.max() > 0:
        raise UnstreamableError("pads a sequence that has lost its first steps")
    rows, times = np.broadcast_arrays(rows, times + places - before)
    result = replace(x, values=values, steps=Steps(rows, times), moved_by=build.origin)
    result.padding()
    return result
