"""Using a few-shot model on files: scoring it on episodes, and classifying queries."""

import itertools
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from spirula.data.classes import Classes, read_classes, read_queries
from spirula.data.labels import write_predictions
from spirula.errors import SpirulaError, check_count
from spirula.models import FewShotModel
from spirula.models.folder import Location, open_as
from spirula.tasks.few_shot.episodes import Indices, draw_episodes
from spirula.tasks.few_shot.learner import Learner

_TOKENS, _VALUES = 4096, 1 << 18  # at a time, through SNAIL and through the embedding


def evaluate_fewshot(
    model: nn.Module | Location,
    data: Location,
    *,
    shots: int = 1,
    ways: int | None = None,
    episodes: int = 10_000,
    split: Location | None = None,
    seed: int = 0,
) -> dict[str, Any]:
    """The accuracy on random episodes, and the half-width of its 95% interval.

    An episode has one query of each class, and each query sees only the support and itself.
    """
    model = open_as(FewShotModel, model).eval()
    ways = model.ways if ways is None else check_count("ways", ways, 2)
    if ways > model.ways:
        raise SpirulaError(f"This model tells at most {model.ways} classes apart, not {ways}.")
    check_count("episodes", episodes, 2, most=10**6)
    check_count("seed", seed, 0)
    classes = read_for(model, data, split, check_count("shots", shots) + 1)
    if len(classes.names) < ways:
        raise SpirulaError(f"{data} has {len(classes.names)} classes, too few for {ways} ways.")
    vectors = embed_all(model, classes.examples)
    scores = score_episodes(model, vectors, classes.counts, episodes, ways, shots, seed)
    return {**with_interval(scores), "ways": ways, "shots": shots, "episodes": episodes}


def run_fewshot(
    model: nn.Module | Location,
    queries: Location,
    out: Location,
    *,
    support: Location,
    overwrite: bool = False,
) -> int:
    """Learn the classes in `support`, then write each query's label and probabilities to `out`."""
    learner = Learner(model)
    shape, classes = learner.model.example_shape, read_for(learner.model, support, None, 1)
    if len(classes.names) > learner.model.ways:
        raise SpirulaError(
            f"{support} has {len(classes.names)} classes, and this model tells at most "
            f"{learner.model.ways} apart."
        )
    groups = np.split(classes.examples, np.cumsum(classes.counts)[:-1])
    for examples in itertools.zip_longest(*groups):  # classes are mixed, as they were in training
        for name, example in zip(classes.names, examples, strict=True):
            if example is not None:
                learner.learn(example, name)
    _check_kind(learner.model, Path(queries))
    batches = read_queries(Path(queries), size=shape[-1], channels=shape[0])
    answers = ((names, learner.probabilities(batch).numpy()) for names, batch in batches)
    return write_predictions(
        Path(out), classes.names, answers, overwrite=overwrite, source=Path(queries)
    )


def read_for(model: FewShotModel, data: Location, split: Location | None, fewest: int) -> Classes:
    _check_kind(model, Path(data))
    shape, listed = model.example_shape, None if split is None else Path(split)
    return read_classes(Path(data), size=shape[-1], channels=shape[0], split=listed, fewest=fewest)


def _check_kind(model: FewShotModel, data: Path) -> None:
    takes_vectors = len(model.example_shape) == 1
    if takes_vectors != (data.suffix.lower() == ".npz"):
        wanted = "an .npz file of vectors" if takes_vectors else "images"
        raise SpirulaError(f"This model takes {wanted}, and {data} is not that.")


@torch.no_grad()
def embed_all(model: FewShotModel, examples: NDArray[Any]) -> Tensor:
    batches = torch.from_numpy(examples).split(1 + _VALUES // examples[0].size)
    return torch.cat([model.embed(batch) for batch in batches])


@torch.no_grad()
def score_episodes(
    model: FewShotModel,
    vectors: Tensor,
    counts: Indices,
    episodes: int,
    ways: int,
    shots: int,
    seed: int = 0,
) -> NDArray[np.float32]:
    """(episodes,): the share of each one's queries that SNAIL gets right."""
    drawn = draw_episodes(np.random.default_rng(seed), counts, max(1, episodes), ways, shots, 1)
    size = 1 + _TOKENS // (ways * (shots + 1))
    parts = (torch.from_numpy(part).to(vectors.device).split(size) for part in drawn)
    scores = []
    for support, labels, queries, answers in zip(*parts, strict=True):
        logits = model.answer(vectors[queries], model.remember(vectors[support], labels))
        scores.append((logits[..., :ways].argmax(2) == answers).float().mean(1))
    return torch.cat(scores).cpu().numpy()


def with_interval(scores: NDArray[np.float32]) -> dict[str, float]:
    error = scores.std(ddof=1, dtype=np.float64) / len(scores) ** 0.5
    return {"accuracy": float(scores.mean(dtype=np.float64)), "interval": float(1.96 * error)}
