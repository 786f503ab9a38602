"""Feedback through a spring or through friction.

A network that only feeds forward cannot extrapolate such a loop, which a few weights hold exactly.
"""

import itertools
import math
from collections.abc import Sequence

import numpy as np

from spirula.tasks.signal import equation as fitting
from spirula.tasks.signal.equation import Equation, Piece
from spirula.tasks.signal.linear import WORTHWHILE, Fit, fit_rising_orders, simplest_good

# For each kind of nonlinearity, the weights of the curve that are fitted.
_SPRING, _FRICTION = (True, True, False, False, False), (False, False, True, True, True)
_LOWEST_SHARPNESS, _FIRST_SHARPNESS, _HIGHEST_SHARPNESS = -5.0, 2.0, 8.0  # as logarithms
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

    best = simplest_good([start, *fit_rising_orders(fit_at, pieces, start.equation.order)])
    return best.equation if best.error < WORTHWHILE * plain.error else plain.equation


def _refine(equation: Equation, pieces: Sequence[Piece], kind: Sequence[bool]) -> Equation:
    """Friction that is too sharp for the time step chatters, so it is blunted and fitted again."""
    equation = fitting.refine(equation, pieces, fitting.free_weights(equation, True, kind), 25)
    for _ in range(2):
        if (sharpness := _smooth_enough(equation)) == equation.curve[4]:
            break
        equation = equation._replace(curve=np.r_[equation.curve[:4], sharpness])
        free = fitting.free_weights(equation, True, (*kind[:4], False))
        equation = fitting.refine(equation, pieces, free, 15)
    return equation


def _smooth_enough(equation: Equation) -> float:
    """The sharpness, lowered until a standstill would be stable with friction twice as steep."""
    step, sharpness = equation.curve[2], min(float(equation.curve[4]), _HIGHEST_SHARPNESS)
    while sharpness > _LOWEST_SHARPNESS:
        slope = 2 * step * math.exp(sharpness)
        if np.abs(np.roots([1, *(equation.a - slope * equation.c)])).max() < 1:
            break
        sharpness -= 0.25
    return sharpness
