"""A model that learns in context, and its training task, to suit the data."""

import re
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from spirula.data.in_memory import as_source
from spirula.data.task_tables import TaskRows, draw_task_rows, read_task_rows
from spirula.errors import SpirulaError
from spirula.models import FewShotClassifier, FewShotRegressor
from spirula.models.few_shot_classifier import MOST_LABELS, Label
from spirula.models.in_context import InContextModel, check_examples
from spirula.models.pretrained import PretrainedEmbedding, open_backbone
from spirula.models.set_snail import SetSNAIL
from spirula.models.table_encoder import TableEncoder
from spirula.tasks.few_shot.episodes import Indices
from spirula.tasks.few_shot.learning import (
    MANY_TASKS,
    STEP_ROWS,
    LearningLabels,
    LearningNumbers,
    Source,
)
from spirula.tasks.few_shot.options import FitFewShot
from spirula.tasks.few_shot.pools import Pool, places_in_tasks, task_pool
from spirula.tasks.few_shot.reading import in_batches, reader_of_images, split_classes
from spirula.tasks.few_shot.tables import read_pool, usable_rows, without_outliers
from spirula.tasks.stacks import check_snail
from spirula.training.devices import choose_device
from spirula.training.report import progress_bar

_SAMPLED_TASKS = 1000  # from a function, to scale by, and as many again to validate
_MEMBERS = 4
_FEW_LABELS, _MOST_INPUTS = 20, 4096
_NUMBERS_STACK = "mlp(32) ridge(16, 16) mlp(32) ridge(16, 16) mlp(32)"
_LABELS_STACK = "linear(32) attention(32, 32, 4) mlp(32) attention(32, 32, 4) mlp(32)"


def learning_tasks(options: FitFewShot) -> LearningNumbers | LearningLabels:
    """The training on a table of tasks, or on a function that draws them."""
    data: Any = options.data if callable(options.data) else as_source(options.data)
    check_examples(options.shots, "An episode")
    if callable(data):
        random = np.random.default_rng([options.seed, 0, 1])
        rows = draw_task_rows(data, random, _SAMPLED_TASKS, options.target_kind)
    else:
        columns = str(options.task), options.input, options.target
        rows = read_task_rows(data, *columns, options.target_kind, options.missing)
        rows = without_outliers(rows, data)
    other = data if options.validation is None and callable(data) else options.validation
    kept = usable_rows(rows, options.shots, data, 4 if other is None else 1)
    model = _model_of_rows(rows, kept, options)
    if other is None:
        tasks = np.random.default_rng(0).permutation(np.unique(rows.owners[kept]))
        held = kept & np.isin(rows.owners, tasks[: max(2, len(tasks) // 8)])
        kept &= ~held
    if model.table is not None:
        model.table.fit(torch.from_numpy(rows.x[kept]))
    model.scaling.fit(model.describe(torch.from_numpy(rows.x[kept])))
    model.restart()
    if other is None:
        held_out = task_pool(model, rows, held)
    else:
        held_out = read_pool(model, other, options.shots, _SAMPLED_TASKS, [options.seed, 0, 2])

    def renew(random: np.random.Generator, tasks: int) -> Pool:
        return read_pool(model, data, options.shots, tasks, random)

    source = Source(task_pool(model, rows, kept), held_out, renew if callable(data) else None)
    if isinstance(model, FewShotRegressor):
        return LearningNumbers(model, source, options)
    assert isinstance(model, FewShotClassifier)
    if np.max(held_out.targets) >= model.ways:  # type: ignore[arg-type]
        raise SpirulaError("The validation tasks have labels that no training task has, or more.")
    return LearningLabels(model, source, options)


def _model_of_rows(rows: TaskRows, kept: Any, options: FitFewShot) -> InContextModel:
    features, y, table = rows.x.shape[1], rows.y[kept], None
    if rows.task is not None:
        columns = rows.task, rows.inputs, rows.targets
        table = TableEncoder(*columns, rows.categories, rows.optional, options.missing)
        features = table.features
    if not 0 < features <= _MOST_INPUTS:
        raise SpirulaError(f"A task may have from 1 to {_MOST_INPUTS:,} inputs, not {features:,}.")
    if (is_constant := np.atleast_1d(np.ptp(y, axis=0) == 0)).any():
        name = repr(rows.targets[is_constant.argmax()]) if rows.targets else "The target"
        raise SpirulaError(f"{name} never changes, so there is nothing to learn.")
    stack = options.stack or (_NUMBERS_STACK if rows.labels is None else _LABELS_STACK)
    outputs = 1 if y.ndim == 1 else y.shape[1]
    check_snail(options.device, STEP_ROWS, features * (2 + outputs), outputs, stack, kind=SetSNAIL)
    named: dict[str, Any] = {
        "embedding": table,
        "example_shape": rows.x.shape[1:],
        "seed": options.seed,
    }
    if rows.labels is None:
        # What SNAIL makes of few tasks depends on its start, so several are averaged.
        is_few = not callable(options.data) and len(rows.task_names) < MANY_TASKS
        named["members"] = _MEMBERS if is_few else 1
        return FewShotRegressor(features, outputs, options.shots, stack, **named)
    labels = _shared_labels(rows.labels, rows.owners[kept], y)
    ways = len(labels) or int(places_in_tasks(rows.owners[kept], y).max()) + 1
    if not 2 <= ways <= MOST_LABELS:
        raise SpirulaError(
            f"The task with the most labels has {ways:,}, and a model tells from 2 to "
            f"{MOST_LABELS} apart. If they are quantities, pass --target-kind numbers."
        )
    sizes = features, ways, options.shots, _column_stack(ways)
    return FewShotClassifier(*sizes, row_stack=stack, labels=labels, **named)


def _shared_labels(names: list[str], owners: Indices, labels: Indices) -> list[Label]:
    """The labels, if they are common to all tasks. Otherwise each task has its own."""
    pairs = np.unique(owners * len(names) + labels)
    tasks = np.bincount(pairs % len(names))  # that have each label
    names, is_rare = [names[place] for place in np.flatnonzero(tasks)], tasks[labels] == 1
    is_common = len(names) <= _FEW_LABELS or 2 * len(pairs) > len(names) * len(np.unique(owners))
    if len(names) > MOST_LABELS or is_rare.mean() > 0.5 or not is_common:
        return []
    if all(re.fullmatch(r"0|-?[1-9][0-9]{0,15}", name) for name in names):
        return [*sorted(map(int, names))]
    return [*sorted(names)]


def _column_stack(ways: int) -> str:
    width = 8 * max(2, -(-ways // 4))
    return f"linear({width}) attention({width}, {width}, 2) mlp({width})"


def learning_classes(options: FitFewShot, backbone: str | None = None) -> LearningLabels:
    """The training on classes of fixed vectors, or of images through a pretrained `backbone`."""
    check_examples(options.ways * options.shots, "An episode")
    embedding, size = None, 0
    if backbone is not None:
        name = str(Path(backbone).resolve()) if Path(backbone).exists() else backbone
        found = open_backbone(name, None)
        embedding, size = (
            PretrainedEmbedding(name, found.revision),
            options.image_size or found.size,
        )
    classes = split_classes(options, reader_of_images(options, size, 3))
    parts = [torch.from_numpy(part.examples) for part in classes]
    if embedding is not None:
        parts = [_features(embedding, part, options) for part in parts]
    model = model_of_classes(options, parts[0].shape[1], embedding, classes[0].examples.shape[1:])
    pools = scaled_pools(model, [(x, part.counts) for x, part in zip(parts, classes, strict=True)])
    return LearningLabels(model, Source(*pools), options)


def model_of_classes(
    options: FitFewShot, features: int, embedding: nn.Module | None, shape: tuple[int, ...]
) -> FewShotClassifier:
    sizes = features, options.ways, options.shots, _column_stack(options.ways)
    model = FewShotClassifier(*sizes, embedding=embedding, example_shape=shape, seed=options.seed)
    model.restart()
    return model


def scaled_pools(model: InContextModel, parts: list[tuple[Tensor, Indices]]) -> tuple[Pool, Pool]:
    """The training and held-out classes' vectors and counts, scaled to suit the first."""
    # One spread for all features keeps the distances that the vectors were made to have.
    mean, spread = parts[0][0].double().mean(0), float(parts[0][0].var(0).mean().sqrt()) or 1.0
    model.scaling.mean.copy_(mean)
    model.scaling.spread.fill_(spread)
    training, held_out = (Pool(((x - mean) / spread).float(), counts) for x, counts in parts)
    return training, held_out


def _features(embedding: PretrainedEmbedding, images: Tensor, options: FitFewShot) -> Tensor:
    device = choose_device(options.device)
    batches = progress_bar(options, in_batches(images, device), "Embedding ")
    return torch.cat([embedding(batch.to(device) / 255).cpu() for batch in batches])
