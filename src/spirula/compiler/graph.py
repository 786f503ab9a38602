"""A frozen model as causal steps on values of (batch, time, width).

A node's fields are its weights and sizes. It declares what it remembers in `state`, which is all
zeros at rest and has that layout in every target. Only `Reverse` and `Bank` read the future, and
only a graph that labels whole sequences holds them.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from spirula.errors import SpirulaError
from spirula.layers import Layer
from spirula.layers.state import leaves
from spirula.ops.cpu.runtime import array

Array = NDArray[Any]
State = dict[str, Array]  # each array has the batch first
Function = Literal[
    "add", "sub", "mul", "div", "minimum", "maximum", "less", "less_equal", "where",
    "abs", "sqrt", "exp", "expm1", "log", "tanh", "sigmoid", "softplus", "gelu",
]  # fmt: skip

_LARGEST_STATE = 1 << 33  # bytes, for one node


class Memory(NamedTuple):
    """An array of one row's state. Time is its first axis, and None a length that grows."""

    shape: tuple[int | None, ...]
    dtype: torch.dtype


@dataclass(eq=False, repr=False, kw_only=True)
class Node:
    inputs: tuple["Node", ...] = ()
    width: int
    dtype: torch.dtype
    origin: str = ""  # the op and the user's line, for messages

    @property
    def state(self) -> dict[str, Memory]:
        return {}


@dataclass(eq=False, repr=False, kw_only=True)
class Input(Node):
    """Real inputs are float64 here, so that they are rounded once, where the model does it."""


@dataclass(eq=False, repr=False, kw_only=True)
class Constant(Node):
    value: Array  # (width,)


@dataclass(eq=False, repr=False, kw_only=True)
class Cast(Node):
    """Its input in its own type."""


@dataclass(eq=False, repr=False, kw_only=True)
class Select(Node):
    channels: Sequence[int]  # a range, if they are neighbours


@dataclass(eq=False, repr=False, kw_only=True)
class Concat(Node):
    """Its inputs side by side."""


@dataclass(eq=False, repr=False, kw_only=True)
class Map(Node):
    """A function of each channel alone. Inputs of width 1 serve every channel. True is 1."""

    function: Function


@dataclass(eq=False, repr=False, kw_only=True)
class Reduce(Node):
    """One number from all channels."""

    function: Literal["sum", "max"]


@dataclass(eq=False, repr=False, kw_only=True)
class Normalize(Node):
    """Its input, less its mean if `centred`, over its root mean square."""

    centred: bool
    epsilon: float


@dataclass(eq=False, repr=False, kw_only=True)
class Linear(Node):
    weight: Array  # (width, the input's width)
    bias: Array


@dataclass(eq=False, repr=False, kw_only=True)
class Embedding(Node):
    table: Array  # (ids, width)


@dataclass(eq=False, repr=False, kw_only=True)
class Delay(Node):
    steps: int

    @property
    def state(self) -> dict[str, Memory]:
        return {"history": Memory((self.steps, self.width), self.dtype)}


@dataclass(eq=False, repr=False, kw_only=True)
class Filter(Node):
    """w = x / A and y = B w on each channel. It remembers the last w.

    A slow pole makes w far larger than its steps. So with a `precision` of float32, a target keeps
    w as its distance from a level, which moves to the latest w at least every `SPAN` steps.
    """

    b: Array  # (width, order + 1), in float64
    a: Array  # (width, order), without its leading 1
    precision: torch.dtype = torch.float64

    SPAN = 96

    @property
    def order(self) -> int:
        return int(self.a.shape[1])

    @property
    def level_terms(self) -> Array:
        """(width, 2): B(1) and A(1), which a constant w is multiplied by."""
        return np.stack([self.b.sum(1), 1 + self.a.sum(1)], axis=1)

    @property
    def state(self) -> dict[str, Memory]:
        return {"history": Memory((self.order, self.width), torch.float64)}


@dataclass(eq=False, repr=False, kw_only=True)
class Feedback(Node):
    """v = x + C/A f(v) on each channel, computed in float64. See `ops.feed_back`."""

    a: Array  # (width, order)
    c: Array
    curve: Array  # (7, width)

    @property
    def state(self) -> dict[str, Memory]:
        return {"echo": Memory((self.a.shape[1], self.width), torch.float64)}


@dataclass(eq=False, repr=False, kw_only=True)
class Convolution(Node):
    """An unstable filter's taps, which answer for only as many steps from rest as there are."""

    taps: Array  # (width, steps), in float64
    channels: tuple[int, ...]  # of the layer, for messages

    HEAD, GROWTH = 64, 8

    @property
    def blocks(self) -> list[int]:
        """Taps [u, 8u) are applied to u inputs at a time, for each of these u."""
        sizes = (self.HEAD * self.GROWTH**level for level in range(9))
        return [size for size in sizes if size < self.taps.shape[1]]

    @property
    def state(self) -> dict[str, Memory]:
        steps, largest = self.taps.shape[1], max(self.blocks, default=self.HEAD)
        return {
            "history": Memory((min(steps, self.HEAD) - 1, self.width), torch.float64),
            "inputs": Memory((largest, self.width), torch.float64),
            "pending": Memory((-(-steps // largest) * largest, self.width), torch.float64),
            "clock": Memory((), torch.int64),
            "age": Memory((), torch.int64),
        }


@dataclass(eq=False, repr=False, kw_only=True)
class Mean(Node):
    """The mean of the inputs so far."""

    @property
    def state(self) -> dict[str, Memory]:
        return {"total": Memory((1, self.width), torch.float64), "count": Memory((), torch.int64)}


@dataclass(eq=False, repr=False, kw_only=True)
class Attention(Node):
    """Its input is queries, keys and values. It remembers the last `count` keys and values."""

    heads: int
    key_size: int
    window: int | None

    @property
    def state(self) -> dict[str, Memory]:
        shape = self.window and self.window - 1, self.key_size + self.width
        return {"history": Memory(shape, self.dtype), "count": Memory((), torch.int64)}


@dataclass(eq=False, repr=False, kw_only=True)
class Recurrent(Node):
    """Its input is the inputs' share of each gate, in torch's order.

    It remembers how far the hidden values, and then an LSTM's cells, are from `start`.
    """

    cell: Literal["gru", "lstm"]
    weight: Array  # (gates * width, width)
    bias: Array
    start: Array  # (1 or 2, width)

    @property
    def state(self) -> dict[str, Memory]:
        return {"hidden": Memory(self.start.shape, self.dtype)}


@dataclass(eq=False, repr=False, kw_only=True)
class Reverse(Node):
    """Its input from the last step to the first. It needs a whole sequence in one call."""


@dataclass(eq=False, repr=False, kw_only=True)
class Bank(Node):
    """A linear head on `ops.pooled_bank`. It reads a whole sequence, and fills its last step."""

    sections: Array
    curve: Array
    kernels: Array
    ramps: Array
    intervals: int
    backward: int
    weight: Array  # (width, features)
    bias: Array

    @property
    def state(self) -> dict[str, Memory]:
        return {"features": Memory(self.weight.shape[1:], self.dtype)}


@dataclass(eq=False, repr=False, kw_only=True)
class Stepwise(Node):
    """Any other op that acts on each step alone. It maps (steps, width) tensors, in torch."""

    function: Callable[..., Tensor]


@dataclass(eq=False, repr=False, kw_only=True)
class Chunked(Node):
    """A user's layer with a `chunk` of its own. Its state is that layer's."""

    layer: Layer

    @property
    def state(self) -> dict[str, Memory]:
        parts = enumerate(leaves(self.layer.init_state(1)))
        return {str(i): Memory((None,) * (part.dim() - 1), part.dtype) for i, part in parts}


@dataclass(eq=False)
class Graph:
    """Its nodes run in order. `inputs` are among them."""

    nodes: list[Node]
    inputs: list[Node]
    outputs: list[Node]
    names: dict[Node, str]  # of each node with a state, which start those of its arrays

    @property
    def layout(self) -> dict[str, Memory]:
        """The state of one row."""
        return {
            f"{name}.{key}": memory
            for node, name in self.names.items()
            for key, memory in node.state.items()
        }

    def part_of(self, state: State, node: Node) -> State:
        return {key: state[f"{self.names[node]}.{key}"] for key in node.state}

    @cached_property
    def structure(self) -> list[tuple[Any, ...]]:
        """All but the weights' values. Graphs that agree in it can run on the same code."""
        places = {node: place for place, node in enumerate(self.nodes)}
        rows = [(type(n), *(places[x] for x in n.inputs), *_sizes(n)) for n in self.nodes]
        return [*rows, tuple(places[node] for node in self.outputs)]


def state_names(nodes: Sequence[Node]) -> dict[Node, str]:
    stateful = [node for node in nodes if node.state]
    return {node: f"{type(node).__name__.lower()}_{i}" for i, node in enumerate(stateful)}


def _sizes(node: Node) -> list[Any]:
    values = (value for name, value in vars(node).items() if name not in ("inputs", "origin"))
    return [x.shape if isinstance(x, np.ndarray) else x for x in values if not callable(x)]


def numpy_type(dtype: torch.dtype) -> np.dtype[Any]:
    return np.dtype(str(dtype).removeprefix("torch."))


def rest_state(graph: Graph, batch_size: int) -> State:
    """Every graph's state at rest is zeros. It may be large, so it takes no memory yet."""
    state = {}
    for name, (shape, dtype) in graph.layout.items():
        sizes = (batch_size, *(size or 0 for size in shape))
        if math.prod(sizes) * dtype.itemsize > _LARGEST_STATE:
            raise SpirulaError(
                f"A stream of this model needs a state of shape {sizes}, over 8 GiB."
            )
        state[name] = np.broadcast_to(np.zeros((), numpy_type(dtype)), sizes)
    return state


def id_limits(graph: Graph) -> list[tuple[int, int, int]]:
    """(input, channel, number of ids) for each embedding that reads an input."""
    limits = []
    for node in graph.nodes:
        if isinstance(node, Embedding):
            ids = node.inputs[0]
            ids, channel = (ids.inputs[0], ids.channels[0]) if isinstance(ids, Select) else (ids, 0)
            if ids in graph.inputs:
                limits.append((graph.inputs.index(ids), channel, len(node.table)))
    return limits


def check_ids(inputs: Sequence[Tensor], limits: Sequence[tuple[int, int, int]]) -> None:
    for place, channel, limit in limits:
        # As unsigned numbers, negative ones are too large. On a GPU this would stall the host.
        if inputs[place].is_cpu and array(inputs[place])[..., channel].view("u8").max() >= limit:
            raise SpirulaError(f"Token ids must be from 0 to {limit - 1}.")


def no_form(node: Node, target: str) -> SpirulaError:
    """The error of a target that lacks a node."""
    if isinstance(node, Attention):
        return SpirulaError(
            "Cannot export attention without a window: its state grows with every step. "
            "Build the model with window=N."
        )
    if isinstance(node, Convolution):
        return SpirulaError(
            f"Cannot export an RTF whose channels {list(node.channels[:16])} are unstable: they "
            'have no usable recurrence. Train with constraint="stable".'
        )
    return SpirulaError(
        f"Cannot export this model: {node.origin} has no {target} form here. Stream runs it."
    )
