"""What a statistician would fit to an episode's labelled examples, for many episodes at once.

Each takes `examples` (episodes, count, features), their `one_hot` labels (episodes, count, ways)
and `queries` (episodes, queries, features), and returns scores (episodes, queries, ways). The
score of a label without examples means nothing.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

_ITERATIONS = 48
_MOST_AXES = 128  # so that a model of wide vectors stays small
PLAIN_SCORES = "prototypes", "logistic", "cosine prototypes", "cosine logistic"


def prototypes(examples: Tensor, one_hot: Tensor, queries: Tensor, cosine: bool = False) -> Tensor:
    """Minus half the squared distance to each label's mean, less what all share; or its cosine."""
    means = one_hot.mT @ examples / one_hot.sum(1).clamp(min=1)[..., None]
    if cosine:
        return queries @ F.normalize(means, dim=2).mT
    return queries @ means.mT - means.square().sum(2)[:, None] / 2


def logistic_regression(
    examples: Tensor, one_hot: Tensor, queries: Tensor, penalty: float | Tensor = 1.0
) -> Tensor:
    """The logits of a multinomial logistic regression. `penalty` is 1 / C in scikit-learn.

    It is solved in the dual, by Newton steps on a fixed bound of the curvature, with momentum.
    """
    centre = examples.mean(1, keepdim=True)
    examples, queries = examples - centre, queries - centre
    gram, cross = (examples @ examples.mT / penalty).double(), queries @ examples.mT / penalty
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


def plain_scores(examples: Tensor, one_hot: Tensor, queries: Tensor, penalty: float | Tensor = 1.0) -> list[Tensor]:
    """The classifiers of `PLAIN_SCORES`, for centred vectors: as they are, and at unit length."""
    given = examples, one_hot, queries
    return [prototypes(*given), logistic_regression(*given, penalty), *_cosine_scores(*given)]


def _cosine_scores(examples: Tensor, one_hot: Tensor, queries: Tensor) -> list[Tensor]:
    units = F.normalize(examples, dim=2), one_hot, F.normalize(queries, dim=2)
    return [prototypes(*units, cosine=True), logistic_regression(*units, penalty=0.1)]


class PlainBlend(nn.Module):
    """A weighted sum of plain classifiers, some of which discount what varies within a class.

    Args:
        features: the size of the vectors, which must be centred.
    """

    axes: Tensor
    variances: Tensor
    weights: Tensor
    penalty: Tensor

    def __init__(self, features: int) -> None:
        super().__init__()
        self.features, count = features, min(features, _MOST_AXES)
        self.register_buffer("axes", torch.zeros(features, count))
        self.register_buffer("variances", torch.ones(count + 1))  # the last is for all other axes
        self.register_buffer("weights", torch.zeros(2, len(PLAIN_SCORES) + 3))
        self.register_buffer("penalty", torch.ones(()))

    def forward(self, examples: Tensor, one_hot: Tensor, queries: Tensor) -> Tensor:
        return self.terms(examples, one_hot, queries) @ self.weights.flatten()

    def terms(self, examples: Tensor, one_hot: Tensor, queries: Tensor) -> Tensor:
        """(episodes, queries, ways, terms): each score, shared between one shot and many."""
        scores = plain_scores(examples, one_hot, queries, self.penalty)
        scores += _cosine_scores(self._whiten(examples, 1), one_hot, self._whiten(queries, 1))
        white = self._whiten(examples, 0.03), one_hot, self._whiten(queries, 0.03)
        stacked = torch.stack([*scores, prototypes(*white)], dim=3)
        few = (one_hot.amax(1).sum(1) / one_hot.shape[1])[:, None, None, None]  # 1 / shots
        return torch.cat([stacked * few, stacked * (1 - few)], dim=3)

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

    def fit_weights(self, terms: Tensor, answers: Tensor) -> None:
        """Find the likeliest weights, none negative, for `terms` (count, ways, terms)."""
        from scipy.optimize import minimize

        terms = (terms - terms.mean(1, keepdim=True)).double().cpu()
        scales = terms.square().mean((0, 1)).sqrt() + 1e-12
        terms, answers = terms / scales, answers.cpu()

        def loss(values: Any) -> tuple[float, Any]:
            with torch.enable_grad():
                weights = torch.tensor(values, requires_grad=True)
                value = F.cross_entropy(terms @ weights, answers) + 1e-3 * weights.square().sum()
                return value.item(), torch.autograd.grad(value, weights)[0].numpy()

        start = [0.1] * len(scales)
        found = minimize(loss, start, jac=True, bounds=[(1e-3, None)] * len(scales))
        self.weights.copy_((torch.from_numpy(found.x) / scales).view(2, -1))
