"""Read records: time series in tables, files of arrays and audio.

`open_record` gives one file's rows as they stand. `reader` makes runs of a system from several:
`sources` lists them, `clock` follows their time columns, and `gaps` deals with missing values.
Each format's module is imported on use, so that nobody waits for another format's library.
"""

import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from spirula.data import tables
from spirula.data.records.record import NO_TIME, Chunk, Record, Stacked
from spirula.data.records.sources import ARRAYS, SUFFIXES, Source
from spirula.data.records.sources import is_audio as is_audio
from spirula.data.records.table import table_record
from spirula.data.report import report
from spirula.data.selection import Block, Rows
from spirula.data.writers import write_blocks as write_blocks
from spirula.errors import SpirulaError, check_count
from spirula.files import system_errors

MAX_BYTES = 2**30  # of whatever is held in memory whole


@contextmanager
def open_record(
    source: Source,
    columns: Sequence[str] | None,
    rows: slice = slice(None),
    *,
    gaps: bool = False,
    gap_words: Collection[str] = (),
    time: str | None = NO_TIME,
    stacked: Stacked | None = "channels",
) -> Iterator[Record]:
    """Open a record to read it in constant memory. A fault is raised when reading reaches it.

    Args:
        source: A table, a file of arrays, audio, or arrays in memory.
        columns: The names of the columns or arrays to read, or None for audio.
        rows: The data rows to read, counted from 0. In a 3-D array, those of each run.
        gaps: Whether a missing value is given as NaN, and not refused.
        gap_words: More words that stand for a missing value in a table.
        time: The name of a time column to read as well, or None to look for one.
        stacked: What 2-D arrays hold along their shorter axis. With None, doubt is an error.

    Yields:
        A `Record`, which iterates over float64 blocks of shape (time, channels).
    """
    if isinstance(source, Path):
        _check_file(source)
    chosen = Rows.from_slice(rows)
    if isinstance(source, Path) and is_audio(source):
        if columns:
            raise SpirulaError(f"{source} is audio, so it has no column {columns[0]!r}.")
        from spirula.data.audio import open_audio, read_audio

        with open_audio(source) as audio:
            names = [[str(channel) for channel in range(audio.channels)]]
            chunks = map(Chunk, read_audio(source, audio, chosen, gaps))
            yield Record(source, names, chunks, sample_rate=audio.samplerate)
    elif not isinstance(source, Path) and source.sample_rate:
        from spirula.data.records.arrays import open_arrays

        with open_arrays(
            source, ["samples"], chosen, gaps=gaps, time=NO_TIME, stacked="channels", max_bytes=0
        ) as record:
            names = [[str(channel) for channel in range(len(record.channels[0]))]]
            yield Record(source, names, record.chunks, sample_rate=source.sample_rate)
    elif not columns:
        raise SpirulaError(f"Name the columns to read from {source}.")
    elif not isinstance(source, Path) or source.suffix.lower() in ARRAYS:
        from spirula.data.records.arrays import open_arrays

        with open_arrays(
            source, columns, chosen, gaps=gaps, time=time, stacked=stacked, max_bytes=MAX_BYTES
        ) as record:
            yield record
    else:
        with tables.open_table(source) as table:
            yield table_record(table, columns, chosen, gaps, gap_words, time)


def read_blocks(
    path: Path, columns: Sequence[str] | None, rows: slice = slice(None), block_rows: int = 16384
) -> Iterator[Block]:
    """Read a file in blocks, in constant memory. A bad value raises when reading reaches it.

    Args:
        path: A table, a file of arrays, or an audio file.
        columns: The names of the columns or arrays to read, or None for audio.
        rows: The data rows to read, counted from 0.
        block_rows: The number of rows in every block but the last.

    Yields:
        Finite float64 arrays of shape (time, channels).
    """
    check_count("block_rows", block_rows)
    _check_file(path)

    def blocks() -> Iterator[Block]:
        with open_record(path, columns, rows) as record:
            yield from regroup(record, block_rows)
            report((path, record.describe()))

    return blocks()


def read_record(path: Path, columns: Sequence[str] | None, rows: slice = slice(None)) -> Block:
    """Read a file into one array. The rows come as they stand, whatever a time column says.

    Args:
        path: A table, a file of arrays, or an audio file.
        columns: The names of the columns or arrays to read, or None for audio.
        rows: The data rows to read, counted from 0.

    Returns:
        A finite float64 array of shape (time, channels), of at most 1 GiB.
    """
    with open_record(path, columns, rows) as record:
        check_size(path, expected_bytes(record, rows))
        blocks, size = [], 0
        for block in record:
            blocks.append(block)
            check_size(path, size := size + block.nbytes)
        report((path, record.describe()))
    return blocks[0] if len(blocks) == 1 else np.concatenate(blocks)


def check_size(source: object, size: int) -> None:
    """Refuse to hold more bytes of a record than the limit."""
    if size > MAX_BYTES:
        raise SpirulaError(
            f"{source} is too large to hold in memory (the limit is {MAX_BYTES / 2**30:g} GiB); "
            "choose a part with --rows A:B."
        )


def sample_rate(path: Source) -> int | None:
    """Return the sample rate of audio, or None for any other record."""
    if not isinstance(path, Path):
        return path.sample_rate
    if not is_audio(path):
        return None
    _check_file(path)
    from spirula.data.audio import open_audio

    with open_audio(path) as audio:
        return int(audio.samplerate)


def parse_rows(text: str | slice) -> slice:
    """Turn "A:B", "A:" or ":B" into a slice of data rows, 0-based and half-open."""
    if isinstance(text, slice):
        Rows.from_slice(text)
        return text
    match = re.fullmatch(r"\s*(\d{1,18})?\s*:\s*(\d{1,18})?\s*", str(text))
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


def expected_bytes(record: Record, rows: slice) -> int:
    """Judge a record's size without reading it. Files of arrays check their own."""
    path, row_bytes = record.source, 8 * sum(map(len, record.channels))
    if not isinstance(path, Path) or path.suffix.lower() in ARRAYS:
        return 0
    if is_audio(path):
        from spirula.data.audio import open_audio

        with open_audio(path) as audio:
            return row_bytes * len(range(audio.length or 0)[rows])
    size = path.stat().st_size
    return size if rows.stop is None else min(size, row_bytes * len(range(rows.stop)[rows]))


def _check_file(path: Path) -> None:
    with system_errors("read", path):
        if not path.exists():
            raise SpirulaError(f"{path} does not exist.")
        if path.is_dir():
            raise SpirulaError(f"{path} is a folder, not a file.")
        if path.suffix.lower() not in SUFFIXES:
            raise SpirulaError(f"Cannot read {path}: its name must end in {', '.join(SUFFIXES)}.")
        if path.is_file() and not path.stat().st_size:
            raise SpirulaError(f"{path} is empty.")
