"""Using a few-shot model: scoring it on episodes, and answering queries."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn

from spirula.data.in_memory import Source, as_source
from spirula.data.labels import typed_labels, write_predictions
from spirula.errors import SpirulaError, check_count
from spirula.models import FewShotRegressor
from spirula.models.few_shot import EpisodeModel
from spirula.models.folder import Location
from spirula.models.in_context import InContextModel, check_examples
from spirula.tasks.classify.use import axis_order
from spirula.tasks.few_shot.learner import Estimate, most_labels, open_model
from spirula.tasks.few_shot.pools import Pool
from spirula.tasks.few_shot.reading import embed_all, queries_for, read_for, sequence_embedding_of
from spirula.tasks.few_shot.scores import compare
from spirula.tasks.few_shot.tables import answer_queries, read_pool, read_rows_for, run_table

_QUERIES = 8  # in an episode of a task


def evaluate_fewshot(
    model: nn.Module | Location,
    data: Any,
    *,
    shots: int | None = None,
    ways: int | None = None,
    episodes: int = 10_000,
    split: Location | None = None,
    seed: int = 0,
    channels_first: bool = False,
    channels_last: bool = False,
) -> dict[str, Any]:
    """Score a model on random episodes, beside its untrained self and the plain baselines.

    A query sees only its episode's examples and itself.

    Args:
        model: What `fit_fewshot` returned, or its folder.
        data: Tasks or classes of the kind that the model was fitted on. Classes in memory are the
            pair (examples, labels). Tasks in arrays are the dict {"task": ..., "x": ..., "y": ...}.
        shots: The number of examples of each class, by default 1; or the number of a task's rows
            that are examples, by default as in the fit.
        ways: The number of classes in an episode. By default, it is as in the fit.
        episodes: The number of episodes.
        split: A file that lists the classes to use, one on each line.
        seed: The same seed gives the same episodes.
        channels_first: Whether an array of sequences is (examples, channels, time).
        channels_last: Whether it is (examples, time, channels). By default, its shape tells.

    Returns:
        For labels, "accuracy" and the half-width of its 95% "interval". For numbers, "rmse", the
        "coverage" of the 90% intervals and, for several "targets", the RMSE of each. "baselines"
        holds the scores of the untrained model and of the plain fits on the same episodes.
    """
    found = open_model(model)
    axes = _axes(found, channels_first, channels_last)
    check_count("episodes", episodes, 2, most=10**6)
    random = np.random.default_rng(check_count("seed", seed, 0))
    if isinstance(found, InContextModel) and found.has_tasks:
        if ways is not None or split is not None:
            raise SpirulaError("ways and split apply to classes, and this model reads tasks.")
        shots = found.shots if shots is None else check_count("shots", shots)
        check_examples(shots, "An episode")
        pool = read_pool(found, data, shots, episodes, random)
        drawn, setting = pool.draw(random, episodes, shots, _QUERIES), {"tasks": len(pool.counts)}
    elif callable(data):
        raise SpirulaError("This model was fitted on classes, so it takes no function of tasks.")
    else:
        shots = 1 if shots is None else check_count("shots", shots)
        ways = found.ways if ways is None else check_count("ways", ways, 2)
        if ways > (most := most_labels(found)):
            raise SpirulaError(f"This model tells at most {most} classes apart, not {ways}.")
        if isinstance(found, InContextModel):
            check_examples(ways * shots, "An episode")
        classes = read_for(found, data, split, shots + 1, axes)
        if (count := len(classes.names)) < ways:
            raise SpirulaError(f"{as_source(data)} has {count} classes, too few for {ways} ways.")
        pool = Pool(embed_all(found, classes.examples), classes.counts)
        drawn, setting = pool.draw(random, episodes, shots, 1, ways), {"ways": ways}
    return {**compare(found, pool, drawn), **setting, "shots": shots, "episodes": episodes}


def predict_fewshot(
    model: nn.Module | Location,
    queries: Any,
    support: Any = None,
    *,
    probabilities: bool = False,
    spreads: bool = False,
    channels_first: bool = False,
    channels_last: bool = False,
) -> Any:
    """Predict the queries' numbers or labels from the examples of their new tasks or classes.

    Args:
        model: What `fit_fewshot` returned, or its folder.
        queries: A table of tasks, whose rows with a target are the examples and whose other rows
            are the queries. For a model of classes, examples without labels.
        support: For a model of classes, the labelled examples of the new ones: a file, a folder,
            or the pair (examples, labels).
        probabilities: Whether to return each label's probability instead of the likeliest label.
        spreads: Whether to return the spreads of predicted numbers too.
        channels_first: Whether an array of sequences is (examples, channels, time).
        channels_last: Whether it is (examples, time, channels). By default, its shape tells.

    Returns:
        An array with an entry for each query, in their order. Numbers have the shape (queries,) or,
        for several targets, (queries, targets); with `spreads`, the result is an `Estimate` of two
        such arrays. Labels have the shape (queries,). Probabilities have the shape (queries,
        labels), in the order of `model.labels` for a table, and of the sorted labels for classes.
        A query that cannot be answered gets NaN, or the label None.
    """
    found = open_model(model)
    axes, has_numbers = (
        _axes(found, channels_first, channels_last),
        isinstance(found, FewShotRegressor),
    )
    if probabilities if has_numbers else spreads:
        raise SpirulaError(
            "probabilities are for a model of labels, and spreads for one of numbers."
        )
    if not _reads_tasks(found, support):
        names, batches = _classify(found, as_source(queries, "the queries"), support, axes)
        chances, labels = np.concatenate([batch for _, batch in batches]), typed_labels(names)
        return chances[:, labels.argsort()] if probabilities else labels[chances.argmax(1)]
    answers = answer_queries(found, read_rows_for(found, queries), as_source(queries))
    if has_numbers:
        parts = [x[:, 0] if found.outputs == 1 else x for x in np.hsplit(answers.values, 2)]
        return Estimate(*parts) if spreads else parts[0]
    if probabilities and not found.labels:
        raise SpirulaError("Each task has its own labels. A Learner gives their probabilities.")
    if probabilities:
        return answers.values[:, 1:]
    is_answered = np.not_equal(answers.labels, np.array(None))
    different, places = np.unique(answers.labels[is_answered], return_inverse=True)
    answers.labels[is_answered] = typed = typed_labels(different.tolist())[places]
    return typed if is_answered.all() else answers.labels


def run_fewshot(
    model: nn.Module | Location,
    queries: Location,
    out: Location,
    *,
    support: Location | None = None,
    overwrite: bool = False,
    channels_first: bool = False,
    channels_last: bool = False,
) -> int:
    """Write the answer to each query to a table, as `spirula run` does.

    Args:
        model: What `fit_fewshot` returned, or its folder.
        queries: A table of tasks, whose rows with a target are the examples and whose other rows
            are the queries. For a model of classes, a file or folder of examples without labels.
        out: The .csv or .tsv file to write.
        support: For a model of classes, the labelled examples of the new ones.
        overwrite: Whether to replace `out` if it exists.
        channels_first: Whether an array of sequences is (examples, channels, time).
        channels_last: Whether it is (examples, time, channels). By default, its shape tells.

    Returns:
        The number of queries.
    """
    found, source = open_model(model), Path(queries)
    axes = _axes(found, channels_first, channels_last)
    if _reads_tasks(found, support):
        return run_table(found, source, Path(out), overwrite)
    names, batches = _classify(found, source, support, axes)
    return write_predictions(Path(out), names, batches, overwrite=overwrite, source=source)


def _axes(model: EpisodeModel, channels_first: bool, channels_last: bool) -> bool | None:
    axes = axis_order(channels_first, channels_last)
    if axes is not None and sequence_embedding_of(model) is None:
        raise SpirulaError("The order of channels applies to sequences, and this model takes none.")
    return axes


def _reads_tasks(model: EpisodeModel, support: Any) -> bool:
    has_tasks = isinstance(model, InContextModel) and model.has_tasks
    if has_tasks and support is not None:
        raise SpirulaError("--support does not apply: the table's own rows are the examples.")
    if not has_tasks and support is None:
        raise SpirulaError("Name the labelled examples of the new classes with --support.")
    return has_tasks


def _classify(
    model: Any, queries: Source, support: Any, channels_first: bool | None
) -> tuple[list[str], Iterator[tuple[list[str], NDArray[Any]]]]:
    """The new classes' names, and batches of the queries' names and probabilities."""
    support = as_source(support, "the support set")
    classes = read_for(model, support, None, 1, channels_first)
    if (ways := len(classes.names)) > (most := most_labels(model)):
        raise SpirulaError(
            f"{support} has {ways} classes, and this model tells at most {most} apart."
        )
    if isinstance(model, InContextModel):
        check_examples(len(classes.examples), str(support))
    # Classes are mixed, as they were in training.
    order = np.argsort(np.concatenate([*map(np.arange, classes.counts)]), kind="stable")
    examples = embed_all(model, classes.examples[order])[None]
    labels = torch.from_numpy(np.arange(ways).repeat(classes.counts)[order]).to(examples.device)

    @torch.no_grad()
    def probabilities(batch: Any) -> Any:
        logits = model.predict(examples, labels[None], embed_all(model, batch)[None])
        return logits[0, :, :ways].softmax(1).cpu().numpy()

    batches = queries_for(model, queries, channels_first)
    return classes.names, ((names, probabilities(batch)) for names, batch in batches)
