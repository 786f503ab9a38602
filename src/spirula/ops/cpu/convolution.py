"""The long convolution, as a product modulo x^n - i.

For real inputs the real part of that product is the causal convolution, so one complex transform
of length n stands in for a padded real one. As 1/x = -i x^(n-1) there, backward taps ride for free
in the kernel's imaginary part. A tile of channels is transposed into `lines`, one line a channel,
and each line is transformed, multiplied and transformed back while it is in cache. Many short
channels go to the kernels of `convolution_in_lanes.py` instead.
"""

import ctypes
import functools
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from spirula.ops import blur
from spirula.ops.codegen import (
    FLOAT64,
    HOST,
    INT64,
    Index,
    Kernel,
    Pointer,
    Type,
    Value,
    constant,
    integer,
    kernel,
    local,
    loop,
    minimum,
    otherwise,
    pointer,
    shuffle,
    tiles,
    transpose,
    type_of,
    variable,
    when,
    where,
)
from spirula.ops.cpu import convolution_in_lanes as in_lanes
from spirula.ops.cpu import runtime, threads, workspace
from spirula.ops.cpu.blur_windows import MOST_WINDOWS, blur_windows
from spirula.ops.cpu.complex import Complex, Spectrum
from spirula.ops.cpu.fft import Transform
from spirula.ops.cpu.fft_plan import Plan, choose_points, choose_shape, make_plan
from spirula.ops.cpu.segments import Segments, find_segments

_PREFETCH_ROWS = 48
_CYCLES_PER_ELEMENT = 3
_SHARING = 8  # channels that could be moved in the time lost to cache lines that threads share
_GAP = blur.HEAD  # zeros before each line, which also keep lines out of each other's cache sets


@kernel
def _exchange(element: Type, is_read: bool) -> None:
    """Copy `length` rows of a tile of x into `width` lines, or back."""
    x, channels, length = pointer(element), integer(), integer()
    lines, pitch, width, size = pointer(element), integer(), integer(), element.vector().lanes
    is_narrow = width.equals(channels) & (width <= 4)
    whole = where(is_narrow | (width > size // 4), length // size * size, 0)

    def squares(count: Index) -> None:
        for t in loop(0, whole, size):
            rows, columns = x + t * channels, lines + t
            for i in range(size):
                rows.prefetch((_PREFETCH_ROWS + i) * channels)
            if is_read:
                values = transpose([rows.load(i * channels, count=count) for i in range(size)])
            else:
                values = transpose([columns.load(i * pitch) for i in range(size)])
            for i, value in enumerate(values):
                if is_read:
                    columns.store(i * pitch, value)
                else:
                    rows.store(i * channels, value, count)

    def interleaved(count: int) -> None:
        for t in loop(0, whole, size):
            if is_read:
                rows = x.load(t * count, count * size)
                for i in range(count):
                    lines.store(i * pitch + t, shuffle(rows, rows, range(i, count * size, count)))
            else:
                parts = [lines.load(min(i, count - 1) * pitch + t) for i in range(4)]
                low, high = (shuffle(parts[i], parts[i + 1], range(2 * size)) for i in (0, 2))
                picks = [i * size + j for j in range(size) for i in range(count)]
                x.store(t * count, shuffle(low, high, picks))

    with when(is_narrow):
        for count in range(1, 5):
            with when(width.equals(count)):
                interleaved(count)
    with otherwise():
        with when(width.equals(size)):
            squares(size)
        with otherwise():
            squares(width)
    for block in loop(whole, length, 64):
        for line in loop(width):
            for t in loop(block, minimum(block + 64, length)):
                if is_read:
                    lines[line * pitch + t] = x[t * channels + line]
                else:
                    x[t * channels + line] = lines[line * pitch + t]


@kernel
def _energy(element: Type) -> None:
    x, length, result = pointer(element), integer(), pointer(FLOAT64)
    sums, size = [variable(constant(0, element.vector())) for _ in range(4)], element.vector().lanes
    for start, count in tiles(length, len(sums) * size):
        for i, total in enumerate(sums):
            value = x.load(start + i * size, count=count - i * size)
            total += value * value
    result[0] = (sums[0].get() + sums[1].get() + (sums[2].get() + sums[3].get())).sum().to(FLOAT64)


def _reversed(x: Value) -> Value:
    return shuffle(x, x, range(x.type.lanes - 1, -1, -1))


class _Job:
    """The parameters and steps that forward and backward share."""

    def __init__(self, element: Type, copies: int) -> None:
        self.element, self.lanes = element, element.vector().lanes
        self.taps, self.ways, self.channels = pointer(element), integer(), integer()
        self.time, self.segments = integer(), pointer(INT64)
        self.plan, self.complex_plan = Transform(pointer(INT64)), Transform(pointer(INT64))
        self.result, self.first, self.last = pointer(element), integer(), integer()
        self.low, self.high, space = integer(), integer(), pointer(element)
        self.pitch, self.vectors = self.plan.size + _GAP, self.plan.size // self.lanes
        self.points = self.plan.columns * self.vectors
        room = self.pitch * where(
            self.high - self.low > self.lanes // 4, self.lanes, self.lanes // 4
        )
        room = where(room < self.pitch * self.plan.columns, self.pitch * self.plan.columns, room)
        self.lines = [space + (_GAP + copy * room) for copy in range(copies)]
        self._buffers = Spectrum(space + (_GAP + copies * room))
        for line in loop(0, copies * room, self.pitch):
            space.store(line, constant(0, element.vector(_GAP)))

    def buffer(self, index: Index) -> Spectrum:
        return self._buffers + index * (self.points + 1)

    def slot(self, line: Value) -> Value:
        """Which spectrum of taps a line uses. They are kept only if more segments follow."""
        return where(self.last - self.first > 1, line // self.plan.columns, 0)

    def exchange(
        self, x: Pointer, index: Value, tile: Value, lines: Pointer, is_read: bool = True
    ) -> None:
        start, length = self.segments[3 * index], self.segments[3 * index + 1]
        width, columns = minimum(self.lanes, self.high - tile), self.plan.columns
        rows = x + (start * self.channels + tile)
        _exchange(self.element, is_read)(rows, self.channels, length, lines, self.pitch, width)
        if is_read:
            zero = constant(0, self.element.vector())
            for line in loop((width + columns - 1) // columns * columns):
                # The last store may spill into the next line's gap, which is zeros too.
                for t in loop(where(line < width, length, 0), self.plan.size, self.lanes):
                    lines.store(line * self.pitch + t, zero)

    def groups(self, tile: Value) -> Iterator[tuple[Value, Value]]:
        """The first line and the count of each set of columns in a tile."""
        width = minimum(self.lanes, self.high - tile)
        for line in loop(0, width, self.plan.columns):
            yield line, minimum(self.plan.columns, width - line)

    def analyse_taps(self, channel: Value, count: Value, buffer: Spectrum) -> None:
        """The spectra of some channels' taps, over the plan's size."""
        scale = 1.0 / self.plan.size.to(self.element)
        for column in loop(count):
            ahead = self.taps + (channel + column) * self.time
            for v in loop(self.vectors):
                at, back = v * self.lanes, self.plan.size - (v + 1) * self.lanes
                behind = ahead + self.channels * self.time
                imaginary = behind.load(back, count=(self.time - back) * (self.ways - 1))
                value = Complex(ahead.load(at, count=self.time - at), -_reversed(imaginary))
                buffer[column * self.vectors + v] = value * scale
        buffer.clear(count * self.vectors, self.points)
        self.complex_plan.forward(buffer)

    def add_to_taps(self, channel: Value, count: Value, buffer: Spectrum) -> None:
        """The adjoint of `analyse_taps`, added to `result`."""
        self.complex_plan.inverse(buffer)
        scale = 1.0 / self.plan.size.to(self.element)
        for column in loop(count):
            own = buffer + column * self.vectors
            for way in loop(self.ways):
                dtaps = self.result + (way * self.channels + channel + column) * self.time
                for at, lanes in tiles(minimum(self.time, self.plan.size), self.lanes):
                    v = at // self.lanes
                    behind = -_reversed(own[self.vectors - 1 - v].imaginary)
                    value = where(way.equals(0), own[v].real, behind) * scale
                    dtaps.store(at, dtaps.load(at, count=lanes) + value, lanes)


class _BlurCheck:
    """`blur.is_blurred` for one tile of one segment, made while its lines are in cache."""

    def __init__(self, job: _Job, dtype: torch.dtype) -> None:
        self._job, self._floors = job, blur.floors(dtype)
        self._gains, self._inputs = local(FLOAT64, job.lanes), local(FLOAT64, job.lanes)
        self._sums, self._sum = local(FLOAT64, MOST_WINDOWS), local(FLOAT64, 1)
        self._noise, self.is_sharp = variable(constant(0, FLOAT64)), variable(job.ways > 0)
        self._windows = variable(0)

    def _energy(self, x: Pointer, length: Value) -> Value:
        _energy(self._job.element)(x, length, self._sum)
        return self._sum[0]

    def _require(self, condition: Value) -> None:
        self.is_sharp.set(self.is_sharp.get() & condition)

    def start(self) -> None:
        self._noise.set(0)
        self._sums.store(0, constant(0, FLOAT64.vector(MOST_WINDOWS)))

    def add_taps(self, line: Value, channel: Value) -> None:
        job, self._gains[line] = self._job, 0
        for way in loop(job.ways):
            taps = job.taps + (way * job.channels + channel) * job.time
            self._gains[line] = self._gains[line] + self._energy(
                taps, minimum(job.time, job.plan.size)
            )

    def add_input(self, line: Value, x: Pointer, length: Value) -> None:
        self._inputs[line] = self._energy(x, length) * self._gains[line]

    def add_output(self, line: Value, y: Pointer, length: Value) -> None:
        total, least = variable(self._inputs[line]), variable(constant(math.inf, FLOAT64))
        for window, start, stop in blur_windows(length):
            energy = self._energy(y + start, stop - start)
            mean = energy / (stop - start).to(FLOAT64)
            self._sums[window] = self._sums[window] + mean
            total += energy
            least.set(minimum(mean, least.get()))
            self._windows.set(window + 1)
        noise = total.get() / length.to(FLOAT64)
        self._noise += noise
        self._require((noise * self._floors[1] <= least.get()) & (noise < math.inf))

    def finish(self) -> None:
        for window in loop(self._windows.get()):
            self._require(self._noise.get() * self._floors[0] <= self._sums[window])


@kernel
def _convolve(dtype: torch.dtype) -> None:
    """`result` is set to one if the outputs may be blurred or are not finite."""
    element = type_of(dtype)
    x, y, job = pointer(element), pointer(element), _Job(element, 1)
    (lines,), work, check = job.lines, job.buffer(0), _BlurCheck(job, dtype)
    heads = local(element, job.lanes * blur.HEAD)
    for tile in loop(job.low, job.high, job.lanes):
        for index in loop(job.first, job.last):
            length = job.segments[3 * index + 1]
            job.exchange(x, index, tile, lines)
            check.start()
            for first, count in job.groups(tile):
                response, group = job.buffer(1 + job.slot(first)), lines + first * job.pitch
                with when(index.equals(job.first)):
                    job.analyse_taps(tile + first, count, response)
                    for line in loop(first, first + count):
                        check.add_taps(line, tile + line)
                for line in loop(first, first + count):
                    signal, taps = lines + line * job.pitch, job.taps + (tile + line) * job.time
                    check.add_input(line, signal, length)
                    # One output may be tiny by chance, so the first few are summed directly.
                    head = variable(constant(0, element.vector(blur.HEAD)))
                    for lag in loop(minimum(blur.HEAD, length)):
                        head += signal.load(-lag, blur.HEAD) * taps[lag]
                    heads.store(line * blur.HEAD, head.get())
                job.plan.forward(work, group, job.pitch)
                for v in loop(job.points):
                    work[v] = work[v] * response[v]
                job.plan.inverse(work, group, job.pitch)
                for line in loop(first, first + count):
                    signal = lines + line * job.pitch
                    check.add_output(line, signal, length)
                    with when(job.ways.equals(1)):
                        signal.store(0, heads.load(line * blur.HEAD, blur.HEAD), length)
            check.finish()
            job.exchange(y, index, tile, lines, is_read=False)
    with when(~check.is_sharp.get()):
        job.result[0] = 1


@kernel
def _convolve_backward(dtype: torch.dtype) -> None:
    element = type_of(dtype)
    x, dy, dx, job = pointer(element), pointer(element), pointer(element), _Job(element, 2)
    (x_lines, dy_lines), work, other = job.lines, job.buffer(0), job.buffer(1)
    for tile in loop(job.low, job.high, job.lanes):
        for index in loop(job.first, job.last):
            job.exchange(x, index, tile, x_lines)
            job.exchange(dy, index, tile, dy_lines)
            for first, count in job.groups(tile):
                response, total = (job.buffer(i + 2 * job.slot(first)) for i in (2, 3))
                with when(index.equals(job.first)):
                    job.analyse_taps(tile + first, count, response)
                    total.clear(0, job.points)
                job.plan.forward(other, x_lines + first * job.pitch, job.pitch)
                job.plan.forward(work, dy_lines + first * job.pitch, job.pitch)
                for v in loop(job.points):
                    gradient = work[v]
                    total[v] = total[v] + gradient * other[v].conjugate()
                    work[v] = gradient * response[v].conjugate()
                job.plan.inverse(work, dy_lines + first * job.pitch, job.pitch)
                with when((index + 1).equals(job.last)):
                    job.add_to_taps(tile + first, count, total)
            job.exchange(dx, index, tile, dy_lines, is_read=False)


class _Schedule(NamedTuple):
    kernels: list[Callable[[torch.dtype], Kernel]]  # forward and backward
    plans: list[Plan]  # for real lines, and for taps
    jobs: list[tuple[int, int, int, int]]  # a range of segments, and one of channels
    space: list[int]  # the bytes that a job needs, forward and backward


@functools.lru_cache(maxsize=32)
def _schedule(
    rows: int, longest: int, time: int, channels: int, dtype: torch.dtype, count: int
) -> _Schedule:
    """`count` threads split the channels or the rows, whichever leaves less to the busiest."""
    lanes = HOST.vector_bytes // dtype.itemsize
    is_in_lanes = in_lanes.is_faster(rows, longest, time, channels, lanes, count)
    size, columns = (
        (choose_points(longest), lanes)
        if is_in_lanes
        else choose_shape(longest, min(channels, lanes), dtype)
    )
    by_rows = [(*span, 0, channels) for span in threads.split(rows, count)]
    unit = lanes if channels >= 4 * count * lanes else columns
    by_channels = [(0, rows, *span) for span in threads.split(channels, count, unit)]

    def cost(job: tuple[int, int, int, int]) -> float:
        """Each job transforms its taps, and moves whole tiles however few lanes it fills."""
        first, last, low, high = job
        moved = -(-(high - low) // lanes) * lanes + _SHARING * (high - low < channels)
        return (last - first + 0.7) * (high - low + moved / 4)

    jobs = min(by_channels, by_rows, key=lambda jobs: max(map(cost, jobs)))
    if is_in_lanes:
        plans = [make_plan(size, 1, dtype, math.pi / 2, real, True) for real in (True, False)]
        space = in_lanes.space(size, time)
        return _Schedule([in_lanes.convolve, in_lanes.convolve_backward], plans, jobs, [space] * 2)
    widest = max(high - low for _, _, low, high in jobs)
    lines = max(columns, lanes if widest > lanes // 4 else lanes // 4)
    kept = -(-min(lanes, widest) // columns) if rows > 1 else 1
    terms = lines * (size + _GAP) + (1 + kept) * 2 * (columns * size + lanes)
    plans = [make_plan(size, columns, dtype, math.pi / 2, real) for real in (True, False)]
    spaces = [(_GAP + copies * terms) * dtype.itemsize for copies in (1, 2)]
    return _Schedule([_convolve, _convolve_backward], plans, jobs, spaces)


def _groups(
    x: Tensor, lengths: Tensor | None, reset: Tensor | None
) -> Iterator[tuple[Segments, _Schedule]]:
    """Segments of like length share a schedule."""
    batch, time, channels = x.shape
    segments = find_segments(batch, time, lengths, reset)
    groups = [(time, segments)]
    if lengths is not None or reset is not None:
        segments = segments[segments[:, 1] > 0]
        octaves = np.frexp(np.maximum(segments[:, 1], 16) - 1)[1]
        alike = (segments[octaves == octave] for octave in np.unique(octaves))
        groups = [(int(group[:, 1].max()), group) for group in alike]
    for longest, group in groups:
        count = threads.threads_for(_CYCLES_PER_ELEMENT * (len(group) + 1) * longest * channels)
        yield group, _schedule(len(group), longest, time, channels, x.dtype, count)


def _run(
    signals: list[Tensor], taps: Tensor, group: Segments, schedule: _Schedule, results: list[int]
) -> None:
    """`results` has an address for each job."""
    x, is_backward = signals[0], len(signals) == 3
    code, (_, time, channels) = schedule.kernels[is_backward](x.dtype), x.shape
    sizes = taps.numel() // (time * channels), channels, time, group.ctypes.data
    shared = *map(runtime.dense, (*signals, taps)), *sizes, *[plan.table for plan in schedule.plans]
    jobs = [(result, *job) for result, job in zip(results, schedule.jobs, strict=True)]
    workspace.run(code, shared, jobs, schedule.space[is_backward])


def checked_forward(
    x: Tensor, taps: Tensor, lengths: Tensor | None, reset: Tensor | None
) -> tuple[Tensor, bool]:
    """The outputs, and whether any may be blurred or is not finite."""
    y = runtime.output(x.shape, x.dtype, zeroed=lengths is not None)
    is_blurred = ctypes.c_int64(0)
    for group, schedule in _groups(x, lengths, reset):
        _run([x, y], taps, group, schedule, [ctypes.addressof(is_blurred)] * len(schedule.jobs))
    return y, bool(is_blurred.value)


class Blurred(Exception):
    """It stops an op before autograd records it."""


def sharp_forward(x: Tensor, taps: Tensor, lengths: Tensor | None, reset: Tensor | None) -> Tensor:
    """The outputs, of taps (directions * channels, time). Raises `Blurred` if they will not do."""
    (batch, time, channels), is_both = x.shape, taps.shape[0] > x.shape[2]
    runtime.expect(
        taps=(taps, (channels * (1 + is_both), time)),
        lengths=(lengths, (batch,)),
        reset=(reset, (batch, time)),
    )
    y, is_blurred = checked_forward(x, taps, lengths, reset)
    if is_blurred:
        raise Blurred
    return y


def forward(x: Tensor, taps: Tensor, lengths: Tensor | None, reset: Tensor | None) -> Tensor:
    return checked_forward(x, taps, lengths, reset)[0]


def backward(
    dy: Tensor, x: Tensor, taps: Tensor, lengths: Tensor | None, reset: Tensor | None
) -> tuple[Tensor, Tensor]:
    dx = runtime.output(x.shape, x.dtype, zeroed=lengths is not None)
    shares = [runtime.output(taps.shape, taps.dtype, zeroed=True)]
    for group, schedule in _groups(x, lengths, reset):
        # Jobs that split the rows each add to a gradient of their own.
        results = []
        for index, (first, *_) in enumerate(schedule.jobs):
            if first and index == len(shares):
                shares.append(torch.zeros_like(shares[0]))
            results.append(shares[index if first else 0].data_ptr())
        _run([x, dy, dx], taps, group, schedule, results)
    return dx, sum(shares[1:], shares[0])
