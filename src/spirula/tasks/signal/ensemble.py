"""Dropping the members of an ensemble that add to a stream's cost and hardly to its accuracy."""

import numpy as np
import torch

from spirula.models import SignalModel
from spirula.models.folder import open_as, snapshot
from spirula.tasks.signal.validation import Validation, rms

_WORTHWHILE = 1.01  # twice the members must lower the RMS error by this factor


def prune(model: SignalModel, validation: Validation) -> SignalModel:
    """Return the model with the fewest of its members that are worth their cost.

    An average of k members has a squared error of about floor + variance / k, where the variance
    is that among the members. It needs no targets, so even a short validation set measures it well.
    """
    trained = int(model.shares.count_nonzero())
    if trained < 2:
        return model if trained == model.members else _with_members(model, [0])
    residuals = np.stack([validation.residuals(_with_members(model, [n])) for n in range(trained)])
    variance = float(np.nanmean(residuals.var(0, ddof=1)))
    floor = max(0, rms(residuals.mean(0)) ** 2 - variance / trained)
    count = 1
    while count < trained and (
        floor + variance / count > _WORTHWHILE**2 * (floor + variance / (2 * count))
    ):
        count += 1
    return model if count == model.members else _with_members(model, list(range(count)))


def _with_members(model: SignalModel, places: list[int]) -> SignalModel:
    kept = open_as(SignalModel, snapshot(model))
    kept.networks = torch.nn.ModuleList(kept.networks[place] for place in places)
    kept.members, kept.shares = len(places), kept.shares.new_full([len(places)], 1 / len(places))
    return kept
