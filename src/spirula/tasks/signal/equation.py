"""One output's difference equation, fitted to its free run by Levenberg-Marquardt.

    A v = B x + C f(v) + constant,  f(v) = p v² + q v³ + (r + s v) tanh(exp(k) v)

Here the loop runs exactly, step by step. `Plant` unrolls it for use in a model.
"""

import math
from collections.abc import Sequence
from contextlib import ContextDecorator
from typing import NamedTuple, Self

import numpy as np
import scipy.linalg  # its BLAS must be loaded before `on_one_thread` looks for it
from threadpoolctl import threadpool_limits

from spirula import ops
from spirula.ops import Array

_PATIENCE = 10  # the damping may rise this many times in one step

# NumPy, SciPy and torch each have their own threads, which only hinder each other on small jobs.
on_one_thread: ContextDecorator = threadpool_limits.wrap(limits=1, user_api="blas")


class Piece(NamedTuple):
    """A stretch of a run, with one output. It need not start at rest."""

    x: Array  # (time, inputs)
    y: Array  # (time,), NaN where it is not to be fitted
    held: Array  # (time,), NaN but for the validation rows


class Equation(NamedTuple):
    a: Array  # (order,), from lag 1
    b: Array  # (inputs, order + 1), from lag 0
    constant: Array  # (1,)
    c: Array  # (order,), from lag 1; empty in a linear equation
    curve: Array  # p, q, r, s and k; empty in a linear equation
    starts: Array  # (pieces, order), added in the first steps in the place of the unknown past
    slope: float = 0.0  # if not 0, the output is this times the running sum of v

    @classmethod
    def zeros(cls, pieces: Sequence[Piece], order: int, slope: float) -> Self:
        b, none = np.zeros((pieces[0].x.shape[1], order + 1)), np.zeros(0)
        return cls(
            np.zeros(order), b, np.zeros(1), none, none, np.zeros((len(pieces), order)), slope
        )

    @property
    def order(self) -> int:
        return len(self.a)

    @property
    def shared_size(self) -> int:
        """How many weights there are, apart from the starts."""
        return sum(part.size for part in self[:5])

    def raised(self, order: int) -> Self:
        """The same equation, written at a higher order."""

        def pad(values: Array) -> Array:
            return np.pad(values, [(0, 0)] * (values.ndim - 1) + [(0, order - self.order)])

        c = pad(self.c) if len(self.c) else self.c
        return self._replace(a=pad(self.a), b=pad(self.b), c=c, starts=pad(self.starts))

    def moved(self, step: Array) -> Self:
        """Return the equation with a step added to its weights, in the order of its fields."""
        parts = np.split(step, np.cumsum([part.size for part in self[:5]]))
        a, b, constant, c, curve, starts = (
            own + part.reshape(own.shape) for own, part in zip(self[:6], parts, strict=True)
        )
        return type(self)(a, b, constant, c, curve, starts, self.slope)

    def simulate(self, x: Array, start: Array) -> Array:
        """Return v of shape (time,), for inputs x of shape (time, inputs)."""
        return ops.simulate_equation(x, *self[:5], start)

    def jacobian(self, x: Array, start: Array, measured: Array | None = None) -> Array:
        """(time, weights): v's derivatives, by the shared weights and then by `start`.

        With `measured`, that stands for v's own past in the derivatives by A.
        """
        result = np.empty((len(x), self.shared_size + self.order))
        ops.simulate_equation(x, *self[:5], start, result, measured)
        return result

    def poles(self) -> Array:
        return np.roots([1, *self.a])


def residuals(equation: Equation, v: Array, y: Array) -> list[Array]:
    """The residuals that the fit minimises. Each is NaN where y is.

    A running sum is fitted to both the slope and the position. The slope alone would let it drift,
    and the position alone leaves its quick moves free.
    """
    if not equation.slope:
        return [y - v]
    return [_slopes(y, equation.slope) - v, y - equation.slope * np.cumsum(v)]


def all_residuals(equation: Equation, pieces: Sequence[Piece], kind: int = 0) -> Array:
    """One kind of residual, on the training rows of all pieces, concatenated."""
    found = []
    for piece, start in zip(pieces, equation.starts, strict=True):
        residual = residuals(equation, equation.simulate(piece.x, start), piece.y)[kind]
        found.append(_known(residual, residual, bool(kind and equation.slope)))
    return np.concatenate(found)


def _slopes(y: Array, unit: float) -> Array:
    return np.diff(y, prepend=np.nan) / unit


def _known(values: Array, residual: Array, is_position: bool) -> Array:
    """The rows that have a target. A position's unknown start is taken off."""
    rows = values[~np.isnan(residual)]
    return rows - rows.mean(0) if is_position and len(rows) else rows


@np.errstate(all="ignore")
def squared_residuals(equation: Equation, pieces: Sequence[Piece]) -> Array:
    """The sum of squares of each kind of residual. It is infinite if the run overflows."""
    total: Array = np.full(1 + bool(equation.slope), 1e-20)
    for piece, start in zip(pieces, equation.starts, strict=True):
        if not np.isfinite(v := equation.simulate(piece.x, start)).all():
            return np.full_like(total, np.inf)
        for kind, residual in enumerate(residuals(equation, v, piece.y)):
            total[kind] += np.square(_known(residual, residual, kind == 1)).sum()
    total[np.isnan(total)] = np.inf
    return total


def _slowest(pieces: Sequence[Piece]) -> float:
    """The largest pole that the pieces can tell from a constant or from an integrator."""
    return 1 - 2 / max(4, *(len(piece.y) for piece in pieces))


def cost(equation: Equation, pieces: Sequence[Piece]) -> float:
    """The log of the training error, or infinity if a pole is too slow for the data."""
    if not np.isfinite(equation.a).all() or np.abs(equation.poles()).max() > _slowest(pieces):
        return math.inf
    return float(np.log(squared_residuals(equation, pieces)).mean() / 2)


@np.errstate(all="ignore")
def validation_error(equation: Equation, pieces: Sequence[Piece]) -> float:
    """The RMS error on the validation rows; for a running sum, its geometric mean with the slope's.

    The starts are found again from each piece's first rows. Fitted to the whole of it, a slow mode
    could follow a disturbance through the validation rows.
    """
    heads = [Piece(*(part[: max(len(p.y) // 8, 4 * equation.order)] for part in p)) for p in pieces]
    equation = refine(equation, heads, np.zeros(equation.shared_size, bool), 2)
    errors = []
    for piece, start in zip(pieces, equation.starts, strict=True):
        y = np.where(np.isnan(piece.y), piece.held, piece.y)
        own = residuals(equation, equation.simulate(piece.x, start), y)
        if equation.slope:
            own[1] -= np.nanmean(own[1][np.isfinite(piece.y)])
        errors.append(np.array(own)[:, np.isfinite(piece.held)])
    squares = [row[~np.isnan(row)] ** 2 for row in np.concatenate(errors, axis=1)]
    logs = [np.log(row.mean() + 1e-18) for row in squares if len(row)]
    return float(np.exp(np.mean(logs) / 2)) if logs else math.inf


class _Steps:
    """The least-squares steps from an equation, at any damping."""

    @np.errstate(all="ignore")
    def __init__(
        self, equation: Equation, pieces: Sequence[Piece], free: Array, by_measured: bool = False
    ) -> None:
        order, shared = equation.order, len(free)
        self.free = np.r_[free, np.ones(equation.starts.size, bool)]
        matrix, vector = np.zeros((len(self.free),) * 2), np.zeros(len(self.free))
        weights = [1.0] if by_measured else 1 / squared_residuals(equation, pieces)
        for place, (piece, start) in enumerate(zip(pieces, equation.starts, strict=True)):
            own_residuals = residuals(equation, v := equation.simulate(piece.x, start), piece.y)
            measured = v + bridged(own_residuals[0]) if by_measured else None
            jacobian = equation.jacobian(piece.x, start, measured)
            own = np.r_[:shared, shared + place * order + np.arange(order)]
            for kind, (weight, residual) in enumerate(zip(weights, own_residuals, strict=False)):
                columns = equation.slope * np.cumsum(jacobian, 0) if kind else jacobian
                columns = _known(columns, residual, kind == 1)
                matrix[np.ix_(own, own)] += weight * (columns.T @ columns)
                vector[own] += weight * (columns.T @ _known(residual, residual, kind == 1))
        self.free &= np.diag(matrix) > 0
        self.scale = np.sqrt(np.diag(matrix))[self.free]
        self.matrix = matrix[np.ix_(self.free, self.free)] / np.outer(self.scale, self.scale)
        self.vector = vector[self.free] / self.scale

    def at(self, damping: float) -> Array:
        """The step, which is zero if rounding or an overflow leaves none."""
        step = np.zeros(len(self.free))
        try:
            factor = scipy.linalg.cho_factor(self.matrix + damping * np.eye(len(self.matrix)))
            step[self.free] = scipy.linalg.cho_solve(factor, self.vector) / self.scale
        except ValueError:
            pass
        return step


def bridged(values: Array) -> Array:
    known = np.flatnonzero(~np.isnan(values))
    return np.interp(np.arange(len(values)), known, values[known]) if len(known) else 0 * values


def free_weights(equation: Equation, has_constant: bool, curve: Sequence[bool] = ()) -> Array:
    """Which of the weights that all pieces share may move."""
    filters = np.ones(equation.a.size + equation.b.size, bool)
    return np.array([*filters, has_constant, *[True] * len(equation.c), *curve])


def guess_linear(start: Equation, pieces: Sequence[Piece], free: Array) -> Equation:
    """The best of a few iterations of Steiglitz and McBride (1965), which need no good start.

    Each is a linear regression on the measured outputs, filtered by the last denominator.
    """
    found, slowest = [equation := start], _slowest(pieces) ** 1.5
    for _ in range(6):
        equation = equation.moved(_Steps(equation, pieces, free, by_measured=True).at(1e-12))
        poles = equation.poles()
        if (sizes := np.abs(poles)).max() > slowest:  # mirror them into that circle
            poles = poles * (slowest / np.maximum(sizes, slowest)) ** 2
            equation = equation._replace(a=np.poly(poles).real[1:].copy())
            fixed_poles = np.r_[np.zeros(equation.order, bool), free[equation.order :]]
            equation = equation.moved(_Steps(equation, pieces, fixed_poles).at(1e-12))
        found.append(equation)
    return min(found, key=lambda equation: cost(equation, pieces))


def refine(equation: Equation, pieces: Sequence[Piece], free: Array, most_steps: int) -> Equation:
    """The nearest equation whose free run has the least error."""
    damping, error = 1e-6, cost(equation, pieces)
    for _ in range(most_steps):
        steps = _Steps(equation, pieces, free)
        for attempt in range(_PATIENCE):  # noqa: B007
            if (lower := cost(moved := equation.moved(steps.at(damping)), pieces)) < error:
                break
            damping *= 10
        else:
            break
        equation, gain, error, damping = moved, error - lower, lower, max(damping / 10, 1e-13)
        if gain < 1e-3 and (attempt or damping < 1e-9):
            break
    return equation
