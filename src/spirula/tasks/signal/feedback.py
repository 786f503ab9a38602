"""Feedback through a spring or through friction, and the `Plant` that runs the equations found.

A network that only feeds forward cannot extrapolate such a loop, which a few weights hold exactly.
"""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import scipy.signal
import torch

from spirula.models.plant import Plant
from spirula.ops import Array
from spirula.tasks.signal import equation as fitting
from spirula.tasks.signal.equation import Equation, Piece
from spirula.tasks.signal.linear import Fit, climb, simplest_good

_CURVES = {  # the weights that each kind may move, and where its sharpness starts
    (True, True, False, False, False): 0.0,
    (False, False, True, True, True): 2.0,
}
_HIGHEST_START = 4  # a loop is sought at low orders, where the fit does not get stuck
_WORTHWHILE = 0.75  # of the linear model's validation error
_PASSES = 4, 6, 8, 12, 16, 24, 32
_LEVELS = 0.2, 1.0, 1.5  # times the record's inputs, at which the passes should converge


class Unrolling(NamedTuple):
    """How passes find a loop's solution. They converge sooner with a line moved from f into A."""

    passes: int = 0
    relaxation: float = 0.0
    line: float = 0.0
    reach: float = 0.0


def fit_feedback(linear: Sequence[Fit], pieces: Sequence[Piece]) -> tuple[Equation, Unrolling]:
    """An equation with a loop if one does clearly better, or else the best of the linear fits."""
    plain, found = simplest_good(linear), []
    for fit, (moving, sharpness) in itertools.product(linear[:_HIGHEST_START], _CURVES.items()):
        first = np.eye(1, fit.equation.order)[0]
        equation = fit.equation._replace(c=first, curve=np.array([0, 0, 0, 0, sharpness]))
        free = fitting.free_weights(equation, True, moving)
        equation = fitting.refine(equation, pieces, free, 20)
        found.append((Fit(equation, fitting.validation_error(equation, pieces)), moving))
    start = simplest_good([fit for fit, _ in found])
    if start.error > min(fit.error for fit in linear[:_HIGHEST_START]) * _WORTHWHILE:
        return plain.equation, Unrolling()
    moving, raised = next(moving for fit, moving in found if fit is start), [start.equation]

    def fit_at(order: int) -> Equation:
        equation = raised[-1].raised(order)
        raised.append(
            fitting.refine(equation, pieces, fitting.free_weights(equation, True, moving), 30)
        )
        return raised[-1]

    best = simplest_good([start, *climb(fit_at, pieces, start.equation.order)])
    if best.error < _WORTHWHILE * plain.error and (unrolling := _unroll(best.equation, pieces)):
        return best.equation, unrolling
    return plain.equation, Unrolling()


def _unroll(equation: Equation, pieces: Sequence[Piece]) -> Unrolling | None:
    """The fewest passes that match the exact loop to well within its own error.

    If none do so on inputs larger than the record's, the nearest of those that match on the record.
    """
    x = max((piece.x for piece in pieces), key=np.var)[:8192]
    rest, level = resting_point([equation], x.shape[1])
    x = np.concatenate([scale * (x - rest) for scale in _LEVELS])
    exact = _exact_run(equation, x, rest, level[0])
    exact = np.where(np.isfinite(exact), exact, 0)
    seen = len(x) * 2 // 3
    reach, tolerance = 2 * np.abs(exact[:seen]).max(), 0.1 * misfit(equation, pieces)
    forces = _force(equation, level[0] + exact[:seen]) - _force(equation, level[0])
    stiffness, options = forces @ exact[:seen] / (exact[:seen] @ exact[:seen] + 1e-30), []
    for times, relaxation in itertools.product((1, 2, 3, 0), (1.0, 0.7, 0.5)):
        line = times * stiffness
        a, c = [1, *(equation.a - line * equation.c)], [0, *equation.c]
        if np.abs(np.roots(a)).max() >= 1:
            continue
        v = forced = sum(
            scipy.signal.lfilter(b, a, u) for b, u in zip(equation.b, x.T, strict=True)
        )
        for passes in range(1, _PASSES[-1] + 1):
            bounded = np.clip(v, -reach, reach)
            force = (
                _force(equation, level[0] + bounded) - _force(equation, level[0]) - line * bounded
            )
            v = v + relaxation * (forced + scipy.signal.lfilter(c, a, force) - v)
            if passes in _PASSES and (v - exact)[:seen].std() < tolerance:
                beyond = max(tolerance, (v - exact)[seen:].std())
                options.append((beyond, Unrolling(passes, relaxation, line, reach)))
                if beyond == tolerance:
                    break
    return min(options)[1] if options else None


def _force(equation: Equation, v: Array) -> Array:
    square, cube, step, kink, sharpness = equation.curve
    force: Array = v * v * (square + cube * v) + (step + kink * v) * np.tanh(np.exp(sharpness) * v)
    return force


def _exact_run(equation: Equation, x: Array, rest: Array, level: float) -> Array:
    """v's distance from its resting level, for inputs at a distance x from theirs."""
    lead = 4096
    x = np.pad(x, [(lead, 0), (0, 0)]) + rest
    return equation.simulate(x, np.zeros(equation.order))[lead:] - level


def misfit(equation: Equation, pieces: Sequence[Piece]) -> float:
    """The spread of what v misses on the training rows."""
    misses = [
        fitting.misses(equation, equation.simulate(piece.x, start), piece.y)[0]
        for piece, start in zip(pieces, equation.starts, strict=True)
    ]
    known = (joined := np.concatenate(misses))[np.isfinite(joined)]
    return max(1e-7, float(known.std())) if len(known) else 1.0


def resting_point(equations: Sequence[Equation], inputs: int) -> tuple[Array, Array]:
    """The scaled inputs at rest, and each v there.

    They are the mean inputs or, with integrators, the nearest ones that hold those still.
    """
    rest, summed = np.zeros(inputs), [equation for equation in equations if equation.slope]
    if summed:
        gains, constants = [e.b.sum(1) for e in summed], [e.constant[0] for e in summed]
        rest = -np.linalg.lstsq(gains, constants)[0]
    return rest, np.array([0.0 if e.slope else _level(e, rest) for e in equations])


def _level(equation: Equation, rest: Array) -> float:
    level = float((equation.b.sum(1) @ rest + equation.constant[0]) / (1 + equation.a.sum()))
    if not len(equation.c):
        return level
    return float(equation.simulate(np.tile(rest, (1 << 16, 1)), np.zeros(equation.order))[-1])


def make_plant(
    equations: Sequence[Equation], unrollings: Sequence[Unrolling], errors: Sequence[float]
) -> Plant:
    """The plant, whose inputs are counted from their resting point."""
    inputs, order = len(equations[0].b), max(equation.order for equation in equations)
    plant = Plant(inputs, len(equations), order, max(own.passes for own in unrollings))
    plant.level.copy_(torch.tensor(resting_point(equations, inputs)[1]))
    plant.error.copy_(torch.tensor(errors))
    for output, (equation, unrolling) in enumerate(zip(equations, unrollings, strict=True)):
        equation = equation.raised(order)
        a = equation.a - (unrolling.line * equation.c if unrolling.passes else 0)
        plant.response.a[output :: len(equations)] = torch.tensor(a)
        plant.response.b[output :: len(equations)] = torch.tensor(equation.b)
        if unrolling.passes:
            plant.loop.a[output], plant.loop.b[output, 1:] = map(torch.tensor, (a, equation.c))
            curve = -unrolling.line, *equation.curve[:4], math.exp(equation.curve[4])
            plant.curve[:, output] = torch.tensor(curve, dtype=torch.float64)
            plant.reach[output], plant.relaxation[output] = unrolling.reach, unrolling.relaxation
    return plant
