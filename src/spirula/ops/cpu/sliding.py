"""Sliding products of float64 buffers (time, lanes), which hold one sequence in each lane."""

from spirula.ops.cpu.jit import Array, inline, routine
from spirula.ops.cpu.simd import WIDE, Vector, load, registers, splat, store

BLOCK = 8  # outputs made at once


@inline
def slide(u: Array, last: int, count: int, v: Array, at: int, sums: Vector) -> None:
    """sums[i] = sum over j < count of u[last - j] * v[at + i + j], for a block of i."""
    for i in range(BLOCK):
        sums[i] = splat(u, 0)
    for j in range(count):
        factor = load(u, (last - j) * WIDE)
        for i in range(BLOCK):
            sums[i] = sums[i] + factor * load(v, (at + i + j) * WIDE)


@inline
def dot(u: Array, last: int, count: int, v: Array, at: int) -> Vector:
    """The first of `slide`'s sums."""
    sums = registers(splat(u, 0))
    for i in range(4):
        sums[i] = splat(u, 0)
    for j in range(0, count - 3, 4):
        for i in range(4):
            sums[i] = sums[i] + load(u, (last - j - i) * WIDE) * load(v, (at + j + i) * WIDE)
    for j in range(count - count % 4, count):
        sums[0] = sums[0] + load(u, (last - j) * WIDE) * load(v, (at + j) * WIDE)
    return sums[0] + sums[1] + (sums[2] + sums[3])


@routine
def accumulate(out: Array, sign: float, u: Array, last: int, count: int, v: Array) -> None:
    """Add `sign` times the sliding product of u and v to all of `out`."""
    sums, whole = registers(splat(u, 0)), len(out) - len(out) % BLOCK
    for t in range(0, whole, BLOCK):
        slide(u, last, count, v, t, sums)
        for i in range(BLOCK):
            store(out, (t + i) * WIDE, load(out, (t + i) * WIDE) + sums[i] * sign)
    for t in range(whole, len(out)):
        store(out, t * WIDE, load(out, t * WIDE) + dot(u, last, count, v, t) * sign)


@inline
def clear(buffer: Array) -> None:
    for t in range(len(buffer)):
        store(buffer, t * WIDE, splat(buffer, 0))
