"""Fitting a few-shot model, by the recipe that its data calls for."""

from pathlib import Path
from typing import Any, Literal

from torch import nn

from spirula.data.classes import holds_sequences, holds_vectors
from spirula.data.in_memory import InMemory, as_source
from spirula.data.tables import SUFFIXES as TABLES
from spirula.errors import SpirulaError
from spirula.models import FewShotModel
from spirula.models.few_shot import EpisodeModel
from spirula.models.folder import open_as
from spirula.models.pretrained import is_backbone
from spirula.models.sequence_embedding import SequenceEmbedding
from spirula.tasks.few_shot.learner import open_model
from spirula.tasks.few_shot.matcher import MatcherTask
from spirula.tasks.few_shot.options import BUILT_IN, FitFewShot
from spirula.tasks.few_shot.reading import reader_of_images, split_classes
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
    "sequences": ("the data is sequences", ("preset", "image_size", "turns")),
}


def fit_fewshot(
    data: Any, labels: Any = None, *, embedding: nn.Module | str | None = None, **settings: Any
) -> EpisodeModel:
    """Train a model, and return the best weights, which are also saved in `options.out`.

    Args:
        options: their `data` may be a function that draws a task. It takes a NumPy generator, and
            returns inputs (rows, features) and targets: floats (rows,) or (rows, outputs), or
            labels (rows,). A task needs more rows than `shots`.
        embedding: any module from examples to (batch, features), in the place of a built-in one.

    Returns:
        A `FewShotRegressor` or a `FewShotClassifier` or, where SNAIL starts as a matcher, a
        `FewShotModel`.
    """
    if not isinstance(embedding, nn.Module | None):
        embedding, settings = None, {**settings, "embedding": embedding}
    options = FitFewShot.of(data if labels is None else (data, labels), **settings)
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
            elif kind == "vectors" and embedding is None and not _wants_matcher(options):
                task = learning_classes(filled)
            else:
                task = _matcher_task(filled, kind, embedding)
        return open_model(train(task, filled))  # type: ignore[no-any-return]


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


def _matcher_task(options: FitFewShot, kind: Kind, embedding: nn.Module | None) -> MatcherTask:
    size, channels = options.image_size or 0, None
    if embedding is None and options.embedding not in (None, *BUILT_IN):
        donor = open_as(FewShotModel, Path(str(options.embedding)))
        embedding, size, channels = donor.embedding, donor.example_shape[-1], donor.example_shape[0]
    if kind == "sequences" and isinstance(embedding, SequenceEmbedding | None):
        return SequenceTask(options, embedding)
    if kind == "sequences" or isinstance(embedding, SequenceEmbedding):
        raise SpirulaError(f"{options.embedding} was fitted on another kind of example.")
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
