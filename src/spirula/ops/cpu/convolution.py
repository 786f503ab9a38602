"""The long convolution, as a product modulo x^n - i.

For real inputs the real part of that product is the causal convolution, so one complex transform
of length n stands in for a padded real one. As 1/x = -i x^(n-1) there, backward taps ride for free
in the kernel's imaginary part. A tile of channels is transposed into `lines`, one line a channel,
and each line is transformed, multiplied and transformed back while it is in cache.
"""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from spirula.ops.cpu import runtime
from spirula.ops.cpu.fft import conjugate, get, put, transform, untransform
from spirula.ops.cpu.fft_plan import Plan, choose_shape, make_plan
from spirula.ops.cpu.jit import Array, kernel, routine
from spirula.ops.cpu.runtime import array, rows
from spirula.ops.cpu.segments import find_segments
from spirula.ops.cpu.simd import (
    VECTOR_BYTES,
    lanes,
    load,
    load_some,
    pair,
    parts,
    prefetch,
    reverse,
    splat,
    store,
    store_some,
    transpose,
)
from spirula.ops.reference import filters as reference

_READ, _WRITE = np.bool_(True), np.bool_(False)  # Numba would compile twice for plain literals
_PREFETCH_ROWS = 48
_CYCLES_PER_ELEMENT = 6


@routine
def _exchange(
    x: Array, segment: Array, tile: int, width: int, lines: Array, read: np.bool_
) -> None:
    """Copy a tile of x (rows, channels) into `lines` (width, time), or back."""
    start, length, size = segment[0], segment[1], lanes(x)
    channels, stride = x.shape[1], lines.shape[1]
    whole = length - length % size if width == size else 0
    for t in range(0, whole, size):
        at = (start + t) * channels + tile
        for ahead in range(size):
            prefetch(x, at + (_PREFETCH_ROWS + ahead) * channels)
        if read:
            transpose(x, at, channels, lines, t, stride)
        else:
            transpose(lines, t, stride, x, at, channels)
    for block in range(whole, length, 64):
        for line in range(width):
            for t in range(block, min(block + 64, length)):
                row, column = np.uint64(start + t), np.uint64(tile + line)  # no negative indices
                if read:
                    lines[line, np.uint64(t)] = x[row, column]
                else:
                    x[row, column] = lines[line, np.uint64(t)]


@routine
def _analyse(lines: Array, length: int, buffer: Array, plan: Plan) -> None:
    """The spectra of the first `plan.columns` lines, cut to `length`."""
    size, zero = lanes(buffer), splat(buffer, 0)
    vectors = plan.size // size
    for column in range(plan.columns):
        filled = -(-length // size) if column < len(lines) else 0
        for v in range(filled):
            real = load_some(buffer, lines, column * lines.shape[1] + v * size, length - v * size)
            put(buffer, column * vectors + v, pair(real, zero))
        for v in range(filled, vectors):
            put(buffer, column * vectors + v, pair(zero, zero))
    transform(buffer, plan)


@routine
def _synthesise(buffer: Array, plan: Plan, lines: Array, length: int) -> None:
    untransform(buffer, plan)
    size = lanes(buffer)
    for column in range(min(plan.columns, len(lines))):
        for v in range(-(-length // size)):
            real = load(buffer, 2 * (column * plan.size + v * size))
            store(lines, column * lines.shape[1] + v * size, real)


@routine
def _analyse_taps(taps: Array, first: int, count: int, buffer: Array, plan: Plan) -> None:
    """The spectra of `count` channels of taps (directions, channels, length), over `plan.size`."""
    size, zero = lanes(buffer), splat(buffer, 0)
    directions, channels, length = taps.shape
    vectors, scale = plan.size // size, 1 / plan.size
    for column in range(plan.columns):
        at = (first + column) * length
        for v in range(vectors):
            real, imaginary, back = zero, zero, plan.size - (v + 1) * size
            if column < count and v * size < length:
                real = load_some(buffer, taps, at + v * size, length - v * size)
            if column < count and back < length and directions == 2:
                imaginary = load_some(buffer, taps, at + channels * length + back, length - back)
            put(buffer, column * vectors + v, pair(real * scale, reverse(imaginary) * -scale))
    transform(buffer, plan)


@routine
def _add_to_taps(buffer: Array, plan: Plan, taps: Array, first: int, count: int) -> None:
    """The adjoint of `_analyse_taps`."""
    untransform(buffer, plan)
    size = lanes(buffer)
    directions, channels, length = taps.shape
    vectors, scale = plan.size // size, 1 / plan.size
    for column in range(count):
        for direction in range(directions):
            for v in range(-(-min(length, plan.size) // size)):
                if direction == 0:
                    value = parts(get(buffer, column * vectors + v))[0] * scale
                else:
                    value = reverse(parts(get(buffer, (column + 1) * vectors - 1 - v))[1]) * -scale
                at = (direction * channels + first + column) * length + v * size
                left = length - v * size
                store_some(taps, at, left, load_some(buffer, taps, at, left) + value)


@kernel
def _convolve(
    x: Array, y: Array, taps: Array, segments: Array, start: int, stop: int,
    plan: Plan, lines: Array, buffers: Array,
) -> bool:  # fmt: skip
    """Channels [start, stop) of y. Returns whether all of it is finite."""
    work, size, finite = buffers[0], lanes(x), True
    for tile in range(start, stop, size):
        width = min(size, stop - tile)
        for index in range(len(segments)):
            length = segments[index, 1]
            _exchange(x, segments[index], tile, width, lines, _READ)
            for line in range(0, width, plan.columns):
                count = min(plan.columns, width - line)
                response = buffers[1 + line // plan.columns % (len(buffers) - 1)]
                if index == 0:
                    _analyse_taps(taps, tile + line, count, response, plan)
                _analyse(lines[line:width], length, work, plan)
                for v in range(plan.columns * plan.size // size):
                    put(work, v, get(work, v) * get(response, v))
                _synthesise(work, plan, lines[line:width], length)
            for line in range(width):
                finite &= np.isfinite(lines[line, 0])  # one bad input spoils its whole line
            _exchange(y, segments[index], tile, width, lines, _WRITE)
    return finite


@kernel
def _convolve_backward(
    x: Array, dy: Array, dx: Array, taps: Array, dtaps: Array, segments: Array, start: int,
    stop: int, plan: Plan, lines: Array, buffers: Array,
) -> bool:  # fmt: skip
    work, other, size, finite = buffers[0], buffers[1], lanes(x), True
    x_lines, dy_lines = lines[: len(lines) // 2], lines[len(lines) // 2 :]
    for tile in range(start, stop, size):
        width = min(size, stop - tile)
        for index in range(len(segments)):
            length = segments[index, 1]
            _exchange(x, segments[index], tile, width, x_lines, _READ)
            _exchange(dy, segments[index], tile, width, dy_lines, _READ)
            for line in range(0, width, plan.columns):
                count = min(plan.columns, width - line)
                slot = 2 + 2 * (line // plan.columns) % (len(buffers) - 2)
                response, total = buffers[slot], buffers[slot + 1]
                if index == 0:
                    _analyse_taps(taps, tile + line, count, response, plan)
                _analyse(x_lines[line:width], length, other, plan)
                _analyse(dy_lines[line:width], length, work, plan)
                for v in range(plan.columns * plan.size // size):
                    gradient = get(work, v)
                    term = gradient * conjugate(get(other, v))
                    put(total, v, term + get(total, v) if index else term)
                    put(work, v, gradient * conjugate(get(response, v)))
                _synthesise(work, plan, dy_lines[line:width], length)
                if index == len(segments) - 1:
                    _add_to_taps(total, plan, dtaps, tile + line, count)
            _exchange(dx, segments[index], tile, width, dy_lines, _WRITE)
        for channel in range(tile, tile + width):
            finite &= np.isfinite(dtaps[0, channel, 0])
    return finite


Job = tuple[int, Array, int, int]  # share of the batch, its segments, first and last channel


def _schedule(
    x: Tensor, lengths: Tensor | None, reset: Tensor | None, weight: int
) -> Iterator[tuple[Plan, list[Job]]]:
    """Segments of like length share a plan. Threads split channels, or rows if channels are few."""
    batch, time, channels = x.shape
    segments, itemsize = find_segments(batch, time, lengths, reset), x.element_size()
    groups = [(time, segments)]
    if lengths is not None or reset is not None:
        segments = segments[segments[:, 1] > 0]
        octaves = np.frexp(np.maximum(segments[:, 1], 16) - 1)[1]
        alike = (segments[octaves == octave] for octave in np.unique(octaves))
        groups = [(int(group[:, 1].max()), group) for group in alike]
    tile = VECTOR_BYTES // itemsize
    for longest, group in groups:
        plan = make_plan(*choose_shape(longest, min(channels, tile), itemsize), itemsize)
        work = weight * _CYCLES_PER_ELEMENT * (len(group) + 1) * longest * channels
        threads = runtime.threads_for(work)
        tiles = -(-channels // tile)
        if threads > 1 and tiles % threads and tiles < 4 * threads and len(group) >= threads:
            shares = enumerate(runtime.split(len(group), threads))
            yield plan, [(share, group[a:b], 0, channels) for share, (a, b) in shares]
        else:
            ranges = runtime.split(channels, threads, tile if tiles >= threads else 1)
            # Each thread starts at another row, or they would all fault in the same new pages.
            turns = [len(group) * start // channels for start, _ in ranges]
            orders = [
                np.concatenate([group[turn:], group[:turn]]) if turn else group for turn in turns
            ]
            yield plan, [(0, order, *span) for order, span in zip(orders, ranges, strict=True)]


def _workspace(x: Array, plan: Plan, job: Job, copies: int) -> list[Array]:
    """Lines, and buffers for work and for the spectra that a tile keeps across its segments."""
    _, segments, start, stop = job
    tile = VECTOR_BYTES // x.itemsize
    width = min(tile, stop - start)
    kept = -(-width // plan.columns) if len(segments) > 1 else 1
    # The extra vector keeps neighbouring rows out of each other's cache sets.
    lines = copies * width, plan.size + tile
    return runtime.scratch(
        x.dtype, lines, (copies * (1 + kept), 2 * plan.columns * plan.size + tile)
    )


def forward(x: Tensor, taps: Tensor, lengths: Tensor | None, reset: Tensor | None) -> Tensor:
    batch, time, channels = x.shape
    runtime.expect(
        taps=(taps, (min(len(taps), 2) or 1, channels, time)),
        lengths=(lengths, (batch,)),
        reset=(reset, (batch, time)),
    )
    y = runtime.output(x.shape, x.dtype, zeroed=lengths is not None)
    source, target, filters = rows(x), rows(y), array(taps)
    finite: list[bool] = []

    def work(job: Job) -> None:
        workspace = _workspace(source, plan, job, 1)
        finite.append(_convolve(source, target, filters, *job[1:], plan, *workspace))

    for plan, jobs in _schedule(x, lengths, reset, 1):  # noqa: B007
        runtime.run(work, jobs)
    if all(finite) or x.isfinite().all():
        return y
    clean, spoiled = reference.quarantine(x, lengths, reset, len(taps) == 2)
    return forward(clean, taps, lengths, reset).masked_fill_(spoiled, torch.nan)


def backward(
    dy: Tensor, x: Tensor, taps: Tensor, lengths: Tensor | None, reset: Tensor | None
) -> tuple[Tensor, Tensor]:
    dx = runtime.output(x.shape, x.dtype, zeroed=lengths is not None)
    tensors = rows(x), rows(dy), rows(dx), array(taps)
    finite: list[bool] = []
    shares = [runtime.output(taps.shape, taps.dtype, zeroed=True)]

    def work(job: Job) -> None:
        dtaps, workspace = array(shares[job[0]]), _workspace(tensors[0], plan, job, 2)
        finite.append(_convolve_backward(*tensors, dtaps, *job[1:], plan, *workspace))

    for plan, jobs in _schedule(x, lengths, reset, 2):  # noqa: B007
        while len(shares) <= jobs[-1][0]:
            shares.append(torch.zeros_like(shares[0]))
        runtime.run(work, jobs)
    if all(finite) or x.isfinite().all():
        return dx, sum(shares[1:], shares[0])
    clean, spoiled = reference.quarantine(x, lengths, reset, len(taps) == 2)
    return backward(dy.masked_fill(spoiled, 0), clean, taps, lengths, reset)
