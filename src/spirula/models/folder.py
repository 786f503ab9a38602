"""A model on disk: `config.json`, and the safetensors file that it names.

That name is a hash of the weights and the structure, and the config is replaced last, in one
rename. So a save that stops anywhere leaves the old model whole, and a load notices any damage.
"""

import contextlib
import hashlib
import json
import os
from pathlib import Path
from typing import Any, TypeVar

import safetensors.torch
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from spirula.errors import SpirulaError, check_count
from spirula.files import atomic_path, claim_folder
from spirula.layers.wrappers import stand_in
from spirula.models.blueprint import build, describe, describe_external, outline

Location = str | os.PathLike[str]
Model = TypeVar("Model", bound=nn.Module)

FORMAT_VERSION = 1
CONFIG, METRICS = "config.json", "metrics.jsonl"
_LARGEST_CONFIG = 2**26  # it may hold a tokenizer
_MISFITS = (
    ArithmeticError,
    AttributeError,
    IndexError,
    KeyError,
    RuntimeError,
    TypeError,
    ValueError,
)


def save(model: nn.Module, folder: Location, *, overwrite: bool = False) -> None:
    """Save a model as a folder, with its structure in JSON and its weights in safetensors.

    Nothing is pickled, and a save that is interrupted leaves any old model whole.

    Args:
        model: Any module. The code of your own classes is not saved, so `load` then needs an
            instance as `external`.
        folder: A new or empty folder.
        overwrite: Whether to replace the model in a folder that already has one.

    Example:
        >>> import spirula
        >>> spirula.save(spirula.RTF(4, 8, 64), "filters")
        >>> spirula.load("filters").state_size
        8
    """
    if not isinstance(model, nn.Module):
        raise SpirulaError(f"save takes a torch.nn.Module, not a {type(model).__name__}.")
    folder, model = Path(folder), stand_in(model)
    with claim_folder(folder, None if overwrite else "pass overwrite=True"):
        previous = _read_config(folder)[1] if (folder / CONFIG).exists() else None
        tensors = _tensors_of(model)
        blueprint, weights = _blueprint_of(model, tensors), safetensors.torch.save(tensors)
        name = _name_of(blueprint, weights)
        config = {"format_version": FORMAT_VERSION, "weights": name, "model": blueprint}
        with atomic_path(folder / CONFIG, overwrite=True) as new_config:
            new_config.write_text(json.dumps(config, indent=2) + "\n", encoding="utf-8")
            with atomic_path(folder / name, overwrite=True) as new_weights:
                new_weights.write_bytes(weights)
        if previous not in (None, folder / name):
            previous.unlink(missing_ok=True)


def snapshot(model: nn.Module, external: nn.Module | None = None) -> nn.Module:
    """The copy that `save` and then `load` would give, made without a folder."""
    tensors = _tensors_of(model := stand_in(model))
    return _assemble(_blueprint_of(model, tensors), tensors, external).eval()


def _tensors_of(model: nn.Module) -> dict[str, Tensor]:
    state = model.state_dict()
    for key, value in state.items():
        if not isinstance(value, Tensor):
            raise SpirulaError(f"Cannot save this model: {key} is not a tensor.")
    return {key: value.cpu().contiguous().clone() for key, value in state.items()}


def _blueprint_of(model: nn.Module, tensors: dict[str, Tensor]) -> dict[str, Any]:
    """Describe a model. One that could not be rebuilt exactly is described as external."""
    with contextlib.suppress(*_MISFITS):
        blueprint = describe(model) | _ties(model)
        if outline(_assemble(blueprint, tensors, getattr(model, "embedding", None))) == outline(
            model
        ):
            return blueprint
    return describe_external(model)


def _ties(model: nn.Module) -> dict[str, dict[str, str]]:
    """Map each later name of a shared weight to its first name."""
    firsts: dict[int, str] = {}
    named = model.named_parameters(remove_duplicate=False)
    ties = {name: first for name, x in named if (first := firsts.setdefault(id(x), name)) != name}
    return {"tied": ties} if ties else {}


def load(folder: Location, *, external: nn.Module | None = None) -> nn.Module:
    """Load a saved model. No code from the folder is run, and damaged files are refused.

    Args:
        folder: A folder that `save` or a fit wrote.
        external: For a model with classes of your own, an instance with the same structure. It is
            copied, and not modified. For a few-shot model or a policy that was trained on your
            own embedding, an instance of that embedding.

    Returns:
        The model, on the CPU and in evaluation mode.

    Example:
        >>> import torch
        >>> import spirula
        >>> spirula.save(torch.nn.GRU(4, 8), "recurrent")
        >>> spirula.load("recurrent", external=torch.nn.GRU(4, 8))
        GRU(4, 8)
    """
    folder = Path(folder)
    blueprint, path = _read_config(folder)
    if not path.is_file() or _name_of(blueprint, weights := path.read_bytes()) != path.name:
        raise SpirulaError(
            f"{folder} is damaged or was edited: {CONFIG} does not match its weights."
        )
    try:
        tensors = {name: value.clone() for name, value in safetensors.torch.load(weights).items()}
        return _assemble(blueprint, tensors, external).eval()
    except _MISFITS as error:
        raise SpirulaError(f"{folder} cannot be loaded: {error}") from error


class Unfilled(TorchFunctionMode):
    """Skips weight initialisation, whose code takes a second to import on the meta device."""

    def __torch_function__(
        self, function: Any, _: Any, arguments: Any = (), named: Any = None
    ) -> Any:
        if function.__name__.endswith("_") and not function.__name__.startswith("_"):
            return arguments[0] if arguments else named["tensor"]
        return function(*arguments, **named or {})


def _assemble(
    blueprint: dict[str, Any], tensors: dict[str, Tensor], external: nn.Module | None
) -> nn.Module:
    if blueprint["type"] == "external":
        model = build(blueprint, external).cpu()
        for name, own in model.state_dict(keep_vars=True).items():
            if name in tensors and own.dtype != tensors[name].dtype:
                own.data = own.data.to(tensors[name].dtype)
        model.load_state_dict(tensors)  # in place, so that tied weights stay tied
        return model
    with torch.device("meta"), Unfilled():  # nothing is allocated for sizes that the weights lack
        model = build(blueprint, external)
    model.load_state_dict(tensors, assign=True)
    for name, first in blueprint.get("tied", {}).items():
        owner, _, key = name.rpartition(".")
        model.get_submodule(owner).register_parameter(key, model.get_parameter(first))
    return model


def open_as(
    kind: type[Model], model: nn.Module | Location, external: nn.Module | None = None
) -> Model:
    """Return a model of this class, given either the model or its folder."""
    if not isinstance(model, nn.Module | str | os.PathLike):
        raise SpirulaError(f"Expected a model or its folder, but got a {type(model).__name__}.")
    found = model if isinstance(model, nn.Module) else load(model, external=external)
    if not isinstance(found, kind):
        raise SpirulaError(f"This needs a {kind.__name__}, not a {type(found).__name__}.")
    return found


def _name_of(blueprint: dict[str, Any], weights: bytes) -> str:
    digest = hashlib.sha256(json.dumps(blueprint, sort_keys=True).encode())
    digest.update(weights)
    return f"weights-{digest.hexdigest()[:16]}.safetensors"


def _read_config(folder: Path) -> tuple[dict[str, Any], Path]:
    path = folder / CONFIG
    if not path.is_file():
        raise SpirulaError(f"{folder} is not a model: it has no {CONFIG}.")
    check_count(f"The size of {path} in bytes", path.stat().st_size, 0, most=_LARGEST_CONFIG)
    try:
        config = json.loads(path.read_bytes())
        if (version := config["format_version"]) == FORMAT_VERSION:
            return config["model"], folder / Path(config["weights"]).name
    except _MISFITS as error:
        raise SpirulaError(f"{path} is damaged, or is not a Spirula model's.") from error
    raise SpirulaError(
        f"{folder} has format version {version}, and this release reads version {FORMAT_VERSION}. "
        "Upgrade Spirula."
    )
