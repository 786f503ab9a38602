"""How the columns of a table of tasks become a model's features."""

from collections.abc import Sequence

import torch
from torch import Tensor

from spirula.layers.fixed import Wide


class TableEncoder(Wide):
    """Turns rows (count, inputs) into vectors (count, features), and remembers the table's columns.

    A column of text becomes one-hot. A column that may have gaps gets a second feature that marks
    them. A gap, a category that training never saw, and any value in a column that was constant
    there all count as the training mean.

    Args:
        task: The name of the column that tells tasks apart.
        inputs: The names of the input columns.
        targets: The names of the target columns.
        categories: For each input, its categories, or none if it holds numbers. A row gives a
            category as its index, or as -1 if it is not among them.
        optional: The indices of the inputs that may have gaps, which a row gives as NaN.
        missing: The number that marks a gap in the table.
    """

    means: Tensor
    varies: Tensor

    def __init__(
        self, task: str, inputs: Sequence[str], targets: Sequence[str],
        categories: Sequence[Sequence[str]], optional: Sequence[int], missing: float | None,
    ) -> None:  # fmt: skip
        super().__init__()
        self.task, self.inputs, self.targets = task, list(inputs), list(targets)
        self.categories, self.optional = list(map(list, categories)), list(optional)
        self.missing = missing
        self.features = sum(len(names) or 1 for names in categories) + len(optional)
        self.register_buffer("means", torch.zeros(self.features, dtype=torch.float64))
        self.register_buffer("varies", torch.ones(self.features, dtype=torch.bool))

    def fit(self, rows: Tensor) -> None:
        """Take the means from the training rows (count, inputs)."""
        x = self._expand(rows)
        self.means.copy_(x.nanmean(0).nan_to_num())
        self.varies.copy_(x.nan_to_num(-torch.inf).amax(0) > x.nan_to_num(torch.inf).amin(0))

    def forward(self, rows: Tensor) -> Tensor:
        x = self._expand(rows.to(self.means))
        return torch.where(self.varies & ~x.isnan(), x, self.means)

    def _expand(self, rows: Tensor) -> Tensor:
        """The features, with NaN for each that is unknown."""
        if not (self.optional or any(self.categories)):
            return rows
        parts = [rows[:, [n for n, names in enumerate(self.categories) if not names]]]
        for place, names in enumerate(self.categories):
            if names:
                codes = rows[:, place, None]
                one_hot = (codes == torch.arange(len(names), device=rows.device)).to(rows)
                parts.append(one_hot.masked_fill(codes < 0, torch.nan))
        return torch.cat([*parts, rows[:, self.optional].isnan().to(rows)], dim=1)
