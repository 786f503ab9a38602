"""Rows of text, or raw samples, on a pipe. Whatever has arrived is answered at once.

A pipe cannot be read again, so every good row is yielded before a bad one raises.
"""

import itertools
import sys
from collections.abc import Iterator, Sequence
from contextlib import nullcontext, suppress
from io import BufferedIOBase
from pathlib import Path
from typing import Literal, cast

import numpy as np

from spirula.data.report import counted, listed, report
from spirula.data.selection import Block, check_finite, loose
from spirula.data.tables import TextTable, first_refusal
from spirula.data.tables.cells import Kind
from spirula.data.tables.layout import Layout
from spirula.data.tables.names import lists_channels
from spirula.data.tables.serial import PAIR
from spirula.data.tables.text import HEAD_LINES, head_layout
from spirula.data.text_files import decode, split_lines, whole_lines
from spirula.errors import SpirulaError
from spirula.files import PIPE

Raw = Literal["f32le", "s16le"]

_FORMATS = {"f32le": ("<f4", 1), "s16le": ("<i2", 32768)}  # each format's type and full scale
_READ_BYTES, _LONGEST_LINE = 1 << 16, 1 << 20
_MOST_SETTINGS = 50  # after this many lines that start with words, they count as data
_MOST_PARTS = 8  # wait for this many lines after a partial one, such as 5,y:2
_NAME = Path("The pipe")


def read_pipe(
    path: Path,
    channels: int,
    raw: Raw | None,
    names: Sequence[str] = (),
    needs_header: bool = False,
) -> Iterator[Block]:
    """Read a named pipe, or standard input for "-", as `read_raw` or else `read_lines` does."""
    with nullcontext(standard("stdin")) if path == PIPE else path.open("rb") as pipe:
        if raw:
            yield from read_raw(pipe, channels, raw)
        else:
            yield from read_lines(pipe, channels, names, needs_header)


def read_raw(pipe: BufferedIOBase, channels: int, raw: Raw) -> Iterator[Block]:
    """Yield (time, channels) blocks of interleaved samples, with full scale at 1."""
    (dtype, scale), waiting, count = _FORMATS[raw], b"", 0
    frame = np.dtype(dtype).itemsize * channels
    for arrived in _arriving(pipe):
        waiting += arrived
        whole = len(waiting) - len(waiting) % frame
        block = np.frombuffer(waiting[:whole], dtype).astype(np.float64).reshape(-1, channels)
        yield finite_start(block) / scale
        check_finite(_NAME, "the samples", block, count)
        waiting, count = waiting[whole:], count + len(block)
    if waiting:
        raise SpirulaError(
            f"The pipe ended inside sample {count}, after {len(waiting)} of {frame} bytes."
        )
    report(("the pipe", f"{counted(count, 'sample')} of {counted(channels, 'channel')}"))


def read_lines(
    pipe: BufferedIOBase, channels: int, names: Sequence[str], needs_header: bool
) -> Iterator[Block]:
    """Yield (time, channels) blocks of a table. Without a header, each column is a channel."""
    texts = whole_lines(decode(_arriving(pipe)), _LONGEST_LINE)
    head, layout = _wait_for_data(texts, names)
    if layout is None:
        return
    table = TextTable(_NAME, layout, itertools.chain(["".join(head)], texts), live=True)
    places, count = _choose(layout, channels, names, needs_header), 0
    for stretch in table.read(places):
        refusal = first_refusal(table, stretch, places, count, slice(None), gaps=False)
        yield stretch.numbers[: refusal[0] if refusal else None]
        if refusal:
            raise refusal[1]
        count += len(stretch.numbers)
    found = listed([layout.columns.names[place] for place in places])
    report(("the pipe", f"{counted(count, 'row')} of {found}{table.describe()}"))


def finite_start(block: Block) -> Block:
    """The rows before the first that is not finite."""
    finite = np.isfinite(block)
    return block if finite.all() else block[: finite.all(1).argmin()]


def standard(name: Literal["stdin", "stdout"]) -> BufferedIOBase:
    return cast(BufferedIOBase, getattr(getattr(sys, name), "buffer", None))


def _arriving(pipe: BufferedIOBase) -> Iterator[bytes]:
    return iter(lambda: pipe.read1(_READ_BYTES), b"")


def _wait_for_data(texts: Iterator[str], names: Sequence[str]) -> tuple[list[str], Layout | None]:
    """Read until the first data row has come. Return the lines so far, and their layout."""
    head: list[str] = []
    layout = None
    for text in texts:
        head += split_lines(text)
        layout = _layout_keeping_rows(head[:HEAD_LINES], names)
        if len(head) >= HEAD_LINES or (layout and not _may_be_settings(layout, head, names)):
            break
    lines = [line.strip() for line in head if line.strip()]
    is_header = len(lines) == 1 and names and all(loose(x) in loose(lines[0]) for x in names)
    if layout is None and lines and not is_header:
        raise SpirulaError(
            f"The pipe has no rows of numbers, only lines like {lines[-1][:60]!r}. For raw "
            "samples, pass --raw."
        )
    return head, layout


def _layout_keeping_rows(head: Sequence[str], names: Sequence[str]) -> Layout | None:
    """Lines pile up while a model loads. A bad one among them must not cost the rows before it."""
    try:
        layout = head_layout(_NAME, head)
    except SpirulaError:
        if early := _earliest_layout(head, names):
            return early
        raise
    if layout is None or _has_names(layout, names):
        return layout
    return _earliest_layout(head[: layout.start], names) or layout


def _earliest_layout(head: Sequence[str], names: Sequence[str]) -> Layout | None:
    """The layout that these lines would have got, had they come one at a time."""
    with suppress(SpirulaError):
        for count in range(1, min(len(head), _MOST_SETTINGS) + 1):
            layout = head_layout(_NAME, head[:count])
            if layout and not _may_be_settings(layout, head[:count], names):
                return layout
    return None


def _has_names(layout: Layout, names: Sequence[str]) -> bool:
    found = {loose(name) for row in layout.columns.headings for name in row}
    return bool(names) and found >= set(map(loose, names))


def _may_be_settings(layout: Layout, head: Sequence[str], names: Sequence[str]) -> bool:
    """Whether the rows so far, which have words, could be an instrument's settings."""
    columns = layout.columns
    if layout.serial and layout.serial.names:  # one line such as rate=100 is not yet a table
        return not _has_names(layout, names) and sum(columns.names[0] in x for x in head) < 3
    if PAIR.search(head[layout.start]) and len(head) - layout.start < _MOST_PARTS:
        # The port may have been opened in mid-line, and the rest of that line is no header.
        return not _has_names(layout, names) or "=" in columns.names
    if columns.kinds[0] is not Kind.TEXT or len(head) - layout.start >= _MOST_SETTINGS:
        return False
    word = head[layout.start].partition(layout.separator)[0].strip()
    kinds = dict(zip(map(loose, columns.names), columns.kinds, strict=True))
    has_units = any(kinds.get(loose(name)) is Kind.TEXT for name in names)
    return not columns.headings or lists_channels(columns.names[0]) or " " in word or has_units


def _choose(layout: Layout, channels: int, names: Sequence[str], needs_header: bool) -> list[int]:
    columns = layout.columns
    if names and (columns.headings or needs_header):
        return [columns.find(_NAME, name) for name in names]
    places = [
        place
        for place, kind in enumerate(columns.kinds)
        if kind is not Kind.EMPTY or place < channels
    ]
    if len(places) != channels:
        raise SpirulaError(
            f"Data row 0 of the pipe has {counted(len(places), 'cell')}. It must have one number "
            f"for each of {counted(channels, 'input')}, unless a first line names the columns."
        )
    return places
