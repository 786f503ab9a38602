"""Functions on vectors, exact to the rounding of their type. `like` is an array of that type."""

import math

from spirula.ops.cpu.jit import Array, inline
from spirula.ops.cpu.simd import WIDE, Vector, if_less, lane, lanes, power_of_two, splat, with_lane

_LOG_2 = math.log(2)
_TAYLOR = tuple(_LOG_2**n / math.factorial(n) for n in range(14))
_ERFC = (
    1.061405429,
    -1.453152027,
    1.421413741,
    -0.284496736,
    0.254829592,
)  # Abramowitz, Stegun 7.1.26


@inline
def minimum(left: Vector, right: Vector) -> Vector:
    """It is `right` where either is NaN."""
    return if_less(left, right, left, right)


@inline
def maximum(left: Vector, right: Vector) -> Vector:
    """It is `right` where either is NaN."""
    return if_less(right, left, left, right)


@inline
def absolute(x: Vector) -> Vector:
    return maximum(x * -1.0, x)


@inline
def _exp_parts(like: Array, x: Vector) -> tuple[Vector, Vector]:
    """(p, r) with exp(x) = p * (1 + r). It saturates early, so that products stay normal."""
    limit = splat(like, 80 if lanes(like) > WIDE else 700)
    power, rest = power_of_two(minimum(limit, maximum(limit * -1.0, x * (1 / _LOG_2))))
    terms = 8 if lanes(like) > WIDE else 14
    value = splat(like, _TAYLOR[terms - 1])
    for n in range(terms - 2, 0, -1):
        value = value * rest + _TAYLOR[n]
    return power, value * rest


@inline
def exp(like: Array, x: Vector) -> Vector:
    power, rest = _exp_parts(like, x)
    return power * rest + power


@inline
def sigmoid(like: Array, x: Vector) -> Vector:
    return splat(like, 1) / (exp(like, x * -1.0) + 1.0)


@inline
def tanh(like: Array, x: Vector) -> Vector:
    power, rest = _exp_parts(like, x + x)
    excess = power * rest + (power - 1.0)  # exp(2x) - 1, without cancellation near zero
    return excess / (excess + 2.0)


@inline
def normal(like: Array, x: Vector) -> tuple[Vector, Vector]:
    """The standard normal's share below x, and its density there."""
    bell = exp(like, x * x * -0.5)
    if lanes(like) == WIDE:
        share = x
        for index in range(WIDE):
            share = with_lane(share, index, math.erfc(lane(x, index) * -math.sqrt(0.5)) / 2)
    else:
        t = splat(like, 1) / (absolute(x) * (0.3275911 * math.sqrt(0.5)) + 1.0)
        series = splat(like, 0)
        for coefficient in _ERFC:
            series = (series + coefficient / 2) * t
        share = if_less(x, splat(like, 0), series * bell, splat(like, 1) - series * bell)
    return share, bell * (1 / math.sqrt(2 * math.pi))
