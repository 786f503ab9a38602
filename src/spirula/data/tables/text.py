"""Read the rows of a text table, in constant memory.

Polars parses each long, regular stretch. Any other is read here, cell by cell, which defines
what is allowed. A few lines from a pipe are also answered sooner that way.
"""

import csv
import dataclasses
import itertools
import math
import re
import sys
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, Self

import numpy as np

from spirula.data.report import counted
from spirula.data.selection import Block
from spirula.data.tables import cells as cell
from spirula.data.tables.layout import Layout, find_layout, find_mark, is_note, split_cells
from spirula.data.tables.table import Fault, Stretch
from spirula.data.text_files import split_lines
from spirula.errors import SpirulaError

HEAD_LINES, _USUAL_HEAD_LINES, _WIDE_HEAD_LINES, _FEWEST_HEAD_LINES = 1000, 100, 32, 8
_HEAD_CHARACTERS = 2**15  # past this size, fewer lines are examined
LONG_STRETCH = 2**12  # from this many characters, Polars is faster
LONG_TABLE = 2**19  # from this many, it also repays its import
_PIECES = 16  # an irregular stretch is cut up, so that most of it is still read fast
_SUMMARY = re.compile(cell.SUMMARY)
_LINE = re.compile(r"[^\r\n]*(?:\r\n?|\n)?")
_AHEAD = 3  # pieces that are parsed while the caller works on one

Parsed = tuple[bool, Block, list[Any]]  # whether with decimal commas, the numbers, and the texts
Piece = tuple[str, Parsed | None]


@dataclasses.dataclass(slots=True)
class _Row:
    line: int
    cells: list[str]
    is_note: bool = False
    count: int = 1  # equal rows are counted, as a sheet may end in a million empty ones


class TextTable:
    """`texts` are pieces of whole lines, from the table's first line on.

    A `live` table does not wait to see whether a line of words is a footer, unless it is a summary.
    """

    line_name = "line"

    def __init__(self, path: Path, layout: Layout, texts: Iterator[str], live: bool = False):
        self.path, self.layout, self.columns = path, layout, layout.columns
        self._texts, self._live = texts, live
        self._source: Iterator[Piece] = iter(())
        self._waiting: deque[Piece] = deque()  # pieces that come before the source's next
        self._line = 0  # the last that was read
        self._held: list[_Row] = []  # data rows if more data follows, and otherwise the footer
        self._labels: set[str] = set()  # words such as "max" that have turned out to be data
        self._comments = 0

    @classmethod
    def open(cls, path: Path, texts: Iterator[str], labelled: bool) -> Self:
        pieces: list[str] = []
        lines = _lines_keeping(texts, pieces)
        head: list[str] = []
        for line in itertools.islice(lines, _WIDE_HEAD_LINES):
            head.append(line)
            if len(head) >= _FEWEST_HEAD_LINES and sum(map(len, head[-4:])) > _HEAD_CHARACTERS:
                break
        is_narrow = sum(map(len, head)) < _HEAD_CHARACTERS
        head += itertools.islice(lines, _USUAL_HEAD_LINES - len(head) if is_narrow else 0)
        layout = head_layout(path, head, labelled)
        # Rows that start with words may be a long list of settings, so look further down.
        is_sure = layout and (layout.columns.kinds[0] in cell.VALUES or labelled)
        if is_narrow and not (layout and is_sure and layout.start < len(head) / 2):
            head += itertools.islice(lines, HEAD_LINES - len(head))
            layout = head_layout(path, head, labelled)
        if not any(map(str.strip, head)):
            raise SpirulaError(f"{path} is empty.")
        if layout is None:
            within = f" in its first {len(head):,} lines" * (next(lines, None) is not None)
            raise SpirulaError(f"{path} has no data rows: there are no numbers{within}.")
        return cls(path, layout, itertools.chain(pieces, texts))

    def describe(self) -> str:
        passed = self._comments + sum(row.count for row in self._held if any(row.cells))
        notes = f" (without {counted(passed, 'line')} of notes or sums)" * bool(passed)
        return f" from line {self.layout.start + 1:,}{notes}"

    def read(self, numbers: Sequence[int], texts: Sequence[int] = ()) -> Iterator[Stretch]:
        seen = 0

        def parse(text: str) -> Parsed | None:
            nonlocal seen
            seen += len(text)
            if len(text) < LONG_STRETCH or (seen < LONG_TABLE and "polars" not in sys.modules):
                return None
            from spirula.data.tables.regular import read_regular

            layout = self.layout
            found = read_regular(text, layout, numbers, texts)
            return found and (layout.mark == ",", *found)

        self._line = self.layout.start
        body = _below(self._texts, self.layout.start)
        body = map(self.layout.serial.as_table, body) if self.layout.serial else body
        self._source = ((text, parse(text)) for text in body) if self._live else _ahead(parse, body)
        while piece := self._next_piece():
            text, parsed = piece
            if parsed and (stretch := self._accept(parsed)):
                yield stretch
            elif len(text) >= _PIECES * LONG_STRETCH and len(parts := _cut(text)) > 1:
                self._waiting.extendleft((part, parse(part)) for part in reversed(parts))
            else:
                rows: list[_Row] = []
                try:
                    rows.extend(self._data_rows(text))
                finally:  # the rows before a broken quote are good
                    if rows:
                        yield self._read_cells(rows, numbers, texts)

    def _next_piece(self) -> Piece | None:
        return self._waiting.popleft() if self._waiting else next(self._source, None)

    def _accept(self, parsed: Parsed) -> Stretch | None:
        """Take what Polars parsed, unless the lines above it bear on its meaning."""
        had_commas, values, words = parsed
        if self._held or had_commas != (self.layout.mark == ","):
            return None
        if self.layout.mark is None and (values > np.floor(values)).any():
            self.layout = dataclasses.replace(self.layout, mark=".")
        first, self._line = self._line + 1, self._line + len(values)
        return Stretch(values, words, np.arange(first, self._line + 1))

    def _split(self, text: str) -> Iterator[_Row]:
        """Split rows strictly, so that an open quote cannot swallow the rows below it."""
        unread = deque(split_lines(text))

        def lines() -> Iterator[str]:
            while True:
                if not unread and (more := self._next_piece()):
                    unread.extend(split_lines(more[0]))
                if not unread:
                    return
                self._line += 1
                yield unread.popleft()

        reader = split_cells(lines(), self.layout.separator, strict=True)
        while unread:
            line = self._line + 1
            if self.layout.has_comments and cell.is_comment(self._first_cell(unread[0])):
                unread.popleft()
                self._line, self._comments = line, self._comments + 1
                continue
            try:
                cells = next(reader)
            except csv.Error as error:
                raise SpirulaError(f"Line {line} of {self.path} has a broken quote.") from error
            yield _Row(line, cells if any(map(str.strip, cells)) else [""] * len(cells))

    def _first_cell(self, line: str) -> str:
        return line.lstrip(' "').partition(self.layout.separator)[0].rstrip('"\n')

    def _data_rows(self, text: str) -> Iterator[_Row]:
        for row in self._split(text):
            # An empty line is no row, unless it may be the empty cell of a lone column.
            if row.cells in ([], [""]) and self.layout.width > 1:
                continue
            if not self._may_be_footer(row):
                for held in self._held:
                    self._labels.add(_first_word(held.cells))
                    lines = range(held.line, held.line + held.count)
                    yield from (dataclasses.replace(held, line=line) for line in lines)
                self._held = []
                yield row
            elif self._held and self._held[-1].cells == row.cells:
                self._held[-1].count += 1
            else:
                self._held.append(row)

    def _may_be_footer(self, row: _Row) -> bool:
        word = _first_word(row.cells)
        if word and not row.cells[0].strip() and self.layout.starts_with_time:
            return not self._live  # a spreadsheet's sums and means have no time
        if word[:1].isdigit() or word[:1] == "-":
            return False
        row.is_note = is_note(row.cells, self.columns.kinds, self.layout.labelled)
        if _SUMMARY.match(word):
            # Where rows start with text, a word that comes twice is a label and no summary.
            repeats = word in self._labels or any(_first_word(x.cells) == word for x in self._held)
            return row.is_note or not repeats
        if word and not any(char.isdigit() for text in row.cells[1:] for char in text):
            has_gaps = cell.Kind.GAP in map(cell.kind_of, row.cells)
            return not self._live and not has_gaps and (row.is_note or self.layout.width > 2)
        return not word or (row.is_note and not self._live)

    def _read_cells(
        self, rows: list[_Row], numbers: Sequence[int], texts: Sequence[int]
    ) -> Stretch:
        layout, faults, values = self.layout, [], []
        if layout.mark is None:
            mark = find_mark((text for row in rows for text in row.cells), layout.separator)
            self.layout = layout = dataclasses.replace(layout, mark=mark)
        styles = [
            (place, layout.columns.units[place], place in layout.grouped) for place in numbers
        ]
        for index, row in enumerate(rows):
            if problem := self._problem(row):
                faults.append(Fault(index, None, *problem))
            row.cells = cells = row.cells + [""] * (layout.width - len(row.cells))
            if plain := cell.plain_numbers([cells[place] for place in numbers], layout.mark):
                values += plain
                continue
            for place, unit, grouped in styles:
                try:
                    values.append(cell.to_number(cells[place], layout.mark, unit, grouped))
                except ValueError as advice:
                    values.append(math.nan)
                    faults.append(Fault(index, place, repr(cells[place][:40]), str(advice)))
        return Stretch(
            np.array(values, np.float64).reshape(len(rows), len(numbers)),
            [[row.cells[place] for row in rows] for place in texts],
            np.array([row.line for row in rows]),
            faults,
        )

    def _problem(self, row: _Row) -> tuple[str, str] | None:
        """What is wrong with a row as a whole, and what to do about it."""
        layout, cells = self.layout, row.cells
        if row.is_note:
            if [text.strip() for text in cells if text] == list(filter(None, self.columns.names)):
                return "its header again", "it holds several runs, so save each by itself"
            return repr(_first_word(cells)[:40]), "other rows start with a number or a time"
        is_long = len(cells) > layout.width and any(map(str.strip, cells[layout.named_width :]))
        if is_long or (len(cells) < layout.fewest_cells and any(cells)):
            advice = "fill up short ones with NaN" if layout.labelled else "its columns are unclear"
            return (
                f"{len(cells)} cells",
                f"the table is ragged, with {layout.width} above, so {advice}",
            )
        return None


def head_layout(path: Path, head: Sequence[str], labelled: bool = False) -> Layout | None:
    """Call `find_layout`, and refuse what is not a text table."""
    if any("\0" in line.strip("\0\n") for line in head):
        raise SpirulaError(f"{path} holds bytes that are not text; save it again as CSV in UTF-8.")
    try:
        return find_layout(head, labelled)
    except csv.Error as error:
        raise SpirulaError(f"{path} has a broken quote, or is not a text table.") from error


def _lines_keeping(texts: Iterator[str], pieces: list[str]) -> Iterator[str]:
    """Yield lines, and keep in `pieces` the text that they came from."""
    for text in texts:
        pieces.append(text)
        start = 0
        while start < len(text):  # a little at a time, as few lines are wanted
            end = text.find("\n", start + 2**14) + 1 or len(text)
            yield from split_lines(text[start:end])
            start = end


def _below(texts: Iterator[str], lines: int) -> Iterator[str]:
    """The text below its first lines."""
    for text in texts:
        start = 0
        while lines and start < len(text) and (line := _LINE.match(text, start)):
            start, lines = line.end(), lines - 1
        if start < len(text):
            yield text[start:]


def _ahead(parse: Callable[[str], Parsed | None], texts: Iterator[str]) -> Iterator[Piece]:
    """Parse the next pieces on other threads, since Polars alone keeps only one core busy."""
    for text in itertools.islice(texts, 1):  # a short table needs no threads
        if len(text) < _PIECES * LONG_STRETCH:
            yield text, parse(text)
        else:
            texts = itertools.chain([text], texts)
    pending: deque[tuple[str, Future[Parsed | None]]] = deque()
    pool = ThreadPoolExecutor(_AHEAD)
    try:
        while True:
            more = itertools.islice(texts, _AHEAD - len(pending))
            pending.extend((text, pool.submit(parse, text)) for text in more)
            if not pending:
                return
            text, parsed = pending.popleft()
            yield text, parsed.result()
    finally:
        # The collector may close an abandoned reader in any thread, where a wait could deadlock.
        pool.shutdown(wait=False, cancel_futures=True)


def _cut(text: str) -> list[str]:
    """Cut text at line ends into pieces of about equal length."""
    ends = {text.find("\n", len(text) * n // _PIECES) + 1 for n in range(1, _PIECES)}
    return [text[a:b] for a, b in itertools.pairwise(sorted({0, *ends, len(text)}))]


def _first_word(cells: Sequence[str]) -> str:
    return next(filter(None, map(str.strip, cells)), "")
