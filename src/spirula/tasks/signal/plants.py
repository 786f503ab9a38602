"""Models that are only a plant: the equations that fit a record, made into `SignalModel`s."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import scipy
import torch

from spirula.errors import SpirulaError
from spirula.models import SignalModel
from spirula.models.plant import Plant, curved
from spirula.ops import Array
from spirula.tasks.signal import linear
from spirula.tasks.signal.equation import Equation, Piece, all_residuals, on_one_thread
from spirula.tasks.signal.feedback import fit_feedback
from spirula.tasks.signal.runs import Run, Runs

_REACH = 2.0  # a loop's curve is flat beyond this multiple of the largest v in the record
_AUDIO_MEMORY = 0.025  # seconds
_SHORTEST_MEMORY, _LONGEST_MEMORY = 128, 1 << 14


@on_one_thread
def fit_plants(runs: Runs, dead_time: int | None, **description: Any) -> list[SignalModel]:
    """Linear models with and without a dead time, and any with curves or feedback that do better.

    Friction and curves can pass for a dead time or hide an integrator, so no choice is final yet.
    """
    fits = [(runs, found) for found in linear.fit_delays(runs, dead_time)]
    if not runs.is_audio and linear.needs_curves(*fits[-1]):
        fits += [(runs.with_curves(), f) for f in linear.fit_delays(runs.with_curves(), dead_time)]
    models, least = [], min(found.error for _, found in fits)
    for own, found in fits:
        models.append(_model(own, found, [fit.equation for fit in found.best], description))
        if not runs.is_audio and found.error < 2 * least:
            equations = list(map(fit_feedback, found.fits, found.pieces))
            if any(len(equation.c) for equation in equations):
                models.append(_model(own, found, equations, description))
    return models


def fit_static_gain(runs: Sequence[Run], **description: Any) -> SignalModel:
    """A linear model without memory, by least squares, for a record too short to show dynamics."""
    x, y = map(np.concatenate, zip(*runs, strict=True))
    if not (known := np.isfinite(x).all(1) & np.isfinite(y).all(1)).any():
        raise SpirulaError("Every row has a gap (NaN), so there is nothing to fit.")
    plant = Plant(x.shape[1], y.shape[1], 1, False, False)
    model = SignalModel(x.shape[1], y.shape[1], members=0, plant=plant, **description)
    scaled = []
    for scaling, values in ((model.input_scaling, x[known]), (model.target_scaling, y[known])):
        scaling.fit(torch.from_numpy(values))
        scaled.append(scaling(torch.from_numpy(values)).numpy())
    plant.response.b[:, 0] = torch.from_numpy(np.linalg.lstsq(scaled[0], scaled[1])[0]).flatten()
    return model.eval()


def _model(
    runs: Runs, found: linear.Linear, equations: list[Equation], description: dict[str, Any]
) -> SignalModel:
    rest = _resting_inputs(runs, equations)
    model = SignalModel(
        runs.inputs,
        runs.targets,
        trunc_len=_memory(runs, found, description.get("sample_rate")),
        members=0,
        plant=_plant(runs, equations, found.pieces, rest),
        dead_time=found.dead_time if any(found.dead_time) else (),
        integrators=[place for place, equation in enumerate(equations) if equation.slope],
        **description,
    )
    model.input_scaling.mean.copy_(torch.tensor(runs.input_mean + runs.input_spread * rest))
    model.input_scaling.spread.copy_(torch.tensor(runs.input_spread))
    model.target_scaling.mean.copy_(torch.tensor(runs.target_mean))
    model.target_scaling.spread.copy_(torch.tensor(runs.target_spread))
    if model.integrator:
        model.integrator.b[:, 0] = torch.tensor([equation.slope or 1.0 for equation in equations])
    return model.eval()


def _memory(runs: Runs, found: linear.Linear, sample_rate: int | None) -> int:
    """A power of two beyond the memory of the dynamics that explain most of the record."""
    rows = [_AUDIO_MEMORY * (sample_rate or 0), _SHORTEST_MEMORY]
    for fits in found.fits if not sample_rate else ():
        least = min(fit.error for fit in fits)
        rough = next(fit for fit in fits if fit.error <= 2 * least)
        rows.append(min(1.5 * linear.memory(rough.equation, runs.longest), runs.rows / 4))
    return 1 << round(math.log2(min(max(rows), _LONGEST_MEMORY)))


def _as_fitted(runs: Runs, x: Array) -> Array:
    return curved(torch.tensor(x)).numpy() if runs.has_curves else x


def _drive(equation: Equation, x: Array) -> float:
    """The product A v, without any feedback, while the inputs stay at x."""
    return float(equation.b.sum(1) @ x + equation.constant[0])


def _resting_inputs(runs: Runs, equations: Sequence[Equation]) -> Array:
    """The mean scaled inputs or, with integrators, nearby ones that hold those still."""
    rest, summed = np.zeros(runs.inputs), [equation for equation in equations if equation.slope]

    def slopes(x: Array) -> Array:
        drives = [_drive(e, _as_fitted(runs, x)) / (1 + e.a.sum()) for e in summed]
        return np.concatenate([drives, 1e-5 * x])

    return scipy.optimize.least_squares(slopes, rest, method="lm").x if summed else rest


def _level(equation: Equation, rest: Array) -> float:
    """The value of v at rest. Before an integrator, v is a slope, so it is zero."""
    if equation.slope:
        return 0.0
    if not len(equation.c):
        return _drive(equation, rest) / float(1 + equation.a.sum())
    level = equation.simulate(np.tile(rest, (1 << 16, 1)), np.zeros(equation.order))[-1]
    return float(np.nan_to_num(level, posinf=0, neginf=0))


def _plant(
    runs: Runs, equations: Sequence[Equation], pieces: Sequence[Sequence[Piece]], rest: Array
) -> Plant:
    """Build a plant whose inputs are measured from `rest`, and its outputs from their mean."""
    order, has_loop = max(e.order for e in equations), any(len(e.c) for e in equations)
    plant = Plant(runs.inputs, runs.targets, order, has_loop, runs.has_curves)
    if plant.origin is not None:
        plant.origin.copy_(torch.tensor(rest))
    for output, (equation, own) in enumerate(zip(equations, pieces, strict=True)):
        level, residuals = _level(equation, _as_fitted(runs, rest)), all_residuals(equation, own)
        plant.level[output] = level + (0 if equation.slope else runs.origins[output])
        plant.error[output] = max(1e-7, residuals.std()) if len(residuals) > 1 else 1.0
        full = equation.raised(order)
        plant.response.a[output :: runs.targets] = torch.tensor(full.a)
        plant.response.b[output :: runs.targets] = torch.tensor(full.b)
        if plant.loop and len(full.c):
            starts = zip(own, equation.starts, strict=True)
            reach = max(np.abs(equation.simulate(p.x, start) - level).max() for p, start in starts)
            curve = *full.curve[:4], math.exp(full.curve[4]), level, _REACH * reach
            plant.loop.a[output], plant.loop.c[output] = map(torch.tensor, (full.a, full.c))
            plant.loop.curve[:, output] = torch.tensor(curve, dtype=torch.float64)
    return plant
