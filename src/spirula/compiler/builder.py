"""Adds nodes to a graph, leaving out those that would do nothing."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from spirula.compiler.graph import (
    Array,
    Cast,
    Concat,
    Constant,
    Delay,
    Function,
    Linear,
    Map,
    Node,
    Select,
    numpy_type,
)


def graph_type(dtype: torch.dtype) -> torch.dtype:
    """Half types are computed in float32, booleans are 0 and 1, and whole numbers are int64."""
    if dtype == torch.float64 or dtype.is_complex:
        return dtype
    return torch.float32 if dtype.is_floating_point or dtype == torch.bool else torch.int64


def frozen(value: Tensor, dtype: torch.dtype) -> Array:
    """A copy of a weight, on the host."""
    return value.detach().to("cpu", dtype, copy=True).numpy()


class Builder:
    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self.origin = ""
        self._delays: dict[Node, tuple[Array, dict[int, Node]]] = {}

    def add(self, kind: type[Node], *inputs: Node, **fields: Any) -> Node:
        """The width and the type default to those of the first input."""
        like: dict[str, Any] = (
            {"width": inputs[0].width, "dtype": inputs[0].dtype} if inputs else {}
        )
        self.nodes.append(kind(inputs=inputs, origin=self.origin, **like | fields))
        return self.nodes[-1]

    def constant(self, value: Array | float, dtype: torch.dtype) -> Node:
        with np.errstate(over="ignore"):
            values = np.array(value, numpy_type(dtype)).ravel()
        return self.add(Constant, value=values, width=len(values), dtype=dtype)

    def cast(self, x: Node, dtype: torch.dtype) -> Node:
        if isinstance(x, Cast) and x.dtype.is_floating_point and x.dtype != dtype:
            x = x.inputs[0]  # rounding on the way would only lose digits
        return x if x.dtype == dtype else self.add(Cast, x, dtype=dtype)

    def map(self, function: Function, *inputs: Node) -> Node:
        return self.add(Map, *inputs, function=function, width=max(x.width for x in inputs))

    def linear(self, x: Node, weight: Tensor, bias: Tensor | None) -> Node:
        weights = frozen(weight, x.dtype)
        biases = np.zeros(len(weights), weights.dtype)
        if bias is not None:
            biases[:] = frozen(bias, x.dtype)
        return self.add(Linear, x, width=len(weights), weight=weights, bias=biases)

    def concat(self, parts: Sequence[Node]) -> Node:
        width = sum(part.width for part in parts)
        return parts[0] if len(parts) == 1 else self.add(Concat, *parts, width=width)

    def select(self, x: Node, channels: Array) -> Node:
        channels = channels.ravel()
        if isinstance(x, Select):
            channels, x = np.asarray(x.channels)[channels], x.inputs[0]
        chosen, run = tuple(channels.tolist()), range(channels[0], channels[0] + len(channels))
        if chosen != tuple(run):
            return self.add(Select, x, width=len(chosen), channels=chosen)
        return x if len(run) == x.width else self.add(Select, x, width=len(run), channels=run)

    def delay(self, x: Node, steps: int, before: Array) -> Node:
        """x, later by `steps`. Until it arrives, the value is `before`.

        A longer delay goes on from a shorter one, so that no step is remembered twice.
        """
        known = self._delays.get(x)
        if known is None or not np.allclose(known[0], before, rtol=1e-5, atol=1e-6):
            rest = self.map("sub", x, self.constant(before, x.dtype)) if before.any() else x
            known = self._delays[x] = before, {0: rest}
        before, line = known
        if (nearest := max(lag for lag in line if lag <= steps)) < steps:
            line[steps] = self.add(Delay, line[nearest], steps=steps - nearest)
        if before.any():
            return self.map("add", line[steps], self.constant(before, x.dtype))
        return line[steps]

    def forget_delays(self) -> None:
        self._delays.clear()
