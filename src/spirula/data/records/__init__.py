"""Read records: time series in tables, files of arrays and audio.

Each format's module is imported on use, so that nobody waits for another format's library.
"""

import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from spirula.data import tables
from spirula.data.records.record import Record
from spirula.data.records.table import table_record
from spirula.data.report import report
from spirula.data.selection import Block, Rows
from spirula.data.writers import write_blocks as write_blocks
from spirula.errors import SpirulaError, check_count
from spirula.files import system_errors

ARRAYS = (".mat", ".npz")
AUDIO = (".wav", ".flac", ".rf64")
MAX_BYTES = 2**30  # of whatever is held in memory whole


@contextmanager
def open_record(
    path: Path, columns: Sequence[str] | None, rows: slice = slice(None), *, gaps: bool = False
) -> Iterator[Record]:
    """Open a record to read it in constant memory. A fault is raised when reading reaches it.

    Args:
        path: A table, a file of arrays or audio.
        columns: The names of the columns or arrays to read, or None for audio.
        rows: The data rows to read, counted from 0.
        gaps: Whether a missing value is given as NaN, and not refused.

    Yields:
        A `Record`, which iterates over float64 blocks of shape (time, channels).
    """
    _check_file(path)
    chosen = Rows.from_slice(rows)
    if is_audio(path):
        if columns:
            raise SpirulaError(f"{path} is audio, so it has no column {columns[0]!r}.")
        from spirula.data.audio import open_audio, read_audio

        with open_audio(path) as audio:
            names = [[str(channel) for channel in range(audio.channels)]]
            blocks = read_audio(path, audio, chosen, gaps)
            yield Record(path, names, blocks, sample_rate=audio.samplerate)
    elif not columns:
        raise SpirulaError(f"Name the columns to read from {path}.")
    elif path.suffix.lower() in ARRAYS:
        from spirula.data.records.arrays import open_arrays

        with open_arrays(path, columns, chosen, gaps, MAX_BYTES) as record:
            yield record
    else:
        with tables.open_table(path) as table:
            yield table_record(table, columns, chosen, gaps)


def read_blocks(
    path: Path, columns: Sequence[str] | None, rows: slice = slice(None), block_rows: int = 16384
) -> Iterator[Block]:
    """Yield finite (time, channels) blocks, all but the last of exactly `block_rows` rows.

    `columns` is None for audio, which has no names. A fault is raised when reading reaches it.
    """
    check_count("block_rows", block_rows)
    _check_file(path)

    def blocks() -> Iterator[Block]:
        with open_record(path, columns, rows) as record:
            yield from regroup(record, block_rows)
            report((path, record.describe()))

    return blocks()


def read_record(path: Path, columns: Sequence[str] | None, rows: slice = slice(None)) -> Block:
    """Return the chosen rows and columns as one (time, channels) array of at most 1 GiB."""
    with open_record(path, columns, rows) as record:
        values = hold(record, rows)
        report((path, record.describe()))
    return values


def hold(record: Record, rows: slice) -> Block:
    """Return all of a record that was opened for these rows, if it fits the limit."""
    too_large = SpirulaError(
        f"{record.path} is too large to hold in memory (the limit is {MAX_BYTES / 2**30:g} GiB); "
        "choose a part with --rows A:B."
    )
    if _expected_bytes(record, Rows.from_slice(rows)) > MAX_BYTES:
        raise too_large
    blocks, size = [], 0
    for block in record:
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


def regroup(blocks: Iterable[Block], size: int) -> Iterator[Block]:
    """Yield the same rows in blocks of `size`, and then the rest."""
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


def _expected_bytes(record: Record, rows: Rows) -> int:
    """Judge a record's size without reading it. Files of arrays check their own."""
    row_bytes = 8 * sum(map(len, record.channels))
    if is_audio(record.path):
        from spirula.data.audio import open_audio

        with open_audio(record.path) as audio:
            return row_bytes * len(range(audio.length or 0)[rows.start : rows.stop])
    if record.path.suffix.lower() in ARRAYS:
        return 0
    size = record.path.stat().st_size
    return size if rows.stop is None else min(size, row_bytes * (rows.stop - rows.start))


def _check_file(path: Path) -> None:
    with system_errors("read", path):
        if not path.exists():
            raise SpirulaError(f"{path} does not exist.")
        if path.is_dir():
            raise SpirulaError(f"{path} is a folder, not a file.")
        if path.suffix.lower() not in (known := tables.SUFFIXES + ARRAYS + AUDIO):
            raise SpirulaError(f"Cannot read {path}: its name must end in {', '.join(known)}.")
        if path.is_file() and not path.stat().st_size:
            raise SpirulaError(f"{path} is empty.")
