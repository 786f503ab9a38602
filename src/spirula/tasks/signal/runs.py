"""A record's runs, scaled, with stretches of them held out for validation."""

import copy
import math
import zlib
from collections.abc import Sequence
from typing import Self

import numpy as np
import torch

from spirula.errors import SpirulaError
from spirula.models.plant import CURVES, curved
from spirula.ops import Array
from spirula.tasks.signal.equation import Piece

Run = tuple[Array, Array]  # inputs (time, inputs), and targets (time, targets) that may hold NaN

FEWEST_ROWS = 128
_FEWEST_FOR_A_START = 8  # a piece's state is not known until this many rows have passed
_MOST_HELD = 1 << 17
_PIECE_ROWS, _MOST_PIECES = 1 << 15, 32  # the data for an equation whose memory is short
_FEW_PATHS = 32
_PEAK_ROWS = 1 << 20


class Runs:
    """Runs in the units that models are fitted in.

    Attributes:
        x, y: for each run, inputs and targets with zero mean and unit spread. Audio keeps zero.
        origins: where each scaled target counts from in a piece. That is its true zero if it goes
            there, as friction turns at zero speed.
        has_curves: whether a piece's inputs are `curved`.
        held: the validation stretches, each as a run's place and a slice of its rows.
    """

    def __init__(self, runs: Sequence[Run], share: float, is_audio: bool) -> None:
        self.fingerprint = 0
        for part in (part for run in runs for part in run):
            self.fingerprint = zlib.crc32(np.ascontiguousarray(part).data, self.fingerprint)
        runs = [(u, _without_padding(y)) for u, y in runs] if is_audio else runs
        runs = [(u, y) for u, y in runs if np.isfinite(y).any()]
        rows = int(np.min(sum(np.isfinite(y).sum(0) for _, y in runs)))
        if rows < FEWEST_ROWS:
            raise SpirulaError(
                f"The data gives {rows} rows, and a fit needs at least {FEWEST_ROWS}."
            )
        self.is_audio, self.has_curves, self._share = is_audio, False, share
        self.inputs, self.targets = (part.shape[1] for part in runs[0])
        self.rows, self.longest = sum(len(u) for u, _ in runs), max(len(u) for u, _ in runs)
        (self.input_mean, self.input_spread), (self.target_mean, self.target_spread) = (
            _moments(np.concatenate(side), is_audio) for side in zip(*runs, strict=True)
        )
        self.measured = runs
        self.x = [(u - self.input_mean) / self.input_spread for u, _ in runs]
        self.y = [(y - self.target_mean) / self.target_spread for _, y in runs]
        self.held = _stretches(self.y, share)
        zero, y = -self.target_mean / self.target_spread, np.concatenate(self.y)
        self.origins = zero * ((np.nanmin(y, axis=0) <= zero) & (zero <= np.nanmax(y, axis=0)))

    def hold_out_end(self) -> None:
        """Validate on the end of the last run instead."""
        rows = len(self.y[-1])
        self.held = [(len(self.y) - 1, slice(rows - math.ceil(self._share * rows), rows))]

    def hold_out_after(self, rows: int) -> None:
        """Validate on none of each run's first rows, which a dead time leaves unexplained."""
        later = [np.where(np.arange(len(y))[:, None] < rows, np.nan, y) for y in self.y]
        if sum(np.isfinite(y).any(1).sum() for y in later) >= FEWEST_ROWS // 4:
            self.held = _stretches(later, self._share)

    def with_curves(self) -> Self:
        runs = copy.copy(self)
        runs.has_curves = True
        return runs

    def training_targets(self, place: int) -> Array:
        """A run's scaled targets, with NaN in the place of those that are held out."""
        y: Array = self.y[place].copy()
        for rows in (rows for run, rows in self.held if run == place):
            y[rows] = np.nan
        return y

    def joined(self) -> Run:
        """The first million rows of all runs, concatenated."""
        x, y = (np.concatenate(side)[:_PEAK_ROWS] for side in (self.x, self.y))
        return x, np.where(np.isnan(y).all(0), 0, y)

    def pieces(self, length: int, dead_time: Sequence[int], skipped: int = 0) -> list[list[Piece]]:
        """For each output, as much of the record as an equation needs, with its inputs delayed.

        A run's first rows depend on inputs that were not recorded, so they are left out.
        """
        skipped, whole = max(skipped, *dead_time), list[tuple[Array, Array, Array]]()
        for place, rows in self._chosen(length + skipped):
            times = np.arange(max(skipped, rows.start), rows.stop)
            x = self.x[place][times[:, None] - dead_time, np.arange(self.inputs)]
            x = curved(torch.from_numpy(x)).numpy() if self.has_curves else x
            y = self.training_targets(place)[times]
            held = np.where(np.isnan(y), self.y[place][times], np.nan)
            held[np.isfinite(y).cumsum(0) < _FEWEST_FOR_A_START] = np.nan
            whole.append((x, y - self.origins, held - self.origins))
        return [
            [Piece(x, y[:, i], held[:, i]) for x, y, held in whole if np.isfinite(y[:, i]).any()]
            for i in range(self.targets)
        ]

    def _chosen(self, length: int) -> list[tuple[int, slice]]:
        """Whole runs if they are short enough, or else `length` rows about validation stretches."""
        # An equation's fit costs the square of its inputs, for each output.
        paths = (self.inputs * (CURVES if self.has_curves else 1)) ** 2 * self.targets
        wanted = max(_PIECE_ROWS // 8, _PIECE_ROWS * _FEW_PATHS // max(_FEW_PATHS, paths))
        if self.rows <= max(wanted, 4 * length) or self.longest <= length:
            held = {place for place, _ in self.held}
            places = sorted(range(len(self.x)), key=lambda i: (i not in held, -len(self.x[i])))
            count = min(_MOST_PIECES, max(4, wanted * len(self.x) // self.rows + 1))
            return [(place, slice(0, len(self.x[place]))) for place in places[:count]]
        count, chosen = min(len(self.held), max(4, round(wanted / length))), []
        for index in np.linspace(0, len(self.held) - 1, count).round().astype(int):
            place, rows = self.held[index]
            stop = min(len(self.x[place]), max(length, min(rows.stop, rows.start + length // 4)))
            chosen.append((place, slice(max(0, stop - length), stop)))
        return chosen


def _without_padding(audio: Array) -> Array:
    """Mark exact zeros before the first sound as missing, as an audio editor put them there."""
    first = int(audio.any(1).argmax())
    return np.concatenate([np.full_like(audio[:first], np.nan), audio[first:]]) if first else audio


def _moments(values: Array, is_audio: bool) -> tuple[Array, Array]:
    """Each column's mean and standard deviation. A constant column keeps its scale."""
    varies = np.nanmax(values, axis=0) > np.nanmin(values, axis=0)
    mean = np.zeros(values.shape[1]) if is_audio else np.nanmean(values, axis=0)
    return mean, np.where(varies, np.nanstd(values, axis=0), 1.0)


def _stretches(targets: Sequence[Array], share: float) -> list[tuple[int, slice]]:
    """Choose validation stretches, spaced evenly so that no one part of the record decides.

    None comes from the first quarter of a short run, which is needed to find its starting state.
    """
    known = [np.flatnonzero(np.isfinite(y).any(1)) for y in targets]
    total = sum(map(len, known))
    held = min(_MOST_HELD, math.ceil(share * total))
    known = [rows[min(len(rows) // 4, total // 16, 512) :] for rows in known]
    count = max(min(16, held // 512), 4, min(64, math.ceil(2 * held / max(map(len, known)))))
    ends, stretches = np.cumsum([len(rows) for rows in known]), []
    for middle in (np.arange(count) + 0.6) / count * ends[-1]:
        rows = known[place := int(np.searchsorted(ends, middle, side="right"))]
        length = min(len(rows), math.ceil(held / count))
        first = int(np.clip(middle - ends[place] + len(rows) - length / 2, 0, len(rows) - length))
        stretches.append((place, slice(int(rows[first]), int(rows[first + length - 1]) + 1)))
    return stretches
