"""A model's stream as an ONNX file."""

import json
from pathlib import Path

from torch import nn

from spirula.errors import SpirulaError, check_count, require
from spirula.files import atomic_path
from spirula.layers import RTF, AttentionBlock
from spirula.models import Classifier, SignalModel
from spirula.models.folder import Location, open_as
from spirula.stream.lowering import whole_graphs
from spirula.stream.stream import freeze

_LONGEST_BLOCK, _LARGEST_FILE = 16384, 2**31 - 1
_FACTS: dict[type, tuple[str, ...]] = {  # kept in the file's metadata
    SignalModel: ("inputs", "targets", "sample_rate"),
    Classifier: ("labels", "sample_rate"),
}


def export_onnx(
    model: nn.Module | Location, out: Location, *, block: int = 1, overwrite: bool = False
) -> None:
    """Write a graph that reads `block` steps a call.

    It takes `input` (batch, block, channels) and `state_0`, `state_1`, ..., which start as zeros.
    It returns `output` and `next_state_0`, `next_state_1`, ..., to be fed back.
    """
    require("onnx", "onnx")
    from onnx.helper import set_model_props

    from spirula.ops.onnx import to_onnx

    check_count("block", block, most=_LONGEST_BLOCK)
    frozen = freeze(open_as(nn.Module, model))
    _check_exportable(frozen)
    table, graphs, others = whole_graphs(frozen)
    for module in others:
        raise SpirulaError(
            f"Cannot export this model: its {type(module).__name__} has no ONNX form here."
        )
    if not graphs:
        raise SpirulaError("Cannot export this model: it has no layer.")
    with atomic_path(Path(out), overwrite) as temporary:
        proto = to_onnx(graphs, block, None if table is None else table.double().numpy(force=True))
        names = _FACTS.get(type(frozen), ())
        facts = {name: getattr(frozen, name) for name in names}
        set_model_props(proto, {name: json.dumps(value) for name, value in facts.items() if value})
        if sum(len(constant.raw_data) for constant in proto.graph.initializer) > _LARGEST_FILE:
            raise SpirulaError("Cannot export this model: it passes ONNX's limit of 2 GiB.")
        temporary.write_bytes(proto.SerializeToString())


def _check_exportable(model: nn.Module) -> None:
    for layer in model.modules():
        if isinstance(layer, AttentionBlock) and layer.window is None:
            raise SpirulaError(
                "Cannot export attention without a window: its state grows with every step. "
                "Build the model with window=N."
            )
        if isinstance(layer, RTF) and (unstable := layer.unstable_channels()).any():
            raise SpirulaError(
                f"Cannot export an RTF whose channels {unstable.nonzero()[:16, 0].tolist()} are "
                'unstable: they have no usable recurrence. Train with constraint="stable".'
            )
