"""Going on with a fit that version 0.2.0 began."""

import json
import math
from typing import Any

import safetensors
import torch

from spirula.models import SignalModel
from spirula.tasks.signal.options import FitSignal
from spirula.tasks.signal.recipe import Recipe
from spirula.training import processes
from spirula.training.checkpoint import CHECKPOINT, Progress, write_checkpoint

_SIZES = "sizes in 0.2.0"  # marks the checkpoints that follow, as their options no longer tell
_DEFAULTS = {"validation": 0.1, "width": 16, "blocks": 6, "window": 512, "batch_size": 8}
_DEFAULTS |= {"learning_rate": 0.015, "ceiling": 6.0}
_MOST_STEPS = 16_000


def recipe_to_resume(options: FitSignal) -> Recipe | None:
    """The recipe of the run to be resumed, if 0.2.0 began it."""
    progress, weights = _read(options)
    if "networks.0.0.bias" not in weights and _SIZES not in progress.recipe:
        return None
    sizes = progress.recipe.get(_SIZES, progress.recipe)
    return Recipe(
        **{name: sizes[name] for name in _DEFAULTS if name != "validation"},
        state_size=weights["networks.0.1.rtf.numerator"].shape[1],
        members=len(weights["shares"]),
        memory=sizes["window"],
        steps=_MOST_STEPS,
        activation="glu",
    )


def convert_checkpoint(
    options: FitSignal, model: SignalModel, optimizer: torch.optim.Optimizer
) -> None:
    """Rewrite it with its weights converted. The optimiser's averages do not apply to those."""
    progress, weights = _read(options)
    processes.agree(None)
    if _SIZES not in progress.recipe and processes.index() == 0:
        model.load_state_dict(model.state_dict() | weights)
        progress.recipe[_SIZES] = {name: progress.recipe[name] for name in _DEFAULTS}
        for name, default in _DEFAULTS.items():
            if getattr(options, name) is None and progress.recipe[name] == default:
                progress.recipe[name] = None
        progress.best = math.inf
        write_checkpoint(options.out, model, optimizer, progress)
    processes.agree(None)


def _read(options: FitSignal) -> tuple[Progress, dict[str, Any]]:
    """A checkpoint that is absent or damaged counts as empty. The runner will name it."""
    if options.resume:
        try:
            with safetensors.safe_open(options.out / CHECKPOINT, "pt") as file:
                names = [name for name in file.keys() if name.startswith("model/")]  # noqa: SIM118
                weights = {
                    name.removeprefix("model/"): file.get_tensor(name).clone() for name in names
                }
                return Progress(**json.loads(file.metadata()["progress"])), weights
        except (OSError, safetensors.SafetensorError, KeyError, TypeError, ValueError):
            pass
    return Progress({}), {}
