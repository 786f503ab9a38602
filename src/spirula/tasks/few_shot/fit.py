"""Fitting a few-shot model, by the recipe that its data calls for."""

from pathlib import Path
from typing import Any, Literal

from torch import nn

from spirula.data.classes import holds_sequences, holds_vectors
from spirula.data.in_memory import InMemory, as_source
from spirula.data.tables import SUFFIXES as TABLES
from spirula.data.tables.in_memory import FrameTable
from spirula.errors import SpirulaError
from spirula.models import FewShotModel
from spirula.models.few_shot import EpisodeModel
from spirula.models.folder import open_as
from spirula.models.pretrained import is_backbone
from spirula.tasks.few_shot.learner import open_model
from spirula.tasks.few_shot.matcher import MatcherTask
from spirula.tasks.few_shot.options import BUILT_IN, FitFewShot
from spirula.tasks.few_shot.reading import reader_of_images, sequence_embedding_of, split_classes
from spirula.tasks.few_shot.sequences import SequenceTask
from spirula.tasks.few_shot.sizing import learning_classes, learning_tasks
from spirula.training.checkpoint import checkpoint_holds
from spirula.training.runner import Task, fitting, seeded, train

Kind = Literal["tasks", "vectors", "images", "pretrained", "sequences"]

_OF_TABLES = "task", "input", "target", "missing"
_OF_IMAGES = "preset", "image_size", "turns", "distortion"
_OF_MATCHERS = "temporal", "window", "embedding_share", "snail_learning_rate"
_UNUSED: dict[Kind, tuple[str, tuple[str, ...]]] = {
    "tasks": (
        "the data is tasks of rows",
        (*_OF_IMAGES, *_OF_MATCHERS, "embedding", "split", "ways", "precision"),
    ),
    "vectors": ("the data is vectors", _OF_IMAGES),
    "images": ("the data is images", ()),
    "pretrained": (
        "the embedding is pretrained",
        (*_OF_MATCHERS, "preset", "turns", "distortion", "stack", "precision"),
    ),
    "sequences": (
        "the data is sequences",
        (
            "preset",
            "image_size",
            "turns",
            "temporal",
            "window",
            "snail_learning_rate",
            "stack",
            "precision",
        ),
    ),
}


def fit_fewshot(
    data: Any, labels: Any = None, *, embedding: nn.Module | str | None = None, **settings: Any
) -> EpisodeModel:
    """Train a model on many tasks or classes, so that it adapts to a new one from a few examples.

    Args:
        data: Tasks or classes, in one of these forms. It may also be a `FitFewShot`.

            - A table of tasks: a file, a data frame or a dict of columns. The setting `task` names
              the column that tells the tasks apart.
            - Inputs of shape (rows, features), where `task` is an array of each row's task.
            - A function that draws a task. It takes a NumPy generator, and returns inputs
              (rows, features) and targets: floats (rows,) or (rows, outputs), or labels (rows,).
            - Examples of classes: vectors (examples, features), sequences (examples, time,
              channels) or a list of them, `Audio`, images (examples, height, width, channels), or
              a file or folder of any of these.
        labels: For arrays, each example's label or each row's targets. For a table, the names of
            the target columns, which the setting `target` may give instead.
        embedding: For classes, any module from examples to (batch, features), or a name as in
            `FitFewShot`.
        settings: Any other fields of `FitFewShot`, such as `shots`, `quiet` or `out`. Nothing is
            written unless `out` names a folder.

    Returns:
        The model that did best on the held-out tasks or classes. It is a `FewShotRegressor` for
        numbers, a `FewShotModel` if it trained an image embedding or must stream, and otherwise a
        `FewShotClassifier`.

    Example:
        >>> import numpy as np
        >>> from spirula import Learner
        >>> from spirula.tasks import fit_fewshot
        >>> random, sensor = np.random.default_rng(0), np.arange(400) // 10
        >>> x = random.normal(size=(400, 1))
        >>> y = x[:, 0] * random.normal(size=40)[sensor]  # each sensor has its own gain
        >>> learner = Learner(fit_fewshot(x, y, task=sensor, shots=2, steps=1, quiet=True))
        >>> learner.learn([1], 3)
        >>> learner.learn([-1], -3)
        >>> round(learner.predict([2]).mean)
        6
    """
    if not isinstance(embedding, nn.Module | None):
        embedding, settings = None, {**settings, "embedding": embedding}
    options = _as_options(data, labels, settings)
    kind = _kind_of(options, embedding is not None)
    _refuse_unused(options, kind, embedding is not None)
    filled = options if kind in ("pretrained", "sequences") else options.with_preset()
    with fitting(filled):
        with seeded(options.seed):
            task: Task
            if kind == "tasks":
                task = learning_tasks(filled)
            elif kind == "pretrained":
                task = learning_classes(filled, options.embedding)
            elif kind == "sequences":
                task = _sequence_task(filled)
            elif kind == "vectors" and embedding is None and not _wants_matcher(options):
                task = learning_classes(filled)
            else:
                task = _matcher_task(filled, embedding)
        return open_model(train(task, filled))  # type: ignore[no-any-return]


def _as_options(data: Any, labels: Any, settings: dict[str, Any]) -> FitFewShot:
    """Arrays of tasks become a table with the columns task, x and y."""
    if not isinstance(task := settings.get("task"), str | None):
        if labels is None:
            raise SpirulaError("With an array of tasks, pass the targets too: (x, y, task=tasks).")
        data, labels = {"task": task, "x": data, "y": labels}, None
        names = [*FrameTable(InMemory("the targets", {"y": data["y"]})).columns.names]
        settings = {**settings, "task": "task", "target": names}
    elif labels is not None and task is not None:
        labels, settings = None, {**settings, "target": labels}
    return FitFewShot.of(data if labels is None else (data, labels), **settings)


def _kind_of(options: FitFewShot, has_module: bool) -> Kind:
    if callable(options.data) or options.task is not None:
        return "tasks"
    data, name = as_source(options.data), options.embedding
    if options.target and (isinstance(data, InMemory) or data.suffix.lower() in TABLES):
        raise SpirulaError("Name the column that tells the table's tasks apart with --task.")
    is_present = isinstance(data, InMemory) or data.exists()
    if not has_module and is_present and (name == "rtf" or holds_sequences(data)):
        return "sequences"
    if holds_vectors(data):
        return "vectors"
    return "pretrained" if name and not has_module and is_backbone(name) else "images"


def _wants_matcher(options: FitFewShot) -> bool:
    """Whether an option asks for one, or a matcher's run is to go on."""
    is_begun = options.out and options.resume and checkpoint_holds(options.out, "centre")
    return bool(is_begun or _given(options, (*_OF_MATCHERS, "stack", "embedding")))


def _sequence_task(options: FitFewShot) -> SequenceTask:
    embedding = None
    if options.embedding not in (None, *BUILT_IN):
        embedding = sequence_embedding_of(open_model(Path(str(options.embedding))))
        if embedding is None:
            raise SpirulaError(f"{options.embedding} was not fitted on sounds or time series.")
    return SequenceTask(options, embedding)


def _matcher_task(options: FitFewShot, embedding: nn.Module | None) -> MatcherTask:
    size, channels = options.image_size or 0, None
    if embedding is None and options.embedding not in (None, *BUILT_IN):
        donor = open_as(FewShotModel, Path(str(options.embedding)))
        embedding, size, channels = donor.embedding, donor.example_shape[-1], donor.example_shape[0]
    classes = split_classes(options, reader_of_images(options, size, channels))
    return MatcherTask(options, embedding, *classes)


def _given(options: FitFewShot, names: tuple[str, ...]) -> list[str]:
    return [name for name in names if getattr(options, name) != getattr(FitFewShot, name)]


def _refuse_unused(options: FitFewShot, kind: Kind, has_module: bool) -> None:
    reason, names = _UNUSED[kind]
    unused = dict.fromkeys(names, reason)
    if kind != "tasks":
        unused |= dict.fromkeys((*_OF_TABLES, "target_kind"), "no --task names a table's tasks")
    elif has_module:
        raise SpirulaError(f"An embedding cannot be given here: {reason}.")
    elif callable(options.data):
        unused |= dict.fromkeys(_OF_TABLES, "the data is a function")
    elif not options.target:
        raise SpirulaError("Name the columns to predict with --target.")
    if kind != "sequences":
        unused |= dict.fromkeys(("channels_first", "channels_last"), "the data is not sequences")
    if has_module:
        unused["embedding"] = "a module was given"
    elif kind in ("vectors", "sequences") and options.embedding in ("conv", "resnet"):
        unused["embedding"] = reason
    elif kind == "images" and options.embedding not in (None, *BUILT_IN):
        unused["image_size"] = "the embedding has its own"
    for name in _given(options, tuple(unused)):
        raise SpirulaError(f"{name} cannot be set here: {unused[name]}.")
