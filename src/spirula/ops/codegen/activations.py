"""Functions of vectors, right to a few roundings of their type. NaN goes through them all."""

import functools
import math
from collections.abc import Callable, Sequence

import numpy as np
from numpy.polynomial import Chebyshev, Polynomial

from spirula.ops.codegen.control import named
from spirula.ops.codegen.values import Type, Value, maximum, minimum, where

_LOG_2 = math.log(2)
# tanh(x) / x as a ratio of polynomials in x², fitted to a relative error of 7e-9 up to 8.
_TANH_ABOVE = 1.0, 0.134467948, 0.00357431266, 2.19391129e-05, 1.52924443e-08
_TANH_BELOW = 1.0, 0.467801241, 0.0261748013, 0.00034157175, 8.54768779e-07


def polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    """The lowest power comes first."""
    result = x * coefficients[-1] + coefficients[-2]
    for coefficient in reversed(coefficients[:-2]):
        result = result * x + coefficient
    return result


@functools.cache
def _fit(function: Callable[[float], float], degree: int, reach: float) -> list[float]:
    """The polynomial that meets a function at Chebyshev's points from -reach to reach."""
    series = Chebyshev.interpolate(np.vectorize(function), degree, [-reach, reach])
    return [float(c) for c in series.convert(kind=Polynomial).coef]


def clamp(x: Value, low: float, high: float) -> Value:
    return minimum(high, maximum(low, x))


def _layout(x: Value) -> tuple[Type, int, int]:
    """The whole type of the same size, the bits of the fraction, and the exponent's bias."""
    return (Type("int", 32), 23, 127) if x.type.bits == 32 else (Type("int", 64), 52, 1023)


def _power_slope(r: float) -> float:
    return math.expm1(r * _LOG_2) / r if r else _LOG_2


def _exp_parts(x: Value) -> tuple[Value, Value]:
    """(p, r) with exp(x) = p * (1 + r). It saturates early, so that products stay normal."""
    (whole, fraction, bias), is_single = _layout(x), x.type.bits == 32
    limit, magic = 80 if is_single else 700, 1.5 * 2**fraction + bias
    exponent = clamp(x * (1 / _LOG_2), -limit, limit)
    rounded = exponent + magic  # its last bits are the nearest whole number, plus the bias
    rest = exponent - (rounded - magic)
    slope = polynomial(rest, _fit(_power_slope, 5 if is_single else 10, 0.5))
    return (rounded.view(whole) << fraction).view(x.type), slope * rest


@named
def exp(x: Value) -> Value:
    """It stops at 2^±80 in float32, and at 2^±700 in float64."""
    power, rest = _exp_parts(x)
    return power * rest + power


@named
def expm1(x: Value) -> Value:
    power, rest = _exp_parts(x)
    return power * rest + (power - 1.0)


def _log_ratio(s: Value) -> Value:
    """log((1 + s) / (1 - s)), for s up to 1/3."""
    terms = 7 if s.type.bits == 32 else 16
    return s * polynomial(s * s, [2 / (2 * n + 1) for n in range(terms)])


@named
def log(x: Value) -> Value:
    """For positive, normal x. Infinity gives NaN."""
    whole, fraction, bias = _layout(x)
    exponent = ((x * math.sqrt(2)).view(whole) >> fraction) - bias
    rest = (x.view(whole) - (exponent << fraction)).view(x.type)
    return exponent.to(x.type) * _LOG_2 + _log_ratio((rest - 1.0) / (rest + 1.0)) + (x - x)


@named
def softplus(x: Value) -> Value:
    small = exp(-abs(x))
    return maximum(0.0, x) + _log_ratio(small / (small + 2.0))


@named
def sigmoid(x: Value) -> Value:
    return 1.0 / (exp(-x) + 1.0)


@named
def tanh(x: Value) -> Value:
    if x.type.bits == 64:
        excess = expm1(x + x)
        return excess / (excess + 2.0)
    return _rational_tanh(x, 1)


@named
def gate(x: Value) -> Value:
    """A sigmoid that is sooner ready, for where small values need no relative accuracy."""
    return sigmoid(x) if x.type.bits == 64 else _rational_tanh(x, 0.5) + 0.5


def _rational_tanh(x: Value, scale: float) -> Value:
    """scale * tanh(scale * x), in float32."""
    x = clamp(x, -8 / scale, 8 / scale)
    square = x * x
    fourth = square * square

    def in_halves(terms: Sequence[float], factor: float) -> Value:  # sooner ready than Horner's
        c = [factor * term * scale ** (2 * n) for n, term in enumerate(terms)]
        return (fourth * c[4] + polynomial(square, c[2:4])) * fourth + polynomial(square, c[:2])

    return x * in_halves(_TANH_ABOVE, scale * scale) / in_halves(_TANH_BELOW, 1)


def _scaled_tail(u: float) -> float:
    """The normal's share above x, over exp(-x²/2) and t, where t = 4 / (4 + x) = 0.6 + 0.4 u."""
    t = 0.6 + 0.4 * u
    x = 4 / t - 4
    return math.erfc(x * math.sqrt(0.5)) * math.exp(x * x / 2) / (2 * t)


def normal(x: Value) -> tuple[Value, Value]:
    """The standard normal's share below x, and its density there."""
    bell, t = exp(x * x * -0.5), 4.0 / (abs(x) + 4.0)
    series = polynomial(t * 2.5 - 1.5, _fit(_scaled_tail, 7 if x.type.bits == 32 else 19, 1.0))
    tail = series * t * bell
    return where(x < 0.0, tail, 1.0 - tail), bell * (1 / math.sqrt(2 * math.pi))


@named
def gelu(x: Value) -> Value:
    return x * normal(x)[0]
