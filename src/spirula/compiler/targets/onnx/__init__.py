"""A graph as an ONNX model: standard real operators, with the state passed in and out."""

from collections.abc import Sequence

import onnx
import torch
from onnx import TensorProto, helper

from spirula.compiler import graph as nodes
from spirula.compiler.graph import Graph
from spirula.compiler.targets.onnx.rules import write_node
from spirula.compiler.targets.onnx.writer import Writer
from spirula.compiler.tracing import Port

_OPSET, _IR_VERSION = 17, 8


def to_onnx(
    graph: Graph, inputs: Sequence[Port], outputs: Sequence[Port], block: int | None
) -> onnx.ModelProto:
    """`block` fixes the steps of a call. The graph's values are float32 or int64."""
    writer, time = Writer(block), block or "time"
    sources = [
        _info(name, port, time) for name, port in zip(_names("input", inputs), inputs, strict=True)
    ]
    targets = [
        _info(name, port, time)
        for name, port in zip(_names("output", outputs), outputs, strict=True)
    ]
    writer.start(next(x.name for x, port in zip(sources, inputs, strict=True) if not port.is_held))
    values = {
        node: writer.flatten(source.name, port, node)
        for node, source, port in zip(graph.inputs, sources, inputs, strict=True)
    }
    gates = {node.inputs[0] for node in graph.nodes if isinstance(node, nodes.Recurrent)}
    for node in graph.nodes:
        if node in gates:  # ONNX's own cells hold this product
            values[node] = values[node.inputs[0]]
        elif node not in values:
            values[node] = write_node(writer, node, *(values[x] for x in node.inputs))
    for node, target, port in zip(graph.outputs, targets, outputs, strict=True):
        y = (
            values[node]
            if len(port.shape) == 1
            else writer.reshape(values[node], 0, 0, *port.shape)
        )
        writer.name_as(y, target.name)
    body = helper.make_graph(
        writer.nodes,
        "spirula",
        sources + writer.states,
        targets + writer.next_states,
        [constant for constant in writer.constants if constant.name in writer.used],
    )
    opsets = [helper.make_opsetid("", _OPSET)]
    return helper.make_model(
        body, opset_imports=opsets, ir_version=_IR_VERSION, producer_name="spirula"
    )


def _names(stem: str, ports: Sequence[Port]) -> list[str]:
    return [f"{stem}_{i}" if i else stem for i in range(len(ports))]


def _info(name: str, port: Port, time: int | str) -> onnx.ValueInfoProto:
    is_real = port.dtype.is_floating_point or port.dtype == torch.bool
    shape = ("batch", *([] if port.is_held else [time]), *port.shape)
    return helper.make_tensor_value_info(
        name, TensorProto.FLOAT if is_real else TensorProto.INT64, shape
    )
