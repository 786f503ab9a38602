"""Scoring a model in free run on the stretches that are held out."""

import math

import numpy as np
import torch

from spirula.models import SignalModel
from spirula.ops import Array
from spirula.tasks.signal.linear import independent_samples
from spirula.tasks.signal.runs import Runs
from spirula.tasks.signal.warmup import infer_starts

_WARM_UP = 64  # a run's initial state is estimated from this many rows
_LEAD_ROWS = 1 << 17  # the total of the rows that are simulated before the stretches


class Validation:
    """The held-out stretches, each simulated in free run after a long lead-in.

    Attributes:
        inputs: each run's, after the past that by the plant explains its first outputs.
        measured: their targets, (rows, targets), end to end.
    """

    def __init__(self, runs: Runs, plant: SignalModel) -> None:
        self.inputs = inputs = _with_pasts(runs, plant)
        self._spread, self._lengths = runs.target_spread, [r.stop - r.start for _, r in runs.held]
        lead = min(max(4 * plant.trunc_len, _LEAD_ROWS // len(runs.held)), max(map(len, inputs)))
        length = lead + max(self._lengths)
        self._x = np.full((len(runs.held), length, runs.inputs), np.nan)
        self._y = np.full((len(runs.held), length, runs.targets), np.nan)
        for index, (place, rows) in enumerate(runs.held):
            y = runs.measured[place][1]
            x = inputs[place][: len(inputs[place]) - len(y) + rows.stop][-length:]
            self._x[index, -len(x) :] = x
            self._y[index, -min(length, rows.stop) :] = y[: rows.stop][-length:]
        self.measured = self._held(self._y)

    @torch.no_grad()
    def predict(self, model: SignalModel) -> Array:
        """Predict `measured`. An integrator starts each stretch from the outputs just before it."""
        resting = model.input_scaling.mean
        x = torch.from_numpy(self._x).to(resting.device)
        y = model(x.where(x.isfinite(), resting)).numpy(force=True)
        for index, length in enumerate(self._lengths):
            for output in model.integrators:
                residuals = (self._y - y)[index, :-length, output]
                before = residuals[np.isfinite(residuals)][-_WARM_UP // 4 :]
                y[index, :, output] += before.mean() if len(before) else 0
        return self._held(y)

    def residuals(self, model: SignalModel) -> Array:
        """The errors, in standard deviations of each target. An overflow makes them infinite."""
        residuals = (self.predict(model) - self.measured) / self._spread
        return np.where(np.isnan(residuals) & np.isfinite(self.measured), np.inf, residuals)

    def figures(self, model: SignalModel) -> dict[str, float]:
        residuals = self.residuals(model)
        return {
            "validation_relative_rmse": rms(residuals),
            "validation_rmse": rms(residuals * self._spread),
        }

    def _held(self, values: Array) -> Array:
        return np.concatenate([own[-n:] for own, n in zip(values, self._lengths, strict=True)])


def rms(residuals: Array) -> float:
    """The root mean square of the values that are not NaN."""
    return float(np.sqrt(np.nanmean(np.square(residuals))))


def is_clearly_smaller(residuals: Array, others: Array) -> bool:
    """Whether their RMS is lower by its standard error, which is large if they vary slowly."""
    samples = sum(independent_samples(column) for column in others.T)
    return rms(residuals) < rms(others) * min(0.99, math.exp(-((2 * samples) ** -0.5)))


def _with_pasts(runs: Runs, model: SignalModel) -> list[Array]:
    """Prefix each run's inputs with the past that best explains its first outputs."""
    x = np.tile(runs.input_mean, (len(runs.x), _WARM_UP, 1))
    y = np.full((len(x), _WARM_UP, runs.targets), np.nan)
    for place, (u, measured) in enumerate(runs.measured):
        rows = min(_WARM_UP, len(u))
        x[place, :rows] = u[:rows]
        y[place, :rows] = measured[:rows] + 0 * runs.training_targets(place)[:rows]
    pasts = infer_starts(model, x, y).past
    return [np.concatenate([past, u]) for past, (u, _) in zip(pasts, runs.measured, strict=True)]
