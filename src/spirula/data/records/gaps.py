"""Missing values: the numbers that stand for them, and bridging those of an input."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from spirula.data.selection import Block

Column = NDArray[np.float64]
Marker = float | str  # a word can stand only in a table, whose reader then passes over it

SHORT_GAP = 10  # an input is interpolated across at most this many rows

# What loggers and file formats write for "no value": nines, and the ends of integer types.
_CONVENTIONAL = re.compile(r"-99|-?999+(\.\d+)?|-?3276[78]|65535|-?214748364[78]|4294967295")
_ROUND = re.compile(r"-[1-9]00+")
_FILL_VALUE = 1e20
_CONTEXT = 1024  # a shorter block is checked together with the rows before it
_MANY_VALUES = 10  # a signal with fewer levels may really jump to one far away


class Markers:
    """The numbers that stand for a gap in each channel.

    Args:
        known: For each channel, those that an earlier record had.
        named: Those that the user named, for every channel. After a number, none is looked for.

    Attributes:
        found: Each channel and marker that was recognised here.
        doubted: Each channel and value that may be a marker, and was left as it is.
    """

    def __init__(self, known: Sequence[Sequence[Marker]], named: Sequence[Marker]) -> None:
        given = [value for value in named if isinstance(value, str) or np.isfinite(value)]
        self.values = [list(dict.fromkeys([*own, *given])) for own in known]
        self.found: list[tuple[int, float]] = []
        self.doubted: dict[int, float] = {}
        self._searches = all(isinstance(value, str) for value in named)
        self._recent: Block | None = None

    def learn(self, block: Block) -> None:
        """Look for more markers in a block of shape (time, channels)."""
        if not self._searches:
            return
        if self._recent is not None and len(block) < _CONTEXT:
            block = np.concatenate([self._recent, block])
        self._recent = block[-_CONTEXT:]
        for channel, column in enumerate(self.clear(block).T):
            while outlier := _heap(column := column[np.isfinite(column)]) or _outlier(column):
                value, is_plain = outlier
                if not is_plain:
                    self.doubted.setdefault(channel, value)
                    break
                self.values[channel].append(value)
                self.found.append((channel, value))
                column = column[column != value]

    def clear(self, block: Block) -> Block:
        """The block with NaN for each marker."""
        block = block.copy() if any(self.values) else block
        for column, markers in zip(block.T, self.values, strict=False):
            for marker in markers:
                if not isinstance(marker, str):  # a file may hold it in single precision
                    column[np.abs(column - marker) <= 6e-8 * abs(marker)] = np.nan
        return block


def _heap(column: Column) -> tuple[float, bool] | None:
    """A usual marker among the true values, which is far more common than its neighbours."""
    low = column[column < -990]
    for value in (-999.0, -9999.0, -99999.0):
        near = low[np.abs(low - value) < 1.5]
        if (near == value).sum() > 5 * (1 + (near != value).sum()):
            return value, True
    return None


def _outlier(column: Column) -> tuple[float, bool] | None:
    """An extreme value that stands apart from all others, and whether it is plainly a marker."""
    doubtful = None
    for value in map(float, (column.min(), column.max()) if len(column) else ()):
        if abs(value) >= _FILL_VALUE and (np.abs(column) < 1e-10 * abs(value)).any():
            return value, True
        rest = column[column != value]
        if not len(rest):
            return (value, True) if value < 0 and _CONVENTIONAL.fullmatch(_text(value)) else None
        distance, span = np.abs(rest - value).min(), np.ptp(rest)
        if distance < 0.02 * span:
            continue
        has_levels = len(np.unique(rest[:: 1 + len(rest) // 4096])) >= _MANY_VALUES
        is_repeated = len(column) - len(rest) > 1
        is_apart = distance > 3 * span > 0 or (has_levels and is_repeated and distance > rest.std())
        if _CONVENTIONAL.fullmatch(_text(value)) and is_apart:
            return value, True
        if has_levels and is_apart and _ROUND.fullmatch(_text(value)):
            return value, True
        # A negative whole number, among values that are never negative.
        is_foreign = has_levels and value < 0 <= rest.min() and value % 1 == 0
        if is_foreign and (is_apart or (is_repeated and value <= -99)):
            return value, True
        if has_levels and is_repeated and distance > 3 * span:
            doubtful = value, False
    return doubtful


def _text(value: float) -> str:
    return f"{value:.7g}" if value % 1 else f"{value:.0f}"


def bridge(blocks: Iterable[Block], inputs: int, tally: Counter[str]) -> Iterator[Block]:
    """One run's blocks, with straight lines across the short gaps in the first `inputs` channels.

    The long gaps stay. Both kinds are counted in `tally`.
    """
    reach = SHORT_GAP + 1
    held, done = None, 0  # `done` rows of `held` have been yielded already

    def filled(rows: Block, stop: int) -> Block:
        is_gap = np.isnan(rows[:, :inputs])
        if not is_gap.any():
            return rows[done:stop]
        rows = rows.copy()
        for column, gaps in zip(rows.T, is_gap.T, strict=False):
            _bridge_column(column, gaps)
        is_long = np.isnan(rows[:, :inputs]).any(1)
        is_short = is_gap.any(1) & ~is_long
        for name, marks in (("bridged", is_short), ("split", is_long)):
            begins = np.diff(marks, prepend=False) & marks
            tally[name] += int(begins[done:stop].sum())
        return rows[done:stop]

    for block in blocks:
        held = block if held is None else np.concatenate([held, block])
        if len(held) > 2 * reach:
            yield filled(held, len(held) - reach)
            held, done = held[-2 * reach :], reach
    if held is not None:
        yield filled(held, len(held))


def _bridge_column(column: Column, is_gap: NDArray[np.bool_]) -> None:
    known, missing = np.flatnonzero(~is_gap), np.flatnonzero(is_gap)
    if len(known):
        ends = np.concatenate([[-1], known, [len(column)]])
        short = missing[np.diff(ends)[np.searchsorted(known, missing)] <= SHORT_GAP + 1]
        column[short] = np.interp(short, known, column[known])
