"""Train on Omniglot and score the test classes, beside nearest prototypes on the same vectors."""

from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
import torch.nn.functional as F
import tyro

from spirula import load
from spirula.tasks import FitFewShot, fit_fewshot
from spirula.tasks.few_shot.episodes import draw_episodes
from spirula.tasks.few_shot.reading import embed_all, read_for
from spirula.tasks.few_shot.scores import score_episodes, with_interval

EPISODES = 10_000


def score_prototypes(
    vectors: torch.Tensor, counts: np.ndarray, ways: int, shots: int
) -> np.ndarray:
    """The class whose mean has the highest cosine, on the episodes that `score_episodes` draws."""
    drawn = draw_episodes(np.random.default_rng(0), counts, EPISODES, ways, shots, 1)
    scores = []
    for support, labels, queries, answers in zip(
        *(torch.from_numpy(x).split(500) for x in drawn), strict=True
    ):
        prototypes = F.normalize(F.one_hot(labels).float().mT @ vectors[support], dim=2)
        scores.append(((vectors[queries] @ prototypes.mT).argmax(2) == answers).float().mean(1))
    return torch.cat(scores).numpy()


def fitted(data: Path, out: Path, **options: Any) -> Path:
    """Train into `out`, or go on with the run that is there. A finished one returns at once."""
    lists = {"split": data / "vinyals" / "train.txt", "validation": data / "vinyals" / "val.txt"}
    fit_fewshot(FitFewShot(data, out=out, resume=out.exists(), **lists, **options))
    return out


def score(folder: Path, data: Path, split: str) -> None:
    model = load(folder)
    classes = read_for(model, data, data / "vinyals" / f"{split}.txt", 6)
    vectors, ways = embed_all(model, classes.examples), model.ways
    for shots in (1, 5):
        scores = {
            "SNAIL": score_episodes(model, vectors, classes.counts, EPISODES, ways, shots),
            "prototypes": score_prototypes(vectors, classes.counts, ways, shots),
        }
        for name, values in scores.items():
            figure = "{accuracy:.2%} +- {interval:.2%}".format(**with_interval(values))
            print(f"{ways}-way {shots}-shot, {name}: {figure}", flush=True)


def main(
    data: Path,
    /,
    out: Path,
    ways: int = 20,
    temporal: Literal["tc", "rtf"] = "tc",
    embedding_minutes: float = 36,
    snail_minutes: float = 1.5,
    split: Literal["val", "test"] = "test",
) -> None:
    """Args:
    data: a folder with Omniglot's two zips, and the lists vinyals/{train,val,test}.txt.
    out: a folder for the models. Runs that share it share one embedding.
    """
    shared = fitted(data, out / "embedding", ways=20, embedding_share=1, minutes=embedding_minutes)
    options = {"embedding": str(shared), "embedding_share": 0, "minutes": snail_minutes}
    score(
        fitted(data, out / f"{temporal}{ways}", ways=ways, temporal=temporal, **options),
        data,
        split,
    )


if __name__ == "__main__":
    tyro.cli(main)
