"""Read records: time series in tables, files of arrays and audio.

Each format's module is imported on use, so that nobody waits for another format's library.
"""

import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np

from spirula.data.selection import Block, Rows
from spirula.data.writers import write_blocks as write_blocks
from spirula.errors import SpirulaError, check_count
from spirula.files import system_errors

TABLES = (".csv", ".tsv", ".txt", ".xlsx")
ARRAYS = (".mat", ".npz")
AUDIO = (".wav", ".flac")
MAX_BYTES = 2**30  # of whatever is held in memory whole


def read_blocks(
    path: Path, columns: Sequence[str] | None, rows: slice = slice(None), block_rows: int = 16384
) -> Iterator[Block]:
    """Yield finite (time, channels) blocks, all but the last of exactly `block_rows` rows.

    `columns` is None for audio, which has no names. A fault is raised when reading reaches it.
    """
    check_count("block_rows", block_rows)
    _check_file(path)
    return _regroup(_read(path, columns, Rows.from_slice(rows)), block_rows)


def read_record(path: Path, columns: Sequence[str] | None, rows: slice = slice(None)) -> Block:
    """Return the chosen rows and columns as one (time, channels) array of at most 1 GiB."""
    _check_file(path)
    chosen = Rows.from_slice(rows)
    too_large = SpirulaError(
        f"{path} is too large to hold in memory (the limit is {MAX_BYTES / 2**30:g} GiB); "
        "choose a part with --rows A:B."
    )
    if _expected_bytes(path, columns, chosen) > MAX_BYTES:
        raise too_large
    blocks, size = [], 0
    for block in _read(path, columns, chosen):
        blocks.append(block)
        size += block.nbytes
        if size > MAX_BYTES:
            raise too_large
    return blocks[0] if len(blocks) == 1 else np.concatenate(blocks)


def is_audio(path: Path) -> bool:
    return path.suffix.lower() in AUDIO


def sample_rate(path: Path) -> int | None:
    """Return an audio file's samples per second, or None for any other file."""
    if not is_audio(path):
        return None
    _check_file(path)
    from spirula.data.audio import open_audio

    with open_audio(path) as audio:
        return int(audio.samplerate)


def parse_rows(text: str) -> slice:
    """Turn "A:B", "A:" or ":B" into a slice of data rows, 0-based and half-open."""
    match = re.fullmatch(r"\s*(\d{1,18})?\s*:\s*(\d{1,18})?\s*", text)
    if not match:
        raise SpirulaError(f"Rows must be A:B, A: or :B with whole numbers from 0, not {text!r}.")
    rows = slice(*(None if bound is None else int(bound) for bound in match.groups()))
    Rows.from_slice(rows)
    return rows


def _read(path: Path, columns: Sequence[str] | None, rows: Rows) -> Iterator[Block]:
    with system_errors("read", path):
        if is_audio(path):
            if columns:
                raise SpirulaError(f"{path} is audio, so it has no column {columns[0]!r}.")
            from spirula.data.audio import read_audio

            yield from read_audio(path, rows)
        elif not columns:
            raise SpirulaError(f"Name the columns to read from {path}.")
        elif path.suffix.lower() in ARRAYS:
            from spirula.data.arrays import read_arrays

            yield from read_arrays(path, columns, rows, MAX_BYTES)
        else:
            from spirula.data.table import read_table

            yield from read_table(path, columns, rows)


def _expected_bytes(path: Path, columns: Sequence[str] | None, rows: Rows) -> int:
    """Judge a record's size without reading it. Files of arrays check their own."""
    if is_audio(path):
        from spirula.data.audio import open_audio

        with open_audio(path) as audio:
            return 8 * int(audio.channels) * len(range(audio.frames)[rows.start : rows.stop])
    if path.suffix.lower() in ARRAYS:
        return 0
    size = path.stat().st_size
    if rows.stop is None:
        return size
    return min(size, 8 * len(columns or ()) * (rows.stop - rows.start))


def _regroup(blocks: Iterable[Block], size: int) -> Iterator[Block]:
    held: list[Block] = []
    count = 0
    for block in blocks:
        held.append(block)
        count += len(block)
        if count >= size:
            joined = np.concatenate(held)
            whole = count - count % size
            yield from (joined[start : start + size] for start in range(0, whole, size))
            held, count = [joined[whole:]], count - whole
    if count:
        yield np.concatenate(held)


def _check_file(path: Path) -> None:
    with system_errors("read", path):
        if not path.exists():
            raise SpirulaError(f"{path} does not exist.")
        if path.is_dir():
            raise SpirulaError(f"{path} is a folder, not a file.")
        if path.suffix.lower() not in (known := TABLES + ARRAYS + AUDIO):
            raise SpirulaError(f"Cannot read {path}: its name must end in {', '.join(known)}.")
        with path.open("rb") as file:
            if not file.read(1):
                raise SpirulaError(f"{path} is empty.")
