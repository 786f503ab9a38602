"""Feedback through a spring or through friction.

A network that only feeds forward cannot extrapolate such a loop, which a few weights hold exactly.
"""

import itertools
import math
from collections.abc import Sequence

import numpy as np

from spirula.tasks.signal import equation as fitting
from spirula.tasks.signal.equation import Equation, Piece
from spirula.tasks.signal.linear import WORTHWHILE, Fit, climb, simplest_good

# The weights of the curve that each kind may move.
_SPRING, _FRICTION = (True, True, False, False, False), (False, False, True, True, True)
_FIRST_SHARPNESS = 2.0  # as a logarithm
_HIGHEST_START = 4  # a loop is sought at low orders, where the fit does not get stuck


def fit_feedback(linear: Sequence[Fit], pieces: Sequence[Piece]) -> Equation:
    """An equation with a loop if one does clearly better, or else the best of the linear fits."""
    plain, found = simplest_good(linear), []
    for fit, kind in itertools.product(linear[:_HIGHEST_START], (_SPRING, _FRICTION)):
        first, curve = np.eye(1, fit.equation.order)[0], np.array([0, 0, 0, 0, _FIRST_SHARPNESS])
        equation = _refine(fit.equation._replace(c=first, curve=curve), pieces, kind)
        found.append((Fit.of(equation, pieces), kind))
    start = simplest_good([fit for fit, _ in found])
    if start.error > min(fit.error for fit in linear[:_HIGHEST_START]) * WORTHWHILE:
        return plain.equation
    kind, raised = next(kind for fit, kind in found if fit is start), [start.equation]

    def fit_at(order: int) -> Equation:
        raised.append(_refine(raised[-1].raised(order), pieces, kind))
        return raised[-1]

    best = simplest_good([start, *climb(fit_at, pieces, start.equation.order)])
    return best.equation if best.error < WORTHWHILE * plain.error else plain.equation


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
