"""A module's structure as plain data. Only known classes are built, so loading runs no code."""

import copy
import functools
import importlib
import inspect
import json
import pkgutil
from collections import OrderedDict
from typing import Any

from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from spirula.errors import SpirulaError
from spirula.layers.wrappers import stand_in
from spirula.models.spaces import Spaces

Blueprint = dict[str, Any]

_TORCH = (
    *(nn.Linear, nn.Embedding, nn.LayerNorm, nn.RMSNorm, nn.Dropout, nn.Identity, nn.Sequential),
    *(nn.ELU, nn.GELU, nn.GLU, nn.LeakyReLU, nn.Mish, nn.ReLU, nn.SiLU, nn.Sigmoid, nn.Tanh),
    *(nn.CELU, nn.Hardsigmoid, nn.Hardswish, nn.LogSigmoid, nn.PReLU, nn.ReLU6, nn.SELU),
    *(nn.LogSoftmax, nn.Softmax, nn.Softplus, nn.Softsign, nn.Tanhshrink),
)
_SETTINGS = "dilation", "padding", "stride", "batch_first", "dim", "eps", "window", "heads"


@functools.cache
def _classes() -> dict[str, type]:
    """Some of torch's, and every module in `layers/` and `models/`, by name.

    Each keeps its constructor's arguments as attributes of the same names.
    """
    classes: dict[str, type] = {f"torch.{kind.__name__}": kind for kind in _TORCH}
    for package in ("spirula.layers", "spirula.models"):
        for file in pkgutil.iter_modules(importlib.import_module(package).__path__, f"{package}."):
            for name, kind in vars(importlib.import_module(file.name)).items():
                is_module = isinstance(kind, type) and issubclass(kind, nn.Module)
                if is_module and kind.__module__ == file.name and not name.startswith("_"):
                    classes[name] = kind
    return classes | {"Spaces": Spaces}


def describe(module: nn.Module | Spaces) -> Blueprint:
    """Raises KeyError or AttributeError for a module that cannot be built from data."""
    kind = type(module)
    blueprint: Blueprint = {"type": {known: name for name, known in _classes().items()}[kind]}
    if isinstance(module, nn.Sequential):
        names = list(module._modules)
        blueprint["modules"] = [describe(inner) for inner in module]
        return blueprint | ({"names": names} if names != list(map(str, range(len(names)))) else {})
    arguments = {}
    for name in _argument_names(kind):
        value = getattr(module, name)
        if name == "bias":
            value = value is not None
        if name == "embedding" and isinstance(value, nn.Module) and not _is_known(value):
            value = describe_external(value)
        is_module = isinstance(value, nn.Module | Spaces)
        arguments[name] = describe(value) if is_module else _plain(value)
    return blueprint | {"arguments": arguments}


def describe_external(module: nn.Module) -> Blueprint:
    """A user's module, whose code is not saved."""
    return {"type": "external", "name": type(module).__name__, "outline": outline(module)}


def outline(module: nn.Module) -> dict[str, Blueprint]:
    """Each part's class and, for torch's, those settings that the weights' shapes may not show."""
    return {
        name: {"class": type(part).__name__}
        | {key: _plain(getattr(part, key)) for key in _SETTINGS if _has_setting(part, key)}
        for name, part in module.named_modules(remove_duplicate=False)
    }


def _has_setting(part: nn.Module, key: str) -> bool:
    is_ours_or_torchs = type(part).__module__.startswith(("torch.", "spirula."))
    return is_ours_or_torchs and key in vars(part)


def _plain(value: Any) -> Any:
    """NumPy's numbers become Python's."""
    return json.loads(json.dumps(value, default=lambda number: number.item()))


def _is_known(module: nn.Module) -> bool:
    inner = module if isinstance(module, nn.Sequential) else ()
    return type(module) in _classes().values() and all(map(_is_known, inner))


def build(blueprint: Blueprint, external: nn.Module | None = None) -> nn.Module:
    if blueprint["type"] == "external":
        return _copy_of(external, blueprint)
    if blueprint["type"] not in _classes():
        raise SpirulaError(f"there is no module type {blueprint['type']!r}")
    kind = _classes()[blueprint["type"]]
    arguments = {
        name: build(value, external) if isinstance(value, dict) else value
        for name, value in blueprint.get("arguments", {}).items()
    }
    if unknown := arguments.keys() - set(_argument_names(kind)):
        raise SpirulaError(f"{blueprint['type']} takes no {', '.join(sorted(unknown))}")
    modules: list[Any] = [build(inner) for inner in blueprint.get("modules", ())]
    if "names" in blueprint:
        modules = [OrderedDict(zip(blueprint["names"], modules, strict=True))]
    module: nn.Module = kind(*modules, **arguments)
    return module


def _copy_of(external: nn.Module | None, blueprint: Blueprint) -> nn.Module:
    if external is None:
        raise SpirulaError(
            f"it holds your own {blueprint['name']}, whose code is not saved. "
            "In Python, call load(folder, external=module) with one like it."
        )
    module = stand_in(external)
    found = outline(module)
    for name, saved in blueprint.get("outline", {}).items():
        given = found.get(name, {"class": None})
        # The user's own classes may have been renamed. Torch's and ours say what a part does.
        for key in saved.keys() & given.keys():
            if saved[key] != given[key] and (key != "class" or _is_library_class(saved[key])):
                raise SpirulaError(
                    f"its {name or 'model'} had {key} {saved[key]}, and external has {given[key]}."
                )
    # What `forward` left on a module, such as its last state, may be part of a gradient's graph.
    held = (x for part in module.modules() for x in tree_leaves(list(vars(part).values())))
    detached = {id(x): x.detach().clone() for x in held if isinstance(x, Tensor) and x.grad_fn}
    return copy.deepcopy(module, detached)


def _is_library_class(name: str) -> bool:
    return name in _classes() or hasattr(nn, name)


def _argument_names(kind: type) -> list[str]:
    return [
        name
        for name, argument in inspect.signature(kind).parameters.items()
        if argument.kind in (argument.POSITIONAL_OR_KEYWORD, argument.KEYWORD_ONLY)
        and name not in ("device", "dtype")
        and not name.startswith("_")
    ]
