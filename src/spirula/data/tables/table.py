"""What every table offers, whatever its format."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from spirula.data.selection import Block, find_column, loose
from spirula.data.tables.cells import Kind
from spirula.errors import SpirulaError


@dataclass(frozen=True)
class Columns:
    """A table's columns, each list having an entry for every one of them."""

    headings: list[list[str]]  # the header, and then any rows of units or names beside it
    kinds: list[Kind]  # of most of its cells
    units: list[str]  # written after each of its numbers

    @property
    def names(self) -> list[str]:
        if self.headings:
            return self.headings[0]
        return [f"column_{place + 1}" for place in range(len(self.kinds))]

    def find(self, path: object, name: str) -> int:
        """Return the position of the column with this name."""
        rows = self.headings or [self.names]
        row = next((row for row in rows if loose(name) in map(loose, row)), None)
        if row is None and not self.headings:
            raise SpirulaError(
                f"{path} has no header to name {name!r}. Add one, or choose by position, from "
                f"'column_1' to {self.names[-1]!r}."
            )
        return find_column(path, row or self.names, name)


class Fault(NamedTuple):
    """A cell that is neither a number nor a gap, or a row whose columns are unclear."""

    row: int  # in its stretch
    column: int | None  # in the table
    found: str
    advice: str


@dataclass(frozen=True)
class Stretch:
    """Consecutive data rows. It is for the caller to refuse the faults and gaps that matter."""

    numbers: Block  # (rows, columns asked for), with NaN for each gap and fault
    texts: list[Any]  # for each column asked for, its cells in a list or a Polars series
    lines: NDArray[np.int64]  # of each row, from 1
    faults: list[Fault] = field(default_factory=list)


class Table(Protocol):
    path: Path
    columns: Columns
    line_name: str  # what `Stretch.lines` counts

    def read(self, numbers: Sequence[int], texts: Sequence[int] = ()) -> Iterator[Stretch]:
        """Yield the data rows, with these columns as numbers and those as text. Call it once."""

    def describe(self) -> str:
        """Say where the rows were found, as in " from line 13"."""


def first_refusal(
    table: Table, stretch: Stretch, places: Sequence[int], first: int, part: slice, gaps: bool
) -> tuple[int, SpirulaError] | None:
    """The first row in `part` with a fault or a gap in the chosen columns, and its error.

    The stretch starts at data row `first`, and its first numbers are the columns at `places`.
    """
    chosen = range(len(stretch.numbers))[part]
    faults = [x for x in stretch.faults if x.row in chosen and x.column in (None, *places)][:1]
    values = stretch.numbers[part, : len(places)]
    is_sound = ~np.isinf(values) if gaps else np.isfinite(values)
    if not is_sound.all():
        row, column = np.argwhere(~is_sound)[0]
        found = "a gap" if np.isnan(values[row, column]) else "infinity"
        advice = "each chosen cell needs a finite number, so fill it or leave its row out"
        faults.append(Fault(chosen[row], places[column], found, advice))
    if not faults:
        return None
    row, place, found, advice = min(faults, key=lambda fault: fault.row)
    where = "" if place is None else f" in {table.columns.names[place]!r}"
    line = f" (line {stretch.lines[row]})" * (table.line_name == "line")
    return row, SpirulaError(
        f"{table.path} has {found}{where} at data row {first + row}{line}; {advice}."
    )
