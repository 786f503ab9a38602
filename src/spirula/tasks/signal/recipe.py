"""The rules that turn a record and its plant into networks worth trying."""

import copy
import dataclasses
import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import nn

from spirula.models import SignalModel
from spirula.models.block import Activation, Block
from spirula.tasks.signal.linear import independent_samples
from spirula.tasks.signal.options import FitSignal
from spirula.tasks.signal.runs import Runs

# Work is counted in the multiplications of a forward pass. Each step also has a fixed cost.
_DEFAULT_WORK, _WORK_A_MINUTE, _WORK_A_STEP = 4e11, 6e11, 7e6
_ROWS_A_STEP, _SHORTEST_WINDOW = 2048, 256
_SAMPLES_FOR_EACH_ORDER, _FEW_SAMPLES, _GOOD_PLANT = 200, 400, 0.15
_AUDIO_BLOCKS = 3, 6  # a plug-in runs beside many others, so the smaller is tried first
_SMOOTH = 16  # past this many rows per independent input sample, numerators learn more slowly


@dataclass(frozen=True)
class Recipe:
    """A network's sizes, and how it is trained. See `FitSignal` for those that are options."""

    state_size: int
    memory: int  # the rows that a network runs before it is scored, and its filters' `trunc_len`
    window: int
    batch_size: int
    steps: int = 0  # the total over all members
    members: int = 1
    width: int = 16
    blocks: int = 6
    learning_rate: float = 0.015
    numerator_rate: float = 1.0  # as a fraction of the learning rate
    ceiling: float = 6.0
    activation: Activation = "tanh"
    has_plant: bool = False
    is_from_0_2: bool = False  # whether it resumes a fit that version 0.2.0 began


def propose(runs: Runs, plant: SignalModel, plant_error: float, options: FitSignal) -> list[Recipe]:
    """The recipes to choose among, the likeliest first. What the options name is not varied.

    `plant_error` is the plant's RMS validation error, in standard deviations of the targets.
    """
    memory = plant.trunc_len
    recipe = _for_audio(memory) if runs.is_audio else _for_record(runs, plant)
    if options.window:
        batch_size = max(1, recipe.batch_size * recipe.window // options.window)
        order = min(recipe.state_size, options.window // 2)
        recipe = dataclasses.replace(
            recipe, memory=options.window, batch_size=batch_size, state_size=order
        )
    if runs.is_audio:
        recipes = [dataclasses.replace(recipe, blocks=blocks) for blocks in _AUDIO_BLOCKS]
    else:
        kinds: tuple[Activation, ...] = "glu", "tanh"
        # On little data a poor plant misleads a network, and validation is too short to show it.
        is_useful = plant_error < _GOOD_PLANT or _samples(runs) >= _FEW_SAMPLES
        recipes = [
            dataclasses.replace(recipe, activation=activation, has_plant=has_plant)
            for activation in kinds
            for has_plant in ((True, False) if is_useful else (False,))
        ]
    rows = runs.rows + len(runs.x) * memory
    return list(dict.fromkeys(_completed(recipe, options, rows) for recipe in recipes))


def _completed(recipe: Recipe, options: FitSignal, rows: int) -> Recipe:
    """Apply the user's options to a recipe, and set as many steps as the budget allows."""
    names = "width", "blocks", "state_size", "members", "window", "batch_size", "ceiling"
    given = {name: getattr(options, name) for name in (*names, "learning_rate")}
    recipe = dataclasses.replace(recipe, **{k: x for k, x in given.items() if x is not None})
    rows = min(rows, recipe.batch_size * recipe.window)
    products = recipe.blocks * recipe.width * (2 * recipe.width + recipe.state_size)
    work = (options.minutes or 0) * _WORK_A_MINUTE or _DEFAULT_WORK
    steps = options.steps or math.ceil(work / (_WORK_A_STEP + rows * products))
    return dataclasses.replace(
        recipe, steps=steps, memory=max(recipe.memory, 2 * recipe.state_size)
    )


def _for_audio(memory: int) -> Recipe:
    window = max(memory, _SHORTEST_WINDOW)
    return Recipe(8, memory, window, max(2, 2 * _ROWS_A_STEP // window), learning_rate=0.008)


def _for_record(runs: Runs, plant: SignalModel) -> Recipe:
    """The recipe for a record. Slowly changing inputs can identify only a low order.

    A filter also sums many similar rows of such inputs, so its numerator needs a lower rate.
    """
    samples = _samples(runs)
    order, share = int(np.clip(samples // _SAMPLES_FOR_EACH_ORDER, 2, 16)), samples / runs.rows
    # An integrator's drift shows only over a long window.
    window = max(plant.trunc_len, _SHORTEST_WINDOW) * (4 if plant.integrates else 1)
    batch_size, rate = max(1, _ROWS_A_STEP // window), float(np.clip(_SMOOTH * share, 0.02, 1))
    return Recipe(order, plant.trunc_len, window, batch_size, numerator_rate=rate)


def _samples(runs: Runs) -> float:
    """The effective sample size of the median input."""
    x = runs.joined()[0]
    counts = [independent_samples(column) for column in x.T if np.ptp(column)]
    return runs.rows * (float(np.median(counts)) / len(x) if counts else 1.0)


@torch.no_grad()
def build(
    recipe: Recipe, plant: SignalModel, baseline: SignalModel, **description: Any
) -> SignalModel:
    """An untrained model, with the scalings, dead time and integrators of the plant's model."""
    is_new = not recipe.is_from_0_2
    model = SignalModel(
        plant.in_channels,
        plant.out_channels,
        width=recipe.width,
        blocks=recipe.blocks,
        state_size=recipe.state_size,
        trunc_len=recipe.memory,
        ceiling=recipe.ceiling,
        activation=recipe.activation,
        members=recipe.members,
        plant=copy.deepcopy(plant.plant) if recipe.has_plant else None,
        dead_time=plant.dead_time if is_new else (),
        integrators=plant.integrators if is_new else (),
        baseline=copy.deepcopy(baseline),
        **description,
    )
    for name in ("input_scaling", "target_scaling", "integrator") if is_new else ():
        setattr(model, name, copy.deepcopy(getattr(plant, name)))
    for network in model.networks:
        _, *blocks, last = network.children()
        assert isinstance(last, nn.Linear)
        last.weight.mul_(0.01 if recipe.has_plant else 1)
        # Silence must give silence, and an integrator must stand still at rest.
        last.bias.zero_().requires_grad_(not (model.sample_rate or model.integrates))
        for block in blocks:
            assert isinstance(block, Block)
            block.rtf.start_with_long_memory(every=4)
            if recipe.activation == "tanh":
                block.project.weight.mul_(0.5)  # it learns sooner from a nearly linear start
    return model
