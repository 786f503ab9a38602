"""Fitting a few-shot model, by the recipe that its data calls for."""

from pathlib import Path

from torch import nn

from spirula.data.tables import SUFFIXES as TABLES
from spirula.errors import SpirulaError
from spirula.models import load
from spirula.models.few_shot import EpisodeModel
from spirula.models.folder import open_as
from spirula.tasks.few_shot.matcher import MatcherTask
from spirula.tasks.few_shot.options import BUILT_IN, FitFewShot
from spirula.tasks.few_shot.sizing import learning_classes, learning_tasks
from spirula.training.checkpoint import checkpoint_holds
from spirula.training.runner import Task, fitting, seeded, train

_OF_TABLES = "task", "input", "target", "missing"
_OF_IMAGES = "preset", "image_size", "turns", "distortion"
_OF_MATCHERS = "temporal", "window", "embedding_share", "snail_learning_rate"


def fit_fewshot(options: FitFewShot, embedding: nn.Module | None = None) -> EpisodeModel:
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
    _refuse_unused(options, embedding is not None)
    is_learned = embedding is None and _has_fixed_vectors(options)
    options = options.with_preset()
    with fitting(options):
        with seeded(options.seed):
            task: Task
            if _has_tasks(options):
                task = learning_tasks(options)
            elif is_learned:
                task = learning_classes(options)
            else:
                task = MatcherTask(options, embedding)
        train(task, options)
        return open_as(EpisodeModel, load(options.out, external=embedding))  # type: ignore[type-abstract]


def _has_tasks(options: FitFewShot) -> bool:
    return callable(options.data) or options.task is not None


def _has_fixed_vectors(options: FitFewShot) -> bool:
    """Whether nothing asks for a matcher: no option, and no matcher's run that is to go on."""
    if _has_tasks(options) or Path(options.data).suffix.lower() != ".npz":
        return False
    is_begun = options.resume and checkpoint_holds(options.out, "centre")
    return not is_begun and not _given(options, (*_OF_MATCHERS, "stack", "embedding"))


def _given(options: FitFewShot, names: tuple[str, ...]) -> list[str]:
    return [name for name in names if getattr(options, name) != getattr(FitFewShot, name)]


def _refuse_unused(options: FitFewShot, has_module: bool) -> None:
    unused = {"embedding": "a module was given"} if has_module else {}
    if _has_tasks(options):
        if has_module:
            raise SpirulaError("An embedding cannot be given here: the data is tasks of rows.")
        names: tuple[str, ...]
        names = *_OF_IMAGES, *_OF_MATCHERS, "embedding", "split", "ways", "precision"
        unused |= dict.fromkeys(names, "the data is tasks of rows")
        if callable(options.data):
            unused |= dict.fromkeys(_OF_TABLES, "the data is a function")
        elif not options.target:
            raise SpirulaError("Name the columns to predict with --target.")
    else:
        suffix = Path(options.data).suffix.lower()
        if suffix in TABLES:
            raise SpirulaError("Name the column that tells the table's tasks apart with --task.")
        unused |= dict.fromkeys((*_OF_TABLES, "target_kind"), "the data is not a table of tasks")
        if options.embedding not in (None, *BUILT_IN):
            unused["image_size"] = "the embedding has its own"
        if suffix == ".npz":
            names = *_OF_IMAGES, *["embedding"] * (options.embedding in BUILT_IN)
            unused |= dict.fromkeys(names, "the data is vectors")
    for name in _given(options, tuple(unused)):
        raise SpirulaError(f"{name} cannot be set here: {unused[name]}.")
