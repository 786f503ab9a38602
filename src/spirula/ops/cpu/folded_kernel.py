"""The making of the kernel: B/A + h0 at the roots of unity, and back.

Both ways go through Bluestein's chirp, which turns a transform of any period into a convolution of
a convenient size. A and B are short, so theirs is done a block of bins at a time, in cache, and in
float64, as they cancel near a pole. Their ratio has no such loss, so the way back is in the taps'
own type. This takes one filter at a time, so many short ones go to `folded_in_lanes.py`.
"""

import functools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from spirula.ops.codegen import (
    FLOAT64,
    HOST,
    INT64,
    Pointer,
    Type,
    Value,
    constant,
    integer,
    kernel,
    loop,
    minimum,
    pointer,
    tiles,
    type_of,
    variable,
    when,
)
from spirula.ops.cpu import folded_in_lanes, runtime, threads, workspace
from spirula.ops.cpu.complex import Complex, Spectrum
from spirula.ops.cpu.fft import Transform
from spirula.ops.cpu.fft_plan import as_table, chirp, choose_shape, make_plan
from spirula.ops.cpu.lanes import WIDE
from spirula.ops.precision import cast
from spirula.ops.reference.filters import POLE_ON_BIN

_CYCLES_PER_TAP = 6
_SHORT_BUFFERS = 7
_NO_SAMPLES = torch.empty(0, device="cpu")


class _Chirp:
    """Takes a real polynomial to the roots of unity, each up to a fixed phase, and back."""

    def __init__(self, table: Pointer, element: Type) -> None:
        self.plan = Transform(table.pointer_at(0, INT64))
        self._chirp, self._responses = (Spectrum(table.pointer_at(i, element)) for i in (1, 2))
        self.step, self._lanes = table[3], self._chirp.lanes  # the bins in a block
        self.vectors = self.plan.size // self._lanes

    def analyse(self, values: Pointer, count: Value, spectrum: Spectrum) -> None:
        for at, lanes in tiles(count, self._lanes):
            v = at // self._lanes
            spectrum[v] = self._chirp[v] * values.load(at, count=lanes)
        spectrum.clear((count + (self._lanes - 1)) // self._lanes, self.vectors)
        self.plan.forward(spectrum)

    def evaluate(self, spectrum: Spectrum, block: Value | int, bins: Spectrum) -> None:
        response = self._responses + self.vectors * block
        for v in loop(self.vectors):
            bins[v] = spectrum[v] * response[v]
        self.plan.inverse(bins)

    def gather(self, bins: Spectrum, block: Value | int, total: Spectrum) -> None:
        """The adjoint of `evaluate`. It is added to `total`, unless that is `bins` itself."""
        self.plan.forward(bins)
        response = self._responses + self.vectors * block
        for v in loop(self.vectors):
            term = bins[v] * response[v].conjugate()
            total[v] = term if total is bins else total[v] + term

    def synthesise(self, spectrum: Spectrum, values: Pointer, count: Value) -> None:
        """The adjoint of `analyse`."""
        self.plan.inverse(spectrum)
        for at, lanes in tiles(count, self._lanes):
            v = at // self._lanes
            values.store(at, (spectrum[v] * self._chirp[v].conjugate()).real, lanes)


class _Job:
    """The parameters and steps that forward and backward share."""

    def __init__(self, a_type: torch.dtype, b_type: torch.dtype, dtype: torch.dtype) -> None:
        element = type_of(dtype)
        self._a, self._b, self.taps = (pointer(type_of(t)) for t in (a_type, b_type, dtype))
        self.order, self._sharing, self.length = integer(), integer(), integer()
        table = pointer(INT64)
        self.start, self.stop, space = integer(), integer(), Spectrum(pointer(FLOAT64))
        self.short, self.long = _Chirp(table, FLOAT64), _Chirp(table + 4, element)
        self._weights, self.bins = Spectrum(table.pointer_at(8, FLOAT64)), table[9]
        # A and B have a spectrum, a block of bins and a total each.
        places = range(_SHORT_BUFFERS + 1)
        line, *self.buffers, last = (space + (self.short.vectors + 1) * i for i in places)
        self.line, self.circle = line.memory, Spectrum(last.memory.view(element))

    def analyse(self, channel: Value) -> Value:
        """Fill the first two buffers from A and B. Returns the sum of A's squared coefficients."""
        energy = variable(constant(1 / WIDE, FLOAT64.vector()))
        rows = self._a + channel // self._sharing * self.order, self._b + channel * self.order
        for lead, row, spectrum in zip((1, 0), rows, self.buffers, strict=False):
            self.line[0] = lead
            for at, lanes in tiles(self.order, WIDE):
                value = row.load(at, WIDE, lanes).to(FLOAT64)
                self.line.store(at + 1, value)
                energy += value * value * lead
            self.short.analyse(self.line, self.order + 1, spectrum)
        return energy.get().sum()

    def blocks(self) -> Iterator[tuple[Value, Value]]:
        """Each block and its vectors of bins, with A and B there in the next two buffers."""
        for first in loop(0, self.bins, self.short.step):
            block = first // self.short.step
            for spectrum, bins in zip(self.buffers[:2], self.buffers[2:4], strict=True):
                self.short.evaluate(spectrum, block, bins)
            yield block, minimum(self.short.step, self.bins - first) // WIDE

    def bin(self, block: Value, v: Value) -> tuple[Value, Complex]:
        """Where a vector of bins is in `circle`, and its weight in the inverse transform."""
        point = block * self.short.step + v * WIDE
        return self.circle.place(point), self._weights[point // WIDE]


@kernel
def _fold(a_type: torch.dtype, b_type: torch.dtype, dtype: torch.dtype) -> None:
    """A pole on a bin makes the taps NaN."""
    h0, job = pointer(type_of(b_type)), _Job(a_type, b_type, dtype)
    (a, b), circle = job.buffers[2:4], job.circle
    for channel in loop(job.start, job.stop):
        energy, least = job.analyse(channel), variable(constant(math.inf, FLOAT64.vector()))
        circle.clear(job.bins // circle.lanes, job.long.vectors)
        for block, vectors in job.blocks():
            for v in loop(vectors):
                (at, weight), power = job.bin(block, v), a[v].power()
                least.set(minimum(power, least.get()))
                ratio = b[v] * a[v].conjugate() * weight * (1.0 / power)
                circle.store(at, ratio.to(circle.type))
        with when((least.get() < energy * POLE_ON_BIN**2).any()):
            circle.memory[0] = math.nan
        job.long.gather(circle, 0, circle)
        taps = job.taps + channel * job.length
        job.long.synthesise(circle, taps, job.length)
        taps[0] = taps[0] + h0[channel].to(taps.element)


@kernel
def _fold_backward(a_type: torch.dtype, b_type: torch.dtype, dtype: torch.dtype) -> None:
    """Each channel writes a row of `da`, also where they share a denominator."""
    da, db, dh0 = (pointer(type_of(t)) for t in (a_type, b_type, b_type))
    job = _Job(a_type, b_type, dtype)
    (a, b, a_total, b_total), circle = job.buffers[2:], job.circle
    for channel in loop(job.start, job.stop):
        job.analyse(channel)
        dh0[channel] = job.taps[channel * job.length].to(dh0.element)
        job.long.analyse(job.taps + channel * job.length, job.length, circle)
        job.long.evaluate(circle, 0, circle)
        for total in (a_total, b_total):
            total.clear(0, job.short.vectors)
        for block, vectors in job.blocks():
            for v in loop(vectors):
                (at, weight), inverse = job.bin(block, v), a[v] * (1.0 / a[v].power())
                on_b = circle.load(at, WIDE).to(FLOAT64) * weight.conjugate() * inverse
                a[v], b[v] = on_b * inverse * b[v].conjugate() * -1.0, on_b
            for bins, total in ((a, a_total), (b, b_total)):
                bins.clear(vectors, job.short.vectors)
                job.short.gather(bins, block, total)
        for total, rows in ((a_total, da), (b_total, db)):
            job.short.synthesise(total, job.line, job.order + 1)
            for j, lanes in tiles(job.order, WIDE):
                rows.store(channel * job.order + j, job.line.load(j + 1).to(rows.element), lanes)


@kernel
def _transform_blocks(element: Type) -> None:
    buffer, plan, count = Spectrum(pointer(element)), Transform(pointer(INT64)), integer()
    for block in loop(count):
        plan.forward(buffer + block * (plan.size // buffer.lanes))


class _Circle(NamedTuple):
    table: Tensor  # for each `_Chirp` four numbers, and then the weights and the number of bins
    space: int  # the bytes that a job needs
    constants: list[Any]  # the table holds their addresses


def _as_vectors(values: NDArray[Any], dtype: torch.dtype) -> Tensor:
    rows = values.reshape(-1, HOST.vector_bytes // dtype.itemsize)
    return as_table(np.stack([rows.real, rows.imag], axis=1), dtype)


def _good_size(least: int, dtype: torch.dtype) -> int:
    return math.prod(choose_shape(least, 1, dtype))


@functools.lru_cache(maxsize=4096)
def _sizes(period: int, order: int, length: int, dtype: torch.dtype) -> tuple[int, int, int, int]:
    """The bins, in whole vectors; the size of a block's transform and its bins; the long size."""
    bins, options = (period // 2 // WIDE + 1) * WIDE, []
    for power in range(2 * bins.bit_length()):
        size = _good_size(math.ceil(bins / 2 ** (power / 2)) + order + WIDE, torch.float64)
        step = (size - order) // WIDE * WIDE
        options.append(((-(-bins // step) + 1) * (size + 32) * math.log2(8 * size), size, step))
    return bins, *min(options)[1:], _good_size(bins + length - 1, dtype)


@functools.lru_cache(maxsize=32)
def _circle(
    period: int, dtype: torch.dtype, bins: int, short: int, step: int, long: int
) -> _Circle:
    table, constants = [], []
    for size, block, precision in ((short, step, torch.float64), (long, bins, dtype)):
        plan, steps = make_plan(size, 1, precision, 0.0, False), np.arange(size)
        lags = np.arange(0, bins, block)[:, None] + np.where(steps < block, steps, steps - size)
        chirps = _as_vectors(chirp(period, steps), precision)
        responses = _as_vectors(chirp(period, lags).conj() / size, precision)
        _transform_blocks(type_of(precision))(responses, plan.table, len(lags))
        table += [plan.table.data_ptr(), chirps.data_ptr(), responses.data_ptr(), block]
        constants += [plan, chirps, responses]
    steps = np.arange(bins)  # those past half the period are conjugates, which count there
    shares = (2 * steps <= period) * (1 + (2 * steps % period > 0)) / period
    constants.append(weights := _as_vectors(chirp(period, steps).conj() * shares, torch.float64))
    table += [weights.data_ptr(), bins]
    space = _SHORT_BUFFERS * 16 * (short + WIDE) + 2 * long * dtype.itemsize
    return _Circle(as_table(np.array(table), torch.int64), space, constants)


def _threads(channels: int, period: int) -> int:
    return threads.threads_for(_CYCLES_PER_TAP * channels * period)


def _launch(
    a: Tensor, b: Tensor, taps: Tensor, period: int, samples: Tensor, *others: Tensor
) -> None:
    """`others` is h0, or else the three gradients."""
    (channels, order), length = b.shape, taps.shape[1]
    count = _threads(channels, period)
    if samples.numel() or folded_in_lanes.is_faster(channels, order, period, taps.dtype, count):
        folded_in_lanes.launch(a, b, taps, period, samples, count, *others)
        return
    circle = _circle(period, taps.dtype, *_sizes(period, order, length, taps.dtype))
    build = _fold_backward if len(others) > 1 else _fold
    code = build(a.dtype, b.dtype, taps.dtype)
    tensors = *others, *map(runtime.dense, (a, b, taps))
    jobs = threads.split(channels, count)
    shared = *tensors, order, channels // a.shape[0], length, circle.table
    workspace.run(code, shared, jobs, circle.space)


def room_for_samples(b: Tensor, period: int, length: int, dtype: torch.dtype) -> Tensor:
    """What `fold` may fill to save `pull_back` half its work, if that is not far over the taps."""
    channels, order = b.shape
    in_lanes = folded_in_lanes.is_faster(channels, order, period, dtype, _threads(channels, period))
    if in_lanes and period <= 2 * length:
        return folded_in_lanes.room_for_samples(channels, period, dtype)
    return runtime.output((0,), dtype)


def fold(
    samples: Tensor, a: Tensor, b: Tensor, h0: Tensor, period: int, length: int,
    dtype: torch.dtype,
) -> Tensor:  # fmt: skip
    channels, order = b.shape
    taps = runtime.output((channels, length), dtype)
    runtime.expect(
        denominators=(a, (math.gcd(a.shape[0], channels), min(order, period - 1))),
        direct=(h0, (channels,)),
        taps=(taps, (channels, min(length, period))),
    )
    _launch(a, b, taps, period, samples, runtime.dense(cast(h0, b.dtype)))
    return taps


def pull_back(
    samples: Tensor, dtaps: Tensor, a: Tensor, b: Tensor, h0: Tensor, period: int
) -> tuple[Tensor, Tensor, Tensor]:
    da, db = runtime.output(b.shape, a.dtype), runtime.output(b.shape, b.dtype)
    dh0 = runtime.output(h0.shape, b.dtype)
    _launch(a, b, dtaps, period, samples, da, db, dh0)
    if a.shape != b.shape:
        da = da.unflatten(0, (a.shape[0], -1)).sum(1)
    return da, db, cast(dh0, h0.dtype)


def forward(
    a: Tensor, b: Tensor, h0: Tensor, period: int, length: int, dtype: torch.dtype
) -> Tensor:
    return fold(_NO_SAMPLES, a, b, h0, period, length, dtype)


def backward(
    dtaps: Tensor, a: Tensor, b: Tensor, h0: Tensor, period: int, length: int, dtype: torch.dtype
) -> tuple[Tensor, Tensor, Tensor]:
    return pull_back(_NO_SAMPLES, dtaps, a, b, h0, period)
