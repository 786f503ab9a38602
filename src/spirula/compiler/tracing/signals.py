"""What the tracer knows of a tensor: which row, step and channel each of its elements is."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from spirula.compiler.builder import Builder, frozen, graph_type
from spirula.compiler.graph import Array, Node

MIXES = "mixes time steps or rows, so it needs more than the past of one row"


class UnstreamableError(Exception):
    """The present op has no stream. The message ends a sentence that starts with the op."""


class NoRuleError(Exception):
    """The graph has no node for this use of the op. It may still act on each step alone."""


class Steps(NamedTuple):
    """The row and the step of each element. Both have the tensor's rank, and 1 on other axes."""

    rows: Array
    times: Array  # negative in the padding before the start
    is_held: bool = False  # the value is the same at all times, as a knob's is

    @property
    def shape(self) -> tuple[int, ...]:
        return self.rows.shape

    def with_rank(self, rank: int) -> "Steps":
        if rank == self.rows.ndim:
            return self
        shape = (1,) * (rank - self.rows.ndim) + self.shape
        return Steps(self.rows.reshape(shape), self.times.reshape(shape), self.is_held)


def grid(shape: Sequence[int], row_axis: int, time_axis: int | None) -> Steps:
    """The steps of a tensor whose rows and times each run along one axis, from 0."""
    sizes = [size if axis in (row_axis, time_axis) else 1 for axis, size in enumerate(shape)]
    places = np.indices(sizes)
    times = 0 * places[0] if time_axis is None else places[time_axis]
    return Steps(places[row_axis], times, time_axis is None)


@dataclass(eq=False)
class Signal:
    """A tensor that depends on the input."""

    values: Tensor  # on the example. Only its shape and its padding matter.
    source: Node
    steps: Steps
    picks: Array | None = None  # the source's channel at each place; by default, all in order
    moved_by: str = ""  # the op that last changed the steps
    _node: Node | None = field(default=None, init=False)

    @property
    def channel_shape(self) -> tuple[int, ...]:
        """Its shape with 1 on the axes of rows and steps."""
        pairs = zip(self.values.shape, self.steps.shape, strict=True)
        return tuple(1 if steps > 1 else size for size, steps in pairs)

    @property
    def channels(self) -> Array:
        if self.picks is None:
            return np.arange(self.source.width).reshape(self.channel_shape)
        return self.picks

    def node(self, build: Builder) -> Node:
        """A node with its channels in order. Moving them costs nothing until this is asked."""
        if self._node is None:
            self._node = (
                self.source if self.picks is None else build.select(self.source, self.picks)
            )
        return self._node

    def padding(self) -> Array:
        """(width,): its value before the start."""
        is_early, values = self.steps.times < 0, frozen(self.values, graph_type(self.values.dtype))
        early = by_step(values, self.steps.shape)[is_early.ravel()]
        if not len(early):
            return np.zeros(early.shape[1], early.dtype)
        if not np.allclose(early, early[0], rtol=1e-4, atol=1e-5):
            raise UnstreamableError("reads a padding that is not one constant")
        return np.array(early[0])


def by_step(values: Array, steps: Sequence[int]) -> Array:
    """(steps, channels), given the shape of the steps."""
    order = sorted(range(values.ndim), key=lambda axis: steps[axis] == 1)
    return values.transpose(order).reshape(math.prod(steps), -1)


def common_steps(signals: Sequence[Signal], rank: int) -> tuple[Steps, list[int], str]:
    """The steps at which signals meet, how far each lags behind them, and what moved them."""
    every = [signal.steps.with_rank(rank) for signal in signals]
    if all(steps is every[0] for steps in every):
        return every[0], [0] * len(every), signals[0].moved_by
    timed = [steps for steps in every if not steps.is_held]
    widest = max(every, key=lambda steps: steps.rows.size)
    latest = max(timed, key=lambda steps: steps.times.flat[0], default=widest)
    lags = []
    for steps in every:
        pairs = zip(steps.shape, latest.shape, strict=True)
        if not all(own == size or (own == 1 and steps.is_held) for own, size in pairs):
            raise UnstreamableError(MIXES)
        lag = np.zeros(1, int) if steps.is_held else latest.times - steps.times
        if (steps.rows != latest.rows).any() or (lag != lag.flat[0]).any():
            raise UnstreamableError(MIXES)
        lags.append(int(lag.flat[0]))
    return (
        latest,
        lags,
        next(s.moved_by for s, x in zip(signals, every, strict=True) if x is latest),
    )


def delayed_node(build: Builder, signal: Signal, lag: int) -> Node:
    node = signal.node(build)
    return build.delay(node, lag, signal.padding()) if lag else node


def per_step(constant: Tensor, steps: Steps, dtype: torch.dtype) -> Array:
    """A constant that meets a signal, with 1 on the axes of rows and steps."""
    values = frozen(constant, dtype).reshape(
        (1,) * (len(steps.shape) - constant.dim()) + constant.shape
    )
    first = values[tuple(slice(1 if size > 1 else None) for size in steps.shape)]
    if first.size < values.size and (values != first).any():
        raise UnstreamableError(
            "uses a tensor that changes along time or from row to row, and is not made from the "
            "input"
        )
    return first


def in_order(build: Builder, signal: Signal, row_axis: int, time_axis: int) -> Signal:
    """The signal, which must start at rest and run along these axes, from its first step."""
    shape, steps = signal.values.shape, signal.steps
    if max(row_axis, time_axis) >= len(shape):
        raise UnstreamableError("gets a tensor without the axes of rows and time")
    wanted = grid(shape, row_axis, time_axis)
    moved = f", after {signal.moved_by}" if signal.moved_by else ""
    pairs = zip(steps.shape, wanted.shape, strict=True)
    if any(own > size for own, size in pairs) or (steps.rows != wanted.rows).any():
        raise UnstreamableError(f"does not get its rows on axis {row_axis}{moved}")
    if steps.is_held and steps.shape == wanted.shape:
        return replace(signal, steps=wanted)
    lag = wanted.times - steps.times
    if (lag != lag.flat[0]).any():
        raise UnstreamableError(f"does not get the steps in order on axis {time_axis}{moved}")
    if lag.flat[0] < 0:
        raise UnstreamableError(f"reads the future{moved}")
    if lag.flat[0] == 0:
        return signal
    return Signal(signal.values, delayed_node(build, signal, int(lag.flat[0])), wanted)


def along(
    build: Builder, signal: Signal, axes: Sequence[int], apply: Callable[[Node], Node]
) -> tuple[Node, Array | None]:
    """Apply a function to each vector of channels on these axes. Returns the source and picks."""
    if any(signal.steps.shape[axis] > 1 for axis in axes):
        raise UnstreamableError(MIXES)
    shape = signal.channel_shape
    if (size := math.prod(shape[axis] for axis in axes)) == math.prod(shape):
        return apply(signal.node(build)), None
    ends = range(-len(axes), 0)
    groups = np.moveaxis(signal.channels, axes, ends)
    joined = build.concat([apply(build.select(signal.source, g)) for g in groups.reshape(-1, size)])
    inner = (-1,) if len(axes) == 1 else groups.shape[-len(axes) :]
    places = np.arange(joined.width).reshape(*groups.shape[: -len(axes)], *inner)
    return joined, np.moveaxis(places, ends, axes)
