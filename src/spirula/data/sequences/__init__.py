"""Labelled sequences from any format, one at a time, so that memory need not grow."""

import itertools
import math
from collections import defaultdict
from collections.abc import Generator, Iterator
from pathlib import Path

import numpy as np

from spirula.data.in_memory import InMemory, Source, as_source
from spirula.data.memory import check_memory
from spirula.data.npz import Npz, open_npz
from spirula.data.report import counted, report
from spirula.data.sequences.example import (
    Alike,
    Example,
    clean_label,
    is_channels_first,
    without_padding,
)
from spirula.data.sequences.in_memory import read_in_memory
from spirula.data.sequences.rows import read_rows
from spirula.data.sequences.ts import read_ts
from spirula.data.tables import SUFFIXES as TABLES
from spirula.data.tree import File, name_folders, open_tree
from spirula.errors import SpirulaError

__all__ = ["AUDIO", "TABLES", "Example", "hold", "read_examples"]

AUDIO = (".wav", ".flac", ".ogg", ".mp3", ".aiff", ".aif")
_SPLIT_IT = "train on a part of it"


def read_examples(
    data: object,
    *,
    labelled: bool = True,
    held: bool = False,
    channels_first: bool | None = None,
    channels: int | None = None,
) -> Iterator[Example]:
    """Yield the sequences in a file, a folder or memory, and then report what was read.

    Args:
        data: A `.ts` or `.npz` file, a table, or audio in a folder or zip. In memory, it is `x` or
            `(x, labels)`, where `x` is an array, a list of sequences, a data frame or `Audio`.
        labelled: Whether each must have a label.
        held: Whether the caller keeps them all, so that too many are refused before reading.
        channels_first: Whether a 3-D array is (examples, channels, time). If this is not given,
            one with more channels than steps is refused, unless `channels` settles it.
        channels: How many channels the caller expects.
    """
    path = as_source(data)
    groups = _read_groups(path, labelled, held, channels_first, channels)
    return itertools.chain.from_iterable(_checked(path, groups, labelled))


def _read_groups(
    path: Source, labelled: bool, held: bool, channels_first: bool | None, channels: int | None
) -> Generator[Alike, None, str]:
    """Yield the sequences, and return a note on how they were read."""
    if isinstance(path, InMemory):
        return (yield from read_in_memory(path, labelled, channels_first, channels))
    suffix = "" if path.is_dir() else path.suffix.lower()
    if suffix == ".ts" or suffix in TABLES:
        if held and path.is_file():
            check_memory(path, path.stat().st_size, _SPLIT_IT)
        return (yield from read_ts(path) if suffix == ".ts" else read_rows(path))
    if suffix == ".npz":
        examples = _read_npz(path, labelled, held, channels_first, channels)
    elif suffix in ("", ".zip", *AUDIO):
        examples = _read_recordings(path, labelled)
    else:
        raise SpirulaError(
            f"{path} is not a .ts or .npz file, a table, or a folder or zip of audio."
        )
    yield from ([example] for example in examples)
    return ""


def _checked(path: Source, groups: Generator[Alike, None, str], labelled: bool) -> Iterator[Alike]:
    count, shapes, note = 0, set(), ""

    def noting() -> Iterator[Alike]:
        nonlocal note
        note = yield from groups

    for group in noting():
        if labelled and group[0].label is None:
            advice = " In a header, name its column 'label'." * isinstance(path, Path)
            raise SpirulaError(f"{group[0].where} has no label.{advice}")
        count += len(group)
        shapes.add(group[0].parts[0].shape)
        yield group
    if not count:
        raise SpirulaError(f"{path} is empty: it holds no sequences.")
    (shortest, width), (longest, _) = min(shapes), max(shapes)
    steps = f"{shortest:,} to " * (shortest < longest) + counted(longest, "step")
    report((path, f"{counted(count, 'sequence')} of {steps} and {counted(width, 'channel')}{note}"))


def hold(examples: Iterator[Example]) -> list[Example]:
    """Collect all the examples, and refuse them if they do not fit in memory."""
    kept, size = [], 0
    for example in examples:
        kept.append(example)
        size, before = size + sum(part.nbytes for part in example.parts), size
        if size >> 26 != before >> 26:
            check_memory(f"The first {len(kept):,} examples", size, "train on fewer")
    return kept


def _read_npz(
    path: Path, labelled: bool, held: bool, channels_first: bool | None, channels: int | None
) -> Iterator[Example]:
    with open_npz(path) as arrays:
        shape, dtype = arrays.layout("x")
        if len(shape) not in (2, 3) or dtype.kind not in "biuf":
            raise SpirulaError(
                f"'x' in {path} must be real numbers of shape (examples, time) or (examples, time, "
                f"channels), not {dtype} of shape {shape}."
            )
        if channels_first is None and len(shape) == 3:
            channels_first = is_channels_first(f"'x' in {path}", shape, channels)
        if held:
            check_memory(f"'x' in {path}", math.prod(shape) * dtype.itemsize, _SPLIT_IT)
        labels = _column(arrays, "y", shape[0], "biufSU") if labelled else None
        lengths = _column(arrays, "lengths", shape[0], "iu") if "lengths" in arrays.names else None
        for index, row in enumerate(arrays.rows("x")):
            where, row = f"Row {index} of {path}", row.T if channels_first else row
            if lengths is not None and not 0 < lengths[index] <= len(row):
                raise SpirulaError(f"{where} has length {lengths[index]}, not 1 to {len(row)}.")
            values = row[: None if lengths is None else lengths[index]]
            values = without_padding(values[:, None] if values.ndim == 1 else values, where)
            is_missing = labels is None or labels[index] != labels[index]
            label = None if labels is None or is_missing else clean_label(labels[index]) or None
            yield Example(index, where, (values,), label)


def _column(arrays: Npz, name: str, count: int, kinds: str) -> np.ndarray:
    values = arrays.whole(name)
    if values.shape not in ((count,), (count, 1)) or values.dtype.kind not in kinds:
        raise SpirulaError(
            f"{name!r} in {arrays.path} must hold one plain value for each of {count} examples, "
            f"not {values.dtype} of shape {values.shape}."
        )
    return values.ravel()


def _read_recordings(path: Path, labelled: bool) -> Iterator[Example]:
    from spirula.data.audio import read_recording

    with open_tree(path, AUDIO) as files:
        groups: dict[str, list[File]] = defaultdict(list)
        for parts, file in files.items():
            groups["/".join(parts[:-1])].append(file)
        labels = name_folders(path, groups) if labelled and files else {}
        for parts, file in files.items():
            samples, rate = read_recording(file)
            label = labels.get("/".join(parts[:-1]))
            yield Example("/".join(parts), str(file), (samples,), label, rate)
