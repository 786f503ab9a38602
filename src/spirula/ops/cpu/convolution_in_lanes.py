"""The kernels of `convolution.py` with one channel in each lane, for many short ones.

That is how a step lies in memory, so nothing is transposed but the taps. A panel of tiles takes
each row in turn, and so uses the cache lines that its tiles share while it has them.
"""

import math
from collections.abc import Callable, Iterator

import torch

from spirula.ops import blur
from spirula.ops.codegen import (
    HOST,
    INT64,
    Index,
    Pointer,
    Type,
    Value,
    constant,
    integer,
    kernel,
    local,
    loop,
    maximum,
    minimum,
    otherwise,
    pointer,
    type_of,
    variable,
    when,
)
from spirula.ops.cpu.blur_windows import blur_windows
from spirula.ops.cpu.complex import Spectrum
from spirula.ops.cpu.fft import Transform
from spirula.ops.cpu.lanes import Lanes, add_sliding, dot

_LONGEST = 4096  # past it, a tile leaves the cache that a single channel still fits in
_PANEL = 128 // HOST.vector_bytes  # tiles
_PREFETCH_ROWS = 32


def is_faster(rows: int, longest: int, time: int, channels: int, lanes: int, count: int) -> bool:
    """Than one channel at a time, for segments of up to `longest` steps, on `count` threads.

    It is if few lanes and threads idle. All `time` taps are moved, even for shorter segments.
    """
    across = -(-channels // lanes)
    paid = count * lanes * min(rows * -(-across // count), across * -(-rows // count))
    gain = 1.4 if longest <= 512 else 1.2
    return time <= min(_LONGEST, 2 * longest) and paid <= gain * rows * channels


def space(size: int, time: int) -> int:
    """The bytes that a job needs."""
    return (blur.HEAD + max(size, time) + (4 + 4 * _PANEL) * (size + 3)) * HOST.vector_bytes


def _energy(values: Lanes, count: Value) -> Value:
    """Four sums at once hide the latency of their products."""
    sums, whole = [variable(values.zero) for _ in range(4)], count // 4 * 4
    for start in loop(0, whole, 4):
        for i, total in enumerate(sums):
            total += values[start + i] * values[start + i]
    rest = values + whole
    return sum((total.get() for total in sums), dot(rest, rest, count - whole))


class _Job:
    """The parameters and steps that forward and backward share."""

    def __init__(self, element: Type) -> None:
        self.taps, self.ways, self.channels = pointer(element), integer(), integer()
        self.time, self._segments = integer(), pointer(INT64)
        self._plan, self._complex_plan = Transform(pointer(INT64)), Transform(pointer(INT64))
        self.result, self.first, self.last = pointer(element), integer(), integer()
        self._low, self._high = integer(), integer()
        self.lanes, self.size = element.vector().lanes, self._plan.size
        gap, self.line, rest = Lanes(pointer(element), self.lanes).cut(
            blur.HEAD, maximum(self.size, self.time), 0
        )
        gap.clear(blur.HEAD)
        self._buffers, self._scale = Spectrum(rest.memory), 1.0 / self.size.to(element)

    def buffer(self, index: Index) -> Spectrum:
        return self._buffers + index * (self.size + 3)

    def pieces(self) -> Iterator[tuple[Value, Value, Value]]:
        """Each segment's index, with each tile's first channel and its place in the panel."""
        panel = self.lanes * _PANEL
        for start in loop(self._low, self._high, panel):
            for index in loop(self.first, self.last):
                for tile in loop(start, minimum(start + panel, self._high), self.lanes):
                    slot = (tile - start) // self.lanes
                    yield index, tile, slot * (self.last - self.first > 1).to(INT64)

    def length(self, index: Value) -> Value:
        return self._segments[3 * index + 1]

    def _width(self, tile: Value) -> Value:
        return minimum(self.lanes, self._high - tile)

    def _steps(
        self, x: Pointer, index: Value, tile: Value, move: Callable[[Value, Pointer, Index], None]
    ) -> None:
        rows = x + (self._segments[3 * index] * self.channels + tile)

        def steps(width: Index) -> None:
            for t in loop(self.length(index)):
                move(t, rows + t * self.channels, width)
                rows.prefetch((t + _PREFETCH_ROWS) * self.channels + self.lanes)

        with when(self._width(tile).equals(self.lanes)):
            steps(self.lanes)
        with otherwise():
            steps(self._width(tile))

    def analyse(self, x: Pointer, index: Value, tile: Value, buffer: Spectrum) -> None:
        """The signal stays in `line`."""

        def read(t: Value, step: Pointer, width: Index) -> None:
            self.line[t] = step.load(count=width)

        self._steps(x, index, tile, read)
        (self.line + self.length(index)).clear(self.size - self.length(index))
        self._plan.forward(buffer, self.line.memory, self.size)

    def synthesise(self, buffer: Spectrum) -> None:
        self._plan.inverse(buffer, self.line.memory, self.size)

    def write(self, y: Pointer, index: Value, tile: Value) -> None:
        self._steps(y, index, tile, lambda t, step, width: step.store(0, self.line[t], width))

    def _ways(
        self, taps: Pointer, tile: Value, buffer: Spectrum
    ) -> Iterator[tuple[Pointer, Lanes, Value]]:
        """Each way's rows, gathered in `line`, with their places in a buffer and their factor.

        Backward taps are the imaginary parts, negated and from the last point down.
        """
        for way in loop(self.ways):
            rows = taps + (way * self.channels + tile) * self.time
            self.line.gather(rows, self._width(tile), self.time)
            sign, start = 1 - 2 * way, buffer.memory + way * (2 * self.size - 1) * self.lanes
            yield rows, Lanes(start, self.lanes, 2 * sign), self._scale * sign.to(self._scale.type)

    def analyse_taps(self, tile: Value, buffer: Spectrum) -> Value:
        """Returns their energy. Those of the last way stay in `line`."""
        energy, count = variable(buffer.zero), minimum(self.time, self.size)
        buffer.clear(0, self.size)
        for _, places, factor in self._ways(self.taps, tile, buffer):
            energy += _energy(self.line, count)
            for t in loop(count):
                places[t] = self.line[t] * factor
        self._complex_plan.forward(buffer)
        return energy.get()

    def add_to_taps(self, tile: Value, buffer: Spectrum) -> None:
        """The adjoint of `analyse_taps`, added to `result`."""
        self._complex_plan.inverse(buffer)
        for rows, places, factor in self._ways(self.result, tile, buffer):
            for t in loop(minimum(self.time, self.size)):
                self.line[t] = self.line[t] + places[t] * factor
            self.line.scatter(rows, self._width(tile), self.time)


def _is_sharp(y: Lanes, length: Value, inputs: Value, dtype: torch.dtype) -> Value:
    """`blur.is_blurred` for one tile. `inputs` is the signal's energy times the taps'."""
    element, (together, alone) = type_of(dtype), blur.floors(dtype)
    total, least = variable(inputs), variable(constant(math.inf, y.type))
    least_sum = variable(constant(math.inf, element))
    for _, start, stop in blur_windows(length):
        energy = _energy(y + start, stop - start)
        mean = energy * (1.0 / (stop - start).to(element))
        total += energy
        least.set(minimum(mean, least.get()))
        least_sum.set(minimum(mean.sum(), least_sum.get()))
    noise = total.get() / length.to(element)
    is_heard = (noise * alone <= least.get()) & (noise < math.inf)
    return ~(~is_heard).any() & (noise.sum() * together <= least_sum.get())


@kernel
def convolve(dtype: torch.dtype) -> None:
    """`result` is set to one if the outputs may be blurred or are not finite."""
    element = type_of(dtype)
    x, y, job = pointer(element), pointer(element), _Job(element)
    work, line = job.buffer(0), job.line
    memory = local(element, (_PANEL + 1) * (blur.HEAD + 1) * job.lanes)
    head, gains, first_taps = Lanes(memory, job.lanes).cut(blur.HEAD, _PANEL, 0)
    for index, tile, slot in job.pieces():
        response, length = job.buffer(1 + slot), job.length(index)
        taps = first_taps + slot * blur.HEAD
        with when(index.equals(job.first)):
            gains[slot] = job.analyse_taps(tile, response)
            taps.clear(blur.HEAD)
            for lag in loop(minimum(blur.HEAD, job.time)):
                taps[blur.HEAD - 1 - lag] = line[lag]
        job.analyse(x, index, tile, work)
        inputs = _energy(line, length) * gains[slot]
        # One output may be tiny by chance, so the first few are summed directly.
        summed = minimum(blur.HEAD, length) * (2 - job.ways)
        head.clear(summed)
        add_sliding(head, summed, taps, line + (1 - blur.HEAD), blur.HEAD)
        for v in loop(job.size):
            work[v] = work[v] * response[v]
        job.synthesise(work)
        with when(~_is_sharp(line, length, inputs, dtype)):
            job.result[0] = 1
        for t in loop(summed):
            line[t] = head[t]
        job.write(y, index, tile)


@kernel
def convolve_backward(dtype: torch.dtype) -> None:
    element = type_of(dtype)
    x, dy, dx, job = pointer(element), pointer(element), pointer(element), _Job(element)
    work, other = job.buffer(0), job.buffer(1)
    for index, tile, slot in job.pieces():
        response, total = (job.buffer(i + 2 * slot) for i in (2, 3))
        with when(index.equals(job.first)):
            job.analyse_taps(tile, response)
            total.clear(0, job.size)
        job.analyse(x, index, tile, other)
        job.analyse(dy, index, tile, work)
        for v in loop(job.size):
            gradient = work[v]
            total[v] = total[v] + gradient * other[v].conjugate()
            work[v] = gradient * response[v].conjugate()
        job.synthesise(work)
        job.write(dx, index, tile)
        with when((index + 1).equals(job.last)):
            job.add_to_taps(tile, total)
