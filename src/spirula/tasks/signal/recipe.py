"""The rules that turn a record and its linear fit into models worth trying."""

import copy
import dataclasses
import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from spirula.layers import RTF
from spirula.models import SignalModel
from spirula.models.block import Activation
from spirula.tasks.signal import feedback, linear
from spirula.tasks.signal.equation import Equation
from spirula.tasks.signal.options import FitSignal
from spirula.tasks.signal.runs import Runs

_ROWS_A_STEP, _STEPS, _STEPS_A_MINUTE = 2048, 20_000, 25_000
_MOST_EPOCHS, _MOST_MEMBERS = 3_000, 8
_ROWS_FOR_EACH_ORDER = 400
_AUDIO_MEMORY = 0.025  # seconds


@dataclass(frozen=True)
class Recipe:
    """A network's sizes, and how it is trained. See `FitSignal` for those that are options."""

    state_size: int
    memory: int  # the rows that a network runs before it is scored, and its filters' `trunc_len`
    window: int
    batch_size: int
    steps: int
    members: int = 1
    width: int = 16
    blocks: int = 6
    learning_rate: float = 0.015
    ceiling: float = 6.0
    activation: Activation = "tanh"
    has_plant: bool = False


def fit_plants(runs: Runs, dead_time: int | None, **description: Any) -> list[SignalModel]:
    """Linear models with and without a dead time, and each with feedback where that does better."""
    models = []
    for found in linear.fit_delays(runs, dead_time):
        models.append(_plant_model(runs, found, [fit.equation for fit in found.best], description))
        if not runs.is_audio:
            equations = list(map(feedback.fit_feedback, found.fits, found.pieces))
            if any(len(equation.c) for equation in equations):
                models.append(_plant_model(runs, found, equations, description))
    return models


def _plant_model(
    runs: Runs, found: linear.Linear, equations: list[Equation], description: dict[str, Any]
) -> SignalModel:
    model = SignalModel(
        runs.inputs,
        runs.targets,
        trunc_len=_memory(runs, found, description.get("sample_rate")),
        members=0,
        plant=feedback.make_plant(equations, found.pieces, runs.origins),
        dead_time=found.dead_time if any(found.dead_time) else (),
        integrators=[place for place, equation in enumerate(equations) if equation.slope],
        **description,
    )
    resting = (
        runs.input_mean + runs.input_spread * feedback.resting_point(equations, runs.inputs)[0]
    )
    model.input_scaling.mean.copy_(torch.tensor(resting))
    model.input_scaling.spread.copy_(torch.tensor(runs.input_spread))
    model.target_scaling.mean.copy_(torch.tensor(runs.target_mean))
    model.target_scaling.spread.copy_(torch.tensor(runs.target_spread))
    if model.integrator:
        model.integrator.b[:, 0] = torch.tensor([equation.slope or 1.0 for equation in equations])
    return model.eval()


def _memory(runs: Runs, found: linear.Linear, sample_rate: int | None) -> int:
    """A power of two beyond the memory of the dynamics that explain most of the record."""
    rows = [_AUDIO_MEMORY * (sample_rate or 0), 64]
    for fits in found.fits if not sample_rate else ():
        least = min(fit.error for fit in fits)
        rough = next(fit for fit in fits if fit.error <= 2 * least)
        rows.append(min(1.5 * linear.memory(rough.equation, runs.longest), runs.rows / 4))
    return 1 << round(math.log2(min(max(rows), 1 << 14)))


def propose(runs: Runs, plant: SignalModel, options: FitSignal) -> list[Recipe]:
    """The recipes to choose among, the likeliest first. What the options name is not varied."""
    memory = options.window or plant.trunc_len
    window = max(memory, 256) if options.window is None else memory
    window *= 4 if plant.integrates and options.window is None else 1
    rows = _ROWS_A_STEP * (2 if runs.is_audio else 1)
    batch_size = options.batch_size or max(1, rows // window)
    rows = min(batch_size * window, runs.rows + len(runs.x) * memory)
    most_steps = min(_STEPS, _STEPS * 2 * _ROWS_A_STEP // rows)
    # One network overfits past this many steps. An average of several goes on improving.
    enough = min(most_steps, _MOST_EPOCHS * runs.rows // rows + 1)
    steps = min(most_steps, _MOST_MEMBERS * enough)
    steps = math.ceil((options.minutes or 0) * _STEPS_A_MINUTE) or options.steps or steps
    members = 1 if runs.is_audio else int(np.clip(steps // enough, 1, _MOST_MEMBERS))
    order = 8 if runs.is_audio else int(np.clip(runs.rows // _ROWS_FOR_EACH_ORDER, 2, 16))
    recipe = Recipe(min(order, memory // 2), memory, window, batch_size, steps, members)
    names = "width", "blocks", "state_size", "members", "learning_rate", "ceiling"
    given = {name: value for name in names if (value := getattr(options, name)) is not None}
    recipe = dataclasses.replace(recipe, **given)
    recipe = dataclasses.replace(recipe, memory=max(memory, 2 * recipe.state_size))
    if runs.is_audio:
        return [recipe]
    kinds: tuple[Activation, ...] = "glu", "tanh"
    return [
        dataclasses.replace(recipe, activation=activation, has_plant=has_plant)
        for has_plant in (True, False)
        for activation in kinds
    ]


def build(
    recipe: Recipe, plant: SignalModel | None, baseline: SignalModel, **description: Any
) -> SignalModel:
    """An untrained model, with the scalings, delays and integrators of any plant's model."""
    model = SignalModel(
        baseline.in_channels,
        baseline.out_channels,
        width=recipe.width,
        blocks=recipe.blocks,
        state_size=recipe.state_size,
        trunc_len=recipe.memory,
        ceiling=recipe.ceiling,
        activation=recipe.activation,
        members=recipe.members,
        plant=copy.deepcopy(plant.plant) if plant and recipe.has_plant else None,
        dead_time=plant.dead_time if plant else (),
        integrators=plant.integrators if plant else (),
        baseline=copy.deepcopy(baseline),
        **description,
    )
    for name in ("input_scaling", "target_scaling", "integrator") if plant else ():
        setattr(model, name, copy.deepcopy(getattr(plant, name)))
    for network in model.networks:
        last = list(network.children())[-1]
        assert isinstance(last, torch.nn.Linear)
        with torch.no_grad():
            last.weight.mul_(0.01 if recipe.has_plant else 1)
            # Silence must give silence, and an integrator must stand still at rest.
            last.bias.zero_().requires_grad_(not (model.sample_rate or model.integrates))
        for rtf in (module for module in network.modules() if isinstance(module, RTF)):
            rtf.start_with_long_memory(every=4)
    return model
