"""Short trainings, which choose a recipe and tell how soon it overfits."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from spirula.models import SignalModel
from spirula.tasks.signal.options import FitSignal
from spirula.tasks.signal.recipe import Recipe
from spirula.tasks.signal.task import SignalTask
from spirula.tasks.signal.validation import rms
from spirula.training import processes
from spirula.training.devices import choose_device
from spirula.training.report import progress_bar
from spirula.training.runner import Step

_SHARE = 1 / 3  # the trials may add this fraction to the training's steps
_FEWEST_STEPS, _GROWTH = 100, 3
_FIRST_EPOCHS, _SAFE_EPOCHS = 20, 500  # in the first round, and per member if none overfits
_MOST_AUDIO_STEPS = 4000
_GOOD_ESR = 0.02  # Full training more than halves a trial's ESR, and NAM calls 0.01 great.
_MOST_MEMBERS, _MOST_TRIAL_MEMBERS = 8, 3


class _Trial(NamedTuple):
    error: float
    steps: int  # of each member
    recipe: Recipe
    model: SignalModel


def choose(
    recipes: Sequence[Recipe],
    make_task: Callable[[Recipe], SignalTask],
    rows: int,
    options: FitSignal,
) -> tuple[Recipe, list[SignalModel]]:
    """The recipe to train in full on so many rows, and any trial's model to fall back on.

    Each round is longer, and keeps the better half. If a shorter round did best, a network overfits
    after that. An average of several such networks goes on improving, so the steps go to members.
    """
    first = recipes[0]
    spare = int(_SHARE * first.steps)
    epoch = rows / (first.batch_size * first.window)  # in steps
    steps = max(_FEWEST_STEPS, int(_FIRST_EPOCHS * epoch))
    steps = min(steps, spare // len(recipes))
    if len(recipes) == 1 or steps < _FEWEST_STEPS:
        return first, []
    members = int(np.clip(spare // (5 * steps * len(recipes)), 1, _MOST_TRIAL_MEMBERS))
    trials: list[_Trial] = []
    while (spare := spare - steps * members * len(recipes)) >= 0:
        tasks = (
            make_task(dataclasses.replace(r, members=members, steps=members * steps))
            for r in recipes
        )
        found = [
            _Trial(processes.agree(_try(task, options)), steps, recipe, task.model)
            for recipe, task in zip(recipes, tasks, strict=True)
        ]
        trials += sorted(found, key=lambda trial: trial.error)
        recipes = [trial.recipe for trial in trials[-len(found) :][: max(2, len(found) // 2)]]
        if steps > _GROWTH * min(trials, key=lambda trial: trial.error).steps:
            break
        steps *= _GROWTH
    best = min(trials, key=lambda trial: trial.error)
    overfits = best.steps < trials[-1].steps
    enough = best.steps if overfits else max(_GROWTH**2 * best.steps, int(_SAFE_EPOCHS * epoch))
    members = options.members or int(np.clip(first.steps // enough, 1, _MOST_MEMBERS))
    is_enough = members * enough < first.steps / 2 and not (options.steps or options.minutes)
    steps = members * enough if is_enough else first.steps
    # A budget that the user set may make every member overfit.
    fallback = [best.model.cpu()] if overfits and steps > 2 * members * enough else []
    return dataclasses.replace(best.recipe, members=members, steps=steps), fallback


def choose_cheapest(
    recipes: Sequence[Recipe], make_task: Callable[[Recipe], SignalTask], options: FitSignal
) -> Recipe:
    """For audio, the first recipe that is on its way to a very good model, or else the best."""
    steps = min(_MOST_AUDIO_STEPS, int(_SHARE * recipes[-1].steps / len(recipes)))
    if len(recipes) == 1 or steps < _FEWEST_STEPS:
        return recipes[0]
    errors = []
    for recipe in recipes:
        task = make_task(dataclasses.replace(recipe, members=1, steps=steps))
        errors.append(processes.agree(_try(task, options)))
        if errors[-1] ** 2 < _GOOD_ESR:
            break
    return recipes[int(np.argmin(errors))]


def _try(task: SignalTask, options: FitSignal) -> float:
    """The validation error after a short training, which is infinite if that diverged."""
    task.model.to(choose_device(options.device)).train()
    optimizer, random = task.optimizer(), np.random.default_rng(options.seed)
    rates = [group["lr"] for group in optimizer.param_groups]
    shared = processes.sharing_gradients(task.model)
    for number in progress_bar(options, range(task.default_steps), "Trying a recipe "):
        done = number / task.default_steps
        for group, rate in zip(optimizer.param_groups, rates, strict=True):
            group["lr"] = rate * task.schedule(done)
        for loss in shared(task.losses(Step(number, done, random))):
            optimizer.zero_grad()
            loss.backward()
            try:
                optimizer.step()
            except RuntimeError:  # SOAP cannot decompose a gradient that is not finite
                return math.inf
    return rms(task.validation.residuals(task.model.eval()))
