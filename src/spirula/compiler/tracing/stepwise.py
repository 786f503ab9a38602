"""An op that the graph lacks streams in torch, if a trial shows it acts on each step alone."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from spirula.compiler.builder import Builder, graph_type
from spirula.compiler.graph import Stepwise
from spirula.compiler.tracing.signals import (
    Signal,
    Steps,
    UnstreamableError,
    common_steps,
    delayed_node,
)

_REFUSAL = "does not act on each step alone, or is random"


@dataclass
class _Operand:
    """Where a signal goes among the op's arguments."""

    shape: tuple[int, ...]  # with -1 on the one axis that takes all the steps
    dtype: torch.dtype


@dataclass
class _Call:
    """The op on (steps, width) tensors, with its other arguments frozen."""

    op: Callable[..., Any]
    arguments: Any
    result: int  # among its results
    axis: int = 0  # of that result, which holds the steps

    def results(self, *inputs: Tensor) -> list[Any]:
        given = iter(inputs)

        def fill(operand: _Operand) -> Tensor:
            axis, shape = operand.shape.index(-1), [n for n in operand.shape if n != -1]
            return next(given).to(operand.dtype).reshape(-1, *shape).movedim(0, axis)

        positional, named = pytree.tree_map_only(_Operand, fill, self.arguments)
        return pytree.tree_leaves(self.op(*positional, **named))

    def __call__(self, *inputs: Tensor) -> Tensor:
        y: Tensor = self.results(*inputs)[self.result]
        return y.movedim(self.axis, 0).reshape(len(inputs[0]), -1).to(graph_type(y.dtype))


def stepwise(build: Builder, op: Callable[..., Any], arguments: Any, values: Any) -> Any:
    """`values` is what the op gave on the example. Returns the same with signals for tensors."""
    originals = [x for x in pytree.tree_leaves(arguments) if isinstance(x, Signal)]
    widest = max(originals, key=lambda x: x.values.dim())
    lifted = {x: _with_axes_of(widest, x) for x in originals}
    signals, rank = [lifted[x] for x in originals], widest.values.dim()
    steps, lags, moved_by = common_steps(signals, rank)
    axes = [axis - rank for axis, size in enumerate(steps.shape) if size > 1]
    if not axes or any(x.values.dim() < -axes[-1] for x in signals):
        raise UnstreamableError(_REFUSAL)

    def freeze(x: Any) -> Any:
        if isinstance(x, Signal):
            shape = list(lifted[x].channel_shape)
            shape[axes[-1]] = -1
            return _Operand(tuple(shape[: x.values.dim()]), x.values.dtype)
        return x.detach().clone() if isinstance(x, Tensor) else x

    noise = torch.Generator().manual_seed(0)
    probes = [_probe(x, steps, noise) for x in signals]
    flat = [_by_step(probe, axes) for probe in probes]
    given = iter(probes)
    positional, named = pytree.tree_map_only(
        Signal, lambda x: next(given).flatten(x.values.dim() - 1), arguments
    )
    nodes = [delayed_node(build, x, lag) for x, lag in zip(signals, lags, strict=True)]
    frozen, (parts, structure) = pytree.tree_map(freeze, arguments), pytree.tree_flatten(values)
    try:
        expected = pytree.tree_leaves(op(*positional, **named))
        calls = [_tried(_Call(op, frozen, i), flat, expected[i], axes) for i in range(len(parts))]
    except (RuntimeError, IndexError, ValueError, AttributeError, StopIteration):
        raise UnstreamableError(_REFUSAL) from None
    results = []
    for call, part in zip(calls, parts, strict=True):
        shape = [1] * part.dim()
        for axis in axes:
            shape[call.axis + axis - axes[-1]] = steps.shape[axis]
        own = Steps(steps.rows.reshape(shape), steps.times.reshape(shape), steps.is_held)
        width, dtype = part.numel() // math.prod(shape), graph_type(part.dtype)
        node = build.add(Stepwise, *nodes, width=width, dtype=dtype, function=call)
        results.append(
            Signal(part, node, steps if own.shape == steps.shape else own, None, moved_by)
        )
    return pytree.tree_unflatten(results, structure)


def _with_axes_of(other: Signal, x: Signal) -> Signal:
    """x with more axes at its end, if its steps lie on the same first axes as the other's."""
    more = (..., *[None] * (other.values.dim() - x.values.dim()))
    steps = Steps(x.steps.rows[more], x.steps.times[more], x.steps.is_held)
    if steps.shape != other.steps.shape:
        return x
    return replace(x, values=x.values[more], steps=steps, picks=x.channels[more])


def _probe(x: Signal, steps: Steps, noise: torch.Generator) -> Tensor:
    """Values that differ from step to step, and are in the domain of most functions."""
    shape = torch.broadcast_shapes(x.values.shape, steps.shape[-x.values.dim() :])
    if not x.values.is_floating_point():
        return x.values.expand(shape).clone()
    return (0.1 + 0.8 * torch.rand(shape, generator=noise)).to(x.values)


def _by_step(x: Tensor, axes: Sequence[int]) -> Tensor:
    moved = x.movedim(tuple(axes), tuple(range(len(axes))))
    return moved.reshape(math.prod(moved.shape[: len(axes)]), -1)


def _tried(call: _Call, inputs: list[Tensor], whole: Tensor, axes: Sequence[int]) -> _Call:
    """Find the result's axis of steps, and check that steps give the same alone and reversed."""
    many, one = (call.results(*(x[:n] for x in inputs))[call.result] for n in (None, 1))
    call.axis = next(i for i in range(many.dim()) if many.shape[i] != one.shape[i])
    expected = _by_step(whole, [call.axis + axis - axes[-1] for axis in axes])
    alone = torch.cat([call(*(x[i : i + 1] for x in inputs)) for i in (0, 1, len(expected) - 1)])
    pairs = (call(*(x.flip(0) for x in inputs)).flip(0), expected), (alone, expected[[0, 1, -1]])
    tolerance = 1e-4 if whole.element_size() > 2 else 2e-2
    for found, right in pairs:
        if found.shape != right.shape or not torch.allclose(
            found, right.to(found.dtype), tolerance, tolerance / 10, equal_nan=True
        ):
            raise UnstreamableError(_REFUSAL)
    return call
