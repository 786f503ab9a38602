"""The offset between a record's inputs and its targets: finding it, and taking it out.

An offset, or delay, is the rows by which the target is late. An early target has a negative one.
It is found at the peak of the cross-correlation between the whitened input and target.
"""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import scipy

from spirula.ops import Array
from spirula.tasks.signal.linear import fit_linear
from spirula.tasks.signal.runs import FEWEST_ROWS, Run, Runs

_SEARCHED_ROWS, _CONFIRMING_ROWS = 1 << 19, 1 << 14
_AUDIO_ORDER, _ORDER = 1024, 8  # the predictor's order; for audio it must span a low period
_SLACK = 32  # an effect's own response may begin this many samples late
_REACTION = 4  # a controller may react within this many rows
_FAR = 128  # lags beyond which a match is not part of the same peak


class _Peak(NamedTuple):
    lag: int
    rise: int  # the lags before it that reach a quarter of its height
    half_rise: int  # and half of it
    height: float  # in standard deviations of a chance match
    lead: float  # its height over that of any match far before it
    forward: float  # the best match at a lag that is causal, and apart from this one

    @property
    def onset(self) -> int:
        """The lag at which the response begins. It errs early, so that the model stays causal."""
        return self.lag - self.rise - self.half_rise


def audio_offsets(runs: Sequence[Run]) -> list[int]:
    """Each recording's offset. They share one, unless a recording clearly has its own."""
    peaks = [_peak(_first_rows([run], _SEARCHED_ROWS), _AUDIO_ORDER) for run in runs]
    clear = sorted(peak for peak in peaks if _is_clear(peak))
    if not clear:
        return [0] * len(runs)
    usual = clear[(len(clear) - 1) // 2].lag
    alike = [_audio_offset(peak) for peak in clear if abs(peak.lag - usual) <= _SLACK]
    offset = sorted(alike)[len(alike) // 2]
    extras = (peak.lag - usual if _is_clear(peak) else 0 for peak in peaks)
    return [offset + extra * (abs(extra) > _SLACK) for extra in extras]


def _is_clear(peak: _Peak) -> bool:
    return peak.height > 8 and peak.lead > 1.6


def _audio_offset(peak: _Peak) -> int:
    is_early = peak.lag < 0 or (peak.lag - peak.half_rise < -1 and peak.half_rise < 8)
    return peak.onset if is_early or peak.onset >= _SLACK else 0


def early_offset(runs: Sequence[Run]) -> tuple[int, bool]:
    """The offset of a target that comes before its input, or else 0, and whether that is sure.

    A linear model must confirm it. Even so, it may be a controller that makes the input follow the
    target: that reacts within a few rows, or leaves the system's own response to be seen as well.
    """
    peak, runs = (
        _peak(_first_rows(runs, _SEARCHED_ROWS), _ORDER),
        _first_rows(runs, _CONFIRMING_ROWS),
    )

    def error(offset: int) -> float:
        moved = [shift(run, offset) for run in runs]
        if np.isfinite(np.concatenate([y for _, y in moved])).sum(0).min() < FEWEST_ROWS:
            return np.inf
        return fit_linear(Runs(moved, 0.2, is_audio=False), 0).error

    if peak.lag >= 0 or peak.height < 5:
        return 0, True
    least = error(safest := peak.onset - 2)
    if not least < (0.5 if peak.lag >= -2 else 0.99 if _is_clear(peak) else 0.8) * error(0):
        return 0, True
    is_sure = peak.lag < -_REACTION and peak.forward < max(5, 0.15 * peak.height)
    return peak.onset if error(peak.onset) < 1.02 * least else safest, is_sure


def shift(run: Run, offset: int) -> Run:
    """Shift a run's targets earlier by `offset` rows. Rows that lose their target are dropped."""
    u, y = run
    if offset >= 0:
        return u[: max(0, len(u) - offset)], y[offset:]
    return u, np.concatenate([np.full((-offset, y.shape[1]), np.nan), y])[: len(u)]


def shift_blocks(blocks: Iterable[Array], offset: int, rest: Array) -> Iterator[Array]:
    """Line up a run's (time, inputs + targets) blocks for a model, and keep every row.

    For a late target the inputs wait, with `rest` before them. For an early one the targets wait,
    and the run grows by as many rows, in which the last input is held. A target becomes NaN
    where its input lies outside the run.
    """
    inputs, count, waiting = len(rest), 0, None
    late = slice(0, inputs) if offset > 0 else slice(inputs, None)
    for block in filter(len, blocks):
        if offset:
            if waiting is None:
                shape = abs(offset), block[:, late].shape[1]
                waiting = np.broadcast_to(rest if offset > 0 else np.nan, shape)
            block, waiting = block.copy(), np.concatenate([waiting, block[:, late]])
            block[:, late], waiting = np.split(waiting, [len(block)])
            block[: max(0, offset - count), inputs:] = np.nan
        count += len(block)
        yield block
    if offset < 0 and count:
        tail = block[-1:].repeat(-offset, axis=0)
        tail[:, inputs:] = np.nan
        yield tail


def _first_rows(runs: Sequence[Run], rows: int) -> list[Run]:
    starts = itertools.accumulate((len(u) for u, _ in runs), initial=0)
    chosen = zip(runs, itertools.takewhile(lambda start: start < rows, starts), strict=False)
    return [(u[: rows - start], y[: rows - start]) for (u, y), start in chosen]


def _peak(runs: Sequence[Run], order: int) -> _Peak:
    """The cross-correlation's peak within half a run. The direct sound wins over an echo."""
    x, y = (np.concatenate(side) for side in zip(*runs, strict=True))
    reach, order = max(len(u) for u, _ in runs) // 2, min(order, len(x) // 16)
    y = y[:, np.isfinite(y).any(0)]
    if len(x) < FEWEST_ROWS or not y.size:
        return _Peak(0, 0, 0, 0, 0, 0)
    x, y = (np.apply_along_axis(_innovations, 0, side, order) for side in (x, y))
    match = np.zeros(2 * reach + 1)
    for column in x.T:
        products = scipy.signal.fftconvolve(y, column[::-1, None], axes=0)[len(x) - 1 - reach :]
        match = np.maximum(match, np.abs(products[: len(match)]).max(1) / len(x) ** 0.5)
    top = int(match.argmax())
    earlier = match[reach : max(reach, top - _FAR)]
    if earlier.max(initial=0) > max(8, 0.3 * match[top]):
        top = reach + int(earlier.argmax())

    def rise(share: float) -> int:
        is_low = np.append(match[top::-1] < share * match[top], [True] * 2)
        return max(0, int((is_low[:-1] & is_low[1:]).argmax()) - 1)  # it may pass through zero

    rival = match[: max(0, top - _FAR - rise(0.25))].max(initial=1e-9)
    forward = match[max(reach, top + 2) :][:_FAR].max(initial=0)
    height = float(match[top])
    return _Peak(top - reach, rise(0.25), rise(0.5), height, height / float(rival), float(forward))


def _innovations(values: Array, order: int) -> Array:
    """The error of a linear predictor of this order, normalised to an even loudness."""
    known = np.flatnonzero(np.isfinite(values))
    values = np.interp(np.arange(len(values)), known, values[known] - values[known].mean())
    values /= np.abs(values).max() or 1
    covariances = scipy.signal.fftconvolve(values, values[::-1])[len(values) - 1 :][: order + 1]
    covariances[0] = covariances[0] * (1 + 1e-7) + 1e-30
    weights = scipy.linalg.solve_toeplitz(covariances[:-1], covariances[1:])
    errors = scipy.signal.oaconvolve(values, np.append(1, -weights))[: len(values)]
    errors[:order] = 0
    power = scipy.ndimage.uniform_filter1d(errors**2, 1024)
    result: Array = errors / np.sqrt(power + 0.01 * power.mean() + 1e-300)
    return result
