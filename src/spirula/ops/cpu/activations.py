"""Activation functions on vectors, exact to the rounding of their type."""

import math

from spirula.ops.cpu.jit import Array, inline
from spirula.ops.cpu.simd import WIDE, Vector, lanes, minimum, power_of_two, splat

_LOG_2 = math.log(2)
_TAYLOR = tuple(_LOG_2**n / math.factorial(n) for n in range(14))


@inline
def exp(like: Array, x: Vector) -> Vector:
    """It saturates early, so that the result and its products stay normal numbers."""
    limit = splat(like, 80 if lanes(like) > WIDE else 700)
    power, rest = power_of_two(minimum(limit, minimum(limit, x * (-1 / _LOG_2)) * -1.0))
    terms = 7 if lanes(like) > WIDE else 14
    value = splat(like, _TAYLOR[terms - 1])
    for n in range(terms - 2, -1, -1):
        value = value * rest + _TAYLOR[n]
    return value * power


@inline
def sigmoid(like: Array, x: Vector) -> Vector:
    return splat(like, 1) / (exp(like, x * -1.0) + 1.0)
