"""The statistician's model of many related tasks: a line whose coefficients vary by task."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from spirula.layers.fixed import Wide

MOST_FEATURES = 64  # a fit costs the cube of their number for each task
_ITERATIONS, _LEAST_NOISE = 40, 1e-9


class MixedModel(Wide):
    """A linear mixed model with correlated random slopes and a random intercept, for each output.

    A task's coefficients are normal, with a mean and a covariance that all tasks share. Unlike a
    ridge, it knows in which directions tasks differ, so a few examples go further.

    Args:
        features: The number of inputs, which should have spreads of about 1.
        outputs: The number of targets, which should too.
    """

    mean: Tensor
    covariance: Tensor  # as a multiple of the noise's variance

    def __init__(self, features: int, outputs: int) -> None:
        super().__init__()
        self.features, self.outputs, size = features, outputs, features + 1
        self.register_buffer("mean", torch.zeros(size, outputs, dtype=torch.float64))
        self.register_buffer("covariance", torch.zeros(outputs, size, size, dtype=torch.float64))

    def forward(self, examples: Tensor, targets: Tensor, queries: Tensor) -> Tensor:
        """The posterior mean at the queries. The shapes are those of `plain_fits`."""
        x, asked = (F.pad(part.double(), (0, 1), value=1) for part in (examples, queries))
        errors, mapped = (targets - x @ self.mean).mT[..., None], x[:, None] @ self.covariance
        gram = mapped @ x[:, None].mT + torch.eye(x.shape[1], device=x.device)
        changes = mapped.mT @ torch.linalg.solve_ex(gram, errors)[0]
        predicted: Tensor = asked @ (self.mean + changes[..., 0].mT)
        return predicted.to(targets)

    def fit(self, inputs: Sequence[Tensor], targets: Sequence[Tensor]) -> None:
        """Fit by expectation-maximisation to tasks of rows (rows, features) and (rows, outputs)."""
        rows = [
            torch.cat([F.pad(x, (0, 1), value=1), y], dim=1).double()
            for x, y in zip(inputs, targets, strict=True)
        ]
        size, moments = self.features + 1, torch.stack([task.T @ task for task in rows])
        for output in range(self.outputs):
            with_target = moments[:, :, size + output]
            sums = moments[:, :size, :size], with_target[:, :size], with_target[:, size + output]
            self.mean[:, output], self.covariance[output] = _estimate(*sums, sum(map(len, rows)))


def _estimate(xx: Tensor, xy: Tensor, yy: Tensor, rows: int) -> tuple[Tensor, Tensor]:
    """The coefficients' mean and relative covariance, from each task's sums of products."""
    tasks, size = xy.shape
    mean, covariance, noise = xy.new_zeros(size), torch.eye(size).double() / size, 0.1
    for _ in range(_ITERATIONS):
        precision = torch.linalg.inv(covariance)
        doubts = torch.linalg.inv(xx / noise + precision)
        lines = (doubts @ (xy / noise + precision @ mean)[..., None])[..., 0]
        errors = yy.sum() - 2 * (lines * xy).sum() + torch.einsum("ti,tij,tj", lines, xx, lines)
        noise = max(_LEAST_NOISE, float(errors + (doubts * xx).sum()) / rows)
        mean = lines.mean(0)
        covariance = (lines - mean).T @ (lines - mean) / tasks + doubts.mean(0)
        # Few tasks cannot tell a whole covariance, so it shrinks towards that of a ridge.
        slopes, offset = covariance.diagonal().split([size - 1, 1])
        ridge = torch.cat([slopes.mean().expand(size - 1), offset]).clamp(min=_LEAST_NOISE).diag()
        covariance = covariance.lerp(ridge, size / (size + tasks))
    return mean, covariance / noise
