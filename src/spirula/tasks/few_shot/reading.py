"""Examples in classes: those for a fit, and those for a model that is already fitted."""

import dataclasses
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from spirula.data.classes import Classes, read_classes
from spirula.errors import SpirulaError
from spirula.models.few_shot import EpisodeModel
from spirula.models.folder import Location
from spirula.tasks.few_shot.options import FitFewShot

_VALUES = 1 << 18  # through the embedding at a time


def split_classes(options: FitFewShot, shape: tuple[int, ...] | None) -> tuple[Classes, Classes]:
    """Classes for training and, unless they are given, an eighth of them for validation."""
    data, fewest = Path(options.data), options.shots + 1
    size, channels = (shape[-1], shape[0]) if shape else (int(options.image_size or 0), None)
    split = options.split and Path(options.split)
    training = read_classes(
        data, size=size, channels=channels, split=split, turns=False, fewest=fewest
    )
    needed = options.ways + 2 * (options.validation is None)
    if len(training.names) < needed:
        raise SpirulaError(
            f"{data} has {len(training.names)} classes, and {options.ways} ways need {needed}"
            f"{', two of them for validation' if options.validation is None else ''}."
        )
    if options.validation is None:
        count = min(max(2, len(training.names) // 8), len(training.names) - options.ways)
        held = np.random.default_rng(0).permutation(len(training.names)) < count
        return _subset(training, ~held), _subset(training, held)

    other = Path(options.validation)
    source, split = (data, other) if other.suffix.lower() == ".txt" else (other, None)
    channels = training.examples.shape[1]
    held_out = read_classes(
        source, size=size, channels=channels, split=split, turns=False, fewest=fewest
    )
    if held_out.examples.shape[1:] != training.examples.shape[1:]:
        raise SpirulaError(f"The examples in {other} are not of the kind and size in {data}.")
    if len(held_out.names) < 2:
        raise SpirulaError(f"{other} gives one class, and validation needs at least two.")
    if split and (both := set(training.names) & set(held_out.names)):
        raise SpirulaError(f"{min(both)!r} is a class for both training and validation.")
    return training, held_out


def _subset(classes: Classes, chosen: np.ndarray) -> Classes:
    names = [name for name, is_chosen in zip(classes.names, chosen, strict=True) if is_chosen]
    examples = classes.examples[chosen.repeat(classes.counts)]
    return dataclasses.replace(
        classes, names=names, examples=examples, counts=classes.counts[chosen]
    )


def read_for(model: EpisodeModel, data: Location, split: Location | None, fewest: int) -> Classes:
    check_kind(model, Path(data))
    shape, listed = model.example_shape, None if split is None else Path(split)
    return read_classes(Path(data), size=shape[-1], channels=shape[0], split=listed, fewest=fewest)


def check_kind(model: EpisodeModel, data: Path) -> None:
    takes_vectors = len(model.example_shape) == 1
    if takes_vectors != (data.suffix.lower() == ".npz"):
        wanted = "an .npz file of vectors" if takes_vectors else "images"
        raise SpirulaError(f"This model takes {wanted}, and {data} is not that.")


@torch.no_grad()
def embed_all(model: EpisodeModel, examples: NDArray[Any]) -> Tensor:
    batches = torch.from_numpy(examples).split(1 + _VALUES // examples[0].size)
    return torch.cat([model.embed(batch) for batch in batches])
