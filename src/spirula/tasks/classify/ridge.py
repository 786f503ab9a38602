"""A linear head in closed form: ridge regression on one-hot labels, with calibrated logits."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import scipy.optimize
import torch
from numpy.typing import NDArray
from scipy.special import log_softmax
from torch import Tensor

_PENALTIES = torch.logspace(-4, 1, 11, dtype=torch.float64, device="cpu")  # of the mean variance
_SPREAD_FLOOR = 0.5  # of the mean spread, so that nearly constant features are not blown up
_ROUNDS, _PRIOR = 5, 0.1  # of the evidence updates, and their pull toward equal variances
_SHIFT_PENALTY = 2.0  # the precision of a Gaussian prior on each class's shift
_USUAL_SHARPNESS = 8.0  # where no example can be left out


class Head(NamedTuple):
    weight: Tensor  # (classes, features)
    bias: Tensor
    held_out: Tensor  # (examples, classes): each example's logits when it is left out


def standardise(features: Tensor, families: Tensor) -> tuple[Tensor, Tensor]:
    """Centre and scale (examples, features) in place. Returns the mean and the factor.

    `families` gives a group for each feature, within which spreads are comparable.
    """
    mean = features.mean(0)
    spread = features.sub_(mean).norm(dim=0) / len(features) ** 0.5
    usual = families.bincount(spread) / families.bincount().clamp(min=1)
    factor = 1 / (spread + _SPREAD_FLOOR * usual[families] + 1e-4)
    features.mul_(factor)
    return mean, factor


def _spectrum(gram: Tensor) -> tuple[Tensor, Tensor, float]:
    """Eigenvalues and eigenvectors without the intercept's, and the mean eigenvalue."""
    gram = gram.double()
    scale = float(gram.trace()) / len(gram) or 1.0
    gram -= gram.mean(0)
    gram -= gram.mean(1, keepdim=True)
    # The intercept's direction is moved below all others, where it is easy to leave out.
    values, vectors = torch.linalg.eigh(gram.sub_(scale / len(gram)))
    return values[1:].clamp(min=0), vectors[:, 1:], scale


def relevances(
    features: Tensor, targets: Tensor, groupings: Sequence[Tensor], start: Tensor
) -> Tensor:
    """The prior variance of each feature's weight, by MacKay's evidence updates.

    It is `start` times one factor from each grouping, which gives a group for each feature. So few
    numbers cannot overfit, and yet scales and views that hold only noise fade.
    """
    features, targets = features - features.mean(0), targets - targets.mean(0)
    factors = [torch.ones(int(groups.max()) + 1) for groups in groupings]
    variances, free = start, targets.shape[1] - 1
    for _ in range(_ROUNDS):
        scaled = features * variances.sqrt()
        values, vectors, scale = _spectrum(scaled @ scaled.T)
        along = vectors.T @ targets.double()
        totals = values + scale * _PENALTIES[:, None]
        misfits = (along.square().sum(1) / totals).mean(1) + 1e-30
        best = (totals.log().mean(1) + misfits.log()).argmin()
        whitened = (vectors / totals[best].sqrt()).T.to(features) @ scaled
        weights = (along / totals[best, :, None].sqrt()).T.to(features) @ whitened
        found = weights.square().sum(0) * (free / float(misfits[best]))
        expected = whitened.square_().sum(0) * free
        variances = start
        for factor, groups in zip(factors, groupings, strict=True):
            ratio = groups.bincount(found) + _PRIOR
            ratio /= groups.bincount(expected) + _PRIOR * factor
            factor *= ratio ** (len(groupings) ** -0.5)  # they move together, so each moves less
            variances = variances * factor[groups]
    return variances


def ridge(features: Tensor, targets: Tensor) -> Head:
    """Regress on centred features, with the penalty that has the lowest leave-one-out error."""
    values, vectors, scale = _spectrum(features @ features.T)
    targets = targets.double()
    along, squares = vectors.T @ targets, vectors.square()

    def solve(penalty: Tensor) -> tuple[Tensor, Tensor]:
        inverse = 1 / (values + scale * penalty)
        duals = vectors @ (along * inverse[:, None])
        return duals, duals / (squares @ inverse)[:, None]

    duals, errors = min(map(solve, _PENALTIES), key=lambda pair: float(pair[1].square().sum()))
    sharpness, shifts = _calibrate(targets - errors, targets)
    weight = (sharpness * duals).T.to(features) @ features
    return Head(weight, *(sharpness * x + shifts for x in (targets.mean(0), targets - errors)))


def _calibrate(scores: Tensor, targets: Tensor) -> tuple[float, Tensor]:
    """A factor, and a shift for each class, that make leave-one-out scores into logits.

    As in Platt's scaling, the labels are softened by their number, so that the factor stays finite.
    The only example of a class says nothing, as it cannot be right when it is left out.
    """
    classes, has_peers = targets.shape[1], targets @ targets.sum(0) > 1
    if not has_peers.any():
        return _USUAL_SHARPNESS, scores.new_zeros(classes)
    x, y = scores[has_peers].numpy(), targets[has_peers].numpy()
    y = y + (1 / classes - y) / (len(y) + 2)

    def loss_and_gradient(terms: NDArray[Any]) -> tuple[float, NDArray[Any]]:
        shifts = terms[1:]
        logs = log_softmax(x * terms[0] + shifts, axis=1)
        gaps = np.exp(logs) - y
        loss = _SHIFT_PENALTY * (shifts @ shifts) / 2 - (y * logs).sum()
        return loss, np.r_[(gaps * x).sum(), gaps.sum(0) + _SHIFT_PENALTY * shifts]

    start, bounds = (
        np.r_[_USUAL_SHARPNESS, np.zeros(classes)],
        [(1, 100), *[(None, None)] * classes],
    )
    found = scipy.optimize.minimize(loss_and_gradient, start, jac=True, bounds=bounds).x
    return float(found[0]), torch.from_numpy(found[1:])
