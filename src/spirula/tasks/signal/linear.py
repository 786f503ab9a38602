"""The best linear model of a record, which also tells its dead time, integrators and memory."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple, Self

import numpy as np
import scipy

from spirula.models import SignalModel
from spirula.ops import Array
from spirula.tasks.signal import equation as fitting
from spirula.tasks.signal.equation import Equation, Piece
from spirula.tasks.signal.runs import Runs

ORDERS = 1, 2, 3, 4, 6, 8, 12, 16, 24, 32
WORTHWHILE = 0.75  # a curve must bring the validation error down to this share
MARGIN = 0.98  # a larger model must bring the validation error down to this share

_LENGTHS = 1 << 11, 1 << 13, 1 << 16  # the first piece length that exceeds the memory is used
_MOST_WEIGHTS = 256  # in the equation of one output
_CLEAR_PEAK = 4.5  # a correlation peak must be this many standard deviations high
_FEWEST_SAMPLES = 40
_SHORTEST_DEAD_TIME = 8  # a shorter dead time fits in the filter's own taps


class Fit(NamedTuple):
    equation: Equation
    error: float  # on the validation rows
    risk: float  # that error, with a penalty for the number of weights

    @classmethod
    def of(cls, equation: Equation, pieces: Sequence[Piece]) -> Self:
        """Score an equation. Correlated residuals are few samples, so weights cost more then."""
        error, samples = fitting.validation_error(equation, pieces), _samples(equation, pieces)
        return cls(equation, error, error * math.exp(equation.shared_size / samples))


class Linear(NamedTuple):
    dead_time: list[int]  # for each input
    pieces: list[list[Piece]]  # for each output
    fits: list[list[Fit]]  # for each output, by rising order

    @property
    def best(self) -> list[Fit]:
        return [simplest_good(fits) for fits in self.fits]

    @property
    def error(self) -> float:
        return float(np.linalg.norm([fit.error for fit in self.best]))


def linear_baseline(model: SignalModel) -> SignalModel | None:
    """The best linear model of the data that this one was fitted to. One from 0.2.0 has none."""
    return model if model.is_linear else model.baseline


@fitting.on_one_thread
def fit_linear(runs: Runs, dead_time: int | None = None) -> Linear:
    """Transfer functions to each output, whose orders and delays do best on the validation rows."""
    return min(fit_delays(runs, dead_time), key=lambda found: found.error)


def fit_delays(runs: Runs, dead_time: int | None) -> list[Linear]:
    """The fit with this dead time or with none, and then any with one that does as well."""
    length = next(filter(partial(_outlasts_memory, runs), _LENGTHS[:-1]), _LENGTHS[-1])
    found = _find_dead_time(runs, length) if dead_time is None else [dead_time] * runs.inputs
    if any(found) and not runs.has_curves:
        runs.hold_out_after(max(found))
    plain = _fit_outputs(runs, length, [dead_time or 0] * runs.inputs)
    if dead_time is None and any(found):
        delayed = _fit_outputs(runs, length, found)
        if delayed.error < 1.05 * plain.error:
            return [plain, delayed]
    return [plain]


def needs_curves(runs: Runs, found: Linear) -> bool:
    """Whether curves on the inputs clearly improve a fit of low order to some output."""
    length = max(len(piece.y) for pieces in found.pieces for piece in pieces)
    both = (own.pieces(length, found.dead_time) for own in (runs, runs.with_curves()))
    for fits, *pieces in zip(found.fits, *both, strict=True):
        low = simplest_good(fits[:4]).equation
        slopes = {low.slope, _slope(pieces[0]) * (memory(low, length) > length / 4)}
        for slope in slopes:
            costs = [fitting.cost(_fit_order(p, low.order, slope, False), p) for p in pieces]
            if costs[1] < costs[0] + math.log(WORTHWHILE):
                return True
    return False


def simplest_good(fits: Sequence[Fit]) -> Fit:
    least = min(fit.risk for fit in fits)
    return next(fit for fit in fits if MARGIN * fit.risk <= least)


def independent_samples(residuals: Array) -> float:
    """The effective sample size of a series, by Bartlett's formula."""
    residuals = residuals[np.isfinite(residuals)]
    if not residuals.any():
        return max(1, len(residuals))
    power = np.abs(np.fft.rfft(residuals / np.abs(residuals).max())) ** 2
    return float(len(residuals) * min(1, 2 * power.mean() ** 2 / np.square(power).mean()))


def _samples(equation: Equation, pieces: Sequence[Piece]) -> float:
    residuals = fitting.all_residuals(equation, pieces, kind=-1)
    return max(_FEWEST_SAMPLES, independent_samples(residuals))


def fit_rising_orders(
    fit_at: Callable[[int], Equation], pieces: Sequence[Piece], above: int = 0
) -> list[Fit]:
    """Fit rising orders, until the last few bring no gain or the data allows no more."""
    known = sum(np.isfinite(piece.y).sum() for piece in pieces)
    weights, fits = 2 + pieces[0].x.shape[1], list[Fit]()
    highest = min(
        max(len(piece.y) for piece in pieces) / 8, min(known / 20, _MOST_WEIGHTS) / weights
    )
    for order in (order for order in ORDERS if order > above):
        if fits and (order > highest or simplest_good(fits).equation.order < order / 4):
            break
        fits.append(Fit.of(fit_at(order), pieces))
    return fits


def memory(equation: Equation, longest: int) -> int:
    """The number of lags, up to `longest`, that hold 99.99% of the impulse response's energy."""
    impulse = scipy.signal.unit_impulse(longest + equation.order + 1)
    responses = [scipy.signal.lfilter(b, [1, *equation.a], impulse)[1:] for b in equation.b]
    remaining = np.square(responses).sum(0)[::-1].cumsum()
    return min(longest, int((remaining > 1e-4 * remaining[-1]).sum()))


def _outlasts_memory(runs: Runs, length: int) -> bool:
    return runs.is_audio or all(
        memory(_fit_low_order(pieces, runs, min(4, 1 + runs.inputs)), length) < length / 2
        for pieces in runs.pieces(length, [0] * runs.inputs)
    )


def _fit_outputs(runs: Runs, length: int, dead_time: list[int]) -> Linear:
    pieces = runs.pieces(length, dead_time)
    return Linear(dead_time, pieces, [_fit_output(own, runs.is_audio) for own in pieces])


def _fit_output(pieces: list[Piece], is_audio: bool) -> list[Fit]:
    plain = _fit_orders(pieces, 0.0, is_audio)
    best, length = simplest_good(plain), max(len(piece.y) for piece in pieces)
    if is_audio or memory(best.equation, length) < length / 4 or not (slope := _slope(pieces)):
        return plain
    summed = _fit_orders(pieces, slope, is_audio)
    rival = simplest_good(summed)
    return summed if _drifts(rival.equation, best.equation, pieces) else plain


def _slope(pieces: Sequence[Piece]) -> float:
    """The RMS change of the output in a step, across any gaps."""
    known = [np.flatnonzero(np.isfinite(piece.y)) for piece in pieces]
    changes = [np.diff(p.y[rows]) / np.diff(rows) for p, rows in zip(pieces, known, strict=True)]
    return float(np.sqrt(np.square(np.concatenate([*changes, [0]])).mean()))


def _drifts(equation: Equation, plain: Equation, pieces: Sequence[Piece]) -> bool:
    """Whether an integrator fits about as well, and is not cancelled by a zero."""
    errors = [fitting.squared_residuals(own, pieces)[-1] for own in (equation, plain)]
    if errors[0] > 2 * errors[1]:
        return False
    gains = equation.slope * equation.b.sum(1) / (1 + equation.a.sum())
    sums = [np.cumsum((piece.x - piece.x.mean(0)) @ gains).std() for piece in pieces]
    length = max(len(piece.y) for piece in pieces)
    spread = np.mean([np.nanstd(piece.y) for piece in pieces])
    return bool(np.mean(sums) > 0.3 * spread) and memory(equation, length) < length / 3


def _fit_orders(pieces: list[Piece], slope: float, is_audio: bool) -> list[Fit]:
    found: list[Equation] = []

    def fit_at(order: int) -> Equation:
        found.append(_fit_order(pieces, order, slope, is_audio, found[-1:]))
        return found[-1]

    return fit_rising_orders(fit_at, pieces)


def _fit_order(
    pieces: list[Piece], order: int, slope: float, is_audio: bool, lower: Sequence[Equation] = ()
) -> Equation:
    start = lower[0].raised(order) if lower else Equation.zeros(pieces, order, slope)
    free = fitting.free_weights(start, has_constant=not is_audio)
    guess = fitting.guess_linear(start, pieces, free)
    return fitting.refine(guess, pieces, free, 30 if order <= 8 else 5)


def _find_dead_time(runs: Runs, length: int) -> list[int]:
    """For each input, the shortest delay with which a model of low order fits about as well as any.

    The response's peak bounds it from above. It is sought on the output that shows that peak best.
    """
    peaks = list(_peaks(runs))
    chosen = [peak for peak, _ in peaks]
    skipped = max(chosen) + 2
    for place, (peak, output) in enumerate(peaks):
        costs: dict[int, float] = {}
        low, high = 0, peak + 2
        while peak and (
            grid := {*np.linspace(low, high, 5).round().astype(int).tolist()} - {*costs}
        ):
            for rows in grid:
                chosen[place] = rows
                pieces = runs.pieces(length, chosen, skipped)[output]
                costs[rows] = fitting.cost(_fit_low_order(pieces, runs, 2), pieces) if pieces else 0
            best = min(rows for rows, cost in costs.items() if cost <= min(costs.values()) + 0.005)
            low = max((rows for rows in costs if rows < best), default=best)
            high = min((rows for rows in costs if rows > best), default=best)
            chosen[place] = best
    spare = 8 if runs.is_audio else 1
    return [max(0, rows - spare) * (rows >= _SHORTEST_DEAD_TIME) for rows in chosen]


def _fit_low_order(pieces: list[Piece], runs: Runs, order: int) -> Equation:
    equation = _fit_order(pieces, 1, 0.0, runs.is_audio)
    return _fit_order(pieces, order, 0.0, runs.is_audio, [equation])


def _peaks(runs: Runs) -> Iterator[tuple[int, int]]:
    """For each input, the lag and the output with the highest whitened cross-correlation.

    A lag that is short, or does not stand out from chance, counts as none.
    """
    x, y = (np.apply_along_axis(_whiten, 0, part) for part in runs.joined())
    lags = runs.longest // 2
    for column in x.T:
        products = scipy.signal.fftconvolve(y, column[::-1, None], axes=0)[len(y) - 1 :][:lags]
        lag, output = map(int, np.unravel_index(np.abs(products).argmax(), products.shape))
        is_clear = abs(products[lag, output]) > _CLEAR_PEAK * math.sqrt(len(y))
        yield lag if is_clear and lag >= _SHORTEST_DEAD_TIME else 0, output


def _whiten(values: Array) -> Array:
    """Whiten a series by linear prediction, with a floor so that an empty band stays empty."""
    known = np.flatnonzero(np.isfinite(values))
    values = np.interp(np.arange(len(values)), known, values[known] - values[known].mean())
    covariances = np.array([values[lag:] @ values[: len(values) - lag] for lag in range(9)])
    covariances[0] = 1.0001 * covariances[0] + 1e-30
    weights = scipy.linalg.solve_toeplitz(covariances[:-1], covariances[1:])
    whitened: Array = scipy.signal.lfilter(np.r_[1, -weights], [1.0], values)
    whitened[:8] = 0
    whitened /= whitened.std() + 1e-30
    return whitened
