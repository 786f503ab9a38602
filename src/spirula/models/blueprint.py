"""A module's structure as plain data. Only listed classes are built, so loading runs no code."""

import copy
import inspect
import json
from typing import Any

from torch import nn

from spirula.errors import SpirulaError
from spirula.layers import (
    RTF,
    AttentionBlock,
    CausalConv1d,
    DenseBlock,
    Norm,
    RunningMean,
    Sequential,
    ShortConv,
    TCBlock,
)
from spirula.models.block import Block, FeedForward, HyenaBlock
from spirula.models.classifier import Classifier
from spirula.models.embeddings import ConvEmbedding, PixelEmbedding, ResNetEmbedding
from spirula.models.few_shot import FewShotModel
from spirula.models.language import LanguageModel
from spirula.models.policy import Policy, Spaces
from spirula.models.signal import SignalModel
from spirula.models.snail import SNAIL

# Each keeps its constructor's arguments as attributes of the same names.
_OURS = (
    *(RTF, CausalConv1d, DenseBlock, TCBlock, AttentionBlock, Sequential, Block),
    *(Norm, RunningMean, ShortConv, HyenaBlock, FeedForward, Classifier, LanguageModel),
    *(SignalModel, SNAIL, FewShotModel, ConvEmbedding, ResNetEmbedding),
    *(Policy, Spaces, PixelEmbedding),
)
_TORCH = (
    *(nn.Linear, nn.Embedding, nn.LayerNorm, nn.RMSNorm, nn.Dropout, nn.Identity, nn.Sequential),
    *(nn.ELU, nn.GELU, nn.GLU, nn.LeakyReLU, nn.Mish, nn.ReLU, nn.SiLU, nn.Sigmoid, nn.Tanh),
    *(nn.LogSoftmax, nn.Softmax, nn.Softplus),
)
_NAMES: dict[type, str] = {kind: kind.__name__ for kind in _OURS}
_NAMES |= {kind: f"torch.{kind.__name__}" for kind in _TORCH}
_CLASSES = {name: kind for kind, name in _NAMES.items()}


def describe(module: nn.Module | Spaces) -> dict[str, Any]:
    kind = type(module)
    if kind not in _NAMES:
        raise SpirulaError(
            f"Cannot save a {kind.__name__}: a model folder holds only {', '.join(_CLASSES)}. "
            "Save this model's state_dict() instead."
        )
    if isinstance(module, Sequential | nn.Sequential):
        return {"type": _NAMES[kind], "modules": [describe(inner) for inner in module]}
    arguments = {}
    for name in _argument_names(kind):
        value = getattr(module, name)
        if name == "bias":
            value = value is not None
        if name == "embedding" and value is not None and not _is_listed(value):
            value = {"type": "external", "name": type(value).__name__}
        is_module = isinstance(value, nn.Module | Spaces)
        arguments[name] = describe(value) if is_module else _plain(value)
    return {"type": _NAMES[kind], "arguments": arguments}


def _plain(value: Any) -> Any:
    """NumPy's numbers become Python's."""
    return json.loads(json.dumps(value, default=lambda number: number.item()))


def _is_listed(module: nn.Module) -> bool:
    inner = module if isinstance(module, Sequential | nn.Sequential) else ()
    return type(module) in _NAMES and all(map(_is_listed, inner))


def build(blueprint: dict[str, Any], external: nn.Module | None = None) -> nn.Module:
    if blueprint["type"] == "external":
        if external is None:
            raise SpirulaError(
                f"its embedding is your own {blueprint['name']}, whose code is not saved. "
                "In Python, call load(folder, external=module)."
            )
        return copy.deepcopy(external)
    if blueprint["type"] not in _CLASSES:
        raise SpirulaError(f"there is no module type {blueprint['type']!r}")
    kind = _CLASSES[blueprint["type"]]
    arguments = {
        name: build(value, external) if isinstance(value, dict) else value
        for name, value in blueprint.get("arguments", {}).items()
    }
    if unknown := arguments.keys() - set(_argument_names(kind)):
        raise SpirulaError(f"{blueprint['type']} takes no {', '.join(sorted(unknown))}")
    module: nn.Module = kind(*map(build, blueprint.get("modules", ())), **arguments)
    return module


def _argument_names(kind: type) -> list[str]:
    return [
        name
        for name, argument in inspect.signature(kind).parameters.items()
        if argument.kind in (argument.POSITIONAL_OR_KEYWORD, argument.KEYWORD_ONLY)
        and name not in ("device", "dtype")
        and not name.startswith("_")
    ]
