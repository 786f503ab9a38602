"""What a statistician would fit to an episode's examples, for many episodes at once.

Each function takes `examples` (episodes, count, features), their targets (episodes, count, outputs)
and `queries` (episodes, queries, features), and returns (episodes, queries, outputs). Labels are
one-hot, and the score of a label without examples means nothing.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

BARRED = -1e4  # the logit of a label that cannot be the answer
_ITERATIONS = 40
_MOST_AXES = 128  # so that a model of wide vectors stays small
_UNIT_GAIN = 10**0.5  # logistic regression on unit vectors has C = 10
_SCORES, _LOGISTIC = 14, 6  # how many scores a blend weighs, and the place of the plainest
_KERNEL_SHARPNESS, _KERNEL_PENALTY, _NEIGHBOUR_SHARPNESS = 1.5, 0.15, 10


def ridge_regression(
    examples: Tensor, targets: Tensor, queries: Tensor, penalties: Tensor
) -> Tensor:
    """The predictions of a line, with `penalties` on its squared slopes and its squared offset."""
    x = examples.double()
    return ridge_from_products(x @ x.mT, targets, queries.double() @ x.mT, penalties)


def ridge_from_products(gram: Tensor, targets: Tensor, cross: Tensor, penalties: Tensor) -> Tensor:
    """`ridge_regression`, from the examples' dot products with each other and with the queries."""
    slopes, offset = penalties.to(gram)
    eye = torch.eye(gram.shape[1], device=gram.device)
    weights = torch.linalg.solve_ex(gram / slopes + 1 / offset + eye, targets.to(gram))[0]
    line: Tensor = cross @ weights / slopes + weights.sum(1, keepdim=True) / offset
    return line.to(targets)


def kernel_scores(examples: Tensor, one_hot: Tensor, queries: Tensor) -> list[Tensor]:
    """A kernel ridge regression, and a soft nearest neighbour. Both suit labels of several kinds.

    The Gaussian kernel's width follows the mean distance between the examples.
    """
    count, x = examples.shape[1], torch.cat([examples, queries], dim=1)
    x = x - examples.mean(1, keepdim=True)
    squares = x.square().sum(2, keepdim=True)
    distances = (squares + squares[:, :count].mT - 2 * x @ x[:, :count].mT).clamp(min=0)
    distances = distances / (2 * squares[:, :count].mean(1, keepdim=True) + 1e-6)
    gram, cross = (-_KERNEL_SHARPNESS * distances).exp().split([count, queries.shape[1]], dim=1)
    ridge = ridge_from_products(gram, one_hot, cross, torch.tensor([_KERNEL_PENALTY, 0.05]))
    votes = (-_NEIGHBOUR_SHARPNESS * distances[:, count:]).softmax(2) @ one_hot
    return [ridge, (votes + 1e-4).log()]


def prototypes(examples: Tensor, one_hot: Tensor, queries: Tensor, cosine: bool = False) -> Tensor:
    """Minus half the squared distance to each label's mean, less what all share; or its cosine."""
    means = one_hot.mT @ examples / one_hot.sum(1).clamp(min=1)[..., None]
    if cosine:
        return queries @ F.normalize(means, dim=2).mT
    return queries @ means.mT - means.square().sum(2)[:, None] / 2


def logistic_regression(examples: Tensor, one_hot: Tensor, queries: Tensor) -> Tensor:
    """The logits of a multinomial logistic regression, with C = 1 in scikit-learn's terms.

    It is solved in the dual, by Newton steps on a fixed bound of the curvature, with momentum.
    """
    centre = examples.mean(1, keepdim=True)
    examples, queries = examples - centre, queries - centre
    gram, cross = (examples @ examples.mT).double(), queries @ examples.mT
    # A large constant feature is an intercept that is next to free.
    constant = 10 + gram.diagonal(dim1=1, dim2=2).mean(1)[:, None, None]
    gram, cross = gram + constant, cross + constant
    eye = torch.eye(gram.shape[1], dtype=gram.dtype, device=gram.device)
    inverse = torch.linalg.inv_ex(gram / 2 + eye)[0].to(examples)
    # Labels lie along the middle axis, where a softmax over a few is much faster.
    gram, wanted = gram.to(examples), one_hot.mT.contiguous()
    absent = (wanted.amax(2, keepdim=True) - 1) * 1e4
    weights = ahead = torch.zeros_like(wanted)
    for step in range(_ITERATIONS):
        errors = wanted - torch.baddbmm(absent, ahead, gram).softmax(1) - ahead
        before, weights = weights, torch.baddbmm(ahead, errors, inverse)
        ahead = before.lerp(weights, 1 + step / (step + 3))
    return (cross @ weights.mT.double()).to(examples)


def plain_scores(examples: Tensor, one_hot: Tensor, queries: Tensor) -> dict[str, list[Tensor]]:
    """Each plain classifier's scores, on the vectors as they are and at unit length."""
    units = _as_units(examples), one_hot, _as_units(queries)
    return {
        "prototypes": [prototypes(examples, one_hot, queries), prototypes(*units, cosine=True)],
        "logistic": [logistic_regression(examples, one_hot, queries), logistic_regression(*units)],
    }


def _as_units(vectors: Tensor) -> Tensor:
    return F.normalize(vectors, dim=2) * _UNIT_GAIN


class PlainBlend(nn.Module):
    """A weighted sum of plain classifiers, some of which discount what varies within a class.

    Args:
        features: the size of the vectors, which must be centred.
    """

    axes: Tensor
    variances: Tensor
    weights: Tensor

    def __init__(self, features: int) -> None:
        super().__init__()
        self.features, count = features, min(features, _MOST_AXES)
        self.register_buffer("axes", torch.zeros(features, count))
        self.register_buffer("variances", torch.ones(count + 1))  # the last is for all other axes
        self.register_buffer("weights", torch.zeros(2 * _SCORES))

    def forward(self, examples: Tensor, one_hot: Tensor, queries: Tensor) -> Tensor:
        return self.terms(examples, one_hot, queries) @ self.weights

    def terms(self, examples: Tensor, one_hot: Tensor, queries: Tensor) -> Tensor:
        """(episodes, queries, ways, terms): each score, shared between one shot and many."""
        count, counts = examples.shape[1], one_hot.sum(1)[:, None, :, None]
        x = torch.cat([examples, queries], dim=1)
        # Two forms go through each classifier as one batch, since small ops cost by the call.
        units = torch.cat([_as_units(x), _as_units(self._whiten(x, 1))])
        forms, labels = torch.cat([x, units]), one_hot.repeat(3, 1, 1)
        plain, twice = torch.cat([x, self._whiten(x, 0.03)]), labels[: len(units)]
        scores = [
            *kernel_scores(forms[:, :count], labels, forms[:, count:]),
            logistic_regression(forms[:, :count], labels, forms[:, count:]),
            prototypes(units[:, :count], twice, units[:, count:], cosine=True),
            prototypes(plain[:, :count], twice, plain[:, count:]),
        ]
        stacked = torch.cat(scores).unflatten(0, (-1, len(x))).permute(1, 2, 3, 0)
        is_seen = (counts > 0).to(x)
        seen = is_seen.sum(2, keepdim=True)
        stacked = (stacked - (stacked * is_seen).sum(2, keepdim=True) / seen) * is_seen
        prior = (counts + 0.5).log().expand(-1, queries.shape[1], -1, -1)
        stacked = torch.cat([stacked, prior], dim=3)
        return torch.cat([stacked * (seen / count), stacked * (1 - seen / count)], dim=3)

    def _whiten(self, vectors: Tensor, shrinkage: float) -> Tensor:
        gains = (self.variances + shrinkage).rsqrt()
        return vectors * gains[-1] + (vectors @ self.axes * (gains[:-1] - gains[-1])) @ self.axes.T

    def fit_axes(self, deviations: Tensor) -> None:
        """`deviations` (count, features) are vectors less the means of their classes."""
        variances, axes = torch.linalg.eigh((deviations.T @ deviations).double())
        variances, count = (variances + 1e-12) / (variances.mean() + 1e-12), self.axes.shape[1]
        rest = variances[: max(1, self.features - count)].mean()
        self.axes.copy_(axes[:, -count:])
        self.variances.copy_(torch.cat([variances[-count:], rest[None]]).clamp(min=0))


def blend_weights(terms: Tensor, barred: Tensor, answers: Tensor, evidence: float) -> Tensor:
    """Those of logistic regression alone at an `evidence` of 0, and the likeliest ones at 1."""
    weights, plain = likeliest_weights(terms, barred, answers), slice(_LOGISTIC, None, _SCORES)
    alone = torch.zeros_like(weights)
    alone[plain] = likeliest_weights(terms[..., plain], barred, answers)
    return alone.lerp(weights, evidence)


def likeliest_weights(terms: Tensor, barred: Tensor, answers: Tensor) -> Tensor:
    """The weights, none negative, with which `terms` (count, ways, terms) sum to the best logits.

    `barred` (count, ways) is true for the labels that cannot be the answer.
    """
    terms = (terms - terms.mean(1, keepdim=True)).double()
    scales = terms.square().mean((0, 1)).sqrt()
    scales = torch.where(scales > 1e-6, scales, torch.inf)  # a term that never varies gets none
    terms = terms / scales

    def loss(weights: Tensor) -> Tensor:
        logits = (terms @ weights).masked_fill(barred, BARRED)
        return F.cross_entropy(logits, answers) + 1e-4 * weights.square().sum()

    return _minimise(loss, torch.full_like(scales, 0.1), least=1e-3) / scales


def global_logistic(vectors: Tensor, labels: Tensor, ways: int) -> Tensor:
    """(features + 1, ways): a logistic regression on all rows, with C = 1. Intercepts are last."""
    x = F.pad(vectors.double(), (0, 1), value=1)

    def loss(line: Tensor) -> Tensor:
        return F.cross_entropy(x @ line, labels) + line.square().sum() / (2 * len(x))

    return _minimise(loss, x.new_zeros(x.shape[1], ways))


def _minimise(
    loss: Callable[[Tensor], Tensor], start: Tensor, least: float | None = None
) -> Tensor:
    from scipy.optimize import minimize

    def with_gradient(values: Any) -> tuple[float, Any]:
        with torch.enable_grad():
            weights = torch.tensor(values, requires_grad=True)
            value = loss(weights.view_as(start))
            return value.item(), torch.autograd.grad(value, weights)[0].numpy()

    flat, bounds = start.flatten().numpy(), [(least, None)] * start.numel()
    found = minimize(
        with_gradient, flat, jac=True, bounds=bounds, options={"maxiter": 100, "ftol": 1e-6}
    )
    return torch.from_numpy(found.x).view_as(start)
