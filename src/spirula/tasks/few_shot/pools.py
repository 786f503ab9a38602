"""Where episodes come from: classes of examples, or tasks of rows."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from spirula.data.report import listed, report
from spirula.data.task_tables import TaskRows
from spirula.errors import SpirulaError
from spirula.models import FewShotClassifier, FewShotRegressor
from spirula.models.few_shot_classifier import MOST_LABELS
from spirula.models.in_context import InContextModel
from spirula.tasks.few_shot.episodes import Episodes, Indices, draw_episodes, split_rows


def batch_values(device: torch.device) -> int:
    """How many values to work on at a time. A CPU wants them in its cache, and a GPU few calls."""
    return 1 << (18 if device.type == "cpu" else 24)


class Batch(NamedTuple):
    """Vectors (episodes, count, features), and their labels or numbers."""

    examples: Tensor
    targets: Tensor
    queries: Tensor
    answers: Tensor


@dataclass(frozen=True)
class Pool:
    """Vectors in groups, which are tasks if the rows have `targets`, and otherwise classes."""

    vectors: Tensor
    counts: Indices
    targets: NDArray[Any] | None = None

    def draw(
        self, random: np.random.Generator, episodes: int, shots: int, queries: int, ways: int = 0
    ) -> Episodes:
        """Of classes, `shots` and `queries` count those of each of `ways`.

        Tasks with more than `shots` rows take turns, in a random order.
        """
        if self.targets is None:
            ways, queries = min(ways, len(self.counts)), min(queries, self.counts.min() - shots)
            return draw_episodes(random, self.counts, episodes, ways, shots, queries)
        enough = np.flatnonzero(self.counts > shots)
        tasks = np.resize(random.choice(enough, min(episodes, len(enough)), False), episodes)
        support, asked = split_rows(random, self.counts, tasks, shots, queries)
        return Episodes(support, self.targets[support], asked, self.targets[asked])

    def halves(self) -> tuple["Pool", "Pool"]:
        """The first half of the groups and the rest. With under four groups, each is the whole."""
        if (half := len(self.counts) // 2) < 2:
            return self, self
        start = int(self.counts[:half].sum())
        parts = (slice(start), slice(half)), (slice(start, None), slice(half, None))
        first, rest = (
            Pool(self.vectors[a], self.counts[b], None if self.targets is None else self.targets[a])
            for a, b in parts
        )
        return first, rest

    def gather(self, drawn: Episodes, device: torch.device) -> Batch:
        support, targets, queries, answers = map(torch.from_numpy, drawn)
        parts = self.vectors[support], targets, self.vectors[queries], answers
        return Batch(*(part.to(device) for part in parts))

    def batches(self, drawn: Episodes, device: torch.device) -> Iterator[Batch]:
        """The episodes, a few at a time."""
        rows = drawn.support.shape[1] + drawn.queries.shape[1]
        size = 1 + batch_values(device) // (rows * (rows + self.vectors.shape[1]))
        for start in range(0, len(drawn.support), size):
            yield self.gather(Episodes(*(part[start : start + size] for part in drawn)), device)


def task_pool(model: InContextModel, rows: TaskRows, kept: NDArray[np.bool_]) -> Pool:
    """The `kept` rows, which must have no gaps, as the model takes them."""
    order = np.flatnonzero(kept)
    order = order[np.argsort(rows.owners[order], kind="stable")]
    counts = np.unique(rows.owners[order], return_counts=True)[1]
    vectors = model.embed(torch.from_numpy(rows.x[order])).cpu()
    return Pool(vectors, counts, targets_of(model, rows, order))


def targets_of(model: InContextModel, rows: TaskRows, order: Indices) -> NDArray[Any]:
    """The numbers in these rows, or the places of their labels among the model's outputs.

    The labels that all tasks share come first, and then each task's own.
    """
    y = rows.y[order]
    if isinstance(model, FewShotRegressor):
        if y.shape[1] != model.outputs:
            raise SpirulaError(f"This model predicts {model.outputs} numbers, not {y.shape[1]}.")
        return y
    assert isinstance(model, FewShotClassifier)
    assert rows.labels is not None
    known = {str(label): place for place, label in enumerate(model.labels)}
    places = np.array([known.get(label, -1) for label in rows.labels], np.int64)[y]
    is_own, owners = places < 0, rows.owners[order]
    places[is_own] = len(known) + places_in_tasks(owners[is_own], y[is_own])
    if places.max(initial=0) >= MOST_LABELS + len(known):
        raise SpirulaError(
            f"Task {rows.task_names[owners[places.argmax()]]!r} has over {MOST_LABELS} labels, "
            "which is the most that a model tells apart."
        )
    if known and is_own.any():
        new = [rows.labels[place] for place in np.unique(y[is_own])]
        report(("labels that training never saw", listed(new)))
    return np.asarray(places)


def places_in_tasks(owners: Indices, labels: Indices) -> Indices:
    """Number the different labels of each task from 0."""
    size = labels.max(initial=0) + 1
    pairs, places = np.unique(owners * size + labels, return_inverse=True)
    return np.asarray(places - np.searchsorted(pairs, owners * size))
