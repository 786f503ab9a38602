"""Fitting a `SignalModel` to runs: a plant, trials of networks, and training."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from spirula.models import SignalModel
from spirula.models.folder import open_as, save
from spirula.ops import Array
from spirula.tasks.signal import released
from spirula.tasks.signal.options import FitSignal
from spirula.tasks.signal.recipe import Recipe, build, fit_plants, propose
from spirula.tasks.signal.runs import Run, Runs
from spirula.tasks.signal.validation import Validation
from spirula.tasks.signal.windows import Tape
from spirula.tasks.stacks import check_step_size
from spirula.training import processes
from spirula.training.devices import choose_device
from spirula.training.optimizers import rise_and_fall
from spirula.training.runner import Metric, Step, seeded, train
from spirula.training.soap import SOAP

_VALIDATION = 0.1
_TRIAL_SHARE, _FEWEST_TRIAL_STEPS, _MOST_TRIAL_STEPS = 1 / 16, 100, 4000


class Fitted(NamedTuple):
    """A saved model, and how it did on the validation rows.

    Attributes:
        measured: those rows' targets, (rows, targets). They may hold NaN.
        predictions: the same by the "model", the "network", the "linear" model and the "constant".
    """

    model: SignalModel
    is_linear: bool
    measured: Array
    predictions: dict[str, Array]


def fit_runs(
    runs: Sequence[Run], options: FitSignal, dead_time: int | None = None, **description: Any
) -> Fitted:
    """Save in `options.out` the model that does best on held-out stretches of the runs.

    Call it within `fitting`.

    Args:
        runs: pairs of inputs (time, inputs) and targets (time, targets), in float64. They need not
            start at rest, and a NaN target is left out.
        dead_time: the rows by which every input is delayed. By default it is found for each.
        description: what `SignalModel` keeps about the record, such as the names of its columns.
    """
    share = options.validation or _VALIDATION
    record = Runs(runs, share, is_audio=bool(description.get("sample_rate")))
    if former := released.recipe_to_resume(options):
        record.hold_out_end(share)
    validations = {m: Validation(record, m) for m in fit_plants(record, dead_time, **description)}
    ranked = sorted(validations, key=lambda model: validations[model].error(model))
    plant, linear = ranked[0], next(model for model in ranked if model.is_linear)
    plant.baseline = None if plant is linear else linear
    validation = validations[plant]

    def make_task(recipe: Recipe) -> _SignalTask:
        layers = recipe.width * recipe.blocks
        check_step_size(
            recipe.members * layers * 2 * (recipe.width + recipe.state_size),
            4 * layers * (recipe.batch_size + 4) * (recipe.window + recipe.memory),
            options.device,
        )
        with seeded(options.seed):
            model = build(recipe, None if former else plant, linear, **description)
        return _SignalTask(model, recipe, record, validation)

    recipes = [former] if former else propose(record, plant, options)
    steps = min(_MOST_TRIAL_STEPS, int(recipes[0].steps * _TRIAL_SHARE))
    if len(recipes) > 1 and steps >= _FEWEST_TRIAL_STEPS:
        trials = (make_task(dataclasses.replace(r, members=1, steps=steps)) for r in recipes)
        errors = [_try(task, options) for task in trials]
        recipes = [recipes[processes.agree(int(np.argmin(errors)))]]
    task = make_task(recipes[0])
    if former:
        released.convert_checkpoint(options, task.model, task.optimizer())
    train(task, options)

    network = open_as(SignalModel, options.out)
    validations[network] = validation
    best = min((linear, plant, network), key=lambda model: validations[model].error(model))
    processes.agree(None)  # every process has read the network before it is replaced
    if best is not network and processes.index() == 0:
        save(best, options.out, overwrite=True)
    models = {"model": best, "network": network, "linear": linear}
    predictions = {name: validations[model].predict(model) for name, model in models.items()}
    predictions["constant"] = np.broadcast_to(record.target_mean, validation.measured.shape)
    return Fitted(best.cpu(), best.is_linear, validation.measured, predictions)


def _try(task: "_SignalTask", options: FitSignal) -> float:
    """The validation error after a short training, of which nothing is kept."""
    task.model.to(choose_device(options.device)).train()
    optimizer, random = task.optimizer(), np.random.default_rng(options.seed)
    for number in range(task.default_steps):
        done = number / task.default_steps
        for group in optimizer.param_groups:
            group["lr"] = task.recipe.learning_rate * task.schedule(done)
        task.model.zero_grad()
        loss = next(task.losses(Step(number, done, random)))
        if number % 16 == 0 and not loss.isfinite():
            return np.inf
        loss.backward()
        optimizer.step()
    return float(np.nan_to_num(task.validation.error(task.model.eval()), nan=np.inf))


class _SignalTask:
    metric = Metric("validation_relative_rmse", better="lower")

    def __init__(
        self, model: SignalModel, recipe: Recipe, runs: Runs, validation: Validation
    ) -> None:
        self.model, self.recipe, self.validation = model, recipe, validation
        self.default_steps, self.fingerprint = recipe.steps, f"{runs.fingerprint:08x}"
        self.validations = recipe.members * -(-32 // recipe.members)
        self._data, self._member = (runs, validation.inputs), 0
        self._tape: Tape | None = None  # made once the model is on its device, and resumed

    def optimizer(self) -> torch.optim.Optimizer:
        groups = [
            {"params": [weight for weight in network.parameters() if weight.requires_grad]}
            for network in self.model.networks
        ]
        return SOAP(groups, self.recipe.learning_rate)

    def schedule(self, done: float) -> float:
        return rise_and_fall(done * self.model.members % 1, power=2)

    def losses(self, step: Step) -> Iterator[Tensor]:
        """Members train in turn, and the model averages those that have begun."""
        self._tape = self._tape or Tape(*self._data, self.model, self.recipe)
        member = int(step.done * self.model.members)
        if member != self._member:
            self._tape.restart()
        self._member = member
        self.model.shares.zero_()[: member + 1] = 1 / (member + 1)
        yield self._tape.loss(self.model.networks[member], step.random)

    def validate(self) -> dict[str, float]:
        if self._tape:  # a checkpoint follows, and it does not hold the walks
            self._tape.restart()
        return self.validation.figures(self.validation.predict(self.model))
