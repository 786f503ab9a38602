"""Find a table's separator and its header, which may lie below titles and notes."""

import csv
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from clevercsv import Detector

from spirula.data.selection import find_column, loose
from spirula.errors import SpirulaError

HEAD_LINES = 200  # the header is sought in this many lines
SEPARATORS = [",", ";", "\t", "|", " "]
NUMBER = re.compile(r"\s*[+-]?(\d+[.,]?\d*|[.,]\d+)([eE][+-]?\d+)?\s*")


@dataclass(frozen=True)
class Header:
    separator: str
    names: list[str]
    chosen: list[int]  # positions in `names`
    lines: int  # the lines above the data

    @property
    def named_width(self) -> int:
        """The number of columns, less those that only trailing separators make."""
        return max((index + 1 for index, name in enumerate(self.names) if name), default=0)


def find_header(path: Path, head: Sequence[str], columns: Sequence[str]) -> Header:
    """Read the first lines of a table, `head`, for the row that names `columns`."""
    if not any(line.strip() for line in head):
        raise SpirulaError(f"{path} is empty.")
    if "\0" in head[0]:
        raise SpirulaError(f"{path} is not UTF-8 text; save it again as CSV in UTF-8.")
    separator = _sniff(head, columns)
    wanted = {loose(column) for column in columns}
    reader = csv.reader(_trim(head), delimiter=separator, skipinitialspace=True)
    names: list[str] = []
    lines = found = 0
    for cells in reader:
        row = _as_names(cells, separator, wanted)
        matches = len(wanted & {loose(name) for name in row})
        if found == len(wanted) and any(map(NUMBER.fullmatch, _under(cells, names, wanted))):
            break
        if matches and matches >= found:  # a note may name a column before the header does
            names, lines, found = row, reader.line_num, matches
        elif not found and _width(row) >= _width(names) and not any(map(NUMBER.fullmatch, row)):
            names = row  # a guess, used only to list the columns that there are
    if not any(names):
        raise SpirulaError(f"{path} has no header; add a first line that names its columns.")
    chosen = [find_column(path, names, column) for column in columns]
    return Header(separator, names, chosen, lines)


def split_cells(lines: Iterable[str], separator: str) -> Iterator[list[str]]:
    """Split data rows. Strictly, or an unclosed quote would swallow the rows after it."""
    return csv.reader(_trim(lines), delimiter=separator, skipinitialspace=True, strict=True)


def _sniff(head: Sequence[str], columns: Sequence[str]) -> str:
    # Start where a column is first named, so that long notes do not outvote the table.
    mention = re.compile("|".join(rf"(?<!\w){re.escape(loose(name))}(?!\w)" for name in columns))
    start = next((index for index, line in enumerate(head) if mention.search(loose(line))), 0)
    if len(set(columns)) == 1 and loose(head[start].strip('#"\n ')) == loose(columns[0]):
        return "\t"  # one column needs no separator, so a comma belongs to its number
    sample = "".join(line[:500].rstrip("\n") + "\n" for line in head[start : start + 30])
    dialect = Detector().detect(sample.replace("\0", ""), delimiters=SEPARATORS)
    return (dialect and dialect.delimiter) or ","


def _trim(lines: Iterable[str]) -> Iterator[str]:
    """Drop outer spaces, which would make empty cells in a table aligned with spaces."""
    return (line.strip(" \n") + "\n" for line in lines)


def _as_names(cells: list[str], separator: str, wanted: set[str]) -> list[str]:
    """Drop the comment mark that `numpy.savetxt` puts before a header."""
    if not cells or not cells[0].startswith("#") or loose(cells[0]) in wanted:
        return cells
    first = cells[0].removeprefix("#").lstrip()
    return cells[1:] if separator == " " and not first else [first, *cells[1:]]


def _under(cells: list[str], names: list[str], wanted: set[str]) -> list[str]:
    return [cell for cell, name in zip(cells, names, strict=False) if loose(name) in wanted]


def _width(cells: list[str]) -> int:
    return sum(map(bool, cells))
