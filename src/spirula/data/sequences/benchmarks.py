"""The Long Range Arena's data sets and Speech Commands, as their makers publish them."""

import re
import zlib
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from spirula.data.audio import read_recording
from spirula.data.images import prepare_image
from spirula.data.sequences import listops
from spirula.data.sequences.example import Example, clean_label
from spirula.data.text_files import read_lines
from spirula.errors import SpirulaError

Split = Literal["train", "validation", "test"]

_CIFAR_RECORD, _LUMA = 1 + 3 * 1024, np.array([0.299, 0.587, 0.114], np.float32)


def read_benchmark(name: str, folder: Path, split: Split) -> Iterator[Example]:
    example = None
    for example in _READERS[name](folder, split):
        yield example
    if example is None:
        raise SpirulaError(f"{folder} has no examples in the {split} part of {name}.")


def _find(folder: Path, pattern: str) -> Path:
    """Find a file in the folder, or up to two levels below it."""
    for prefix in ("", "*/", "*/*/"):
        if found := sorted(folder.glob(prefix + pattern)):
            if len(found) > 1:
                raise SpirulaError(
                    f"{folder} has both {found[0]} and {found[1]}; name the folder of one of them."
                )
            return found[0]
    raise SpirulaError(f"{folder} has no {pattern}. Name the folder that the data unpacks to.")


def _fields(path: Path, count: int, separator: str | None) -> Iterator[tuple[str, list[str]]]:
    for number, line in enumerate(read_lines(path), 1):
        where, fields = f"Line {number} of {path}", line.rstrip("\n").split(separator)
        if line.strip() and len(fields) < count:
            raise SpirulaError(f"{where} has {len(fields)} fields, not {count}.")
        if line.strip():
            yield where, fields


def _bytes(text: bytes, longest: int, where: str) -> NDArray[np.uint8]:
    if not text:
        raise SpirulaError(f"{where} is empty.")
    return np.frombuffer(text[:longest], np.uint8)


def _tenth(name: str) -> int:
    """A fixed pseudo-random digit, for sets that come without a split."""
    return zlib.crc32(name.encode()) % 10


def _listops(folder: Path, split: Split) -> Iterator[Example]:
    rows = _fields(_find(folder, listops.FILES[split]), 2, "\t")
    for index, (where, (source, target, *_)) in enumerate(rows, -1):
        if source != "Source":
            words = re.sub(r"[()]", " ", source).split()
            if unknown := set(words) - listops.IDS.keys():
                raise SpirulaError(f"{where} has {min(unknown)!r}, which is not ListOps.")
            ids = _bytes(bytes(listops.IDS[word] for word in words), 2048, where)
            yield Example(str(index), where, (ids,), clean_label(target))


def _reviews(folder: Path, split: Split) -> Iterator[Example]:
    part = _find(folder, "test/pos" if split == "test" else "train/pos").parent
    for label in ("neg", "pos"):
        for path in sorted((part / label).glob("*.txt")):
            name = f"{label}/{path.name}"
            if split == "test" or (_tenth(name) == 0) == (split == "validation"):
                yield Example(name, str(path), (_bytes(path.read_bytes(), 4096, str(path)),), label)


def _retrieval(folder: Path, split: Split) -> Iterator[Example]:
    path = _find(folder, f"new_aan_pairs.{split.replace('validation', 'eval')}.tsv")
    for where, (label, first, second, *texts) in _fields(path, 5, "\t"):
        parts = tuple(_bytes(text.encode(), 4000, where) for text in texts[:2])
        yield Example(f"{first} {second}", where, parts, clean_label(label))


def _cifar(folder: Path, split: Split) -> Iterator[Example]:
    names = ["test_batch"] if split == "test" else [f"data_batch_{n}" for n in range(1, 6)]
    for path in (_find(folder, f"{name}.bin") for name in names):
        if path.stat().st_size % _CIFAR_RECORD:
            raise SpirulaError(f"{path} is damaged: it is not whole records of CIFAR-10.")
        for index, record in enumerate(np.fromfile(path, np.uint8).reshape(-1, _CIFAR_RECORD)):
            if split == "test" or (index % 10 == 0) == (split == "validation"):
                grey, where = _LUMA @ record[1:].reshape(3, -1), f"Image {index} of {path}"
                yield Example(f"{path.stem} {index}", where, (grey[:, None],), str(record[0]))


def _paths(size: int, folder: Path, split: Split) -> Iterator[Example]:
    """The metadata files end in .npy, but are text."""
    named = folder.resolve().name == f"pathfinder{size}"
    root = _find(folder, f"{'' if named else f'pathfinder{size}/'}curv_contour_length_14")
    for listing in sorted((root / "metadata").glob("*.npy")):
        for _, (place, file, _, label, *_) in _fields(listing, 4, None):
            name = f"{place}/{file}"
            if {0: "test", 1: "validation"}.get(_tenth(name), "train") == split:
                pixels = prepare_image(root / name, size=size, channels=1).reshape(-1, 1)
                yield Example(name, str(root / name), (pixels,), label)


def _speech(folder: Path, split: Split) -> Iterator[Example]:
    root, splits = _find(folder, "testing_list.txt").parent, dict[str, str]()
    for name, part in (("validation_list.txt", "validation"), ("testing_list.txt", "test")):
        splits |= {fields[0]: part for _, fields in _fields(root / name, 1, None)}
    for path in sorted(root.glob("[!_.]*/*.wav")):
        if splits.get(name := f"{path.parent.name}/{path.name}", "train") == split:
            samples, rate = read_recording(path)
            yield Example(name, str(path), (samples,), path.parent.name, rate)


_READERS: dict[str, Callable[[Path, Split], Iterator[Example]]] = {
    "listops": _listops,
    "text": _reviews,
    "retrieval": _retrieval,
    "image": _cifar,
    "pathfinder": partial(_paths, 32),
    "path-x": partial(_paths, 128),
    "speech-commands": _speech,
}
