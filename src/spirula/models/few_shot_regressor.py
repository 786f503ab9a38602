"""A model that predicts a new task's numbers, with their spreads, from a few of its rows."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from spirula.errors import check_count
from spirula.models.in_context import InContextModel, as_steps
from spirula.models.inputs import Scaling
from spirula.models.mixed_model import MOST_FEATURES, MixedModel
from spirula.models.plain_fits import ridge_regression
from spirula.models.set_snail import SetSNAIL

_LEAST_VARIANCE = 0.3  # of an episode's targets, as a share of the global line's squared error


class FewShotRegressor(InContextModel):
    """Predicts numbers and their spreads for a new task, from a few of its rows.

    `fit_fewshot` makes one, and a `Learner` is the easy way to use it. Its SNAIL reads what one
    global line leaves unexplained, centred and scaled by the episode's examples, so it learns the
    shape of a task apart from its level and size. The answer mixes SNAIL's with that of a linear
    mixed model, and SNAIL's share is `trust`.

    Args:
        features: The size of an example's vector.
        outputs: The number of targets in a row.
        shots: The number of examples in most training episodes.
        stack: SNAIL's blocks, among attention(keys, values[, heads]), ridge(keys, values),
            linear(width) and mlp(width).
        members: The number of SNAILs that are averaged.
        embedding: A fixed module that turns examples into vectors. Without one, they are vectors.
        example_shape: The shape of an example, if it is not (features,).
        seed: The seed of the starting weights.

    Example:
        >>> import torch
        >>> from spirula.models import FewShotRegressor
        >>> model = FewShotRegressor(features=3, outputs=1, shots=5, stack="mlp(16) ridge(8, 8)")
        >>> examples, targets = torch.randn(2, 5, 3), torch.randn(2, 5, 1)
        >>> mean, spread = model.predict(examples, targets, torch.randn(2, 7, 3)).chunk(2, dim=2)
        >>> mean.shape
        torch.Size([2, 7, 1])
    """

    line: Tensor
    penalties: Tensor
    widening: Tensor

    def __init__(
        self, features: int, outputs: int, shots: int, stack: str, *, members: int = 1,
        embedding: nn.Module | None = None, example_shape: Sequence[int] = (), seed: int = 0,
    ) -> None:  # fmt: skip
        super().__init__(features, shots, stack, embedding, example_shape, seed)
        self.outputs = check_count("outputs", outputs)
        channels = features * (2 + outputs) + 3 * outputs + 2
        self.members = check_count("members", members, most=16)
        self.snail, *others = (SetSNAIL(channels, 2 * outputs, stack) for _ in range(members))
        self.others, self.residual_scaling = nn.ModuleList(others), Scaling(outputs)
        self.mixed = MixedModel(features, outputs) if features <= MOST_FEATURES else None
        self.register_buffer("line", torch.zeros(features, outputs))
        self.register_buffer("penalties", torch.ones(2))  # the ridge's, on slopes and the offset
        self.register_buffer("widening", torch.ones(outputs))  # of spreads, from held-out tasks

    def predict(self, examples: Tensor, targets: Tensor, queries: Tensor) -> Tensor:
        """Predict the queries' targets in many episodes at once. No query affects another.

        Args:
            examples: Vectors from `embed`, of shape (episodes, count, features).
            targets: Their targets in the data's units, of shape (episodes, count, outputs).
            queries: Vectors from `embed`, of shape (episodes, queries, features).

        Returns:
            The means and then their spreads, in float64 and in the data's units, of shape
            (episodes, queries, 2 * outputs).
        """
        given = examples, self.residuals(examples, targets), queries
        mean, log_spread = self.read(*given)
        mean = self.plain_fit(*given).lerp(mean, self.trust)
        spread = log_spread.exp() * self.widening * self.residual_scaling.spread
        return torch.cat([self.restore(queries, mean), spread], dim=2)

    def fit_line(self, vectors: Tensor, targets: Tensor) -> None:
        """Fit the global line to `vectors` (rows, features) and `targets` (rows, outputs).

        :meta private:
        """
        x = vectors.double()
        gram = x.T @ x + 1e-6 * len(x) * torch.eye(self.features)  # columns may repeat
        self.line.copy_(torch.linalg.solve(gram, x.T @ (targets - targets.mean(0))))
        self.residual_scaling.fit(targets - x @ self.line.double())

    def residuals(self, vectors: Tensor, targets: Tensor) -> Tensor:
        """What the global line leaves of the targets, in units of its error.

        :meta private:
        """
        scaled: Tensor = self.residual_scaling(targets - vectors.double() @ self.line.double())
        return scaled.to(vectors.dtype)

    def restore(self, vectors: Tensor, residuals: Tensor) -> Tensor:
        """The targets that have these `residuals`.

        :meta private:
        """
        return self.residual_scaling.undo(residuals) + vectors.double() @ self.line.double()

    def plain_fit(self, examples: Tensor, residuals: Tensor, queries: Tensor) -> Tensor:
        """The queries' residuals by the mixed model or, with too many features for it, the ridge.

        :meta private:
        """
        if self.mixed is None:
            return ridge_regression(examples, residuals, queries, self.penalties)
        predicted: Tensor = self.mixed(examples, residuals, queries)
        return predicted

    def read(self, examples: Tensor, residuals: Tensor, queries: Tensor) -> tuple[Tensor, Tensor]:
        """SNAIL's residuals and the logarithms of their spreads, each (episodes, queries, outputs).

        :meta private:
        """
        found = (self.read_by(n, examples, residuals, queries) for n in range(self.members))
        means, log_spreads = map(torch.stack, zip(*found, strict=True))
        variance = (2 * log_spreads).exp().mean(0) + (means - means.mean(0)).square().mean(0)
        return means.mean(0), variance.log() / 2

    def read_by(
        self, member: int, examples: Tensor, residuals: Tensor, queries: Tensor
    ) -> tuple[Tensor, Tensor]:
        """`read`, by one SNAIL.

        :meta private:
        """
        snail: Any = [self.snail, *self.others][member]
        count = examples.shape[1]
        share = 1 / max(1, count)
        level = residuals.sum(1, keepdim=True) * share
        size = ((residuals - level).square().sum(1, keepdim=True) * share + _LEAST_VARIANCE).sqrt()
        x, known = as_steps(examples, (residuals - level) / size, queries)
        centred = x - examples.sum(1, keepdim=True) * share
        products = (centred[..., None] * known[:, :, None, :-1]).flatten(2)
        scarcity = (1 + min(count, 2 * self.shots)) ** -0.5
        episode = F.pad(torch.cat([level / size, size.log()], dim=2), (0, 1), value=scarcity)
        tokens = torch.cat([x, centred, products, known, episode.expand(-1, x.shape[1], -1)], dim=2)
        mean, log_spread = snail.read(tokens, 1 + count).chunk(2, dim=2)
        return level + size * mean, log_spread.clamp(-9, 5) + size.log()
