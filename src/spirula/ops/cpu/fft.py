"""An in-place complex FFT that follows a plan from `fft_plan.py`.

A buffer is a run of complex vectors: a vector of real parts, then one of imaginary parts.
"""

import math
from collections.abc import Callable

from spirula.ops.cpu.fft_plan import TRANSPOSE, Plan
from spirula.ops.cpu.jit import Array, inline, routine
from spirula.ops.cpu.simd import (
    Vector,
    broadcast,
    lanes,
    load,
    pair,
    parts,
    registers,
    splat,
    store,
    transpose,
)

_SIN_60, _SIN_45 = math.sqrt(0.75), math.sqrt(0.5)
_COS_72, _SIN_72 = math.cos(0.4 * math.pi), math.sin(0.4 * math.pi)
_COS_144, _SIN_144 = math.cos(0.8 * math.pi), math.sin(0.8 * math.pi)


@inline
def get(buffer: Array, index: int) -> Vector:
    at = 2 * lanes(buffer) * index
    return pair(load(buffer, at), load(buffer, at + lanes(buffer)))


@inline
def put(buffer: Array, index: int, value: Vector) -> None:
    at = 2 * lanes(buffer) * index
    real, imaginary = parts(value)
    store(buffer, at, real)
    store(buffer, at + lanes(buffer), imaginary)


@inline
def conjugate(value: Vector) -> Vector:
    real, imaginary = parts(value)
    return pair(real, imaginary * -1.0)


@inline
def _times_i(value: Vector) -> Vector:
    real, imaginary = parts(value)
    return pair(imaginary * -1.0, real)


@inline
def _four(a: Vector, b: Vector, c: Vector, d: Vector) -> tuple[Vector, Vector, Vector, Vector]:
    even, odd, turned = a + c, b + d, _times_i(b - d)
    return even + odd, a - c + turned, even - odd, a - c - turned


@inline
def _dft2(v: Vector) -> None:
    v[0], v[1] = v[0] + v[1], v[0] - v[1]


@inline
def _dft3(v: Vector) -> None:
    total, turned = v[1] + v[2], _times_i(v[1] - v[2]) * _SIN_60
    middle = v[0] - total * 0.5
    v[0], v[1], v[2] = v[0] + total, middle + turned, middle - turned


@inline
def _dft4(v: Vector) -> None:
    v[0], v[1], v[2], v[3] = _four(v[0], v[1], v[2], v[3])


@inline
def _dft5(v: Vector) -> None:
    outer, inner = v[1] + v[4], v[2] + v[3]
    outer_gap, inner_gap = _times_i(v[1] - v[4]), _times_i(v[2] - v[3])
    near = v[0] + outer * _COS_72 + inner * _COS_144
    far = v[0] + outer * _COS_144 + inner * _COS_72
    near_turn = outer_gap * _SIN_72 + inner_gap * _SIN_144
    far_turn = outer_gap * _SIN_144 - inner_gap * _SIN_72
    v[0] = v[0] + outer + inner
    v[1], v[2], v[3], v[4] = near + near_turn, far + far_turn, far - far_turn, near - near_turn


@inline
def _dft8(v: Vector) -> None:
    a, b, c, d = _four(v[0], v[2], v[4], v[6])
    e, f, g, h = _four(v[1], v[3], v[5], v[7])
    f, g, h = (_times_i(f) + f) * _SIN_45, _times_i(g), (_times_i(h) - h) * _SIN_45
    v[0], v[1], v[2], v[3] = a + e, b + f, c + g, d + h
    v[4], v[5], v[6], v[7] = a - e, b - f, c - g, d - h


def _make_pass(radix: int, dft: Callable[[Vector], None]) -> Callable[..., None]:
    @inline
    def apply(buffer: Array, twiddles: Array, row: Array, per_lane: bool, inverse: bool) -> None:
        first, span, blocks, at = row[1], row[2], row[3], row[4]
        zero = pair(splat(buffer, 0), splat(buffer, 0))
        values, factors = registers(zero), registers(zero)
        for block in range(blocks):
            for j in range(1, radix):
                if per_lane:
                    factors[j] = pair(load(twiddles, at), load(twiddles, at + lanes(buffer)))
                    at += 2 * lanes(buffer)
                else:
                    factors[j] = pair(broadcast(twiddles, at), broadcast(twiddles, at + 1))
                    at += 2
            start = first + block * radix * span
            for index in range(start, start + span):
                values[0] = get(buffer, index)
                for j in range(1, radix):
                    value = get(buffer, index + j * span)
                    values[j] = value if inverse else value * factors[j]
                dft(values)
                put(buffer, index, values[0])
                for j in range(1, radix):
                    # The inverse DFT is the forward one with its outputs in reverse order.
                    value = values[radix - j] * conjugate(factors[j]) if inverse else values[j]
                    put(buffer, index + j * span, value)

    return apply


_pass2, _pass3, _pass4 = _make_pass(2, _dft2), _make_pass(3, _dft3), _make_pass(4, _dft4)
_pass5, _pass8 = _make_pass(5, _dft5), _make_pass(8, _dft8)


@inline
def _run_pass(buffer: Array, twiddles: Array, row: Array, inverse: bool) -> None:
    radix, width = row[0], lanes(buffer)
    if radix == TRANSPOSE:
        for plane in range(2 * row[3]):
            at = (2 * (row[1] + plane // 2 * width) + plane % 2) * width
            transpose(buffer, at, 2 * width, buffer, at, 2 * width)
    elif radix < 0 and width == 8:
        _pass8(buffer, twiddles, row, True, inverse)
    elif radix < 0:
        _pass4(buffer, twiddles, row, True, inverse)
    elif radix == 2:
        _pass2(buffer, twiddles, row, False, inverse)
    elif radix == 3:
        _pass3(buffer, twiddles, row, False, inverse)
    elif radix == 4:
        _pass4(buffer, twiddles, row, False, inverse)
    elif radix == 5:
        _pass5(buffer, twiddles, row, False, inverse)
    else:
        _pass8(buffer, twiddles, row, False, inverse)


@routine
def transform(buffer: Array, plan: Plan) -> None:
    for index in range(len(plan.passes)):
        _run_pass(buffer, plan.twiddles, plan.passes[index], False)


@routine
def untransform(buffer: Array, plan: Plan) -> None:
    """The adjoint of `transform`: its inverse, times `plan.size`."""
    for index in range(len(plan.passes) - 1, -1, -1):
        _run_pass(buffer, plan.twiddles, plan.passes[index], True)
