"""The making of the kernel: B/A + h0 at the roots of unity, and back, in float64.

A period that the FFT can split is transformed directly. Any other goes through Bluestein's chirp,
which turns the transform into a convolution of any convenient size.
"""

import functools
import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from spirula.ops.cpu import runtime
from spirula.ops.cpu.activations import minimum
from spirula.ops.cpu.fft import conjugate, get, put, transform, untransform
from spirula.ops.cpu.fft_plan import Plan, choose_shape, make_plan, radices
from spirula.ops.cpu.jit import Array, inline, kernel, routine
from spirula.ops.cpu.poles import is_stable
from spirula.ops.cpu.runtime import aligned, array
from spirula.ops.cpu.simd import (
    WIDE,
    Vector,
    load_some,
    pair,
    parts,
    splat,
    store,
    store_some,
)
from spirula.ops.reference.filters import POLE_ON_BIN

_CYCLES_PER_TAP = 10
_LOW_ORDER, _SHORTEST_PERIOD = 8, 1024


class Evaluator(NamedTuple):
    """Takes real polynomials of a set length to the roots of unity, each up to a fixed phase."""

    plan: Plan
    chirp: Array  # empty for a direct transform
    response: Array  # the spectrum of the chirp's filter


class Circle(NamedTuple):
    period: int
    coefficients: Evaluator
    taps: Evaluator
    bins: int
    weights: Array  # what each bin counts for in the inverse transform, with its phase


@routine
def _evaluate(values: Array, buffer: Array, evaluator: Evaluator) -> None:
    plan, chirp, response = evaluator
    zero, filled = splat(buffer, 0), -(-len(values) // WIDE)
    for v in range(filled):
        real = load_some(buffer, values, v * WIDE, len(values) - v * WIDE)
        put(buffer, v, get(chirp, v) * real if len(chirp) else pair(real, zero))
    for v in range(filled, plan.size // WIDE):
        put(buffer, v, pair(zero, zero))
    transform(buffer, plan)
    if len(chirp):
        for v in range(plan.size // WIDE):
            put(buffer, v, get(buffer, v) * get(response, v))
        untransform(buffer, plan)


@routine
def _interpolate(buffer: Array, bins: int, evaluator: Evaluator, values: Array) -> None:
    """The adjoint of `_evaluate`."""
    plan, chirp, response = evaluator
    if len(chirp):
        for v in range(-(-bins // WIDE), plan.size // WIDE):
            put(buffer, v, pair(splat(buffer, 0), splat(buffer, 0)))
        transform(buffer, plan)
        for v in range(plan.size // WIDE):
            put(buffer, v, get(buffer, v) * conjugate(get(response, v)))
    untransform(buffer, plan)
    for v in range(-(-len(values) // WIDE)):
        value = get(buffer, v) * conjugate(get(chirp, v)) if len(chirp) else get(buffer, v)
        store_some(values, v * WIDE, len(values) - v * WIDE, parts(value)[0])


@inline
def _power(value: Vector) -> Vector:
    real, imaginary = parts(value)
    return real * real + imaginary * imaginary


@routine
def _evaluate_row(lead: float, row: Array, line: Array, buffer: Array, circle: Circle) -> float:
    """Evaluate the polynomial [lead, *row], and return the sum of its squared coefficients."""
    line[0], energy = lead, splat(line, 0)
    for at in range(0, len(row), WIDE):
        value = load_some(line, row, at, len(row) - at)
        store_some(line, 1 + at, len(row) - at, value)
        energy += value * value
    _evaluate(line, buffer, circle.coefficients)
    store(buffer, len(buffer) - WIDE, energy)
    total = lead * lead
    for lane in range(len(buffer) - WIDE, len(buffer)):
        total += buffer[lane]
    return total


@routine
def _reciprocal(a: Array, line: Array, buffer: Array, circle: Circle) -> None:
    """1/A at every bin, or NaN if a pole sits on one."""
    energy = _evaluate_row(1.0, a, line, buffer, circle)
    for unused in range(circle.bins, -(-circle.bins // WIDE) * WIDE):
        buffer[unused // WIDE * WIDE + unused] = energy
    least = splat(buffer, np.inf)
    for v in range(-(-circle.bins // WIDE)):
        power = _power(get(buffer, v))
        least = minimum(least, power)
        put(buffer, v, conjugate(get(buffer, v)) * (splat(buffer, 1) / power))
    store(buffer, len(buffer) - WIDE, least)
    for lane in range(len(buffer) - WIDE, len(buffer)):
        if buffer[lane] < POLE_ON_BIN**2 * energy:
            buffer[0] = np.nan


@kernel
def _fold(
    a: Array, b: Array, h0: Array, taps: Array, start: int, stop: int,
    circle: Circle, line: Array, buffers: Array,
) -> None:  # fmt: skip
    inverse, work, sharing = buffers[0], buffers[1], len(b) // len(a)
    for channel in range(start, stop):
        if channel == start or channel % sharing == 0:
            _reciprocal(a[channel // sharing], line, inverse, circle)
        _evaluate_row(0.0, b[channel], line, work, circle)
        for v in range(-(-circle.bins // WIDE)):
            put(work, v, get(work, v) * get(inverse, v) * get(circle.weights, v))
        _interpolate(work, circle.bins, circle.taps, taps[channel, : circle.period])
        taps[channel, 0] += h0[channel]


@kernel
def _fold_backward(
    dtaps: Array, a: Array, b: Array, da: Array, db: Array, start: int, stop: int,
    circle: Circle, line: Array, buffers: Array,
) -> None:  # fmt: skip
    inverse, work, numerator, total = buffers[0], buffers[1], buffers[2], buffers[3]
    sharing = len(b) // len(a)
    for channel in range(start, stop):
        is_first = channel == start or channel % sharing == 0
        if is_first:
            _reciprocal(a[channel // sharing], line, inverse, circle)
        _evaluate_row(0.0, b[channel], line, numerator, circle)
        _evaluate(dtaps[channel, : circle.period], work, circle.taps)
        for v in range(-(-circle.bins // WIDE)):
            gradient = get(work, v) * conjugate(get(inverse, v) * get(circle.weights, v))
            term = gradient * conjugate(get(inverse, v) * get(numerator, v))
            put(total, v, term * -1.0 if is_first else get(total, v) - term)
            put(work, v, gradient)
        _interpolate(work, circle.bins, circle.coefficients, line)
        for j in range(b.shape[1]):
            db[channel, j] = line[j + 1]
        if channel + 1 == stop or (channel + 1) % sharing == 0:
            _interpolate(total, circle.bins, circle.coefficients, line)
            row = da[channel // sharing]
            for j in range(len(row)):
                row[j] = line[j + 1]


@kernel
def _transform(buffer: Array, plan: Plan) -> None:
    transform(buffer, plan)


def _as_vectors(values: Array) -> Array:
    padded = np.pad(values, (0, -len(values) % WIDE)).reshape(-1, WIDE)
    vectors = aligned((len(padded), 2, WIDE), np.float64)
    vectors[:, 0], vectors[:, 1] = padded.real, padded.imag
    return vectors.reshape(-1)


def _chirp(period: int, count: int) -> Array:
    half_turns: Array = np.arange(count) ** 2 % (2 * period) / period
    return np.exp(1j * np.pi * half_turns)


@functools.lru_cache(maxsize=32)
def _bluestein(period: int, size: int) -> Evaluator:
    bins, plan = period // 2 + 1, make_plan(size, 1, 8)
    chirp = _chirp(period, size)
    # Negative lags wrap to the end, where the modulus x^size - i turns them by -i.
    lags = np.concatenate([chirp[:bins].conj(), -1j * chirp[size - bins : 0 : -1].conj()])
    response = _as_vectors(lags / size)
    _transform(response, plan)
    return Evaluator(plan, _as_vectors(chirp), response)


@functools.lru_cache(maxsize=32)
def _circle_of_sizes(period: int, short: int, long: int) -> Circle:
    if not short:
        direct = Evaluator(make_plan(period, 1, 8, 0.0), np.empty(0), np.empty(0))
        return Circle(period, direct, direct, period, _as_vectors(np.full(period, 1 / period)))
    bins = period // 2 + 1  # the others are these bins' conjugates
    weights = _chirp(period, bins).conj() * 2 / period
    weights[[0, -1]] /= 2
    return Circle(
        period, _bluestein(period, short), _bluestein(period, long), bins, _as_vectors(weights)
    )


def _circle(period: int, order: int, length: int) -> Circle:
    if period % WIDE**2 == 0 and radices(period // WIDE):
        return _circle_of_sizes(period, 0, 0)
    shapes = (choose_shape(period // 2 + count, 1, 8) for count in (order + 1, length))
    return _circle_of_sizes(period, *(size * columns for size, columns in shapes))


def _shortest_period(a: Tensor, period: int) -> int:
    """Low-order responses that die out long before the period fold alike at a shorter one."""
    order, shorter = a.shape[1], _SHORTEST_PERIOD
    while order <= _LOW_ORDER and 3 * shorter <= period:
        # Even if all poles coincide, this decay leaves less than rounding, in the gradient too.
        radius = math.exp(-(50 + 5 * order) / shorter)
        if is_stable(a.detach() / radius ** torch.arange(1.0, order + 1)).all():
            return shorter
        shorter *= 2
    return period


def _workspace(circle: Circle, order: int, buffers: int) -> tuple[Array, Array]:
    size = max(circle.coefficients.plan.size, circle.taps.plan.size)
    return np.empty(order + 1), runtime.scratch(np.float64, (buffers, 2 * size + WIDE))[0]


def forward(
    a: Tensor, b: Tensor, h0: Tensor, period: int, length: int, dtype: torch.dtype
) -> Tensor:
    count = math.gcd(len(a), len(b))
    runtime.expect(denominators=(a, (count, b.shape[1])), direct=(h0, (len(b),)))
    (channels, order), period = b.shape, _shortest_period(a, period)
    circle = _circle(period, order, min(length, period))
    taps = runtime.output((channels, length), dtype, zeroed=length > period)
    arrays = array(a), array(b), array(h0), array(taps)
    runtime.run(
        lambda job: _fold(*arrays, *job, circle, *_workspace(circle, order, 2)),
        runtime.split(channels, runtime.threads_for(_CYCLES_PER_TAP * channels * period)),
    )
    return taps


def backward(
    dtaps: Tensor, a: Tensor, b: Tensor, h0: Tensor, period: int, length: int, dtype: torch.dtype
) -> tuple[Tensor, Tensor, Tensor]:
    (channels, order), period = b.shape, _shortest_period(a, period)
    circle = _circle(period, order, min(length, period))
    jobs = runtime.split(channels, runtime.threads_for(2 * _CYCLES_PER_TAP * channels * period))
    db, inputs = runtime.output(b.shape, b.dtype), (array(dtaps), array(a), array(b))
    # Threads that share a denominator each keep their own part of its gradient.
    overlap = any(start % (channels // len(a)) for start, _ in jobs)
    da = runtime.output((len(jobs) if overlap else 1, *a.shape), a.dtype, zeroed=overlap)
    da_parts, db_all = array(da), array(db)

    def work(index: int) -> None:
        outputs = da_parts[index if overlap else 0], db_all
        _fold_backward(*inputs, *outputs, *jobs[index], circle, *_workspace(circle, order, 4))

    runtime.run(work, range(len(jobs)))
    return da.sum(0) if overlap else da[0], db, dtaps[:, 0].to(h0.dtype, copy=True)
