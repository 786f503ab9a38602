"""Train on Omniglot and score the test classes, beside the plain baselines on the same vectors."""

import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, Literal

import numpy as np
import tyro

from spirula.data.classes import Classes, read_classes
from spirula.tasks import fit_fewshot
from spirula.tasks.few_shot.matcher import MatcherTask
from spirula.tasks.few_shot.pools import Pool
from spirula.tasks.few_shot.reading import embed_all
from spirula.tasks.few_shot.scores import compare
from spirula.training.checkpoint import last_figures

START = time.monotonic()
MatcherTask.validations = 5  # each one embeds 3,440 images in eight poses


def say(text: str) -> None:
    seconds = time.monotonic() - START
    print(f"[{seconds:.0f} s, and {time.process_time():.0f} s of CPU] {text}", flush=True)


def read_split(data: Path, name: str, turns: bool) -> Classes:
    return read_classes(data, size=28, channels=1, split=data / f"vinyals/{name}.txt", turns=turns)


def as_pair(classes: Classes) -> tuple[Any, Any]:
    return classes.examples, np.repeat(classes.names, classes.counts)


def main(
    data: Path,
    /,
    out: Path,
    device: str = "cpu",
    temporal: tuple[Literal["tc", "rtf"], ...] = ("tc", "rtf"),
    embedding_minutes: tuple[float, ...] = (36,),
    snail_minutes: float = 1.5,
    split: Literal["val", "test"] = "test",
    episodes: int = 10_000,
) -> None:
    """Args:
    data: a folder with Omniglot's two zips, and the lists vinyals/{train,val,test}.txt.
    out: a folder for the models. If it has some, the run goes on from them.
    temporal: the blocks of each 20-way SNAIL to train. They share one embedding.
    embedding_minutes: one run for each number, which starts from the embedding of the one before.
    """
    # Images are decoded once for all the fits. A fit turns its own, and the scored ones are turned.
    with ProcessPoolExecutor(3) as workers:
        names, turns = ("train", "val", split), (False, False, True)
        training, held_out, test = workers.map(partial(read_split, data), names, turns)
    say(f"Decoded {len(training.names)}, {len(held_out.names)} and {len(test.names)} classes")

    def fit(name: str, **settings: Any) -> Any:
        settings |= {"out": out / name, "resume": (out / name).exists(), "device": device}
        model = fit_fewshot(as_pair(training), validation=as_pair(held_out), ways=20, **settings)
        say(f"Trained {name} on {device}: {last_figures(out / name)}")
        return model.to(device)

    embedding = None
    for seed, minutes in enumerate(embedding_minutes):
        name = f"embedding-{seed + 1}" if seed else "embedding"
        fit(name, embedding=embedding, embedding_share=1, minutes=minutes, seed=seed)
        embedding = str(out / name)
    fixed = {"embedding": embedding, "embedding_share": 0, "minutes": snail_minutes}
    pool = None  # the models share their vectors too
    for blocks in temporal:
        model = fit(blocks, temporal=blocks, **fixed)
        pool = pool or Pool(embed_all(model, test.examples), test.counts)
        for ways, shots in ((5, 1), (5, 5), (20, 1), (20, 5)):
            drawn = pool.draw(np.random.default_rng(0), episodes, shots, 1, ways)
            figures = compare(model, pool, drawn)
            own = "{accuracy:.3%} +- {interval:.3%}".format(**figures)
            others = (f"{name} {value:.3%}" for name, value in figures["baselines"].items())
            say(f"{blocks}, {ways}-way {shots}-shot: {own}; {', '.join(others)}")


if __name__ == "__main__":
    tyro.cli(main)
