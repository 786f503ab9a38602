"""Score a few-shot model on Omniglot's test classes, beside nearest prototypes on its vectors."""

from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
import tyro

from spirula import load
from spirula.tasks.episodes import draw_episodes
from spirula.tasks.few_shot import embed_all, read_for, score_episodes, with_interval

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


def main(data: Path, models: list[Path], /, split: str = "test") -> None:
    """Args:
    data: a folder with Omniglot's two zips, and the lists vinyals/{train,val,test}.txt.
    """
    classes = None
    for folder in models:
        model = load(folder)
        classes = classes or read_for(model, data, data / "vinyals" / f"{split}.txt", 6)
        vectors, ways = embed_all(model, classes.examples), model.ways
        for shots in (1, 5):
            scores = {
                f"SNAIL with {model.snail.temporal}": score_episodes(
                    model, vectors, classes.counts, EPISODES, ways, shots
                ),
                "prototypes": score_prototypes(vectors, classes.counts, ways, shots),
            }
            cells = (
                f"{name} {{accuracy:.2%}} +- {{interval:.2%}}".format(**with_interval(values))
                for name, values in scores.items()
            )
            print(f"{folder.name}, {ways}-way {shots}-shot: {', '.join(cells)}", flush=True)


if __name__ == "__main__":
    tyro.cli(main)
