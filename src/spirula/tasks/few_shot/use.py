"""Using a few-shot model on files: scoring it on episodes, and answering queries."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from spirula.data.in_memory import as_source
from spirula.data.labels import write_predictions
from spirula.errors import SpirulaError, check_count
from spirula.models.folder import Location
from spirula.models.in_context import InContextModel, check_examples
from spirula.tasks.few_shot.learner import open_model
from spirula.tasks.few_shot.pools import Pool
from spirula.tasks.few_shot.reading import embed_all, queries_for, read_for
from spirula.tasks.few_shot.scores import compare
from spirula.tasks.few_shot.tables import read_pool, run_table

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
) -> dict[str, Any]:
    """Score a model on random episodes. A query sees only its episode's examples and itself.

    Args:
        data: of the kind that the model was fitted on. For a table, a function will do too.
        shots: examples of each class, by default 1; or rows of a task, by default as in the fit.
        ways, split: for classes, how many an episode has, and a list of those to use.

    Returns:
        For labels, "accuracy" and the half-width of its 95% "interval". For numbers, "rmse" and the
        "coverage" of the 90% intervals, and each of several "targets" by itself. "baselines" has
        the score of the untrained model and of the plain fits, on the same episodes.
    """
    found = open_model(model)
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
        if ways > found.ways:
            raise SpirulaError(f"This model tells at most {found.ways} classes apart, not {ways}.")
        classes = read_for(found, data, split, shots + 1)
        if (count := len(classes.names)) < ways:
            raise SpirulaError(f"{as_source(data)} has {count} classes, too few for {ways} ways.")
        pool = Pool(embed_all(found, classes.examples), classes.counts)
        drawn, setting = pool.draw(random, episodes, shots, 1, ways), {"ways": ways}
    return {**compare(found, pool, drawn), **setting, "shots": shots, "episodes": episodes}


def run_fewshot(
    model: nn.Module | Location,
    queries: Location,
    out: Location,
    *,
    support: Location | None = None,
    overwrite: bool = False,
) -> int:
    """Write the answer to each query to the table `out`, and return how many there were.

    Args:
        queries: a table of tasks, whose rows with a target are the examples; or, for a model of
            classes, examples without labels.
        support: for a model of classes, the labelled examples of the new ones.
    """
    found = open_model(model)
    if isinstance(found, InContextModel) and found.has_tasks:
        if support is not None:
            raise SpirulaError("--support does not apply: the table's own rows are the examples.")
        return run_table(found, Path(queries), Path(out), overwrite)
    if support is None:
        raise SpirulaError("Name the labelled examples of the new classes with --support.")
    classes = read_for(found, support, None, 1)
    if (ways := len(classes.names)) > found.ways:
        raise SpirulaError(
            f"{support} has {ways} classes, and this model tells at most {found.ways} apart."
        )
    if isinstance(found, InContextModel):
        check_examples(len(classes.examples), str(support))
    # Classes are mixed, as they were in training.
    order = np.argsort(np.concatenate([*map(np.arange, classes.counts)]), kind="stable")
    examples = embed_all(found, classes.examples[order])[None]
    labels = torch.from_numpy(np.arange(ways).repeat(classes.counts)[order]).to(examples.device)

    @torch.no_grad()
    def probabilities(batch: Any) -> Any:
        logits = found.predict(examples, labels[None], embed_all(found, batch)[None])
        return logits[0, :, :ways].softmax(1).cpu().numpy()

    answers = ((names, probabilities(batch)) for names, batch in queries_for(found, Path(queries)))
    return write_predictions(
        Path(out), classes.names, answers, overwrite=overwrite, source=Path(queries)
    )
