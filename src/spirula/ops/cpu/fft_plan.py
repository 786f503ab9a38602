"""Plans for `fft.py`: which passes to make, in which order, with which twiddle factors.

A transform reduces a polynomial modulo the factors of x^size - exp(i angle). One pass splits
x^n - c into `radix` factors. A vector holds neighbouring coefficients, so passes use one twiddle
for all lanes until a factor fits in a vector. Squares of vectors are then transposed, and the last
pass has a factor in each lane. The values come out in an order that nothing needs to know.

With a polynomial in each lane instead, a vector is one point, and no squares are left to split.
"""

import functools
import itertools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from spirula.ops.codegen import HOST, type_of
from spirula.ops.cpu.fft import Pass, radix_pass, square_pass

_FIRST_LEVEL_CACHE = 16384 // HOST.vector_bytes  # in complex vectors
_ODD_PARTS = [3**three * 5**five for three in range(4) for five in range(3)]


class Plan(NamedTuple):
    size: int  # points in each column
    columns: int  # columns transformed together, so that short ones fill whole squares
    table: Tensor  # what kernels read, as `fft.Transform`
    twiddles: list[Tensor]  # the table holds their addresses


def _takes_eight(count: int) -> bool:
    """It spills from 16 registers, so there it pays only to save a pass, or one out of cache."""
    if HOST.registers > 16 or count > _FIRST_LEVEL_CACHE:
        return count != 16
    return count.bit_length() % 2 == 0


def _radices(count: int) -> list[int]:
    """The passes that cut `count` vectors into single ones. Odd ones first."""
    found = []
    for radix in (13, 11, 7, 5, 3, 8, 4, 2):
        while count % radix == 0 and (radix != 8 or _takes_eight(count)):
            found.append(radix)
            count //= radix
    return found


def _passes(count: int) -> float:
    """The cost of `_radices`. Memory bounds those up to 4, and registers the higher ones."""
    return sum(1 if radix <= 4 else 1.5 if HOST.registers > 16 else 2 for radix in _radices(count))


@functools.lru_cache(maxsize=4096)
def choose_shape(length: int, channels: int, dtype: torch.dtype) -> tuple[int, int]:
    """The cheapest (size, columns) for `channels` columns of at least `length` points."""
    lanes = HOST.vector_bytes // dtype.itemsize
    least = max(2, -(-length // lanes))
    options = []
    for vectors in (2**two * odd for two in range(least.bit_length() + 5) for odd in _ODD_PARTS):
        columns = lanes // math.gcd(vectors, lanes)
        if not least <= vectors <= 2 * least + lanes:
            continue
        if columns > 1 and columns * vectors > _FIRST_LEVEL_CACHE:
            continue
        while columns < min(lanes, channels) and columns * vectors <= _FIRST_LEVEL_CACHE // 8:
            columns *= 2
        cost = -(-channels // columns) * columns * vectors * (_passes(vectors) + 5)
        options.append((cost, vectors * lanes, columns))
    return min(options)[1:]


@functools.lru_cache(maxsize=4096)
def can_split(vectors: int) -> bool:
    """Whether passes can cut so many vectors into single ones."""
    return vectors > 1 and math.prod(_radices(vectors)) == vectors


@functools.lru_cache(maxsize=4096)
def choose_points(least: int) -> int:
    """The cheapest size for a transform in lanes."""
    sizes: Iterator[int] = (
        odd << two for two in range(1, least.bit_length() + 1) for odd in _ODD_PARTS
    )
    return min((n for n in sizes if n >= least), key=lambda n: n * (_passes(n) + 3))


def chirp(size: int, steps: NDArray[Any]) -> NDArray[Any]:
    """Bluestein's factors, which turn a transform of any size into a convolution."""
    return np.asarray(np.exp(1j * np.pi * (steps**2 % (2 * size) / size)))


def as_table(values: NDArray[Any], dtype: torch.dtype) -> Tensor:
    """A constant of a kernel. Torch starts it on a cache line, which NumPy would not."""
    return torch.tensor(values, dtype=dtype, device="cpu")


@functools.lru_cache(maxsize=64)
def make_plan(
    size: int, columns: int, dtype: torch.dtype, angle: float, is_real: bool, in_lanes: bool = False
) -> Plan:
    element, lanes = type_of(dtype), 1 if in_lanes else HOST.vector_bytes // dtype.itemsize
    levels, tables = [], []  # a level is its kernels, and the vectors in a block and in its parts
    angles, block = np.full((columns, 1), angle), size // lanes
    for radix in _radices(block) + [lanes] * (not in_lanes):
        if block == 1:
            angles = np.pad(angles.ravel(), (0, -angles.size % lanes)).reshape(-1, lanes)
            levels.append(([square_pass(element, way) for way in (False, True)], lanes, 1))
        else:
            is_outer = is_real and not levels
            kernels = [radix_pass(element, radix, way, is_outer) for way in (False, True)]
            levels.append((kernels, block, block // radix))
        steps = np.arange(radix)[:, None]
        turns = angles[:, None] * steps[1:] / radix
        tables.append(as_table(np.stack([np.cos(turns), np.sin(turns)], axis=2), dtype))
        angles = ((angles[:, None] + 2 * np.pi * steps) / radix).reshape(-1, angles.shape[1])
        block //= radix

    # Squares that straddle the parts of a transform must wait for them all.
    total = columns * size // lanes
    last = len(levels) - bool(total % lanes)

    def make_pass(level: int, first: int, vectors: int) -> Pass:
        ((forward, inverse), block, span), table = levels[level], tables[level]
        twiddles = table.data_ptr() + first // block * (table.nbytes // len(table))
        return Pass(forward.address, inverse.address, first, twiddles, span, -(-vectors // block))

    def depth_first(level: int, first: int, vectors: int) -> Iterator[Pass]:
        if vectors <= _FIRST_LEVEL_CACHE:
            yield from (make_pass(index, first, vectors) for index in range(level, last))
            return
        yield (outer := make_pass(level, first, vectors))
        for start in range(first, first + vectors, outer.span):
            yield from depth_first(level + 1, start, outer.span)

    passes = [
        *depth_first(0, 0, total),
        *(make_pass(i, 0, total) for i in range(last, len(levels))),
    ]
    table = np.array([size, columns, len(passes), *itertools.chain(*passes)])
    return Plan(size, columns, as_table(table, torch.int64), tables)


def roots_in_lanes(size: int) -> NDArray[Any]:
    """Which root of unity each point is the value at, after a transform in lanes with angle 0."""
    roots = np.zeros(1, np.int64)
    for radix in _radices(size):
        roots = (roots[:, None] + size * np.arange(radix)).ravel() // radix
    return roots
