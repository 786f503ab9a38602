"""What an exported file says of its model's channels and rate, and of its own precision."""

import torch
from torch import nn

from spirula.compiler.graph import Attention, Graph
from spirula.compiler.targets.c import Facts
from spirula.models import Classifier, LanguageModel, Policy, SignalModel


def facts_of(model: nn.Module) -> Facts:
    if isinstance(model, SignalModel):
        rate = model.sample_rate or (1 / model.time_step if model.time_step else None)
        inputs = _each(model.inputs, model.in_channels)
        return Facts(inputs, _each(model.targets, model.out_channels), rate, max(0, -model.delay))
    if isinstance(model, Classifier) and model.bidirectional:
        return Facts((), list(map(str, model.labels)), model.sample_rate)
    if isinstance(model, Classifier):
        notes = ["The outputs are each label's logit, for all that was read since the reset."]
        if model.frame > 1:
            notes.append(f"A frame is {model.frame} samples in a row, of {model.inputs} channels.")
        return Facts((), list(map(str, model.labels)), model.sample_rate, notes=notes)
    if isinstance(model, LanguageModel):
        return Facts(notes=["The input is a token's id. The outputs are the next token's logits."])
    if isinstance(model, Policy):
        note = "The input names say how to make each frame. Reset at the start of each trial."
        return Facts(model.token_names(), model.output_names(), notes=[note])
    return Facts()


def graph_notes(graph: Graph) -> list[str]:
    """Which parts are wider than float32, and how far attention sees."""
    stateful = {
        name: node
        for node, name in graph.names.items()
        if getattr(node, "precision", None) != torch.float32
        and any(memory.dtype == torch.float64 for memory in node.state.values())
    }
    if any(node.dtype == torch.float64 for node in graph.nodes):
        notes = ["It computes in double where the model does, as float32 strayed from the model."]
    elif stateful:
        notes = [f"It is float32, but for {', '.join(stateful)}, which could drift without double."]
    else:
        notes = ["It is float32 throughout."]
    windows = {node.window for node in graph.nodes if isinstance(node, Attention)}
    return notes + [
        f"Attention sees the last {size} frames." for size in sorted(filter(None, windows))
    ]


def _each(names: list[str], channels: int) -> list[str]:
    """One name may stand for an array of several channels."""
    if len(names) == 1 < channels:
        return [f"{names[0]}_{i}" for i in range(channels)]
    return names if len(names) == channels else []
