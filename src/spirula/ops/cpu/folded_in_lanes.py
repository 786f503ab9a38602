"""The making of the kernel with one filter in each lane, for many filters of a short period.

Even terms are the real parts of a transform of half the period, and odd terms the imaginary ones.
So `Lanes` of real terms are a `Spectrum` as they lie. A and B are sampled in float64, as they
cancel near a pole. The way between their ratio and the taps is in the taps' own type.
"""

import functools
import math
import statistics
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from spirula.ops.codegen import (
    FLOAT64,
    HOST,
    INT64,
    Index,
    Pointer,
    Type,
    Value,
    integer,
    kernel,
    loop,
    minimum,
    pointer,
    type_of,
    when,
    where,
)
from spirula.ops.cpu import runtime, threads, workspace
from spirula.ops.cpu.complex import Complex, Spectrum
from spirula.ops.cpu.fft import Transform
from spirula.ops.cpu.fft_plan import (
    as_table,
    can_split,
    chirp,
    choose_points,
    make_plan,
    roots_in_lanes,
)
from spirula.ops.cpu.lanes import WIDE, Lanes, dot
from spirula.ops.reference.filters import POLE_ON_BIN

_LONGEST_PERIOD = 2**15  # past it, a tile is far out of cache


def _number(table: Pointer, index: Index) -> Complex:
    return Complex(table[2 * index], table[2 * index + 1])


class _Pair:
    """Bins k and k + period / 2. With their conjugates, they share two points of a transform."""

    def __init__(self, places: Pointer, factors: Pointer, is_direct: bool) -> None:
        self._places, self._turn = (places[0], places[1]), _number(factors, 0)
        self._chirps = None if is_direct else (_number(factors, 1), _number(factors, 2))

    def read(self, buffer: Spectrum) -> list[Complex]:
        """Twice the values there."""
        z, mirrored = (buffer[at] for at in self._places)
        if self._chirps:
            z, mirrored = z * self._chirps[0], mirrored * self._chirps[1]
        even, odd = z + mirrored.conjugate(), (z - mirrored.conjugate()) * self._turn
        return [even + odd, even - odd]

    def write(self, buffer: Spectrum, low: Complex, high: Complex) -> None:
        """`synthesise` then sums these values over the whole circle."""
        even, odd = low + high, (low - high) * self._turn.conjugate()
        points = [even + odd, (even - odd).conjugate()]
        for i, (at, point) in enumerate(zip(self._places, points, strict=True)):
            buffer[at] = point * self._chirps[i].conjugate() if self._chirps else point


class _Circle:
    """Takes a buffer of real terms to the half-size transform of their pairs, in place, and back.

    If the FFT cannot split that size, Bluestein's chirp turns it into a convolution.
    """

    def __init__(self, table: Pointer, element: Type, is_direct: bool) -> None:
        self.plan, self._places = Transform(table.pointer_at(0, INT64)), table.pointer_at(1, INT64)
        self._factors, self._chirp, self._response = (
            table.pointer_at(i, element) for i in (2, 3, 4)
        )
        self.points, self._is_direct = table[5], is_direct

    def _times(self, buffer: Spectrum, table: Pointer, count: Value, adjoint: bool) -> None:
        for j in loop(count):
            factor = _number(table, j)
            buffer[j] = buffer[j] * (factor.conjugate() if adjoint else factor)

    def analyse(self, buffer: Spectrum, terms: Value) -> None:
        (_terms(buffer) + terms).clear(2 * self.plan.size - terms)
        if not self._is_direct:
            self._times(buffer, self._chirp, (terms + 1) // 2, False)
        self.plan.forward(buffer)
        if not self._is_direct:
            self._times(buffer, self._response, self.plan.size, False)
            self.plan.inverse(buffer)

    def synthesise(self, buffer: Spectrum, terms: Value) -> Lanes:
        """The adjoint of `analyse`."""
        if not self._is_direct:
            buffer.clear(self.points, self.plan.size)
            self.plan.forward(buffer)
            self._times(buffer, self._response, self.plan.size, True)
        self.plan.inverse(buffer)
        if not self._is_direct:
            self._times(buffer, self._chirp, (terms + 1) // 2, True)
        return _terms(buffer)

    def pairs(self) -> Iterator[tuple[Value, _Pair]]:
        for k in loop(self.points // 2 + 1):
            yield k, _Pair(self._places + 2 * k, self._factors + 6 * k, self._is_direct)


def _terms(buffer: Spectrum) -> Lanes:
    return Lanes(buffer.memory, buffer.lanes)


class _Job:
    """The parameters and steps that forward and backward share.

    A tile fills a vector of the taps' type, so float64 may take it in two parts. Its `samples` are
    1/A and B/A at each pair of bins, over the period.
    """

    def __init__(self, types: tuple[torch.dtype, ...], is_direct: bool) -> None:
        self._a, self._b, self.taps = (pointer(type_of(t)) for t in types)
        element = self.taps.element
        self.order, self.length, self._kept = integer(), integer(), pointer(element)
        self.is_kept = integer() > 0
        self.short = _Circle(pointer(INT64), FLOAT64, is_direct)
        self.long = _Circle(pointer(INT64), element, is_direct)
        self._start, self._stop, self.a = integer(), integer(), Spectrum(pointer(FLOAT64))
        self.b = self.a + (self.short.plan.size + 3)
        self.h = Spectrum((self.b + (self.short.plan.size + 3)).memory.view(element))

    def tiles(self) -> Iterator[tuple[Value, Value, Spectrum]]:
        """Each tile's first filter, its count and its samples, which callers may keep."""
        spare, element = (self.h + (self.long.plan.size + 3)).memory, self.taps.element
        for first in loop(self._start, self._stop, self.h.lanes):
            kept = self._kept + first * 8 * (self.long.points // 2 + 1)
            samples = Pointer(where(self.is_kept, kept.address, spare.address), element)
            yield first, minimum(self.h.lanes, self._stop - first), Spectrum(samples)

    def parts(
        self, first: Value, count: Value, samples: Spectrum
    ) -> Iterator[tuple[Value, Value, Spectrum]]:
        """The same for each vector of float64 in a tile."""
        for lane in loop(0, count, WIDE):
            yield first + lane, minimum(WIDE, count - lane), Spectrum(samples.memory + lane)

    def sample(self, first: Value, count: Value, samples: Spectrum) -> None:
        """A pole on a bin makes a sample NaN, and so all the taps."""
        with when(count <= samples.lanes - WIDE):
            samples.clear(0, 4 * (self.long.points // 2 + 1))
        for row, rows, part in self.parts(first, count, samples):
            for lead, weights, buffer in ((0, self._b, self.b), (1, self._a, self.a)):
                terms = _terms(buffer)
                terms[0] = lead
                (terms + 1).gather(weights + row * self.order, rows, self.order)
                if lead:
                    floor = dot(terms, terms, self.order + 1) * (2 * POLE_ON_BIN) ** 2
                self.short.analyse(buffer, self.order + 1)
            scale = 0.5 / self.short.points.to(FLOAT64)
            for k, pair in self.short.pairs():
                for i, (a, b) in enumerate(zip(pair.read(self.a), pair.read(self.b), strict=True)):
                    power = a.power()
                    inverse = a.conjugate() * where(power < floor, math.nan, scale / power)
                    for j, value in ((i, inverse), (2 + i, b * inverse)):
                        part.store((4 * k + j) * (2 * part.lanes), value.to(part.type))


@kernel
def _fold(types: tuple[torch.dtype, ...], is_direct: bool) -> None:
    h0, job = pointer(type_of(types[1])), _Job(types, is_direct)
    for first, count, samples in job.tiles():
        job.sample(first, count, samples)
        for k, pair in job.long.pairs():
            pair.write(job.h, samples[4 * k + 2], samples[4 * k + 3])
        taps = job.long.synthesise(job.h, job.length)
        taps[0] = taps[0] + h0.load(first, taps.lanes, count).to(taps.type)
        taps.scatter(job.taps + first * job.length, count, job.length)


@kernel
def _fold_backward(types: tuple[torch.dtype, ...], is_direct: bool) -> None:
    da, db, dh0 = (pointer(type_of(types[i])) for i in (0, 1, 1))
    job = _Job(types, is_direct)
    pulls = job.h + (job.long.plan.size + 3 + 4 * (job.long.points // 2 + 1))
    for first, count, samples in job.tiles():
        with when(~job.is_kept):
            job.sample(first, count, samples)
        dtaps, period = _terms(job.h), (2 * job.long.points).to(job.taps.element)
        dtaps.gather(job.taps + first * job.length, count, job.length)
        dh0.store(first, dtaps[0].to(dh0.element), count)
        job.long.analyse(job.h, job.length)
        for k, pair in job.long.pairs():
            on_b = [dh * samples[4 * k + i].conjugate() for i, dh in enumerate(pair.read(job.h))]
            pair.write(job.h, *on_b)
            for i in range(2):
                pulls[2 * k + i] = on_b[i] * samples[4 * k + 2 + i].conjugate() * -period
        terms = job.long.synthesise(job.h, job.order + 1)
        (terms + 1).scatter(db + first * job.order, count, job.order)
        # The step-down takes differences of A's gradient, so that is summed in float64.
        for row, rows, part in job.parts(first, count, pulls):
            for k, pair in job.short.pairs():
                on_a = (part.load((2 * k + i) * (2 * part.lanes), WIDE) for i in range(2))
                pair.write(job.a, *(value.to(FLOAT64) for value in on_a))
            terms = job.short.synthesise(job.a, job.order + 1)
            (terms + 1).scatter(da + row * job.order, rows, job.order)


class _Tables(NamedTuple):
    table: Tensor  # what a `_Circle` reads
    constants: list[Any]  # the table holds their addresses


@functools.lru_cache(maxsize=32)
def _tables(points: int, size: int, dtype: torch.dtype) -> _Tables:
    plan, steps = make_plan(size, 1, dtype, 0.0, False, in_lanes=True), np.arange(size)
    roots = roots_in_lanes(size)
    lags = np.where(steps < points, steps, steps - size)
    response = np.fft.ifft(chirp(points, lags).conj())[roots]
    k = np.arange(points // 2 + 1)[:, None]
    pairs = np.hstack([k, -k % points])
    factors = np.hstack([-1j * np.exp(1j * np.pi * k / points), chirp(points, pairs)])
    constants = [
        as_table(np.argsort(roots)[pairs] if can_split(points) else pairs, torch.int64),
        *(as_table(x, dtype.to_complex()) for x in (factors, chirp(points, steps), response)),
    ]
    row = [*runtime.addresses(plan.table, *constants), points]
    return _Tables(as_table(np.array(row), torch.int64), [plan, *constants])


@functools.lru_cache(maxsize=256)
def is_faster(filters: int, order: int, period: int, dtype: torch.dtype, count: int) -> bool:
    """Than one filter at a time, on `count` threads. The costs are nanoseconds for each tap."""
    lanes, share = HOST.vector_bytes // dtype.itemsize, order / period
    widest = max(stop - start for start, stop in threads.split(filters, count, lanes))
    paid = statistics.mean(widest + -widest % size for size in (lanes, WIDE))
    cost = 2.4 if can_split(period // 2) else 5.5 + 2 * share
    return period <= _LONGEST_PERIOD and paid * cost < -(-filters // count) * (7.5 + 13 * share)


def room_for_samples(filters: int, period: int, dtype: torch.dtype) -> Tensor:
    lanes = HOST.vector_bytes // dtype.itemsize
    return runtime.output((filters + -filters % lanes, 8 * (period // 4 + 1)), dtype)


def launch(
    a: Tensor, b: Tensor, taps: Tensor, period: int, samples: Tensor, count: int,
    *others: Tensor,
) -> None:  # fmt: skip
    """`others` is h0, or else the three gradients. Forward fills any `samples` for backward."""
    (channels, order), length, points = b.shape, taps.shape[1], period // 2
    is_direct = can_split(points)
    sizes = [
        points if is_direct else choose_points(points + n // 2)
        for n in (order, max(order, length - 1))
    ]
    short, long = map(_tables, [points] * 2, sizes, (torch.float64, taps.dtype))
    if a.shape != b.shape:
        a = a.repeat_interleave(channels // a.shape[0], dim=0)
    code = (_fold_backward if len(others) > 1 else _fold)((a.dtype, b.dtype, taps.dtype), is_direct)
    tensors = *others, *map(runtime.dense, (a, b, taps))
    shared = *tensors, order, length, samples, samples.numel(), short.table, long.table
    jobs = threads.split(channels, count, HOST.vector_bytes // taps.itemsize)
    vectors = 2 * sizes[0] + sizes[1] + 3 * points + 15
    workspace.run(code, shared, jobs, vectors * 2 * HOST.vector_bytes)
