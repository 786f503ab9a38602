"""Reads stream states of format 1, which numbered the arrays of the CPU kernels as they lay.

Each layer's arrays follow in order, and a count of the rows' steps leads each run of layers.
"""

from collections import deque
from collections.abc import Iterator

import numpy as np

from spirula.compiler.graph import (
    Array,
    Attention,
    Chunked,
    Convolution,
    Delay,
    Filter,
    Mean,
    Node,
    State,
)
from spirula.compiler.loops.machine import from_panels, window
from spirula.compiler.tracing import Trace
from spirula.compiler.tracing.layers import Use

_ROOM, _BLOCK = 64, 8


def migrate(stored: State, trace: Trace, on_cpu: bool) -> tuple[State, int]:
    """Off the CPU, histories were stored in order. Only a filter's shape shows which it was."""
    arrays = [stored[str(index)] for index in range(len(stored))]
    reader = _Reader(arrays, is_in_order=not on_cpu and all(x.ndim < 4 for x in arrays))
    state: State = {}
    for use in trace.layers:
        nodes = [node for node in use.nodes if node in trace.graph.names]
        for node, own in zip(nodes, reader.read(use, nodes), strict=True):
            state |= {f"{trace.graph.names[node]}.{key}": values for key, values in own.items()}
    return state, len(stored["0"])


class _Reader:
    def __init__(self, arrays: list[Array], is_in_order: bool) -> None:
        self._is_in_order = is_in_order
        self._ages = self._stream_ages = arrays[0]
        self._arrays = deque(arrays[1:])

    def _next(self) -> Array:
        while self._arrays[0].ndim == 1:
            self._ages = self._arrays.popleft()
        return self._arrays.popleft()

    def read(self, use: Use, nodes: list[Node]) -> Iterator[State]:
        """The state of each of a layer's nodes that has one."""
        if nodes and isinstance(nodes[0], Chunked):
            yield from [self._read_chunked(nodes[0])]
        elif use.is_subclass:
            yield from self._read_as_in_chunk(nodes)
        elif use.name == "ShortConv":
            stored = self._next()
            if nodes:
                yield from _along_delays(nodes, self._history(stored, len(nodes), nodes[0].width))
        else:
            yield from (self._read_node(node) for node in nodes)

    def _history(self, stored: Array, order: int, width: int) -> Array:
        if stored.ndim == 3:
            return stored
        history = from_panels(stored, width)
        if history.shape[1] <= 2:
            return history[:, 2 - order :]
        if history.shape[1] != order + _ROOM + 2 * _BLOCK:
            raise ValueError
        return window(history, (self._ages - 1) % _ROOM + 1, order)

    def _read_node(self, node: Node) -> State:
        stored, ages = self._next(), self._ages
        match node:
            case Delay():
                return {
                    "history": stored if self._is_in_order else window(stored, ages, node.steps)
                }
            case Filter():
                return {"history": self._history(stored, node.order, node.width)}
            case Mean():
                return {"total": stored, "count": ages}
            case Attention():
                steps = node.window - 1 if node.window else int(ages.max())
                ends = 0 * ages + stored.shape[1] if self._is_in_order else ages
                if node.window and not self._is_in_order:
                    ends = steps + (ages - 1) % (stored.shape[1] - steps) + 1
                history, count = window(stored, ends - steps, steps), np.minimum(ages, steps)
                history[np.arange(steps) < steps - count[:, None]] = 0
                return {"history": history, "count": count}
        assert isinstance(node, Convolution)
        history = self._history(stored, min(node.taps.shape[1], node.HEAD) - 1, node.width)
        inputs, pending, clock = (self._arrays.popleft() for _ in range(3))
        return {
            "history": history,
            "inputs": inputs,
            "pending": pending,
            "clock": clock,
            "age": self._stream_ages,
        }

    def _read_chunked(self, node: Chunked) -> State:
        is_count = next(iter(node.state.values())).shape == ()
        return {
            key: self._arrays.popleft() if i or is_count else self._next()
            for i, key in enumerate(node.state)
        }

    def _read_as_in_chunk(self, nodes: list[Node]) -> Iterator[State]:
        if not nodes:
            return
        stored = self._next()
        if isinstance(nodes[0], Delay):
            yield from _along_delays(nodes, stored)
        elif isinstance(nodes[0], Filter):
            yield {"history": stored}
        else:
            yield dict(zip(nodes[0].state, (stored, self._arrays.popleft()), strict=True))


def _along_delays(nodes: list[Node], history: Array) -> Iterator[State]:
    """Each delay goes on from the one before, so the first holds the latest inputs."""
    yield from ({"history": part} for part in reversed(np.split(history, len(nodes), axis=1)))
