"""Fit a classifier to a public data set, and score its official test part."""

import gzip
import json
import time
from pathlib import Path
from typing import Literal

import numpy as np
import torch
import torch.nn.functional as F
import tyro

from spirula.tasks import FitClassify, evaluate_classifier, fit_classifier

Name = Literal["ACSF1", "OSULeaf", "JapaneseVowels", "fsdd", "mnist"]

# The UCR sets take the command's defaults.
SETTINGS = {
    "fsdd": {"steps": 6000},
    "mnist": {
        **{"steps": 15_000, "batch_size": 32, "width": 48, "state_size": 64, "num_a": 4},
        **{"frame": 1, "init": "xavier", "crop": 0.0, "learning_rate": 0.005},
    },
}
COPIES, HELD_OUT = 8, 5000


def read_idx(path: Path, header: int) -> np.ndarray:
    return np.frombuffer(gzip.decompress(path.read_bytes()), np.uint8, offset=header)


def warped(images: np.ndarray) -> np.ndarray:
    """Each image turned, sheared and scaled a little."""
    x = torch.tensor(images).view(-1, 1, 28, 28).float()
    maps = torch.eye(2, 3) + torch.randn(len(x), 2, 3) * torch.tensor([0.08, 0.08, 0.04])
    grid = F.affine_grid(maps, list(x.shape), align_corners=False)
    return F.grid_sample(x, grid, align_corners=False).round().byte().flatten(1).numpy()


def mnist_as_sequences(source: Path, target: Path) -> None:
    """784 pixels, one a step. The training images come in several warped copies."""
    parts = {}
    for name in ("train", "t10k"):
        images = read_idx(source / f"{name}-images-idx3-ubyte.gz", 16).reshape(-1, 784)
        parts[name] = images, read_idx(source / f"{name}-labels-idx1-ubyte.gz", 8)
    target.mkdir(parents=True, exist_ok=True)
    (x, y), (test_x, test_y) = parts.values()
    np.savez(target / "test.npz", x=test_x, y=test_y)
    np.savez(target / "validation.npz", x=x[-HELD_OUT:], y=y[-HELD_OUT:])
    torch.manual_seed(0)
    x, y = x[:-HELD_OUT], y[:-HELD_OUT]
    copies = [x, *(warped(x) for _ in range(COPIES - 1))]
    np.savez(target / "train.npz", x=np.concatenate(copies), y=np.tile(y, COPIES))


def main(
    name: Name, data: Path, /, out: Path, seeds: int = 1, resume: bool = False, device: str = "auto"
) -> None:
    """Args:
    data: a folder with the sub-folders ucr, fsdd (train.zip, test.zip) and mnist (IDX files).
    """
    validation = None
    if name == "mnist":
        mnist_as_sequences(data / "mnist", out)
        train, validation, test = (out / f"{part}.npz" for part in ("train", "validation", "test"))
    elif name == "fsdd":
        train, test = (data / "fsdd" / f"{part}.zip" for part in ("train", "test"))
    else:
        train, test = (data / "ucr" / f"{name}_{part}.ts" for part in ("TRAIN", "TEST"))
    accuracies, start = [], time.monotonic()
    for seed in range(seeds):
        given = {"out": out / f"seed-{seed}", "seed": seed, "resume": resume, "device": device}
        options = FitClassify(train, validation=validation, **given, **SETTINGS.get(name, {}))
        accuracies.append(evaluate_classifier(fit_classifier(options), test)["accuracy"])
    seconds = round((time.monotonic() - start) / seeds)
    print(json.dumps({"accuracy": np.mean(accuracies), "each": accuracies, "seconds": seconds}))


if __name__ == "__main__":
    tyro.cli(main)
