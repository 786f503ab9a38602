"""A model's stream as files for other runtimes. Each is checked against `forward` first."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from spirula.compiler import passes
from spirula.compiler.check import ROWS, Advance, check
from spirula.compiler.tracing import Trace, trace
from spirula.errors import SpirulaError, check_count, require
from spirula.files import atomic_path
from spirula.models import Classifier, SignalModel
from spirula.models.folder import Location, open_as
from spirula.stream.stream import sequence_model

_LONGEST_BLOCK, _LARGEST_FILE = 16384, 2**31 - 1
_FACTS: dict[type, tuple[str, ...]] = {  # kept in the file's metadata
    SignalModel: ("inputs", "targets", "sample_rate"),
    Classifier: ("labels", "sample_rate"),
}


def export_onnx(
    model: nn.Module | Location,
    out: Location,
    *,
    example: Any = None,
    block: int | None = None,
    overwrite: bool = False,
) -> None:
    """Write a model's stream as an ONNX file.

    It takes `input` (batch, time, channels) and `state_0`, `state_1`, ..., which start as zeros.
    It returns `output` and `next_state_0`, `next_state_1`, ..., to be fed back. Further inputs and
    outputs of `forward` are `input_1`, `output_1`, and so on.

    Args:
        model: a module, or a saved model's folder.
        out: the file to write.
        example: an input of `forward`, or a tuple of them, as for `Stream`.
        block: fixes the steps of each call, which runs faster. By default any number will do.
        overwrite: replace the file if it exists.
    """
    require("onnx", "onnx")
    from onnx.helper import set_model_props

    from spirula.compiler.targets.onnx import to_onnx

    if block is not None:
        check_count("block", block, most=_LONGEST_BLOCK)
    with atomic_path(Path(out), overwrite) as temporary:
        module = sequence_model(open_as(nn.Module, model))
        traced = trace(module, example)
        graph = passes.narrow_safe_filters(passes.in_float32(traced.graph))
        proto = to_onnx(graph, traced.inputs, [port for port in traced.outputs if port], block)
        if sum(len(constant.raw_data) for constant in proto.graph.initializer) > _LARGEST_FILE:
            raise SpirulaError("Cannot export this model: it passes ONNX's limit of 2 GiB.")
        check(module, traced, _evaluated(proto, traced), block)
        facts = {name: getattr(module, name) for name in _FACTS.get(type(module), ())}
        set_model_props(proto, {name: json.dumps(value) for name, value in facts.items() if value})
        temporary.write_bytes(proto.SerializeToString())


def _evaluated(proto: Any, traced: Trace) -> Advance:
    """The file as ONNX's own reference runs it."""
    from onnx.helper import tensor_dtype_to_np_dtype
    from onnx.reference import ReferenceEvaluator

    runtime, feeds, count = ReferenceEvaluator(proto), {}, len(traced.inputs)
    for slot in proto.graph.input:
        kind = slot.type.tensor_type
        shape = ROWS, *(axis.dim_value for axis in kind.shape.dim[1:])
        feeds[slot.name] = np.zeros(shape, tensor_dtype_to_np_dtype(kind.elem_type))

    def advance(inputs: Sequence[Tensor]) -> list[Tensor]:
        for name, x, port in zip(feeds, inputs, traced.inputs, strict=False):
            steps = x.numpy(force=True).astype(feeds[name].dtype).reshape(*x.shape[:2], *port.shape)
            feeds[name] = steps[:, 0] if port.is_held else steps
        with np.errstate(all="ignore"):
            results: Any = runtime.run(None, feeds)
        outputs = len(results) - (len(feeds) - count)
        feeds.update(zip(list(feeds)[count:], results[outputs:], strict=True))
        return [torch.tensor(y).reshape(*inputs[0].shape[:2], -1) for y in results[:outputs]]

    return advance
