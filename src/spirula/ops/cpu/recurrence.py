"""The recurrence w = x / A, y = B w, in float64, on from a state."""

import torch
from torch import Tensor

from spirula.ops.codegen import (
    FLOAT64,
    INT64,
    Pointer,
    Value,
    integer,
    kernel,
    loop,
    minimum,
    pointer,
    type_of,
    when,
)
from spirula.ops.cpu import runtime, workspace
from spirula.ops.cpu.lanes import Lanes, add_sliding, feed_back, feed_forward
from spirula.ops.cpu.segments import find_segments
from spirula.ops.cpu.tiles import SPAN, Layout, Tile, copy, keep_history, plan

_SPARE = 8  # a last block may run this far past the end


@kernel
def _recur(layout: Layout, has_state: bool) -> None:
    """Without a state, a second way of filters may follow in b and a, which reads the future."""
    x, y = pointer(type_of(layout.dtype)), pointer(type_of(layout.dtype))
    b, a, state, final = (pointer(FLOAT64) for _ in range(4))
    segments, time, channels, ways = pointer(INT64), integer(), integer(), integer()
    first, last, low, high = (integer() for _ in range(4))
    order, lanes, size = layout.order, layout.lanes, 3 * layout.order + 1
    signal, w, kept = Lanes(pointer(FLOAT64), lanes).cut(SPAN, order + SPAN, 0)
    tiles = (high - low + (lanes - 1)) // lanes

    def open_tile(way: Value, channel: Value, rows: Value) -> tuple[Tile, Lanes, Lanes, Lanes]:
        tile = Tile(layout, channels, rows if layout.packed else high - channel, time * channels)
        own = kept + (way * tiles + (channel - low) // lanes) * size
        taps, feedback, past = own.cut(order + 1, order, order)
        return tile, taps, feedback, past

    signal.clear(SPAN)
    for way in loop(ways):
        for channel in loop(low, high, lanes):
            (tile, taps, feedback, _), row = open_tile(way, channel, last), way * channels + channel
            tile.read_filters(taps, feedback, b + row * (order + 1), a + row * order)
    for index in loop(first, last, layout.rows):
        start, length, is_reset = (segments[3 * index + i] for i in range(3))
        for way in loop(ways):
            for channel in loop(low, high, lanes):
                tile, _, _, past = open_tile(way, channel, last - index)
                past.clear(order)
                if has_state:
                    with when(is_reset.equals(0)):
                        tile.read(past, state + (start // time * order * channels + channel), order)
            direction, origin = 1 - 2 * way, start + way * (length - 1)
            for t in loop(0, length - way, SPAN):
                count = minimum(SPAN, length - way - t)
                for channel in loop(low, high, lanes):
                    tile, taps, feedback, past = open_tile(way, channel, last - index)
                    at = (origin + direction * t) * channels + channel
                    tile.read(signal, x + at, count, direction)
                    copy(past, w, order)
                    for step in loop(0, count, w.block):
                        block = signal + step
                        feed_back(feedback, order, w + step, [block[i] for i in range(w.block)])
                        for i, value in enumerate(feed_forward(taps, order, w + step)):
                            block[i] = value
                    keep_history(w + count, past, order)
                    if has_state:
                        tile.write(signal, y + at, count)
                    else:
                        tile.write_or_add(signal, y + (at - way * channels), count, direction, way)
            if has_state:
                for channel in loop(low, high, lanes):
                    tile, _, _, past = open_tile(way, channel, last - index)
                    tile.write(past, final + (start // time * order * channels + channel), order)


@kernel
def _recur_backward(layout: Layout) -> None:
    """It makes w again, and then runs the same filter on reversed time."""
    x, dy, dx = (pointer(type_of(layout.dtype)) for _ in range(3))
    b, a, state, dfinal, dstate = (pointer(FLOAT64) for _ in range(5))
    segments, time, channels, db = pointer(INT64), integer(), integer(), pointer(FLOAT64)
    first, last, low, high = (integer() for _ in range(4))
    order, da = layout.order, db + channels * (layout.order + 1)
    taps, feedback, dtaps, dfeedback, w, back, pull, dw = Lanes(pointer(FLOAT64), layout.lanes).cut(
        order + 1, order, order + 1, order, *[time + 2 * order + _SPARE] * 4
    )

    def divide(source: Lanes, target: Lanes, count: Value) -> None:
        for t in loop(0, count, w.block):
            feed_back(feedback, order, target + t, [source[t + i] for i in range(w.block)])

    def newest(states: Pointer) -> Pointer:
        return states + ((start // time * order + (order - 1)) * channels + channel)

    for channel in loop(low, high, layout.lanes):
        tile = Tile(layout, channels, high - channel)
        tile.read_filters(taps, feedback, b + channel * (order + 1), a + channel * order)
        dtaps.clear(2 * order + 1)
        for index in loop(first, last):
            start, length, is_reset = (segments[3 * index + i] for i in range(3))
            end = (start + length - 1) * channels + channel
            for buffer in (w, back, pull):
                buffer.clear(length + 2 * order + _SPARE)
            with when(is_reset.equals(0)):
                tile.read(w.backwards(order - 1), newest(state), order, -1)
            tile.read(w + order, x + (start * channels + channel), length)
            divide(w + order, w, length)

            tile.read(back + order, dy + end, length, -1)
            following = segments[3 * minimum(index + 1, last - 1)]
            with when((index + 1).equals(last) | (following // time > start // time)):
                tile.read(pull, newest(dfinal), order, -1)
            add_sliding(pull, length + order, taps, back, order + 1)
            dw.clear(order)
            divide(pull, dw, length)
            tile.write(dw + order, dx + end, length, -1)
            add_sliding(dtaps, order + 1, back.backwards(order + length - 1), w, length)
            add_sliding(dfeedback, order, dw.backwards(order + length - 1), w, length)
            with when(is_reset.equals(0)):
                (dw + (order + length)).clear(order)
                add_sliding(pull + length, order, feedback, dw + length, order)
                tile.write(pull + length, newest(dstate), order, -1)
        tile.add_gradients(dtaps, dfeedback, db + channel * (order + 1), da + channel * order)


def run_filters(
    x: Tensor, b: Tensor, a: Tensor, lengths: Tensor | None, reset: Tensor | None, *states: Tensor
) -> Tensor:
    """y, from rest or from the first of `states`. The second then gets the final state."""
    (batch, time, channels), order = x.shape, a.shape[1]
    segments, ways = find_segments(batch, time, lengths, reset), b.shape[0] // channels
    layout, jobs = plan(x, order, segments, not states and lengths is None and reset is None)
    y = runtime.output(x.shape, x.dtype, zeroed=lengths is not None)
    x, b, a = runtime.dense(x), runtime.dense(b), runtime.dense(a)
    terms = 2 * SPAN + order + ways * -(-channels // layout.lanes) * (3 * order + 1)
    shared = x, y, b, a, *(states or (0, 0)), segments.ctypes.data, time, channels, ways
    workspace.run(_recur(layout, bool(states)), shared, jobs, terms * layout.lanes * 8)
    return y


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
    final = runtime.output(state.shape, state.dtype)
    return run_filters(x, b, a, lengths, reset, runtime.dense(state), final), final


def backward(
    dy: Tensor, dfinal: Tensor, x: Tensor, b: Tensor, a: Tensor, state: Tensor,
    lengths: Tensor | None, reset: Tensor | None,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:  # fmt: skip
    (batch, time, channels), order = x.shape, a.shape[1]
    segments = find_segments(batch, time, lengths, reset)
    layout, jobs = plan(x, order, segments, may_pack=False)
    dx = runtime.output(x.shape, x.dtype, zeroed=lengths is not None)
    dstate = runtime.output(state.shape, state.dtype, zeroed=True)
    sums = runtime.Sums(jobs, torch.float64, b.shape, a.shape)
    tensors = map(runtime.dense, (x, dy, dx, b, a, state, dfinal, dstate))
    shared = *tensors, segments.ctypes.data, time, channels
    terms = 4 * order + 2 + 4 * (time + 2 * order + _SPARE)
    workspace.run(_recur_backward(layout), shared, sums.jobs, terms * layout.lanes * 8)
    db, da = sums.totals()
    return dx, db, da, dstate
