"""All that a run needs to resume, in one safetensors file that is replaced atomically."""

import dataclasses
import json
import math
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch
from torch import Tensor, nn

from spirula.errors import SpirulaError
from spirula.files import atomic_path, is_unfinished

CHECKPOINT = "checkpoint.safetensors"


@dataclass
class Progress:
    recipe: dict[str, Any]  # the options and data that a resumed run must share
    step: int = 0
    seconds: float = 0.0
    best: float = math.inf
    history: list[dict[str, float]] = field(default_factory=list)


def write_checkpoint(
    folder: Path, model: nn.Module, optimizer: torch.optim.Optimizer, progress: Progress
) -> None:
    tensors = {f"model/{name}": value for name, value in model.state_dict().items()}
    for index, state in optimizer.state_dict()["state"].items():
        tensors |= {f"{index}/{name}": value for name, value in state.items()}
    copies = {name: value.cpu().contiguous().clone() for name, value in tensors.items()}
    with atomic_path(folder / CHECKPOINT, overwrite=True) as path:
        metadata = {"progress": json.dumps(dataclasses.asdict(progress))}
        path.write_bytes(safetensors.torch.save(copies, metadata))


def has_checkpoint(folder: Path) -> bool:
    """A run that was killed before its first checkpoint left at most a part of one."""
    if (folder / CHECKPOINT).is_file():
        return True
    if folder.is_file() or any(not is_unfinished(path) for path in folder.glob("*")):
        raise SpirulaError(f"{folder} has no checkpoint to resume from.")
    return False


def checkpoint_holds(folder: Path, name: str) -> bool:
    """Whether there is a sound checkpoint whose model has a tensor of this name."""
    try:
        with safetensors.safe_open(folder / CHECKPOINT, "pt") as file:
            return f"model/{name}" in file.keys()  # noqa: SIM118
    except (OSError, safetensors.SafetensorError):
        return False


def last_figures(folder: Path) -> dict[str, float]:
    """The metrics at the checkpoint, or none. `read_checkpoint` reports any damage."""
    history = _progress_in(folder).history
    return history[-1] if history else {}


def last_recipe(folder: Path) -> dict[str, Any]:
    """The options of the run that wrote the checkpoint, or none."""
    return _progress_in(folder).recipe


def _progress_in(folder: Path) -> Progress:
    try:
        with safetensors.safe_open(folder / CHECKPOINT, "pt") as file:
            return Progress(**json.loads(file.metadata()["progress"]))
    except (OSError, safetensors.SafetensorError, LookupError, TypeError, ValueError):
        return Progress({})


def read_checkpoint(
    folder: Path,
    model: nn.Module,
    optimizer: torch.optim.Optimizer,
    recipe: dict[str, Any],
    defaults: dict[str, Any],
) -> Progress:
    """Load the weights and the optimiser's state, if the run had this recipe.

    An option that is newer than the checkpoint counts as having had its value in `defaults`.
    """
    path, groups = folder / CHECKPOINT, defaultdict[str, dict[str, Tensor]](dict)
    try:
        with safetensors.safe_open(path, "pt") as file:
            progress = Progress(**json.loads(file.metadata()["progress"]))
            for key in file.keys():  # noqa: SIM118
                group, name = key.split("/", 1)
                groups[group][name] = file.get_tensor(key).clone()
    except (safetensors.SafetensorError, KeyError, TypeError, ValueError) as error:
        raise SpirulaError(f"{path} is damaged.") from error
    for name, value in recipe.items():
        if (before := progress.recipe.get(name, defaults.get(name))) != value:
            raise SpirulaError(f"Cannot resume {folder}: its {name} was {before}, not {value}.")
    model.load_state_dict(groups.pop("model"))
    state = {int(index): values for index, values in groups.items()}
    optimizer.load_state_dict({**optimizer.state_dict(), "state": state})
    return progress
