"""Scoring a model on episodes, beside its untrained self and the plain baselines."""

import copy
from collections import defaultdict
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from spirula.layers.base import device_of
from spirula.models import FewShotClassifier, FewShotRegressor
from spirula.models.few_shot import EpisodeModel
from spirula.models.plain_fits import plain_scores, ridge_regression
from spirula.tasks.few_shot.episodes import Episodes, Indices
from spirula.tasks.few_shot.pools import Batch, Pool

SPREADS_FOR_90 = 1.6449  # on either side of a normal distribution's mean


@torch.no_grad()
def compare(model: EpisodeModel, pool: Pool, drawn: Episodes) -> dict[str, Any]:
    """The model's figures on the episodes and, as "baselines", what others score on them."""
    untrained = copy.deepcopy(model)
    untrained.restart()
    scores = defaultdict[str, list[Tensor]](list)
    for batch in pool.batches(drawn, device_of(model)):
        if isinstance(model, FewShotRegressor):
            found = _squared_errors(model, untrained, batch)
        else:
            found = _accuracies(model, untrained, batch)
        for name, values in found.items():
            scores[name].append(values)
    joined = {name: torch.cat(values).cpu().numpy() for name, values in scores.items()}
    own = joined.pop("model")
    if isinstance(model, FewShotRegressor):
        figures = {"rmse": float(own.mean() ** 0.5), "coverage": float(joined.pop("inside").mean())}
        if model.outputs > 1:
            names = model.table.targets if model.table else map(str, range(model.outputs))
            figures |= {"targets": dict(zip(names, np.sqrt(own.mean(0)).tolist(), strict=True))}  # type: ignore[dict-item]
        return figures | {"baselines": {k: float(v.mean() ** 0.5) for k, v in joined.items()}}
    if pool.targets is not None:  # the episodes of one task are not independent
        tasks = np.searchsorted(pool.counts.cumsum(), drawn.queries[:, 0], "right")
        tasks = np.unique(tasks, return_inverse=True)[1]
        interval = with_interval(np.bincount(tasks, own) / np.bincount(tasks))["interval"]
    else:
        interval = with_interval(own)["interval"]
    # A baseline counts in the form that does best.
    baselines = {name: float(v.mean(0, np.float64).max()) for name, v in joined.items()}
    return {**with_interval(own), "interval": interval, "baselines": baselines}


def _squared_errors(
    model: FewShotRegressor, untrained: EpisodeModel, batch: Batch
) -> dict[str, Tensor]:
    examples, targets, queries, answers = batch
    mean, spread = model.predict(examples, targets, queries).chunk(2, dim=2)
    given = examples, model.residuals(examples, targets), queries
    ridge = ridge_regression(*given, model.penalties)
    predictions = {
        "model": mean,
        "untrained": untrained.predict(examples, targets, queries).chunk(2, dim=2)[0],
        "line": model.restore(queries, torch.zeros_like(ridge)),
        "ridge": model.restore(queries, ridge),
    }
    if model.mixed is not None:
        predictions["mixed"] = model.restore(queries, model.mixed(*given))
    inside = ((mean - answers).abs() <= SPREADS_FOR_90 * spread).double().mean(1)
    return {"inside": inside} | {k: (y - answers).square().mean(1) for k, y in predictions.items()}


def _accuracies(model: EpisodeModel, untrained: EpisodeModel, batch: Batch) -> dict[str, Tensor]:
    examples, targets, queries, answers = batch
    one_hot = F.one_hot(targets).to(examples)
    found = {"model": accuracy(model, batch), "untrained": accuracy(untrained, batch)}
    for name, forms in plain_scores(examples, one_hot, queries).items():
        scores = torch.stack(forms).masked_fill(one_hot.sum(1, keepdim=True) == 0, -torch.inf)
        found[name] = (scores.argmax(3) == answers).float().mean(2).T
    if isinstance(model, FewShotClassifier) and model.labels:
        found["global"] = (model.global_logits(queries).argmax(2) == answers).float().mean(1)
    return found


def accuracy(model: EpisodeModel, batch: Batch) -> Tensor:
    """(episodes,): the share of each one's queries that the model gets right."""
    logits = model.predict(*batch[:3])
    if not getattr(model, "labels", None):
        logits = logits[..., : int(batch.targets.max()) + 1]
    return (logits.argmax(2) == batch.answers).float().mean(1)


@torch.no_grad()
def score_episodes(
    model: EpisodeModel, vectors: Tensor, counts: Indices, episodes: int, ways: int, shots: int
) -> NDArray[np.float32]:
    """`accuracy` on random episodes of classes, which are the same at each call."""
    pool = Pool(vectors, counts)
    drawn = pool.draw(np.random.default_rng(0), max(1, episodes), shots, 1, ways)
    scores = [accuracy(model, batch) for batch in pool.batches(drawn, vectors.device)]
    return torch.cat(scores).cpu().numpy()


def with_interval(scores: NDArray[Any]) -> dict[str, float]:
    """The mean, and the half-width of its 95% interval, which one score leaves at 1."""
    error = scores.std(ddof=1, dtype=np.float64) / len(scores) ** 0.5 if len(scores) > 1 else 1
    return {
        "accuracy": float(scores.mean(dtype=np.float64)),
        "interval": min(1, float(1.96 * error)),
    }
