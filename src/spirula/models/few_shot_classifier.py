"""A model that predicts a new task's labels from a few labelled examples."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from spirula.errors import check_count
from spirula.models.in_context import InContextModel, as_steps
from spirula.models.plain_fits import BARRED, PlainBlend
from spirula.models.set_snail import SetSNAIL

Label = int | str

MOST_LABELS = 100  # in one task
_MOST_COLUMNS, _MAIN_AXES = 64, 16  # wider vectors reach SNAIL as their main components
_TAG = 4  # learned channels that tell one column from another
_CELLS = 1 << 14  # through the column stack at a time, which keeps them in a CPU's cache


class FewShotClassifier(InContextModel):
    """Predicts labels for a new task, or tells new classes apart, from a few examples.

    `fit_fewshot` makes one, and a `Learner` is the easy way to use it. Its SNAIL reads each column
    by itself, so what it learns holds for all columns. The answer mixes SNAIL's with that of a
    blend of plain classifiers, and SNAIL's share is `trust`.

    Args:
        features: The size of an example's vector.
        ways: The number of labels that SNAIL tells apart.
        shots: The number of examples in most training episodes: of a task, or of each class.
        stack: The blocks of the SNAIL that reads columns, as for a `FewShotRegressor`.
        row_stack: The blocks of a second SNAIL, which reads whole rows, if there is one.
        labels: The labels' names, if all tasks share them. Otherwise, a task's labels are known
            only from its examples.
        embedding: A module that turns examples into vectors. Without one, they are vectors.
        example_shape: The shape of an example, if it is not (features,).
        seed: The seed of the starting weights.

    Example:
        >>> import torch
        >>> from spirula.models import FewShotClassifier
        >>> model = FewShotClassifier(features=8, ways=3, shots=1, stack="attention(8, 8)")
        >>> examples, labels = torch.randn(1, 3, 8), torch.tensor([[0, 1, 2]])
        >>> model.predict(examples, labels, torch.randn(1, 7, 8)).shape
        torch.Size([1, 7, 3])
    """

    basis: Tensor
    line: Tensor
    shares: Tensor

    def __init__(
        self, features: int, ways: int, shots: int, stack: str, *, row_stack: str | None = None,
        labels: Sequence[Label] = (), embedding: nn.Module | None = None,
        example_shape: Sequence[int] = (), seed: int = 0,
    ) -> None:  # fmt: skip
        super().__init__(features, shots, stack, embedding, example_shape, seed)
        self.ways, self.labels, self.row_stack = check_count("ways", ways, 2), [*labels], row_stack
        self.columns = features if features <= _MOST_COLUMNS else _MAIN_AXES
        self.snail = SetSNAIL(3 + 3 * ways + _TAG, ways, stack)
        self.row_snail = SetSNAIL(features + ways + 1, ways, row_stack) if row_stack else None
        self.tags = nn.Parameter(torch.zeros(self.columns, _TAG))
        self.blend, self.discount = PlainBlend(features), nn.Parameter(torch.zeros(()))
        self.register_buffer("basis", torch.zeros(features, self.columns))
        # Shared labels have one logistic regression for all tasks, which is added to the blend.
        self.register_buffer("line", torch.zeros(features + 1, len(labels)))
        self.register_buffer("shares", torch.ones(2))

    @property
    def has_tasks(self) -> bool:
        """Whether it was fitted on tasks of rows, and not on classes."""
        return self.row_snail is not None

    def predict(self, examples: Tensor, targets: Tensor, queries: Tensor) -> Tensor:
        """Score the queries' labels in many episodes at once. No query affects another.

        SNAIL has no output for a label from `ways` on. The plain classifiers alone answer an
        episode that has one, among the labels of its examples.

        Args:
            examples: Vectors from `embed`, of shape (episodes, count, features).
            targets: Their labels as indices from 0, of shape (episodes, count).
            queries: Vectors from `embed`, of shape (episodes, queries, features).

        Returns:
            Logits of shape (episodes, queries, ways), or wider if a label needs it.
        """
        plain, learned = self.logits(examples, targets.clamp(max=self.ways - 1), queries)
        logits = plain.lerp(learned, self.trust)
        if (is_new := (targets >= self.ways).any(1)).any():
            one_hot = F.one_hot(targets).to(examples)
            is_absent = one_hot.sum(1, keepdim=True) == 0
            own = self.blend(examples, one_hot, queries).masked_fill(is_absent, BARRED)
            logits = F.pad(logits, (0, own.shape[2] - self.ways), value=BARRED)
            logits = torch.where(is_new[:, None, None], own, logits)
        return logits

    def fit_basis(self, vectors: Tensor) -> None:
        """Choose SNAIL's columns for `vectors` (rows, features), each with a spread of 1.

        :meta private:
        """
        axes = torch.eye(self.features)
        if self.columns < self.features:
            axes = torch.linalg.eigh(vectors.T @ vectors)[1][:, -self.columns :]
        self.basis.copy_(axes / (vectors @ axes).std(0).clamp(min=1e-3))

    def global_logits(self, queries: Tensor) -> Tensor:
        """The logits of the regression that ignores tasks, for a model with shared `labels`.

        :meta private:
        """
        return queries @ self.line[:-1] + self.line[-1]

    def logits(
        self, examples: Tensor, targets: Tensor, queries: Tensor, flips: Tensor | float = 1
    ) -> tuple[Tensor, Tensor]:
        """The plain logits, and those that SNAIL makes of them. Its columns are times `flips`.

        :meta private:
        """
        one_hot = F.one_hot(targets, self.ways).to(examples)
        plain = queries.new_zeros(*queries.shape[:2], self.ways)
        if examples.shape[1]:
            plain = self.blend(examples, one_hot, queries)
        if self.labels:
            plain = self.shares[0] * plain + self.shares[1] * self.global_logits(queries)
        (x, known), count = as_steps(examples, one_hot, queries), 1 + examples.shape[1]
        size = (
            len(x)
            if self.training
            else 1 + _CELLS * (1 if x.is_cpu else 64) // (x.shape[1] * self.columns)
        )
        parts = zip((x @ self.basis * flips).split(size), known.split(size), strict=True)
        learned = torch.cat([self._read_columns(*part, count) for part in parts])
        learned = learned + plain * (-self.discount).exp()
        if self.row_snail is not None:
            learned = learned + self.row_snail.read(torch.cat([x, known], dim=2), count)
        barred = self.barred(one_hot)
        return plain.masked_fill(barred, BARRED), learned.masked_fill(barred, BARRED)

    def barred(self, one_hot: Tensor) -> Tensor:
        """(episodes, 1, ways): the labels that cannot be an answer, given those of the examples.

        :meta private:
        """
        return (one_hot.sum(1, keepdim=True) == 0) & (not self.labels)

    def _read_columns(self, x: Tensor, known: Tensor, count: int) -> Tensor:
        cells, known = x.mT[..., None], known[:, None]  # (episodes, columns, rows, channels)
        one_hot, squares = known[..., :-1], cells.square()
        counts = one_hot.sum(2, keepdim=True)
        mean, power = (part.mT @ one_hot / counts.clamp(min=1) for part in (cells, squares))
        # From each cell to each label's examples, the mean squared distance.
        distance = (squares - 2 * cells * mean + power).clamp(min=0)
        nearness = (distance + 0.01).log() * (counts > 0) / -2
        shape = *cells.shape[:3], -1
        parts = [cells, squares / 2, known.expand(shape), cells * one_hot, nearness]
        tokens = torch.cat([*parts, self.tags[:, None].expand(shape)], dim=3)
        evidence: Tensor = self.snail.read(tokens.flatten(0, 1), count).unflatten(0, shape[:2])
        return evidence.sum(1) / float(self.columns**0.5)

    def _reset_parameters(self) -> None:
        super()._reset_parameters()
        nn.init.zeros_(self.tags)
        nn.init.zeros_(self.discount)
