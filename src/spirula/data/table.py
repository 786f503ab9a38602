"""Text tables, read in constant memory.

NumPy parses each regular stretch of lines in one call. Any other stretch is read cell by cell,
which decides what is allowed and words the errors.
"""

import csv
import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import TextIO

import numpy as np

from spirula.data.header import HEAD_LINES, NUMBER, Header, find_header, split_cells
from spirula.data.selection import Block, Rows
from spirula.data.text_files import open_text
from spirula.errors import SpirulaError

STRETCH_CHARACTERS = 2**16
SWAP_MARKS = str.maketrans(",.", ".,")
THOUSANDS = re.compile(r"\s*[+-]?[1-9]\d{0,2},\d{3}\s*")
TOTAL = re.compile(r"\W*(grand total|totals?|sum)\b", re.IGNORECASE)


def read_table(path: Path, columns: Sequence[str], rows: Rows) -> Iterator[Block]:
    with open_text(path) as file:
        try:
            header = find_header(path, list(islice(file, HEAD_LINES)), columns)
            file.seek(0)
            for _ in range(header.lines):
                file.readline()
            yield from _Reader(path, header, rows).blocks(file)
        except csv.Error as error:
            raise SpirulaError(f"{path} is not a text table: {error}.") from error


@dataclass
class _Reader:
    path: Path
    header: Header
    rows: Rows
    count: int = 0  # data rows so far
    blanks: int = 0  # empty rows since then: gaps if more data follows, and otherwise nothing
    mark: str | None = None  # the decimal mark, once a number has shown it

    def blocks(self, file: TextIO) -> Iterator[Block]:
        last = ""
        while lines := file.readlines(STRETCH_CHARACTERS):
            block, closed = self._parse_regular(lines), True
            if block is None:
                table, closed = self._split(lines, file)
                block = self._parse_cells(table)
            yield block
            if self.rows.stop is not None and self.count >= self.rows.stop:
                return
            if not closed:
                row = self.count + self.blanks
                raise SpirulaError(f"{self.path} has a broken quote at data row {row}.")
            last = next((line for line in reversed(lines) if re.search(r"\w", line)), last)
        self.rows.check_length(self.path, self.count)
        if TOTAL.match(last):
            raise SpirulaError(
                f"{self.path} ends with a row of totals; "
                f"remove it, or end before it with --rows :{self.count - 1}."
            )

    def _parse_regular(self, lines: list[str]) -> Block | None:
        """Parse lines that are rows of one width with finite chosen cells, or return None."""
        header, separator = self.header, self.header.separator
        width = len(next(csv.reader(lines[:1], delimiter=separator)))
        if separator == " ":
            width = len(header.names)
        if self.blanks or width <= max(header.chosen) or not lines[0].strip():
            return None
        if any(line.count('"') % 2 for line in lines[-2:]):  # a quoted cell may run on
            return None
        length = len(lines) - (lines[-1] == "\n" and len(header.names) > 1)
        if self.mark == ",":  # a point becomes a comma, and so is refused
            lines = "".join(lines).translate(SWAP_MARKS).removesuffix("\n").split("\n")
            separator = separator.translate(SWAP_MARKS)
        fields = [(str(index), "f8" if index in header.chosen else "U1") for index in range(width)]
        delimiter = None if separator == " " else separator
        try:
            table = np.loadtxt(
                lines, fields, comments=None, delimiter=delimiter, quotechar='"', ndmin=1
            )
        except ValueError:
            return None
        surplus = range(header.named_width, width) if width > len(header.names) else ()
        if len(table) != length or any((table[str(index)] != "").any() for index in surplus):
            return None
        block = np.stack([table[str(index)] for index in header.chosen], axis=1)
        if not np.isfinite(block).all():
            return None
        if self.mark is None and (block != block.round()).any():
            self.mark = "."
        first, self.count = self.count, self.count + len(block)
        return block[self.rows.within(first)]

    def _split(self, lines: list[str], file: TextIO) -> tuple[list[list[str]], bool]:
        """Split lines into cells, reading on to close a quote. Say whether every quote closed."""
        unread = lines[::-1]
        source = chain((unread.pop() for _ in lines), iter(file.readline, ""))
        reader = split_cells(source, self.header.separator)
        table = []
        try:
            while unread:
                table.append(next(reader))
        except csv.Error:
            return table, False
        return table, True

    def _parse_cells(self, table: list[list[str]]) -> Block:
        self.mark = self.mark or self._find_mark(table)
        start, stop = self.rows.start, self.rows.stop or math.inf
        values = []
        for cells in table:
            if not "".join(cells).strip():
                # An empty line is no row, unless it may be the empty cell of a lone column.
                self.blanks += len(cells) > 1 or len(self.header.names) == 1
                continue
            row = self.count + self.blanks
            if (gap := max(self.count, start)) < min(row, stop):
                self._number("", self.header.chosen[0], gap)
            if start <= row < stop:
                values.append(self._numbers(cells, row))
            self.count, self.blanks = row + 1, 0
        return np.array(values, dtype=np.float64).reshape(-1, len(self.header.chosen))

    def _find_mark(self, table: list[list[str]]) -> str | None:
        """Take the mark that most chosen numbers have, unless every comma may mark thousands."""
        chosen = (cells[i] for cells in table for i in self.header.chosen if i < len(cells))
        numbers = "".join(filter(NUMBER.fullmatch, chosen))
        if numbers.count(",") <= numbers.count("."):
            return "." if "." in numbers else None
        commas = (cell for cells in table for cell in cells if "," in cell)
        certain = (NUMBER.fullmatch(cell) and not THOUSANDS.fullmatch(cell) for cell in commas)
        return "," if self.header.separator == ";" or any(certain) else None

    def _numbers(self, cells: list[str], row: int) -> list[float]:
        header = self.header
        width = len(header.names)
        too_long = len(cells) > width and "".join(cells[header.named_width :]).strip()
        if too_long or (len(cells) < width and header.separator == " "):
            raise SpirulaError(
                f"{self.path} has {len(cells)} cells at data row {row} but {width} in its header, "
                "so the columns are unclear."
            )
        return [self._number(cells[i] if i < len(cells) else "", i, row) for i in header.chosen]

    def _number(self, cell: str, column: int, row: int) -> float:
        text = cell.strip().replace("\N{MINUS SIGN}", "-")
        if not text:
            found, advice = "a gap", "fill it, or choose other rows with --rows"
        elif not NUMBER.fullmatch(text) or math.isinf(value := float(text.replace(",", "."))):
            found, advice = repr(cell[:40]), "it must be a plain, finite number"
        elif ("." if self.mark == "," else ",") in text:
            found = repr(cell)
            advice = "its mark is ambiguous, so use decimal points and no thousands separators"
        else:
            return value
        name = self.header.names[column].strip()
        raise SpirulaError(f"{self.path} has {found} in {name!r} at data row {row}; {advice}.")
