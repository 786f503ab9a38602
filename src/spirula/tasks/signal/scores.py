"""The errors of a model and its baselines, summed in constant memory."""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from spirula.ops import Array
from spirula.tasks.signal.verdict import Figures


class Scores:
    """For each target y with errors e, over the rows where y was measured:

    RMSE = sqrt(mean e²), ESR = sum e² / sum y², and fit = 100 (1 - |e| / |y - mean y|).
    """

    def __init__(self, names: Sequence[str]) -> None:
        self.names, self.rows = names, 0
        self._count, self._mean, self._scatter = np.zeros((3, len(names)))
        self._errors: dict[str, Array] = {}

    def add(self, measured: Array, predictions: Mapping[str, Array]) -> None:
        """Take (time, targets) blocks, by "model", "constant" and perhaps "linear"."""
        known = np.isfinite(measured)
        count = known.sum(0)
        mean = np.where(known, measured, 0).sum(0) / count.clip(min=1)
        # Scatter is summed about each block's own mean, so that a large offset costs no digits.
        share = count / (self._count + count).clip(min=1)
        self._scatter += _squares(measured - mean, known)
        self._scatter += (mean - self._mean) ** 2 * self._count * share
        self._mean += (mean - self._mean) * share
        self._count += count
        self.rows += int(known.any(1).sum())
        for name, predicted in predictions.items():
            self._errors[name] = self._errors.get(name, 0) + _squares(predicted - measured, known)

    def figures(self) -> Figures:
        """The RMSE over all targets, their mean ESR and fit, and each one's. Undefined is None."""
        own = self._figures("model")
        baselines = {"linear": None} | {x: self._figures(x) for x in self._errors if x != "model"}
        by_target = {name: scores["rmse"] for name, scores in own["targets"].items()}
        return {**own, "rows": self.rows, "by_target": by_target, "baselines": baselines}

    @np.errstate(divide="ignore", invalid="ignore")
    def _figures(self, player: str) -> Figures:
        errors, count = self._errors[player], self._count
        scores = {
            "rmse": np.sqrt(errors / count),
            "esr": errors / (self._scatter + count * self._mean**2),
            "fit": 100 * (1 - np.sqrt(errors / self._scatter)),
        }
        targets = {
            name: {key: _plain(values[n]) for key, values in scores.items()}
            | {"rows": int(count[n])}
            for n, name in enumerate(self.names)
        }
        return {
            "rmse": _plain(np.sqrt(errors.sum() / count.sum())),
            **{key: _plain(scores[key][count > 0].mean()) for key in ("esr", "fit")},
            "targets": targets,
        }


def _squares(values: Array, known: Array) -> Array:
    values = np.where(known, values, 0)
    sums: Array = np.einsum("tc,tc->c", values, values)
    return sums


def _plain(value: float) -> float | None:
    return float(value) if math.isfinite(value) else None
