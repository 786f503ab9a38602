"""A frozen model as a list of simple steps on (batch, time, width) values.

`cpu/program.py` runs a graph in one compiled call, and `onnx.py` writes it for other runtimes.
"""

from dataclasses import dataclass, field
from enum import IntEnum, auto

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from spirula.errors import SpirulaError

Constant = NDArray[np.float64]


class Op(IntEnum):
    INPUT = auto()  # constants: scale, then shift, applied in float64
    OUTPUT = auto()  # the same
    SLICE = auto()  # sizes: the first channel
    CONCAT = auto()
    ADD = auto()
    MULTIPLY = auto()
    SIGMOID = auto()
    TANH = auto()
    RELU = auto()
    GELU = auto()
    LINEAR = auto()  # constants: weight (out, in), bias
    SCALE = auto()  # constants: scale, then shift
    NORM = auto()  # constants: weight, bias, [epsilon]; sizes: whether to subtract the mean
    DELAY = auto()  # sizes: steps
    MEAN = auto()  # of the inputs so far
    FILTER = auto()  # constants: b and a, each (channels, order + 1)
    ATTEND = auto()  # of queries, keys and values; sizes: heads, key size, window or 0


@dataclass(eq=False)
class Node:
    op: Op
    width: int
    inputs: tuple["Node", ...] = ()
    constants: tuple[Constant, ...] = ()
    sizes: tuple[int, ...] = ()

    @property
    def is_unbounded(self) -> bool:
        """Whether its state grows with every step."""
        return self.op == Op.ATTEND and not self.sizes[2]


@dataclass
class Graph:
    """Its nodes run in order, from an INPUT to an OUTPUT."""

    nodes: list[Node] = field(default_factory=list)

    def add(
        self,
        op: Op,
        *inputs: Node,
        width: int | None = None,
        constants: tuple[Tensor, ...] = (),
        sizes: tuple[int, ...] = (),
    ) -> Node:
        """`width` defaults to that of the first input."""
        values = tuple(value.detach().cpu().double().numpy().copy() for value in constants)
        self.nodes.append(Node(op, width or inputs[0].width, inputs, values, sizes))
        return self.nodes[-1]

    def linear(self, x: Node, weight: Tensor, bias: Tensor | None) -> Node:
        bias = weight.new_zeros(len(weight)) if bias is None else bias
        return self.add(Op.LINEAR, x, width=len(weight), constants=(weight, bias))

    def split(self, x: Node, count: int = 2) -> list[Node]:
        width, odd = divmod(x.width, count)
        if odd:
            raise SpirulaError(f"A gate needs an even number of channels, not {x.width}.")
        return [self.add(Op.SLICE, x, width=width, sizes=(i * width,)) for i in range(count)]

    def concat(self, left: Node, right: Node) -> Node:
        return self.add(Op.CONCAT, left, right, width=left.width + right.width)

    def gate(self, value: Node, opening: Node) -> Node:
        return self.add(Op.MULTIPLY, value, self.add(Op.SIGMOID, opening))
