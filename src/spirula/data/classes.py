"""Labelled examples and unlabelled queries: images in folders and zips, or vectors in an .npz."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sized
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from spirula.data.images import SUFFIXES, check_shape, is_grey, prepare_image, to_image
from spirula.data.in_memory import InMemory, Source, to_numbers
from spirula.data.npz import open_npz
from spirula.data.sequences import AUDIO, TABLES
from spirula.data.sequences.in_memory import unpack
from spirula.data.text_files import read_lines
from spirula.data.tree import File, Parts, name_folders, open_tree, split_path
from spirula.errors import SpirulaError, check_count

MAX_BYTES = 2**32  # of the examples in memory
TURNS = {"rot000": 0, "rot090": 1, "rot180": 2, "rot270": 3}


@dataclass(frozen=True)
class Classes:
    """Examples grouped by class, in the order of the sorted `names`."""

    names: list[str]
    examples: NDArray[Any]  # uint8 (examples, channels, size, size) or float32 (examples, features)
    counts: NDArray[np.int64]  # (classes,)


@dataclass(frozen=True)
class _Choice:
    name: str
    source: str  # the class as it is stored
    turns: int = 0  # quarter turns, counter-clockwise


def read_classes(
    path: Source,
    *,
    size: int,
    channels: int | None = None,
    split: Path | None = None,
    turns: bool = True,
    fewest: int = 1,
) -> Classes:
    """Read examples that are grouped by class.

    Args:
        path: A folder or zip with a folder of images for each class, or an .npz of `x` and `y`.
            In memory, it is a pair of vectors or images and their labels.
        size: The side of the square to which each image is resized.
        channels: 1 or 3. By default it is 1 if every image is stored as grey, and otherwise 3.
        split: A text file that lists the classes to read. The default is all of them.
        turns: Whether to apply the rotations that `split` names.
        fewest: The number of examples that every class must have.

    Returns:
        An object with the sorted class `names`, the `counts` of their examples, and the `examples`:
        uint8 of shape (examples, channels, size, size), or float32 of shape (examples, features).
    """
    if isinstance(path, InMemory):
        labels = unpack(path, labelled=True).labels
        if labels is None or None in labels:
            raise SpirulaError(f"Every example of {path} needs a label. Pass the pair (x, labels).")
        return group_classes(
            path, _in_memory(path, size, channels), map(str, labels), split, fewest
        )
    if holds_vectors(path):
        return _read_vector_classes(path, split, turns, fewest)
    check_shape(size, 1 if channels is None else channels)
    with _open_images(path) as files:
        groups: dict[str, list[File]] = defaultdict(list)
        for parts, file in files.items():
            groups["/".join(parts[:-1])].append(file)
        chosen = _choose(path, groups, name_folders(path, groups), split, turns, fewest)
        counts = np.array([len(groups[choice.source]) for choice in chosen], dtype=np.int64)
        if channels is None:
            sources = dict.fromkeys(choice.source for choice in chosen)
            channels = 1 if all(is_grey(file) for key in sources for file in groups[key]) else 3
        total = int(counts.sum())
        _check_memory(path, total * channels * size**2, "use a smaller size or fewer classes")
        examples = np.empty((total, channels, size, size), dtype=np.uint8)
        upright: dict[str, NDArray[np.uint8]] = {}  # views, so that a class is decoded only once
        for choice, part in zip(chosen, np.split(examples, counts.cumsum()[:-1]), strict=True):
            view = np.rot90(part, -choice.turns, axes=(2, 3))
            if choice.source in upright:
                view[:] = upright[choice.source]
                continue
            for index, file in enumerate(groups[choice.source]):
                view[index] = prepare_image(file, size=size, channels=channels)
            upright[choice.source] = view
    return Classes([choice.name for choice in chosen], examples, counts)


def read_queries(
    path: Source, *, size: int, channels: int, batch: int = 256
) -> Iterator[tuple[list[str], NDArray[Any]]]:
    """Read unlabelled examples in batches. A bad file raises when reading reaches it.

    Args:
        path: An image, a folder or zip of images, or an .npz with an array `x`.
        size: The side of the square to which each image is resized.
        channels: 1 for grey, or 3 for colour.
        batch: The largest number of examples in a batch.

    Yields:
        The names of a batch, and its examples in the shape that `read_classes` gives.
    """
    check_count("batch", batch)
    if isinstance(path, InMemory) or holds_vectors(path):
        vectors = (
            _read_vectors(path) if isinstance(path, Path) else _in_memory(path, size, channels)
        )
        for start in range(0, len(vectors), batch):
            rows = vectors[start : start + batch]
            yield [str(start + row) for row in range(len(rows))], rows
        return
    with _open_images(path) as files:
        places = list(files)
        for start in range(0, len(places), batch):
            group = places[start : start + batch]
            images = [prepare_image(files[parts], size=size, channels=channels) for parts in group]
            yield ["/".join(parts) for parts in group], np.stack(images)


def _in_memory(source: InMemory, size: int, channels: int | None) -> NDArray[Any]:
    """The vectors or images, shaped as in `Classes`."""
    x = unpack(source, labelled=True).x
    if holds_vectors(source):
        return _checked_vectors(to_numbers(x, source), source)
    images = [to_image(one, f"example {n} of {source}") for n, one in enumerate(x)]
    if not images:
        raise SpirulaError(f"There are no examples in {source}.")
    channels = channels or (1 if all(image.mode in ("1", "L") for image in images) else 3)
    _check_memory(source, len(images) * channels * size**2, "use a smaller size or fewer classes")
    return np.stack([prepare_image(image, size=size, channels=channels) for image in images])


def _axes_in_memory(source: InMemory) -> int:
    """An example's axes: 1 for a vector, 2 for a sequence and 3 for an image."""
    x, _, lengths, rate, _ = unpack(source, labelled=True)
    if len(x) and isinstance(x[0], Image.Image):
        return 3
    shapes = {np.shape(one) for one in (x if isinstance(x, list) else x[:1])}
    axes = max(map(len, shapes), default=1)
    return max(axes, 2) if rate or lengths is not None or len(shapes) > 1 else axes


@contextmanager
def _open_images(path: Path) -> Iterator[dict[Parts, File]]:
    with open_tree(path, SUFFIXES) as files:
        if not files:
            raise SpirulaError(f"{path} holds no images, such as PNG or JPEG files.")
        yield files


def _choose(
    path: Source,
    groups: Mapping[str, Sized],
    names: Mapping[str, str],
    split: Path | None,
    turns: bool,
    fewest: int,
) -> list[_Choice]:
    check_count("fewest", fewest)
    if split is None:
        chosen = [_Choice(name, source) for source, name in names.items()]
    else:
        chosen = _read_split(split, path, names, turns)
    chosen.sort(key=lambda choice: choice.name)
    for choice in chosen:
        if (count := len(groups[choice.source])) < fewest:
            raise SpirulaError(
                f"Class {names[choice.source]!r} in {path} has {count} "
                f"example{'s' * (count != 1)}, but needs at least {fewest}."
            )
    return chosen


def _read_split(split: Path, path: Source, names: Mapping[str, str], turns: bool) -> list[_Choice]:
    endings: dict[Parts, list[str]] = defaultdict(list)
    for source in names:
        parts = split_path(source)
        for start in range(len(parts)):
            endings[parts[start:]].append(source)
    chosen: dict[tuple[str, int], _Choice] = {}  # a class that is listed twice counts once
    for number, line in enumerate(map(str.strip, read_lines(split)), 1):
        if not line:
            continue
        parts = split_path(line)
        rotation = parts[-1] if len(parts) > 1 and parts[-1] in TURNS else None
        matches = endings[parts[:-1] if rotation else parts]
        where = f"{line[:200]!r} on line {number} of {split}"
        if not matches:
            raise SpirulaError(f"{where} matches no class in {path}.")
        if len(matches) > 1:
            raise SpirulaError(
                f"{where} matches {len(matches)} classes, such as {matches[0]!r} and "
                f"{matches[1]!r}; give more of its path."
            )
        choice = _Choice(names[matches[0]], matches[0])
        if rotation and turns:
            choice = _Choice(f"{choice.name}/{rotation}", choice.source, TURNS[rotation])
        chosen.setdefault((choice.source, choice.turns), choice)
    if not chosen:
        raise SpirulaError(f"{split} lists no classes.")
    return list(chosen.values())


def holds_sequences(path: Source) -> bool:
    """Whether the examples are sounds or time series, and not images or vectors."""
    if isinstance(path, InMemory):
        return _axes_in_memory(path) == 2
    if holds_vectors(path):
        with open_npz(path) as arrays:
            return len(arrays.layout("x")[0]) == 3 or "lengths" in arrays.names
    if path.is_file() and path.suffix.lower() in (".ts", *TABLES):
        return True
    with open_tree(path, SUFFIXES) as images:
        if images:
            return False
    with open_tree(path, AUDIO) as sounds:
        return bool(sounds)


def holds_vectors(path: Source) -> bool:
    """Whether the examples may be vectors: an .npz file, or rows of numbers in memory."""
    if isinstance(path, InMemory):
        return _axes_in_memory(path) < 2
    return path.suffix.lower() == ".npz" and path.is_file()


def _read_vector_classes(path: Path, split: Path | None, turns: bool, fewest: int) -> Classes:
    vectors, labels = _read_vectors(path), _read_array(path, "y")
    if labels.shape != (len(vectors),) or labels.dtype.kind not in "biuSU":
        raise SpirulaError(
            f"'y' in {path} must be integers or strings of shape ({len(vectors)},), "
            f"not {labels.dtype} of shape {labels.shape}."
        )
    texts = (
        label.decode(errors="backslashreplace") if isinstance(label, bytes) else str(label)
        for label in labels.tolist()
    )
    return group_classes(path, vectors, texts, split, fewest, turns)


def group_classes(
    path: Source, examples: NDArray[Any], labels: Iterable[str], split: Path | None, fewest: int,
    turns: bool = False,
) -> Classes:  # fmt: skip
    """Sort the examples that were read from `path` by their labels. See `read_classes`."""
    groups: dict[str, list[int]] = defaultdict(list)
    for row, label in enumerate(labels):
        groups[label].append(row)
    chosen = _choose(path, groups, {name: name for name in groups}, split, turns, fewest)
    if turned := [choice.name for choice in chosen if choice.turns]:
        raise SpirulaError(f"{split} lists {turned[0]!r}, but the vectors in {path} cannot turn.")
    rows = [groups[choice.source] for choice in chosen]
    counts = np.array([len(group) for group in rows], dtype=np.int64)
    return Classes([choice.name for choice in chosen], examples[np.concatenate(rows)], counts)


def _read_vectors(path: Path) -> NDArray[np.float32]:
    return _checked_vectors(_read_array(path, "x"), path)


def _checked_vectors(stored: NDArray[Any], path: Source) -> NDArray[np.float32]:
    if stored.ndim != 2 or stored.size == 0 or stored.dtype.kind not in "biuf":
        raise SpirulaError(
            f"'x' in {path} must be real numbers of shape (examples, features), "
            f"not {stored.dtype} of shape {stored.shape}."
        )
    _check_memory(path, 4 * stored.size, "save fewer examples")
    with np.errstate(over="ignore"):
        vectors = stored.astype(np.float32, copy=False)
    if len(faults := np.flatnonzero(~np.isfinite(vectors).all(axis=1))):
        raise SpirulaError(f"Row {faults[0]} of 'x' in {path} is not finite in float32.")
    return vectors


def _read_array(path: Path, name: str) -> NDArray[Any]:
    with open_npz(path) as arrays:
        shape, dtype = arrays.layout(name)
        _check_memory(path, math.prod(shape) * dtype.itemsize, "save fewer examples")
        return arrays.whole(name)


def _check_memory(path: Source, size: int, advice: str) -> None:
    if size > MAX_BYTES:
        raise SpirulaError(
            f"The examples in {path} would take {size / 2**30:,.1f} GiB of memory, "
            f"over the limit of {MAX_BYTES / 2**30:g} GiB; {advice}."
        )
