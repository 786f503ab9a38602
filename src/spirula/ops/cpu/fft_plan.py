"""Plans for `fft.py`: which passes to make, in which order, with which twiddle factors.

A transform reduces a polynomial modulo the factors of x^size - exp(i angle). One pass splits
x^n - c into `radix` factors. A vector holds neighbouring coefficients, so passes use one twiddle
for all lanes until a factor fits in a vector. Squares of vectors are then transposed, and the last
passes have a factor in each lane. The values come out in an order that nothing needs to know.
"""

import functools
import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from spirula.ops.cpu.jit import Array
from spirula.ops.cpu.runtime import aligned
from spirula.ops.cpu.simd import VECTOR_BYTES

TRANSPOSE = 0  # in place of a radix; a negative radix has a twiddle for each lane
_FIRST_LEVEL_CACHE = 16384 // VECTOR_BYTES  # in complex vectors


class Plan(NamedTuple):
    size: int  # points in each column
    columns: int  # columns transformed together, so that short ones fill whole squares
    passes: Array  # (passes, 5): radix, first vector, span, blocks, first twiddle
    twiddles: Array


def radices(count: int) -> list[int] | None:
    """The passes that cut `count` vectors into single ones, if there are any. Odd ones first."""
    found = []
    for radix in (5, 3, 8, 4, 2):
        while count % radix == 0 and (radix, count) != (8, 16):
            found.append(radix)
            count //= radix
    return found if count == 1 else None


@functools.lru_cache(maxsize=4096)
def choose_shape(length: int, channels: int, itemsize: int) -> tuple[int, int]:
    """The cheapest (size, columns) for `channels` columns of at least `length` points."""
    lanes = VECTOR_BYTES // itemsize
    least = -(-length // lanes)
    exponents = itertools.product(range(least.bit_length() + 5), range(4), range(3))
    options = []
    for vectors in (2**two * 3**three * 5**five for two, three, five in exponents):
        columns = lanes // math.gcd(vectors, lanes)
        if vectors < least or (columns > 1 and columns * vectors > _FIRST_LEVEL_CACHE):
            continue
        while columns < min(lanes, channels) and columns * vectors <= _FIRST_LEVEL_CACHE // 4:
            columns *= 2
        cost = -(-channels // columns) * columns * vectors * (len(radices(vectors) or ()) + 5)
        options.append((cost, vectors * lanes, columns))
    return min(options)[1:]


@functools.lru_cache(maxsize=64)
def make_plan(size: int, columns: int, itemsize: int, angle: float = math.pi / 2) -> Plan:
    lanes = VECTOR_BYTES // itemsize
    coarse, fine = radices(size // lanes) or [], radices(lanes) or []
    levels = []  # radix, vectors in a block, first twiddle, twiddles in a block
    tables: list[Array] = []
    angles, block = np.full((columns, 1), angle), size // lanes
    for radix in (*coarse, TRANSPOSE, *(-radix for radix in fine)):
        offset = sum(map(len, tables))
        if radix == TRANSPOSE:
            angles, block = angles.reshape(-1, lanes), lanes
            levels.append((radix, block, offset, 0))
            tables.append(np.zeros(-offset % lanes))
            continue
        steps = np.arange(abs(radix))[:, None]
        turns = angles[:, None] * steps[1:] / abs(radix)
        table = np.stack([np.cos(turns), np.sin(turns)], axis=2)
        levels.append((radix, block, offset, table[0].size))
        tables.append(table.ravel())
        angles = ((angles[:, None] + 2 * np.pi * steps) / abs(radix)).reshape(-1, angles.shape[1])
        block //= abs(radix)

    def depth_first(level: int, first: int, vectors: int) -> Iterator[tuple[int, ...]]:
        fits = vectors <= _FIRST_LEVEL_CACHE
        for radix, block, offset, stride in levels[level : None if fits else level + 1]:
            span = block // max(1, abs(radix))
            yield radix, first, span, vectors // block, offset + first // block * stride
        if not fits:
            for start in range(first, first + vectors, span):
                yield from depth_first(level + 1, start, span)

    twiddles = aligned((sum(map(len, tables)),), f"f{itemsize}")
    np.concatenate(tables, out=twiddles)
    passes = np.array(list(depth_first(0, 0, columns * size // lanes)), np.int64)
    return Plan(size, columns, passes, twiddles)
