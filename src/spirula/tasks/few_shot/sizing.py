"""A model that learns in context, and its training task, to suit the data."""

import re
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from spirula.data.in_memory import as_source
from spirula.data.task_tables import TaskRows, draw_task_rows, read_task_rows
from spirula.errors import SpirulaError
from spirula.models import FewShotClassifier, FewShotRegressor
from spirula.models.in_context import InContextModel, Label, check_examples
from spirula.models.pretrained import PretrainedEmbedding, open_backbone
from spirula.models.snail import FEW_SHOT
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
from spirula.tasks.few_shot.tables import read_pool, usable_rows
from spirula.tasks.stacks import check_snail
from spirula.training.devices import choose_device
from spirula.training.report import progress_bar

_SAMPLED_TASKS = 1000  # from a function, to scale by, and as many again to validate
_MEMBERS = 4
_MOST_SHARED_LABELS, _MOST_WAYS, _MOST_INPUTS = 20, 100, 4096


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
    other = data if options.validation is None and callable(data) else options.validation
    kept = usable_rows(rows, options.shots, data, 4 if other is None else 1)
    model = _model_of_rows(rows, kept, options)
    if other is None:
        tasks = np.random.default_rng(0).permutation(np.unique(rows.owners[kept]))
        held = kept & np.isin(rows.owners, tasks[: max(2, len(tasks) // 8)])
        kept &= ~held
    model.scaling.fit(torch.from_numpy(rows.x[kept]))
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
    return LearningLabels(model, source, options)


def _model_of_rows(rows: TaskRows, kept: Any, options: FitFewShot) -> InContextModel:
    features, y = rows.x.shape[1], rows.y[kept]
    if not 0 < features <= _MOST_INPUTS:
        raise SpirulaError(f"A task may have from 1 to {_MOST_INPUTS:,} inputs, not {features:,}.")
    if (is_constant := np.atleast_1d(np.ptp(y, axis=0) == 0)).any():
        name = repr(rows.targets[is_constant.argmax()]) if rows.targets else "The target"
        raise SpirulaError(f"{name} never changes, so there is nothing to learn.")
    stack = FEW_SHOT if options.stack == "paper" else options.stack
    depth = 3 if rows.labels is None else 2  # labels have a SNAIL for columns too
    stack = stack or "linear(32)" + " attention(32, 32, 4) mlp(32)" * depth
    outputs = 1 if y.ndim == 1 else y.shape[1]
    check_snail(options.device, STEP_ROWS, features * (2 + outputs), outputs, 1, stack)
    named: dict[str, Any] = {"task": rows.task, "inputs": rows.inputs, "targets": rows.targets}
    named |= {"missing": options.missing, "seed": options.seed}
    if rows.labels is None:
        # What SNAIL makes of few tasks depends on its start, so several are averaged.
        is_few = not callable(options.data) and len(rows.task_names) < MANY_TASKS
        named["members"] = _MEMBERS if is_few else 1
        return FewShotRegressor(features, outputs, options.shots, stack, **named)
    labels = _shared_labels([rows.labels[place] for place in np.unique(y)])
    ways = len(labels) or int(places_in_tasks(rows.owners[kept], y).max()) + 1
    if not 2 <= ways <= _MOST_WAYS:
        raise SpirulaError(
            f"The task with the most labels has {ways:,}, and a model tells from 2 to {_MOST_WAYS} "
            "apart. If they are quantities, pass --target-kind numbers."
        )
    sizes = features, ways, options.shots, _column_stack(ways)
    return FewShotClassifier(*sizes, row_stack=stack, labels=labels, **named)


def _shared_labels(names: list[str]) -> list[Label]:
    """A few labels are taken to be common to all tasks. Many can only be each task's own."""
    if len(names) > _MOST_SHARED_LABELS:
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
    model = FewShotClassifier(
        *(parts[0].shape[1], options.ways, options.shots, _column_stack(options.ways)),
        embedding=embedding, example_shape=classes[0].examples.shape[1:], seed=options.seed,
    )  # fmt: skip
    # One spread for all features keeps the distances that the vectors were made to have.
    model.scaling.mean.copy_(parts[0].double().mean(0))
    model.scaling.spread.fill_(float(parts[0].double().var(0).mean().sqrt()) or 1.0)
    training, held_out = (
        Pool(model.scaling(vectors).float(), part.counts)
        for vectors, part in zip(parts, classes, strict=True)
    )
    return LearningLabels(model, Source(training, held_out), options)


def _features(embedding: PretrainedEmbedding, images: Tensor, options: FitFewShot) -> Tensor:
    device = choose_device(options.device)
    batches = progress_bar(options, in_batches(images, device), "Embedding ")
    return torch.cat([embedding(batch.to(device) / 255).cpu() for batch in batches])
