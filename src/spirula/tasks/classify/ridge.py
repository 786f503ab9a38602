"""A linear head in closed form: ridge regression on one-hot labels, with calibrated logits."""

from collections.abc import Sequence
from typing import NamedTuple

import scipy.optimize
import torch
import torch.nn.functional as F
from torch import Tensor

_PENALTIES = torch.logspace(-4, 1, 11, dtype=torch.float64, device="cpu")  # of the mean variance
_SPREAD_FLOOR = 0.5  # of the mean spread, so that nearly constant features are not blown up
_ROUNDS, _PRIOR = 5, 0.1  # of the evidence updates, and their pull toward equal variances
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
    sharpness = _sharpness(targets - errors, targets)
    weight = (sharpness * duals).T.to(features) @ features
    return Head(weight, sharpness * targets.mean(0), sharpness * (targets - errors))


def _sharpness(scores: Tensor, targets: Tensor) -> float:
    """The factor that makes leave-one-out scores into logits with the lowest cross-entropy.

    As in Platt's scaling, the labels are softened by their number, so that it stays finite. The
    only example of a class says nothing, as it cannot be right when it is left out.
    """
    has_peers = targets @ targets.sum(0) > 1
    if not has_peers.any():
        return _USUAL_SHARPNESS
    scores, answers = scores[has_peers], targets[has_peers].argmax(1)

    def loss(sharpness: float) -> float:
        doubt = 1 / (len(answers) + 2)
        return float(F.cross_entropy(scores * sharpness, answers, label_smoothing=doubt))

    return float(scipy.optimize.minimize_scalar(loss, bounds=(1, 100), method="bounded").x)
