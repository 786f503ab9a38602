"""Collects the operators, constants and states of an ONNX graph."""

from collections.abc import Callable
from typing import Any

import numpy as np
import onnx
import torch
from onnx import TensorProto, helper, numpy_helper

from spirula.compiler.graph import Node, numpy_type
from spirula.compiler.tracing import Port

END = 2**62  # of any axis


def type_code(dtype: torch.dtype) -> int:
    return int(helper.np_dtype_to_tensor_dtype(numpy_type(dtype)))


class Writer:
    def __init__(self, block: int | None) -> None:
        self.block, self._count = block, 0
        self.nodes: list[onnx.NodeProto] = []
        self.constants: list[TensorProto] = []
        self.used: set[str] = set()  # runtimes warn of any other constant
        self.states: list[onnx.ValueInfoProto] = []
        self.next_states: list[onnx.ValueInfoProto] = []

    def start(self, timed: str) -> None:
        """`timed` is an input whose first two sizes are the batch and the time."""
        self.sizes = self.op("Shape", timed, end=2)
        self.time = self.ints(self.block) if self.block else self.cut(self.sizes, 0, 1, 2)

    def flatten(self, x: str, port: Port, node: Node) -> str:
        if port.is_held:
            return self.over_time(self.reshape(x, 0, 1, node.width))
        return x if len(port.shape) == 1 else self.reshape(x, 0, 0, node.width)

    def name(self) -> str:
        self._count += 1
        return f"value_{self._count}"

    def op(self, kind: str, *inputs: Any, **attributes: Any) -> str:
        """An input that is not a name becomes a float32 constant."""
        return self.several(1, kind, *inputs, **attributes)[0]

    def several(self, count: int, kind: str, *inputs: Any, **attributes: Any) -> list[str]:
        names = [x if isinstance(x, str) else self.constant(x, "f4") for x in inputs]
        results = [self.name() for _ in range(count)]
        self.used.update(names)
        self.nodes.append(helper.make_node(kind, names, results, **attributes))
        return results

    def constant(self, values: Any, dtype: Any = None) -> str:
        self.constants.append(
            numpy_helper.from_array(np.array(values, dtype, order="C"), self.name())
        )
        return str(self.constants[-1].name)

    def ints(self, *values: int) -> str:
        return self.constant(values, "i8")

    def cut(self, x: str, axis: int, start: int | str, stop: int | str = END) -> str:
        return self.op(
            "Slice", x, *(n if isinstance(n, str) else self.ints(n) for n in (start, stop, axis))
        )

    def reshape(self, x: str, *shape: int) -> str:
        return self.op("Reshape", x, self.ints(*shape))

    def over_time(self, x: str) -> str:
        return self.op("Expand", x, self.op("Concat", self.sizes, self.ints(1), axis=0))

    def steps(self, more: int = 0) -> str:
        """0, 1, ... in float32, for the steps of a call and some more."""
        stop = self.op("Cast", self.op("Squeeze", self.time), to=TensorProto.FLOAT)
        return self.op("Range", 0.0, self.op("Add", stop, more), 1.0)

    def read_state(self, *shape: int, kind: int = TensorProto.FLOAT) -> str:
        name = f"state_{len(self.states)}"
        self.states.append(helper.make_tensor_value_info(name, kind, ("batch", *shape)))
        self.next_states.append(
            helper.make_tensor_value_info(f"next_{name}", kind, ("batch", *shape))
        )
        return name

    def write_state(self, state: str, value: str) -> None:
        self.name_as(value, f"next_{state}")

    def name_as(self, value: str, name: str) -> None:
        self.used.add(value)
        self.nodes.append(helper.make_node("Identity", [value], [name]))

    def with_history(self, x: str, length: int, width: int) -> str:
        """The last `length` steps of earlier calls, then x."""
        state = self.read_state(length, width)
        joined = self.op("Concat", state, x, axis=1)
        self.write_state(state, self.cut(joined, 1, self.time))
        return joined

    def scan(
        self, advance: Callable[[str, str], tuple[str, str]], state: str, x: str, kind: int
    ) -> list[str]:
        """The last state and all outputs of `advance`, which maps 3-D values, along x."""
        outer, self.nodes, given = self.nodes, [], (self.name(), self.name())
        starts, ends = [
            [helper.make_tensor_value_info(n, kind, [None] * 3) for n in names]
            for names in (given, advance(*given))
        ]
        body, self.nodes = helper.make_graph(self.nodes, "step", starts, ends), outer
        return self.several(2, "Scan", state, x, body=body, num_scan_inputs=1)
