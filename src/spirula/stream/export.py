"""Exporting a model to other runtimes. Each export is first checked against `forward`."""

import copy
import json
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from spirula.compiler import passes
from spirula.compiler.check import ROWS, Advance, check, check_last_step
from spirula.compiler.graph import Graph
from spirula.compiler.loops.machine import ANY_MACHINE, WHOLE_SEQUENCES
from spirula.compiler.targets.c import Facts, Interface, check_supported, to_c, to_labeller, to_lv2
from spirula.compiler.targets.cpu import Program
from spirula.compiler.tracing import Trace, TraceError, trace, trace_whole
from spirula.errors import SpirulaError, check_count, check_number, require
from spirula.files import atomic_path, claim_folder
from spirula.layers import AttentionBlock
from spirula.layers.wrappers import unwrap
from spirula.models import Classifier, Policy, SignalModel
from spirula.models.folder import Location, open_as
from spirula.stream.facts import facts_of, graph_notes
from spirula.stream.stream import sequence_model

_LONGEST_BLOCK, _LARGEST_FILE = 16384, 2**31 - 1
_METADATA: dict[type, tuple[str, ...]] = {  # of an ONNX file
    SignalModel: ("inputs", "targets", "sample_rate", "time_step", "delay"),
    Classifier: ("labels", "sample_rate"),
}


def export_c(
    model: nn.Module | Location,
    out: Location,
    *,
    example: Any = None,
    sample_rate: float | None = None,
    overwrite: bool = False,
) -> str:
    """Write a model as a C99 source file and its header. This needs no compiler.

    For amp.c, the header declares `amp_state`, `amp_reset` and `amp_process`. The last one reads
    and writes arrays of shape (frames, channels). A bidirectional classifier has no stream, so for
    ecg.c its header declares `ecg_label` instead, which labels one whole sequence of any length.

    Args:
        model: A module whose state has a fixed size, or the folder of a saved model.
        out: The source file, whose name ends in .c. The header is written beside it.
        example: An input of `forward`, or a tuple of them, as for `Stream`.
        sample_rate: The rate in hertz to state in the header, if the model does not know its own.
        overwrite: Whether to replace the files if they exist.

    Returns:
        A sentence that says which parts of the code, if any, need double precision.

    Example:
        >>> from spirula import RTF, export_c
        >>> export_c(RTF(2, 4, 64), "smoother.c")
        'It is float32 throughout.'
    """
    if (source := Path(out)).suffix.lower() != ".c":
        raise SpirulaError(f"Cannot write C to {source}: its name must end in .c.")
    with ExitStack() as stack:
        paths = source.with_suffix(".h"), source
        temporaries = [stack.enter_context(atomic_path(path, overwrite)) for path in paths]
        found = open_as(nn.Module, model)
        if labeller := _labeller(found):
            graph, interface = _for_labels(labeller, source.stem, sample_rate)
            texts = to_labeller(graph, interface, labeller.frame)
        else:
            graph, interface = _for_c(found, source.stem, example, sample_rate)
            texts = to_c(graph, interface)
        for temporary, text in zip(temporaries, texts.values(), strict=True):
            temporary.write_text(text, encoding="ascii")
    return graph_notes(graph)[0]


def export_lv2(
    model: nn.Module | Location,
    out: Location,
    *,
    example: Any = None,
    sample_rate: float | None = None,
    overwrite: bool = False,
) -> str:
    """Write a model as the sources of an LV2 audio plug-in. Run `make` in the folder to build it.

    Each channel of an input or output of shape (batch, time, channels) becomes an audio port, and
    each value of an input of shape (batch, knobs) becomes a knob.

    Args:
        model: A module whose state has a fixed size, or the folder of a saved model.
        out: A new folder, such as amp.lv2.
        example: An input of `forward`, or a tuple of them, as for `Stream`.
        sample_rate: The rate in hertz, if the model does not know its own. The plug-in refuses to
            run at any other.
        overwrite: Whether to replace the plug-in's files if the folder exists.

    Returns:
        A sentence that says which parts of the code, if any, need double precision.

    Example:
        >>> from spirula import RTF, export_lv2
        >>> export_lv2(RTF(1, 4, 64), "tone.lv2", sample_rate=48000)
        'It is float32 throughout.'
    """
    folder = Path(out)
    with claim_folder(folder, None if overwrite else "pass --overwrite (overwrite=True)"):
        graph, interface = _for_c(model, folder.resolve().stem, example, sample_rate)
        interface.stem = interface.name  # make takes no spaces
        with ExitStack() as stack:
            for name, text in (to_lv2(interface) | to_c(graph, interface)).items():
                temporary = stack.enter_context(atomic_path(folder / name, overwrite=True))
                temporary.write_text(text, encoding="ascii")
    return graph_notes(graph)[0]


def export_onnx(
    model: nn.Module | Location,
    out: Location,
    *,
    example: Any = None,
    block: int | None = None,
    overwrite: bool = False,
) -> str:
    """Write a model as an ONNX file with explicit state. This needs the "onnx" extra.

    The file takes `input`, of shape (batch, time, channels), and `state_0`, `state_1` and so on,
    which start as zeros. It returns `output`, and `next_state_0`, `next_state_1` and so on, to be
    fed back. Further inputs and outputs of `forward` are named `input_1`, `output_1` and so on.

    Args:
        model: A module whose state has a fixed size, or the folder of a saved model.
        out: The file to write.
        example: An input of `forward`, or a tuple of them, as for `Stream`.
        block: A fixed number of steps for each call, which runs faster. The default is any number.
        overwrite: Whether to replace the file if it exists.

    Returns:
        A sentence that says which parts of the graph, if any, need double precision.

    Example:
        >>> from spirula import RTF, export_onnx
        >>> export_onnx(RTF(2, 4, 64), "smoother.onnx", block=64)
        'It is float32 throughout.'
    """
    require("onnx", "onnx")
    from onnx.helper import set_model_props

    from spirula.compiler.targets.onnx import to_onnx

    if block is not None:
        check_count("block", block, most=_LONGEST_BLOCK)
    with atomic_path(Path(out), overwrite) as temporary:
        module = _bounded(open_as(nn.Module, model))
        traced = trace(module, example)
        graph = passes.narrow_safe_filters(passes.in_float32(traced.graph))
        proto = to_onnx(graph, traced.inputs, [port for port in traced.outputs if port], block)
        if sum(len(constant.raw_data) for constant in proto.graph.initializer) > _LARGEST_FILE:
            raise SpirulaError("Cannot export this model: it passes ONNX's limit of 2 GiB.")
        check(module, traced, _evaluated(proto, traced), block)
        names = [x for kind, own in _METADATA.items() if isinstance(module, kind) for x in own]
        facts = {name: getattr(module, name) for name in names}
        set_model_props(proto, {name: json.dumps(value) for name, value in facts.items() if value})
        temporary.write_bytes(proto.SerializeToString())
    return graph_notes(graph)[0]


def _bounded(model: nn.Module) -> nn.Module:
    """The part that streams. A policy's attention need see no further than its longest trial."""
    if _labeller(model):
        raise SpirulaError(
            "A bidirectional classifier reads the future, so it exports only to a .c file, which "
            "labels whole sequences. For this format, fit it with --causal."
        )
    module = sequence_model(model)
    if isinstance(policy := unwrap(model), Policy):
        module = copy.deepcopy(module)
        for layer in module.modules():
            if isinstance(layer, AttentionBlock):
                layer.window = layer.window or policy.actor.seq_len
    return module


def _for_c(
    model: nn.Module | Location, stem: str, example: Any, sample_rate: float | None
) -> tuple[Graph, Interface]:
    """The loops that will be printed are checked here, as LLVM compiles them."""
    whole = open_as(nn.Module, model)
    module, facts = _bounded(whole), _facts(unwrap(whole), sample_rate)
    traced = trace(module, example)

    def verify(graph: Graph) -> None:
        check(module, traced, Program(graph, ROWS, ANY_MACHINE))

    return _narrowest(traced, verify, stem, facts)


def _labeller(model: nn.Module) -> Classifier | None:
    """The model, if it is a classifier that needs whole sequences."""
    module = unwrap(model)
    return module if isinstance(module, Classifier) and module.bidirectional else None


def _for_labels(model: Classifier, stem: str, sample_rate: float | None) -> tuple[Graph, Interface]:
    if model.pairs:
        raise SpirulaError("Cannot export a classifier of pairs: C labels one sequence at a time.")
    traced, machine = trace_whole(model), WHOLE_SEQUENCES

    def verify(graph: Graph) -> None:
        check_last_step(model, traced, Program(graph, ROWS, machine), machine.steps)

    return _narrowest(traced, verify, stem, _facts(model, sample_rate))


def _facts(model: nn.Module, sample_rate: float | None) -> Facts:
    facts = facts_of(model)
    if sample_rate is not None:
        check_number("sample_rate", sample_rate, 0)
        if facts.sample_rate and abs(facts.sample_rate / sample_rate - 1) > 1e-6:
            raise SpirulaError(f"This model runs at {facts.sample_rate:g} Hz, not {sample_rate:g}.")
        facts.sample_rate = sample_rate
    return facts


def _narrowest(
    traced: Trace, verify: Callable[[Graph], None], stem: str, facts: Facts
) -> tuple[Graph, Interface]:
    """The graph in float32 if that passes `verify`, and otherwise in the model's own types."""
    interface = Interface(stem, traced.inputs, [port for port in traced.outputs if port], facts)
    check_supported(traced.graph)
    try:
        verify(graph := passes.narrow_safe_filters(passes.in_float32(traced.graph)))
    except TraceError:
        verify(graph := passes.narrow_safe_filters(traced.graph))
    facts.notes += graph_notes(graph)
    return graph, interface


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
