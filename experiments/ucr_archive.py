"""Fit the default classifier to many UCR sets, and score their official test parts."""

import csv
import io
import json
import time
import zipfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import tyro

from spirula.tasks import fit_classifier, predict

Labelled = tuple[np.ndarray, np.ndarray]


def read_sets(archive: Path, part: str) -> Iterator[tuple[str, Labelled, Labelled]]:
    """The name, training data and test data of each PART/NAME_TRAIN.tsv in a zip file."""
    with zipfile.ZipFile(archive) as files:

        def read(name: str) -> Labelled:
            table = np.loadtxt(io.BytesIO(files.read(name)), dtype=np.float32)
            return table[:, 1:], table[:, 0].astype(int)

        for name in sorted(files.namelist()):
            if name.startswith(f"{part}/") and name.endswith("_TRAIN.tsv"):
                stem = name.removesuffix("_TRAIN.tsv")
                yield Path(stem).name, read(name), read(f"{stem}_TEST.tsv")


def calibration_error(confidences: np.ndarray, are_right: np.ndarray) -> float:
    """How far the top probability is from the accuracy, on average over ten bins."""
    gaps = np.bincount((confidences * 10).astype(int).clip(0, 9), confidences - are_right)
    return float(np.abs(gaps).sum() / len(confidences))


def main(
    archive: Path,
    part: str,
    /,
    causal: bool = False,
    seeds: int = 1,
    published: Path | None = None,
) -> None:
    """Args:
    archive: A zip file with PART/NAME_TRAIN.tsv and PART/NAME_TEST.tsv for each set.
    part: The folder in it whose sets to score.
    published: A CSV file of other classifiers' accuracies, with the columns name, train, test,
        length and classes, and then one for each classifier.
    """
    others = {}
    for row in csv.DictReader(published.read_text().splitlines()) if published else ():
        names = list(row)[list(row).index("classes") + 1 :]
        others[row["name"]] = {name: float(row[name]) for name in names}
    rows, each, confidences, are_right = [], [], [], []
    for name, train, (x, y) in read_sets(archive, part):
        runs = []
        for seed in range(seeds):
            start = time.perf_counter()
            model = fit_classifier(*train, causal=causal, seed=seed, quiet=True)
            seconds = time.perf_counter() - start
            chances = predict(model, x, probabilities=True)
            truth = np.array([model.labels.index(str(label)) for label in y])
            confidences.append(chances.max(1))
            are_right.append(chances.argmax(1) == truth)
            loss = -np.log(chances[np.arange(len(y)), truth]).mean()
            runs.append([are_right[-1].mean(), loss, seconds])
        each.append([run[0] for run in runs])
        figures = dict(zip(("accuracy", "loss", "seconds"), np.mean(runs, 0), strict=True))
        rows.append(figures | others.get(name, {}))
        print(json.dumps({"name": name, **{k: round(v, 4) for k, v in rows[-1].items()}}))
    means = {key: round(np.mean([row[key] for row in rows]), 4) for key in rows[0]}
    error = calibration_error(np.concatenate(confidences), np.concatenate(are_right))
    by_seed = np.mean(each, 0).round(4).tolist()
    print(json.dumps({"name": "mean", **means, "by seed": by_seed, "calibration error": error}))


if __name__ == "__main__":
    tyro.cli(main)
