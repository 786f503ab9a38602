"""The recurrence w = x / A, y = B w, in float64, with one channel in each lane.

Buffers are (time, lanes). Outputs and gradients are all sliding products.
"""

import numpy as np
import torch
from torch import Tensor

from spirula.ops.cpu import runtime
from spirula.ops.cpu.jit import Array, inline, kernel, routine
from spirula.ops.cpu.runtime import aligned, array, rows
from spirula.ops.cpu.segments import find_segments
from spirula.ops.cpu.simd import WIDE, load, load_some, registers, splat, store, store_some
from spirula.ops.cpu.sliding import BLOCK, accumulate, clear, dot, slide


@routine
def _divide(w: Array, a: Array, order: int) -> None:
    """w holds `order` past values and then inputs, which become input / A."""
    sums, fresh = registers(splat(w, 0)), registers(splat(w, 0))
    length = len(w) - order
    whole = length - length % BLOCK
    for t in range(0, whole, BLOCK):
        for i in range(BLOCK):
            fresh[i] = load(w, (order + t + i) * WIDE)
            store(w, (order + t + i) * WIDE, splat(w, 0))
        slide(a, order, order, w, t, sums)
        for i in range(BLOCK):
            fresh[i] = fresh[i] - sums[i]
        for i in range(BLOCK):  # what the block's own values add to its later ones
            store(w, (order + t + i) * WIDE, fresh[i])
            for later in range(BLOCK):
                if later > i:
                    fresh[later] = fresh[later] - load(a, (later - i) * WIDE) * fresh[i]
    for t in range(whole, length):
        at = (order + t) * WIDE
        store(w, at, load(w, at) - dot(a, order, order, w, t))


@inline
def _read(buffer: Array, x: Array, row: int, direction: int, channel: int) -> None:
    """Fill the buffer from x (rows, channels), from `row` on, forwards or backwards."""
    channels = x.shape[-1]
    for t in range(len(buffer)):
        at = (row + direction * t) * channels + channel
        store(buffer, t * WIDE, load_some(buffer, x, at, channels - channel))


@inline
def _write(buffer: Array, x: Array, row: int, direction: int, channel: int) -> None:
    channels = x.shape[-1]
    for t in range(len(buffer)):
        at = (row + direction * t) * channels + channel
        store_some(x, at, channels - channel, load(buffer, t * WIDE))


@inline
def _begin(w: Array, state: Array, row: int, tile: int, is_reset: bool) -> None:
    if is_reset:
        clear(w)
    else:
        _read(w, state, row * len(w), 1, tile * WIDE)


@kernel
def _recur(
    x: Array, y: Array, filters: Array, state: Array, final: Array, segments: Array,
    time: int, order: int, start: int, stop: int, space: Array,
) -> None:  # fmt: skip
    """Tiles [start, stop) of some whole rows. States are (batch * order, channels)."""
    for tile in range(start, stop):
        for index in range(len(segments)):
            first, length, is_reset = segments[index, 0], segments[index, 1], segments[index, 2]
            w, row = space[0, : order + length], first // time
            _begin(w[:order], state, row, tile, is_reset)
            _read(w[order:], x, first, 1, tile * WIDE)
            _divide(w, filters[tile, 1], order)
            out = space[1, :length]
            clear(out)
            accumulate(out, 1.0, filters[tile, 0], order, order + 1, w)
            _write(out, y, first, 1, tile * WIDE)
            if index + 1 == len(segments) or segments[index + 1, 0] // time != row:
                _write(w[length:], final, row * order, 1, tile * WIDE)


@kernel
def _recur_backward(
    x: Array, dy: Array, dx: Array, filters: Array, dfilters: Array, state: Array, dfinal: Array,
    dstate: Array, segments: Array, time: int, order: int, start: int, stop: int, space: Array,
) -> None:  # fmt: skip
    """The same filter on reversed time. `dfilters` comes out with its coefficients reversed."""
    for tile in range(start, stop):
        b, a, channel = filters[tile, 0], filters[tile, 1], tile * WIDE
        for index in range(len(segments)):
            first, length, is_reset = segments[index, 0], segments[index, 1], segments[index, 2]
            row, end = first // time, order + length
            w, back, dw = space[0, :end], space[1, :end], space[2, : end + order]
            _begin(w[:order], state, row, tile, is_reset)
            _read(w[order:], x, first, 1, channel)
            _divide(w, a, order)
            clear(back[:order])
            _read(back[order:], dy, first + length - 1, -1, channel)
            clear(dw)
            if index + 1 == len(segments) or segments[index + 1, 0] // time != row:
                _read(dw[order : 2 * order], dfinal, (row + 1) * order - 1, -1, channel)
            accumulate(dw[order:end], 1.0, b, order, order + 1, back)
            _divide(dw[:end], a, order)
            _write(dw[order:end], dx, first + length - 1, -1, channel)
            accumulate(dfilters[tile, 0], 1.0, back, end - 1, length, w)
            accumulate(dfilters[tile, 1, :order], -1.0, dw, end - 1, length, w)
            if not is_reset:
                accumulate(dw[end:], 1.0, back, end - 1, min(length, order), b[1:])
                accumulate(dw[end:], -1.0, dw, end - 1, min(length, order), a[1:])
                _write(dw[end:], dstate, (row + 1) * order - 1, -1, channel)


def pack_filters(b: Tensor, a: Tensor, room: int) -> Array:
    """(tiles, 2, room, lanes): B and A by powers of 1/z, then zeros."""
    channels, order = a.shape
    tiles = -(-channels // WIDE)
    both = np.zeros((tiles * WIDE, 2, order + 1))
    both[:channels, 0], both[:channels, 1, 1:] = array(b), array(a)
    filters = aligned((tiles, 2, room, WIDE), np.float64, zeroed=True)
    filters[:, :, : order + 1] = both.reshape(tiles, WIDE, 2, -1).transpose(0, 2, 3, 1)
    return filters


Job = tuple[int, Array, int, int]  # share of the batch, its segments, first and last tile


def _jobs(x: Tensor, order: int, lengths: Tensor | None, reset: Tensor | None) -> list[Job]:
    batch, time, channels = x.shape
    segments, tiles = find_segments(batch, time, lengths, reset), -(-channels // WIDE)
    threads = runtime.threads_for(batch * time * tiles * (order + 16))
    if tiles >= threads:
        return [(0, segments, *span) for span in runtime.split(tiles, threads)]
    spans = np.searchsorted(segments[:, 0], np.multiply(runtime.split(batch, threads), time))
    return [(share, segments[a:b], 0, tiles) for share, (a, b) in enumerate(spans)]


def forward(
    x: Tensor, b: Tensor, a: Tensor, state: Tensor, lengths: Tensor | None, reset: Tensor | None
) -> tuple[Tensor, Tensor]:
    (batch, time, channels), order = x.shape, a.shape[1]
    runtime.expect(
        b=(b, (channels, order + 1)),
        a=(a, (channels, order)),
        state=(state, (batch, order, channels)),
        lengths=(lengths, (batch,)),
        reset=(reset, (batch, time)),
    )
    y = runtime.output(x.shape, x.dtype, zeroed=lengths is not None)
    final = runtime.output(state.shape, state.dtype)
    arrays = rows(x), rows(y), pack_filters(b, a, order + BLOCK), rows(state), rows(final)

    def work(job: Job) -> None:
        (space,) = runtime.scratch(np.float64, (2, order + time, WIDE))
        _recur(*arrays, job[1], time, order, *job[2:], space)

    runtime.run(work, _jobs(x, order, lengths, reset))
    return y, final


def backward(
    dy: Tensor, dfinal: Tensor, x: Tensor, b: Tensor, a: Tensor, state: Tensor,
    lengths: Tensor | None, reset: Tensor | None,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:  # fmt: skip
    time, (channels, order) = x.shape[1], a.shape
    dx = runtime.output(x.shape, x.dtype, zeroed=lengths is not None)
    dstate = runtime.output(state.shape, state.dtype, zeroed=True)
    filters, jobs = pack_filters(b, a, 2 * order + BLOCK), _jobs(x, order, lengths, reset)
    shares = aligned((jobs[-1][0] + 1, len(filters), 2, order + 1, WIDE), np.float64, zeroed=True)
    signals, states = (rows(x), rows(dy), rows(dx)), (rows(state), rows(dfinal), rows(dstate))

    def work(job: Job) -> None:
        (space,) = runtime.scratch(np.float64, (3, 2 * order + time, WIDE))
        sizes = time, order, job[2], job[3]
        _recur_backward(*signals, filters, shares[job[0]], *states, job[1], *sizes, space)

    runtime.run(work, jobs)
    db, da = shares.sum(0)[:, :, ::-1].transpose(1, 0, 3, 2).reshape(2, -1, order + 1)[:, :channels]
    return dx, torch.from_numpy(db.copy()), torch.from_numpy(da[:, 1:].copy()), dstate
