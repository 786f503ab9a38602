"""Choosing rows and columns, the same way in every format."""

import unicodedata
from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from spirula.errors import SpirulaError, check_count

Block = NDArray[np.float64]  # (time, channels)


class Rows(NamedTuple):
    """A half-open range of data rows that is not empty. With no `stop`, it runs to the end."""

    start: int
    stop: int | None

    @classmethod
    def from_slice(cls, rows: slice) -> Self:
        if rows.step not in (None, 1):
            raise SpirulaError(f"Rows must be consecutive, not in steps of {rows.step}.")
        start = 0 if rows.start is None else check_count("The first row", rows.start, 0)
        stop = None if rows.stop is None else check_count("The end of the rows", rows.stop, 0)
        if stop is not None and stop <= start:
            raise SpirulaError(f"Rows {start}:{stop} are empty: A:B runs from A to just before B.")
        return cls(start, stop)

    def within(self, first: int) -> slice:
        """Return the chosen part of a block whose first row is row `first` of the record."""
        stop = None if self.stop is None else max(self.stop - first, 0)
        return slice(max(self.start - first, 0), stop)

    def check_length(self, path: object, length: int) -> None:
        if length == 0:
            raise SpirulaError(f"{path} has no data rows.")
        if self.start >= length or (self.stop or 0) > length:
            raise SpirulaError(
                f"Rows {self.start}:{self.stop or ''} run past the end of {path}, "
                f"which has {length} {'row' if length == 1 else 'rows'}."
            )


def loose(name: str) -> str:
    """Drop case, outer spaces and the apostrophe that keeps a name as text in a spreadsheet."""
    return unicodedata.normalize("NFKC", name).strip().removeprefix("'").casefold()


def find_column(path: object, present: Sequence[str], name: str) -> int:
    """Return the position of `name`: an exact match, or else a loose one."""
    matches = [index for index, other in enumerate(present) if other == name] or [
        index for index, other in enumerate(present) if loose(other) == loose(name)
    ]
    if not matches:
        named = [repr(other[:60]) for other in present if other.strip()]
        listed = ", ".join(named[:40]) + (f" and {len(named) - 40} more" if named[40:] else "")
        raise SpirulaError(f"{path} has no column {name!r}; it has {listed or 'none'}.")
    if len(matches) > 1:
        listed = ", ".join(repr(present[index]) for index in matches)
        raise SpirulaError(f"Column {name!r} is ambiguous in {path}, which has {listed}.")
    return matches[0]


def check_finite(path: object, label: str, block: Block, first: int, gaps: bool = False) -> None:
    """Refuse infinity, and NaN unless `gaps`, in a (time, channels) block from row `first`."""
    finite = ~np.isinf(block) if gaps else np.isfinite(block)
    if not finite.all():
        row, channel = np.argwhere(~finite)[0]
        where = label if block.shape[1] == 1 else f"channel {channel} of {label}"
        raise SpirulaError(
            f"{path} has {block[row, channel]} in {where} at data row {first + row}, "
            "which is not a finite number."
        )
