"""A record's time column: its step, and whether its rows are one evenly sampled run."""

from pathlib import Path

import numpy as np

from spirula.data.selection import Block
from spirula.errors import SpirulaError

_WINDOW, _OVERLAP = 2**16, 2**10  # in steps: how many are judged together, and twice
_JITTER = 0.1  # of a step
_UNITS = {"d": 86400, "h": 3600, "min": 60, "s": 1, "ms": 1e-3, "µs": 1e-6, "ns": 1e-9}


class Clock:
    """Follows a time column in constant memory, and refuses what is not one even run.

    Args:
        path: The file, for messages.
        name: The column's name.
        unit: The seconds in one of its units, if the file says.
        first_row: The data row of the first time that will be added.
        doubt: If more than this share of its first steps do not rise, the column is no time.
    """

    def __init__(
        self, path: Path, name: str, unit: float | None, first_row: int = 0, doubt: float = 1
    ) -> None:
        self._doubt = doubt
        self.path, self.name, self.unit = path, name, unit
        self._first_row = first_row
        self._row = first_row  # at which the first of `_steps` starts
        self._last: Block | None = None
        self._steps: list[Block] = []  # each (steps, readings)
        self._judged = 0  # of `_steps`
        self._readings = [0, 1]  # that are still possible
        self._sum, self._count = np.zeros(2), np.zeros(2)
        self._is_time = True

    @property
    def step(self) -> float | None:
        """The mean step so far: in seconds if `unit` is known, and else in the column's units."""
        total, count = self._sum[self._readings[0]], self._count[self._readings[0]]
        return float(total / count * (self.unit or 1)) if self._is_time and total > 0 else None

    def add(self, times: Block, period: float | None = None) -> None:
        """Take the next rows' times, with NaN where unknown. They start again after `period`.

        Their shape is (rows, 1), or (rows, 2) for dates, which may have the day or the month first.
        """
        if not len(times) or not self._is_time:
            return
        steps = np.diff(times if self._last is None else np.concatenate([self._last, times]), 1, 0)
        if period:
            steps[steps < -period / 2] += period
        self._steps.append(steps)
        self._last = times[-1:]
        if sum(map(len, self._steps)) >= _WINDOW:
            self.check()

    def check(self) -> None:
        """Judge the times that have been added."""
        if not self._steps or not self._is_time:
            return
        steps = np.concatenate(self._steps)
        known = np.isfinite(steps).sum(0)
        # The wrong reading of a date has steps of a month, or a month that does not exist.
        readings = [n for n in self._readings if n < steps.shape[1]]
        readings = [n for n in readings if known[n] == known[readings].max()]
        if not self._judged and len(steps) and (steps <= 0).mean() > self._doubt:
            self._is_time = False
            return
        faults = {n: self._fault(steps[:, n]) for n in readings}
        if all(faults.values()):
            likeliest = min(readings, key=lambda n: np.nansum(np.abs(steps[:, n])))
            raise SpirulaError(f"The time in {self.name!r} of {self.path} {faults[likeliest]}.")
        for n in readings:
            new = steps[self._judged :, n]
            new = new if known[n] == len(steps) else new[np.isfinite(new)]
            self._sum[n], self._count[n] = self._sum[n] + new.sum(), self._count[n] + len(new)
        self._readings = sorted((n for n in readings if not faults[n]), key=self._sum.__getitem__)
        self._steps, self._judged = [steps[-_OVERLAP:]], min(len(steps), _OVERLAP)
        self._row += len(steps) - self._judged

    def describe(self) -> str:
        """The step, as in ", 1 ms apart"."""
        if (step := self.step) is None:
            return ""
        if self.unit is None and step >= 1:
            return f", {step:.4g} apart in {self.name}"
        return f", {_duration(step)} apart"

    def _fault(self, steps: Block) -> str | None:
        low, high = np.fmin.reduce(steps, initial=np.inf), np.fmax.reduce(steps, initial=-np.inf)
        if high - low <= 2 * _JITTER * low or (not low < high and low >= 0):
            return None
        known = steps[np.isfinite(steps)]
        if low < 0 and (known <= 0).mean() > 0.9:
            return "runs backwards; put the oldest row first"
        if low >= 0 and _only_looks_uneven(known):
            return None
        usual = float(np.median(known))
        is_odd = np.abs(steps - usual) > (usual / 2 or np.inf)
        if low < 0 or (0 < is_odd.sum() <= max(1, 0.05 * len(known))):
            index = int(np.argmax(steps < 0 if low < 0 else is_odd))
            row = self._row + index + 1
            change = "restarts" if low < 0 else f"jumps by {self._amount(steps[index])}"
            change = change if steps[index] else "repeats"
            return (
                f"{change} at data row {row}, and its steps are from {self._amount(low)} to "
                f"{self._amount(high)}. Several runs cannot be read as one record: choose one, "
                f"such as with --rows {self._first_row}:{row}"
            )
        return (
            f"is uneven: its steps are from {self._amount(low)} to {self._amount(high)} in data "
            f"rows {self._row}:{self._row + len(steps) + 1}. Resample the record to even steps or, "
            "if only its time stamps are uneven, remove them"
        )

    def _amount(self, step: float) -> str:
        return _duration(step * self.unit) if self.unit else f"{step:.4g}"


def _only_looks_uneven(steps: Block) -> bool:
    """Whether even times would give these steps, if stamped a little late or with few digits."""
    low, high = steps.min(), steps.max()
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


def _duration(seconds: float) -> str:
    unit = next((name for name, size in _UNITS.items() if abs(seconds) >= 0.9995 * size), "s")
    return f"{seconds / _UNITS[unit]:.4g} {unit}"
