"""Feedback through a spring or through friction, and the `Plant` that runs the equations found.

A network that only feeds forward cannot extrapolate such a loop, which a few weights hold exactly.
"""

import itertools
import math
from collections.abc import Sequence

import numpy as np
import torch

from spirula.models.plant import Plant
from spirula.ops import Array
from spirula.tasks.signal import equation as fitting
from spirula.tasks.signal.equation import Equation, Piece
from spirula.tasks.signal.linear import Fit, climb, simplest_good

# The weights of the curve that each kind may move.
_SPRING, _FRICTION = (True, True, False, False, False), (False, False, True, True, True)
_FIRST_SHARPNESS = 2.0  # as a logarithm
_HIGHEST_START = 4  # a loop is sought at low orders, where the fit does not get stuck
_WORTHWHILE = 0.75  # of the linear model's validation error
_REACH = 2.0  # times the largest v on the record; further out, the curve is flat


def fit_feedback(linear: Sequence[Fit], pieces: Sequence[Piece]) -> Equation:
    """An equation with a loop if one does clearly better, or else the best of the linear fits."""
    plain, found = simplest_good(linear), []
    for fit, kind in itertools.product(linear[:_HIGHEST_START], (_SPRING, _FRICTION)):
        first, curve = np.eye(1, fit.equation.order)[0], np.array([0, 0, 0, 0, _FIRST_SHARPNESS])
        equation = _refine(fit.equation._replace(c=first, curve=curve), pieces, kind)
        found.append((Fit.of(equation, pieces), kind))
    start = simplest_good([fit for fit, _ in found])
    if start.error > min(fit.error for fit in linear[:_HIGHEST_START]) * _WORTHWHILE:
        return plain.equation
    kind, raised = next(kind for fit, kind in found if fit is start), [start.equation]

    def fit_at(order: int) -> Equation:
        raised.append(_refine(raised[-1].raised(order), pieces, kind))
        return raised[-1]

    best = simplest_good([start, *climb(fit_at, pieces, start.equation.order)])
    return best.equation if best.error < _WORTHWHILE * plain.error else plain.equation


def _refine(equation: Equation, pieces: Sequence[Piece], kind: Sequence[bool]) -> Equation:
    """Friction that is too sharp for the time step chatters, so it is blunted and fitted again."""
    equation = fitting.refine(equation, pieces, fitting.free_weights(equation, True, kind), 25)
    for _ in range(2):
        if not _chatters(equation):
            break
        while _chatters(equation):
            equation = equation._replace(curve=equation.curve - [0, 0, 0, 0, 0.25])
        free = fitting.free_weights(equation, True, (*kind[:4], False))
        equation = fitting.refine(equation, pieces, free, 15)
    return equation


def _chatters(equation: Equation) -> bool:
    """Whether a standstill would be unstable if the friction were twice as steep there."""
    step, sharpness = equation.curve[2], equation.curve[4]
    if sharpness < -5:
        return False
    slope = 2 * step * math.exp(min(sharpness, 30))
    return bool(np.abs(np.roots([1, *(equation.a - slope * equation.c)])).max() > 1)


def misfit(equation: Equation, pieces: Sequence[Piece]) -> float:
    """The spread of what v misses on the training rows."""
    known = fitting.all_misses(equation, pieces)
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
    equations: Sequence[Equation], pieces: Sequence[Sequence[Piece]], origins: Array
) -> Plant:
    """The plant, whose inputs count from their resting point and whose outputs from their mean.

    Args:
        pieces: what each equation was fitted to.
        origins: (outputs,), from where those pieces' targets count.
    """
    inputs, order = len(equations[0].b), max(equation.order for equation in equations)
    plant = Plant(inputs, len(equations), order, any(len(equation.c) for equation in equations))
    levels = resting_point(equations, inputs)[1]
    for output, (equation, own) in enumerate(zip(equations, pieces, strict=True)):
        plant.level[output] = levels[output] + (0 if equation.slope else origins[output])
        plant.error[output] = misfit(equation, own)
        reach = _REACH * max(
            np.abs(equation.simulate(piece.x, start) - levels[output]).max()
            for piece, start in zip(own, equation.starts, strict=True)
        )
        equation = equation.raised(order)
        plant.response.a[output :: len(equations)] = torch.tensor(equation.a)
        plant.response.b[output :: len(equations)] = torch.tensor(equation.b)
        if plant.loop and len(equation.c):
            plant.loop.a[output], plant.loop.c[output] = map(torch.tensor, (equation.a, equation.c))
            curve = *equation.curve[:4], math.exp(equation.curve[4]), levels[output], reach
            plant.loop.curve[:, output] = torch.tensor(curve, dtype=torch.float64)
    return plant
