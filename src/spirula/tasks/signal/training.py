"""Fitting a `SignalModel` to runs: a plant, trials of networks, and training."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from spirula.models import SignalModel
from spirula.models.folder import open_as, save, snapshot
from spirula.ops import Array
from spirula.tasks.signal import ensemble, released, trials
from spirula.tasks.signal.options import FitSignal
from spirula.tasks.signal.plants import fit_plants
from spirula.tasks.signal.recipe import Recipe, build, propose
from spirula.tasks.signal.runs import Run, Runs
from spirula.tasks.signal.task import SignalTask
from spirula.tasks.signal.validation import Validation, is_clearly_smaller, rms
from spirula.tasks.stacks import check_step_size
from spirula.training import processes
from spirula.training.runner import seeded, train

_VALIDATION = 0.1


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
    """Find the model that does best on held-out stretches, and save it in any `options.out`.

    Call it within `fitting`.

    Args:
        runs: pairs of inputs (time, inputs) and targets (time, targets), in float64. They need not
            start at rest, and a NaN target is left out.
        dead_time: the rows by which every input is delayed. By default it is found for each.
        description: what `SignalModel` keeps about the record, such as the names of its columns.
    """
    record = Runs(runs, options.validation or _VALIDATION, bool(description.get("sample_rate")))
    plants = sorted(fit_plants(record, dead_time, **description), key=_size)
    recipe = released.recipe_in_checkpoint(options)
    if recipe and recipe.is_from_0_2:
        record.hold_out_end()
    validations = {model: Validation(record, model) for model in plants}
    residuals = {model: own.residuals(model) for model, own in validations.items()}
    linear = _simplest_good([model for model in plants if model.is_linear], residuals)
    plant = _simplest_good([linear, *(model for model in plants if not model.is_linear)], residuals)
    plant.baseline, validation = None if plant is linear else linear, validations[plant]

    def make_task(recipe: Recipe) -> SignalTask:
        layers = recipe.width * recipe.blocks
        check_step_size(
            recipe.members * layers * 2 * (recipe.width + recipe.state_size),
            4 * layers * (recipe.batch_size + 4) * (recipe.window + recipe.memory),
            options.device,
        )
        with seeded(options.seed):
            model = build(recipe, plant, linear, **description)
        return SignalTask(model, recipe, record, validation)

    tried: list[SignalModel] = []
    if recipe is None:
        recipes = propose(record, plant, rms(residuals[plant]), options)
        if record.is_audio:
            recipe = trials.choose_cheapest(recipes, make_task, options)
        else:
            recipe, tried = trials.choose(recipes, make_task, record.rows, options)
    task = make_task(recipe)
    if recipe.is_from_0_2:
        released.convert_checkpoint(options, task)
    kept = open_as(SignalModel, train(task, options))

    # The last weights come first: those that the runner kept may have won by chance.
    networks = [task.model.cpu().eval(), kept, *tried]
    residuals |= {model: validation.residuals(model) for model in networks}
    network = _simplest_good(networks, residuals)
    # An integrator adds up a network's bias without limit, which short stretches hardly show.
    is_better = is_clearly_smaller(
        residuals[network] * (2 if plant.integrates else 1), residuals[plant]
    )
    if is_better and options.members is None and not recipe.is_from_0_2:
        network = ensemble.prune(network, validation)
        residuals[network] = validation.residuals(network)
    best = network if is_better else plant
    processes.agree(None)  # every process has read the folder before its model is replaced
    if options.out and best is not kept and processes.index() == 0:
        save(best, options.out, overwrite=True)
    models = {"model": best, "network": network, "linear": linear}
    predictions = {
        name: validation.measured + residuals[model] * record.target_spread
        for name, model in models.items()
    }
    predictions["constant"] = np.broadcast_to(record.target_mean, validation.measured.shape)
    return Fitted(
        open_as(SignalModel, snapshot(best)), best.is_linear, validation.measured, predictions
    )


def _size(model: SignalModel) -> int:
    return sum(weight.numel() for weight in model.parameters())


def _simplest_good(
    models: Sequence[SignalModel], residuals: dict[SignalModel, Array]
) -> SignalModel:
    """The first model, unless a later one's error is lower by more than chance would make it."""
    best, *others = models
    for model in others:
        best = model if is_clearly_smaller(residuals[model], residuals[best]) else best
    return best
