"""Runs `forward` on a small example, and records its ops as a graph.

Each tensor carries the row, the step and the channel of its elements, so an op that reads the
future or the whole length is known by what it does to them.
"""

import contextlib
import itertools
import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from spirula.compiler import passes
from spirula.compiler.builder import Builder, graph_type
from spirula.compiler.graph import Graph, Input, Node
from spirula.compiler.tracing import layers
from spirula.compiler.tracing.examples import Port, guess_ports, ports_of, run_forward
from spirula.compiler.tracing.signals import Signal, UnstreamableError, grid, in_order
from spirula.compiler.tracing.tensor import (
    Recording,
    Traced,
    TraceError,
    recording,
    wrap,
)
from spirula.errors import SpirulaError
from spirula.layers.base import device_of
from spirula.layers.wrappers import stand_in

__all__ = ["Port", "Trace", "TraceError", "retrace", "trace", "trace_whole"]

_FIRST, _SECOND = (2, 13), (3, 18)  # rows and steps
_LONGEST_TRIED = 2**17
_TIME_AXIS = (
    "Inputs are read as (batch, time, channels). If the model takes its time on another axis, "
    "wrap it in a module that transposes its input and output."
)


@dataclass(eq=False)
class Trace:
    graph: Graph
    inputs: list[Port]
    outputs: list[Port | None]  # None for the last state of an LSTM or a GRU, and for a None
    template: Any  # what `forward` returns, with each output's place instead of it
    rows: int
    time: int
    layers: list[layers.Use]
    thresholds: dict[int, str]
    refused_lengths: list[int] = field(default_factory=list)


def trace(model: nn.Module, example: Any = None) -> Trace:
    """The graph of `model.forward`. It is traced at several sizes, which must not change it."""
    first = _first_trace(model, example)
    sizes = {(_SECOND[0] if first.rows > 1 else 1, first.time + _SECOND[1] - _FIRST[1]): ""}
    for threshold, where in first.thresholds.items():
        near = (time for time in range(threshold - 1, threshold + 2) if 2 <= time <= _LONGEST_TRIED)
        sizes |= {(first.rows, time): where for time in near}
    for (rows, time), where in sizes.items():
        try:
            other = _record(model, first.inputs, rows, time)
        except TraceError:
            raise
        except Exception as error:
            if where:  # the model refuses this length, which is no other answer
                first.refused_lengths.append(time)
                continue
            raise TraceError(f"it runs on only one size of input: {error}") from error
        if node := _first_difference(first.graph, other.graph):
            raise TraceError(f"{where or node.origin} depends on the input's length or batch size")
    return first


def trace_whole(model: nn.Module) -> Trace:
    """The graph of a classifier, which may read the future, for whole sequences."""
    return _record(model, next(iter(guess_ports(model))), *_FIRST, whole=True)


def retrace(model: nn.Module, like: Trace) -> Trace:
    """The graph of a model that takes the same inputs as an earlier one."""
    return _record(model, like.inputs, like.rows, like.time)


def _first_trace(model: nn.Module, example: Any) -> Trace:
    errors: list[Exception] = []
    sizes = [_FIRST]
    if example is not None:
        readings = list(ports_of(example))
        whole = max(
            example if isinstance(example, tuple | list) else [example], key=lambda x: x.ndim
        )
        sizes += [(_FIRST[0], max(whole.shape[1], 2)), (len(whole), max(whole.shape[1], 2))]
    else:
        readings = list(itertools.islice(guess_ports(model), 8))
    for (rows, time), ports in itertools.product(dict.fromkeys(sizes), readings):
        try:
            return _record(model, ports, rows, time)
        except Exception as error:
            errors.append(error)
    for refusal in errors:
        if isinstance(refusal, TraceError):
            if example is not None and whole.ndim == 3 and whole.shape[1] < whole.shape[2]:
                refusal.args = (f"{refusal} {_TIME_AXIS}",)
            raise refusal
    if example is not None:
        last = errors[-1]
        raise SpirulaError(f"The model fails on inputs like the example: {last}") from last
    cause = f" On a guess, it failed: {errors[0]}" if errors else ""
    raise SpirulaError(
        f"This {type(model).__name__} does not tell the shape of its input. Pass example=x, with x "
        f"of (batch, time, channels), or a tuple for several inputs.{cause}"
    ) from (errors[0] if errors else None)


def _record(
    model: nn.Module, ports: list[Port], rows: int, time: int, whole: bool = False
) -> Trace:
    active, model = Recording(), stand_in(model)
    uses, device, noise = (
        layers.prepare(model, whole),
        device_of(model),
        torch.Generator().manual_seed(0),
    )
    build, inputs, given = active.build, [], []
    for port in ports:
        dtype = torch.float64 if port.dtype.is_floating_point else graph_type(port.dtype)
        inputs.append(build.add(Input, width=math.prod(port.shape), dtype=dtype))
        values = port.draw(rows, time, noise).to(device)
        steps = grid(values.shape, 0, None if port.is_held else 1)
        given.append(wrap(Signal(values, build.cast(inputs[-1], graph_type(port.dtype)), steps)))
    with contextlib.ExitStack() as stack:
        stack.callback(recording.reset, recording.set(active))
        results, structure = pytree.tree_flatten(run_forward(model, given))
    signals = [_output(build, result, rows, time) for result in results]
    outputs = [_widened(build, x.node(build)) for x in signals if x is not None]
    if not outputs:
        raise TraceError("forward returns no sequence")
    graph = passes.without_dead_nodes(Graph(build.nodes, inputs, outputs, {}))
    answers = [Port(tuple(x.values.shape[2:]), x.values.dtype) if x else None for x in signals]
    template = pytree.tree_unflatten(range(len(answers)), structure)
    return Trace(graph, ports, answers, template, rows, time, uses, active.thresholds)


def _widened(build: Builder, node: Node) -> Node:
    """Like inputs, outputs are float64 in the graph, and are rounded once as they are written."""
    return build.cast(node, torch.float64) if node.dtype.is_floating_point else node


def _output(build: Builder, y: Any, rows: int, time: int) -> Signal | None:
    if y is None or (isinstance(y, Traced) and y.is_final_state):
        return None
    if not isinstance(y, Traced):
        kind = (
            "tensor that is not made from its input by torch's ops"
            if isinstance(y, Tensor)
            else type(y).__name__
        )
        raise TraceError(f"forward returns a {kind}")
    if y.signal is None:
        raise TraceError(y.problem)
    try:
        signal = in_order(build, y.signal, 0, 1)
    except UnstreamableError as error:
        raise TraceError(f"its output {error}") from None
    if signal.values.shape[:2] != (rows, time):
        raise TraceError(
            f"its output has {signal.values.shape[1]} steps for {time} of input, after "
            f"{y.signal.moved_by}"
        )
    return signal


def _first_difference(one: Graph, other: Graph) -> Node | None:
    for a, b, node, twin in zip(
        one.structure, other.structure, one.nodes, other.nodes, strict=False
    ):
        if a != b:
            return node
        for name in vars(node):
            x, y = getattr(node, name), getattr(twin, name)
            if isinstance(x, np.ndarray) and not (
                np.array_equal(x, y) or np.allclose(x, y, 1e-5, 1e-6, equal_nan=True)
            ):
                return node
    return None if one.structure == other.structure else one.nodes[-1]
