"""Examples in classes: those for a fit, and those for a model that is already fitted."""

import dataclasses
import itertools
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from spirula.data.classes import Classes, group_classes, holds_vectors, read_classes, read_queries
from spirula.data.in_memory import Source, as_source
from spirula.data.sequences import Example, read_examples
from spirula.errors import SpirulaError
from spirula.layers.base import device_of
from spirula.models.few_shot import EpisodeModel
from spirula.models.folder import Location
from spirula.models.sequence_embedding import SequenceEmbedding
from spirula.tasks.few_shot.options import FitFewShot
from spirula.tasks.few_shot.pools import batch_values

# It takes a path, a list of the classes to read, and those read before, which they must be like.
Reader = Callable[[Source, Path | None, Classes | None], Classes]

_FEWEST, _QUERIES = 8, 256  # through the embedding at a time


def reader_of_images(options: FitFewShot, size: int, channels: int | None = None) -> Reader:
    """It reads vectors too."""

    def read(path: Source, split: Path | None, like: Classes | None) -> Classes:
        colours = channels if like is None else like.examples.shape[1]
        fewest = options.shots + 1
        return read_classes(
            path, size=size, channels=colours, split=split, turns=False, fewest=fewest
        )

    return read


def split_classes(options: FitFewShot, read: Reader) -> tuple[Classes, Classes]:
    """Classes for training and, unless they are given, an eighth of them for validation."""
    data = as_source(options.data)
    training = read(data, options.split and Path(options.split), None)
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

    source, split = (other := as_source(options.validation, "the validation data")), None
    if isinstance(other, Path) and other.suffix.lower() == ".txt":
        source, split = data, other
    held_out = read(source, split, training)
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


def group_sequences(
    embedding: SequenceEmbedding, path: Source, found: Iterable[Example], split: Path | None,
    fewest: int,
) -> Classes:  # fmt: skip
    labels, examples = zip(*((e.label, prepare(embedding, e)) for e in found), strict=True)
    return group_classes(path, np.stack(examples), labels, split, fewest)


def prepare(embedding: SequenceEmbedding, example: Example) -> NDArray[np.float32]:
    if embedding.sample_rate and not example.sample_rate:
        raise SpirulaError(f"This model takes sounds, and {example.where} is not one.")
    values = torch.from_numpy(np.array(example.parts[0], np.float64))
    return embedding.prepare(values, example.where, example.sample_rate).numpy()


def sequence_embedding_of(model: EpisodeModel) -> SequenceEmbedding | None:
    embedding = getattr(model, "embedding", None)
    return embedding if isinstance(embedding, SequenceEmbedding) else None


def read_for(
    model: EpisodeModel, data: Any, split: Location | None, fewest: int,
    channels_first: bool | None = None,
) -> Classes:  # fmt: skip
    path, shape = as_source(data), model.example_shape
    listed = None if split is None else Path(split)
    if embedding := sequence_embedding_of(model):
        found = read_examples(
            path, held=True, channels_first=channels_first, channels=embedding.channels
        )
        return group_sequences(embedding, path, found, listed, fewest)
    _check_kind(model, path)
    return read_classes(path, size=shape[-1], channels=shape[0], split=listed, fewest=fewest)


def queries_for(
    model: EpisodeModel, path: Source, channels_first: bool | None
) -> Iterator[tuple[list[str], NDArray[Any]]]:
    """Batches of names, and of examples in the model's shape."""
    if embedding := sequence_embedding_of(model):
        found = read_examples(
            path, labelled=False, channels_first=channels_first, channels=embedding.channels
        )
        while batch := list(itertools.islice(found, _QUERIES)):
            yield [str(e.name) for e in batch], np.stack([*map(partial(prepare, embedding), batch)])
    else:
        _check_kind(model, path)
        yield from read_queries(path, size=model.example_shape[-1], channels=model.example_shape[0])


def _check_kind(model: EpisodeModel, data: Source) -> None:
    takes_vectors = len(model.example_shape) == 1
    if isinstance(data, Path) and not data.exists():
        raise SpirulaError(f"{data} does not exist.")
    if takes_vectors != holds_vectors(data):
        wanted = "vectors, in memory or in an .npz file" if takes_vectors else "images"
        raise SpirulaError(f"This model takes {wanted}, and {data} is not that.")


def in_batches(examples: Tensor, device: torch.device) -> tuple[Tensor, ...]:
    """The parts in which to embed examples. A network makes each up to 64 times as large."""
    values = min(batch_values(device), 1 << 21)
    return torch.split(examples, max(_FEWEST, 1 + values // examples[0].numel()))


@torch.no_grad()
def embed_all(model: EpisodeModel, examples: NDArray[Any] | Tensor) -> Tensor:
    return torch.cat([*map(model.embed, in_batches(torch.as_tensor(examples), device_of(model)))])
