"""Resuming from a checkpoint, which version 0.2.0 may have written."""

import json
import math
from typing import Any

import safetensors

from spirula.tasks.signal.options import FitSignal
from spirula.tasks.signal.recipe import Recipe
from spirula.tasks.signal.task import RECIPE, SignalTask
from spirula.training import processes
from spirula.training.checkpoint import CHECKPOINT, Progress, has_checkpoint, write_checkpoint

# The defaults of 0.2.0, whose options now default to None.
_DEFAULTS = {"validation": 0.1, "width": 16, "blocks": 6, "window": 512, "batch_size": 8}
_DEFAULTS |= {"learning_rate": 0.015, "ceiling": 6.0}
_MOST_STEPS = 16_000


def recipe_in_checkpoint(options: FitSignal) -> Recipe | None:
    """The recipe of the run to be resumed, if there is one."""
    progress, weights = _read(options)
    if RECIPE in progress.recipe:
        return Recipe(**progress.recipe[RECIPE])
    if "networks.0.0.bias" not in weights:
        return None
    return Recipe(
        **{name: progress.recipe[name] for name in _DEFAULTS if name != "validation"},
        state_size=weights["networks.0.1.rtf.numerator"].shape[1],
        members=len(weights["shares"]),
        memory=progress.recipe["window"],
        steps=_MOST_STEPS,
        activation="glu",
        is_from_0_2=True,
    )


def is_resumed(options: FitSignal) -> bool:
    """Whether this fit resumes one that version 0.2.0 began."""
    recipe = recipe_in_checkpoint(options)
    return recipe is not None and recipe.is_from_0_2


def convert_checkpoint(options: FitSignal, task: SignalTask) -> None:
    """Rewrite a checkpoint of 0.2.0 with converted weights, and restart the optimiser."""
    progress, weights = _read(options)
    processes.agree(None)
    if options.out and RECIPE not in progress.recipe and processes.index() == 0:
        task.model.load_state_dict(task.model.state_dict() | weights)
        for name, default in _DEFAULTS.items():
            if getattr(options, name) is None and progress.recipe[name] == default:
                progress.recipe[name] = None
        progress.recipe, progress.best = progress.recipe | task.choices, math.inf
        write_checkpoint(options.out, task.model, task.optimizer(), progress)
    processes.agree(None)


def _read(options: FitSignal) -> tuple[Progress, dict[str, Any]]:
    """A checkpoint that is absent or damaged counts as empty. The runner will name it."""
    if options.out and options.resume and has_checkpoint(options.out):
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
