"""From a record's time column to runs of evenly spaced rows, in constant memory."""

from collections import Counter, deque
from collections.abc import Iterable, Iterator

import numpy as np
from numpy.typing import NDArray

from spirula.data.records.gaps import SHORT_GAP
from spirula.data.records.record import NO_TIME, Chunk, Record
from spirula.data.selection import Block
from spirula.errors import SpirulaError

Steps = NDArray[np.float64]

_WINDOW = 2**16  # the times of this many rows are checked together
_JITTER = 0.1  # as a fraction of a step
_SAME_RATE = 0.02  # steps that differ by less than this share are taken to be the same
_UNITS = {"d": 86400, "h": 3600, "min": 60, "s": 1, "ms": 1e-3, "µs": 1e-6, "ns": 1e-9}
_IGNORE = f"If only the time stamps are wrong, pass --time {NO_TIME}."


class Clock:
    """Puts a record's rows on an even grid, as its time column says.

    A restart or a long jump begins a new run. A short jump leaves rows of NaN, a repeated row is
    dropped, and uneven steps are resampled. Another rate than `step` is refused.

    Args:
        record: An open record.
        step: The seconds that must lie between rows, if they are fixed already.
        owner: Whose step that is, for messages.
        tally: Counts what was done.
        restores: Whether `restore` will be called.
    """

    def __init__(
        self,
        record: Record,
        step: float | None,
        owner: str,
        tally: Counter[str],
        restores: bool = False,
    ) -> None:
        self.record, self._wanted, self._owner, self._tally = record, step, owner, tally
        self.step: float | None = None  # as the record itself states it
        self._evidence = 0  # the rows that `step` was measured on
        self._reading: int | None = None  # how dates are read: 0 is day first, and 1 month first
        self._count = 0  # those of the grid's rows so far
        self._places: deque[Steps] | None = deque() if restores else None

    def even(self, chunks: Iterable[Chunk]) -> Iterator[Chunk]:
        """The record's chunks on the grid, without their times."""
        for window, has_overlap in _windows(chunks, is_timed=self.record.time is not None):
            steps = self._steps(window)
            if steps is None and self.record.step and not self.step:
                self._check_rate(self.record.step, 0, 1)
            moves = np.ones(len(window.values) - 1) if steps is None else self._moves(steps)
            cuts = np.flatnonzero(np.isnan(moves)) + 1
            for first, stop in zip([0, *cuts], [*cuts, len(window.values)], strict=True):
                places = np.append(0, moves[first : stop - 1].cumsum())
                places *= round(places[-1]) / (places[-1] or 1)  # it ends on a row of the grid
                old = int(has_overlap and not first)
                values = _onto_grid(places, window.values[first:stop])[old:]
                if self._places is not None and len(places) > old:
                    self._places.append(self._count - old + places[old:].round(6))
                self._count += len(values)
                if len(values):
                    yield Chunk(values, starts_run=first > 0 or window.starts_run)

    def restore(self, blocks: Iterable[Block]) -> Iterator[Block]:
        """Given a row for each of the grid's, yield one for each of the record's own."""
        assert self._places is not None
        held: list[Block] = []
        first = count = 0
        for block in blocks:
            held.append(block)
            count += len(block)
            while self._places and self._places[0][-1] < count:
                values, places = np.concatenate(held), self._places.popleft() - first
                rows = places.astype(int)
                is_whole = (rows == places).all()
                grid = np.arange(rows[-1] + 1.0)
                yield values[rows] if is_whole else _interpolate(grid, values[: len(grid)], places)
                held, first = [values[rows[-1] :]], first + rows[-1]

    def describe(self) -> str:
        """The step, as in ", 1 ms apart"."""
        time = self.record.time
        if self.step is None:
            return ""
        if time and not time.has_unit and self.step >= 1:
            return f", {self.step:.4g} apart in {time.name}"
        return f", {duration(self.step)} apart"

    def _steps(self, window: Chunk) -> Steps | None:
        """The seconds from each row to the next, or None if the record has no time."""
        time = self.record.time
        if window.times is None or time is None:
            return None
        is_first = self._reading is None
        steps, self._reading = likeliest_steps(window.times, window.period, self._reading or 0)
        if is_first and len(steps) and (steps <= 0).mean() > time.doubt:
            self.record.time = None
            return None
        if (steps < 0).sum() > max(1, 9 * (steps > 0).sum()):
            raise SpirulaError(f"{self._subject()} runs backwards; put the oldest row first.")
        return steps if (steps > 0).any() else None

    def _moves(self, steps: Steps) -> Steps:
        """How many rows of the grid each step spans, or NaN where a new run begins."""
        moves = np.ones(len(steps))
        if is_even(steps):
            self._check_rate(steps.mean(), np.ptp(steps), len(steps))
            return moves
        is_break = (steps < 0) | (steps > (SHORT_GAP + 1.5) * np.median(steps[steps > 0]))
        if is_break.sum() > max(4, 0.1 * len(steps)):
            raise self._too_uneven(steps)
        moves[is_break] = np.nan
        cuts = np.flatnonzero(is_break)
        parts = [slice(a + 1, b) for a, b in zip([-1, *cuts], [*cuts, len(steps)], strict=True)]
        for part in sorted(parts, key=lambda part: part.start - part.stop):
            if (steps[part] > 0).any():
                moves[part] = self._moves_in_run(steps[part])
        self._tally["restarts"] += int((steps < 0).sum())
        self._tally["jumps"] += int((np.isnan(moves) & (steps > 0)).sum())
        return moves

    def _moves_in_run(self, steps: Steps) -> Steps:
        is_regular = np.ones(len(steps), bool)
        if not is_even(steps):
            usual = np.median(steps[steps > 0])
            if (steps == 0).mean() >= 0.3:  # rows share their stamps, which can show only a jump
                is_regular = steps < 2.5 * usual
            else:
                multiples = steps / usual
                is_regular = (multiples > 0) & (multiples <= 1.51)
                is_whole = np.abs(multiples - multiples.round())[~is_regular] < 2 * _JITTER
                most = max(1, (0.3 if is_whole.all() else 0.05) * len(steps))
                if (~is_regular).sum() > most or not is_even(steps[is_regular]):
                    return self._uneven_moves(steps)
        step = steps[is_regular].mean()
        self._check_rate(step, np.ptp(steps[is_regular]), int(is_regular.sum()))
        moves: Steps = np.where(is_regular, 1, (steps / step).round())
        moves[moves > SHORT_GAP + 1] = np.nan
        self._tally["repeated rows"] += int((moves == 0).sum())
        self._tally["absent rows"] += int((moves[moves > 1] - 1).sum())
        return moves

    def _uneven_moves(self, steps: Steps) -> Steps:
        step = self._wanted or self.step or float(steps.mean())
        if len(steps) > 4 * SHORT_GAP and not 0.5 < steps.mean() / step < 2:
            raise self._other_rate(steps.mean(), step)
        self.step = self.step or step
        self._tally["uneven rows"] += len(steps) + 1
        return steps / step

    def _check_rate(self, step: float, jitter: float, count: int) -> None:
        """`step` is the mean of `count` steps, which differ by up to `jitter`."""
        wanted = self._wanted or self.step
        if wanted and abs(step - wanted) > _SAME_RATE * wanted + 2 * jitter / count:
            if self.record.time is None or count > SHORT_GAP:  # a few rows cannot establish a rate
                raise self._other_rate(step, wanted)
        elif count > self._evidence:
            self.step, self._evidence = float(f"{step:.9g}"), count

    def _other_rate(self, step: float, wanted: float) -> SpirulaError:
        owner = self._owner if self._wanted else "elsewhere in it they are"
        return SpirulaError(
            f"{self.record.source} has rows {duration(step)} apart, but {owner} "
            f"{duration(wanted)} apart. Resample it to that rate. {_IGNORE}"
        )

    def _too_uneven(self, steps: Steps) -> SpirulaError:
        return SpirulaError(
            f"{self._subject()} is too uneven to resample: its steps are from "
            f"{duration(steps.min())} to {duration(steps.max())}. Put the rows in order, at even "
            f"steps. {_IGNORE}"
        )

    def _subject(self) -> str:
        assert self.record.time
        return f"The time in {self.record.time.name!r} of {self.record.source}"


def is_even(steps: Steps) -> bool:
    """Whether even times would give these steps, if stamped a little late or with few digits."""
    low, high = steps.min(), steps.max()
    if not low >= 0 or high - low <= 2 * _JITTER * low:
        return bool(low >= 0)
    share_high = np.mean(steps > (low + high) / 2)
    rows, times = np.arange(len(steps) + 1), np.append(0, steps).cumsum()
    drift = times - np.polyval(np.polyfit(rows, times, 1), rows)
    if np.ptp(drift) <= steps.mean() / 2 and len(steps) > 8:  # each is near its due time
        return True
    if np.ptp(drift) > 2.01 * (high - low):
        return False
    if low == 0:  # several rows share each time, which a few repeated rows must not pass for
        return bool(np.mean(steps == 0) >= 0.05 and high < 2.01 * steps[steps > 0].min())
    # A few steps of twice the length are missing rows.
    is_common = share_high >= 0.05 and share_high * len(steps) > 2
    return bool(high <= 1.51 * low or (high <= 2.01 * low and is_common))


def duration(seconds: float) -> str:
    """A time in a fitting unit, such as "20 ms"."""
    unit, size = time_unit(seconds)
    return f"{seconds / size:.4g} {unit}"


def time_unit(seconds: float) -> tuple[str, float]:
    """The largest unit that this time fills, and the seconds in it."""
    return next((x for x in _UNITS.items() if abs(seconds) >= 0.9995 * x[1]), ("s", 1))


def _windows(chunks: Iterable[Chunk], is_timed: bool) -> Iterator[tuple[Chunk, bool]]:
    """Enough rows to judge their times, and whether the first also ended the last window."""
    if not is_timed:
        yield from ((chunk, False) for chunk in chunks)
        return
    held: list[Chunk] = []
    has_overlap = False

    def joined() -> tuple[Block, Block]:
        times = [chunk.times for chunk in held if chunk.times is not None]
        return np.concatenate([chunk.values for chunk in held]), np.concatenate(times)

    for chunk in chunks:
        if chunk.starts_run and held:
            yield Chunk(*joined(), held[-1].period, held[0].starts_run), has_overlap
            held, has_overlap = [], False
        held.append(chunk)
        if sum(len(chunk.values) for chunk in held) >= 2 * _WINDOW:
            (values, times), cut = joined(), -_WINDOW  # so that the last window is not short
            yield Chunk(values[:cut], times[:cut], chunk.period, held[0].starts_run), has_overlap
            held, has_overlap = [Chunk(values[cut - 1 :], times[cut - 1 :], chunk.period)], True
    if held:
        yield Chunk(*joined(), held[-1].period, held[0].starts_run), has_overlap


def likeliest_steps(times: Block, period: float | None, preferred: int = 0) -> tuple[Steps, int]:
    """The steps between a `Chunk`'s times, and the reading of its dates that gives them."""
    readings = [differences(reading, period) for reading in times.T]
    # The wrong reading of a date has steps of a month, or a month that does not exist.
    unknown = np.isnan(times).sum(0)
    costs = [(unknown[n], np.abs(steps).sum(), n != preferred) for n, steps in enumerate(readings)]
    best = costs.index(min(costs))
    return readings[best], best


def differences(times: Steps, period: float | None) -> Steps:
    """The steps between times. Rows whose time is unknown share the step across them."""
    known = np.flatnonzero(np.isfinite(times))
    if len(known) < 2:
        return np.zeros(len(times) - 1)
    steps = np.diff(times[known])
    if period:
        steps[steps < -period / 2] += period
    if len(known) == len(times):
        return steps
    spans = np.diff(known)
    edges = known[0], len(times) - 1 - known[-1]
    return np.pad(np.repeat(steps / spans, spans), edges, "median")


def _onto_grid(places: Steps, values: Block) -> Block:
    """The values at the places 0, 1, 2, ..., given those at rising places from 0."""
    rows = places.round().astype(int)
    if np.abs(places - rows).max() > 1e-6:
        return _interpolate(places, values, np.arange(rows[-1] + 1.0))
    if (np.diff(rows) == 1).all():
        return values
    grid = np.full((rows[-1] + 1, values.shape[1]), np.nan)
    grid[rows[::-1]] = values[::-1]  # if rows share a time, the first is kept
    return grid


def _interpolate(places: Steps, values: Block, wanted: Steps) -> Block:
    """Interpolate by monotone cubics. A place whose nearest row is a gap becomes a gap."""
    from scipy.interpolate import Akima1DInterpolator

    places, firsts = np.unique(places, return_index=True)
    nearest_rows = np.interp(wanted, places, np.arange(len(places))).round().astype(int)
    result: Block = values[firsts[nearest_rows]]
    for column, nearest in zip(values[firsts].T, result.T, strict=True):
        if (known := np.isfinite(column)).sum() > 2:
            curve = Akima1DInterpolator(places[known], column[known], method="makima")(wanted)
            np.copyto(nearest, curve, where=np.isfinite(curve) & np.isfinite(nearest))
    return result
