"""Whole sequences through low-order filters, by their recurrence.

Forward is in float64, as a stream's state is, so no input can blur it. Backward is one pass on
reversed time: u = dy / A, dx = B u and v = dx / A, and the gradients of B and A are the
correlations of x with u and with v. That is in float32 for each tile whose filters are safe there.
"""

import torch
from torch import Tensor

from spirula.ops.codegen import (
    FLOAT64,
    INT64,
    UINT8,
    Value,
    integer,
    kernel,
    loop,
    minimum,
    pointer,
    type_of,
    when,
)
from spirula.ops.cpu import poles, runtime, workspace
from spirula.ops.cpu.lanes import Lanes, feed_back, feed_forward, slide
from spirula.ops.cpu.recurrence import run_filters
from spirula.ops.cpu.segments import find_segments
from spirula.ops.cpu.tiles import SPAN, Layout, Tile, copy, keep_history, plan
from spirula.ops.reference.filters import quarantine

_SPARE = 9  # a last block of lags may run this far past the end


def _correlate(x: Lanes, u: Lanes, count: Value, order: int, totals: Lanes) -> None:
    """Add x's products with u at order + 1 lags, and then with v, which follows u, at `order`."""
    to_v, most = order + SPAN + _SPARE, x.block + 1
    if 2 * order + 1 <= most:
        lags = [*range(order + 1), *range(to_v, to_v + order)]
        for i, value in enumerate(slide([x.zero] * len(lags), x, u, count, lags)):
            at = i if i <= order else i + _SPARE
            totals[at] = totals[at] + value.to(FLOAT64)
        return
    for lines, sums, terms in (
        (u, totals, order + 1),
        (u + to_v, totals + (order + 1 + _SPARE), order),
    ):
        size = -(-terms // -(-terms // most))
        for lag in loop(0, terms, size):
            for i, value in enumerate(slide([x.zero] * size, x, lines + lag, count)):
                sums[lag + i] = sums[lag + i] + value.to(FLOAT64)


def _sizes(order: int) -> tuple[list[int], list[int], list[int]]:
    """The terms of the buffers that tiles share, and of each tile's filters and totals."""
    shared = [SPAN, SPAN, order + SPAN + _SPARE, order + SPAN + _SPARE]
    return shared, [order + 1, order, order, order], [order + 1 + _SPARE, order + _SPARE]


@kernel
def _backward(layout: Layout, precision: torch.dtype) -> None:
    """It takes the tiles whose `safe` channels call for this precision."""
    x, dy, dx = (pointer(type_of(layout.dtype)) for _ in range(3))
    b, a, safe, segments = pointer(FLOAT64), pointer(FLOAT64), pointer(UINT8), pointer(INT64)
    time, channels, ways, db = integer(), integer(), integer(), pointer(FLOAT64)
    first, last, low, high = (integer() for _ in range(4))
    space, order, lanes = pointer(FLOAT64), layout.order, layout.lanes
    shared, own, summed = _sizes(order)
    tiles, da = (high - low + (lanes - 1)) // lanes, db + ways * channels * (order + 1)
    totals, rest = Lanes(space, lanes).cut(ways * tiles * sum(summed), 0)
    signal, inputs, u, v, kept = Lanes(rest.memory.view(type_of(precision)), lanes).cut(*shared, 0)

    def each_tile(way: Value, rows: Value):  # type: ignore[no-untyped-def]
        for channel in loop(low, high, lanes):
            count = minimum(high - channel, lanes)
            passed = safe.load(channel, lanes, count).to(INT64).sum()
            with when(passed.equals(count) if precision == torch.float32 else passed < count):
                tile = Tile(layout, channels, rows if layout.packed else count, time * channels)
                at = way * tiles + (channel - low) // lanes
                yield channel, tile, (kept + at * sum(own)).cut(*own), totals + at * sum(summed)

    totals.clear(ways * tiles * sum(summed))
    for way in loop(ways):
        for channel, tile, (taps, feedback, *_), _ in each_tile(way, last):
            row = way * channels + channel
            tile.read_filters(taps, feedback, b + row * (order + 1), a + row * order)
    for index in loop(first, last, layout.rows):
        start, length = segments[3 * index], segments[3 * index + 1]
        with when(index.equals(first) | (last - index < layout.rows)):
            signal.clear(sum(shared))  # lanes that no row fills must add nothing
        for way in loop(ways):
            for _, _, (_, _, u_past, _), _ in each_tile(way, last):
                u_past.clear(2 * order)
            direction, origin = 2 * way - 1, start + way + (1 - way) * (length - 1)
            for t in loop(0, length - way, SPAN):
                count = minimum(SPAN, length - way - t)
                for channel, tile, buffers, sums in each_tile(way, last - index):
                    taps, feedback, u_past, v_past = buffers
                    at = (origin + direction * t) * channels + channel
                    tile.read(signal, dy + (at - way * channels), count, direction)
                    tile.read(inputs, x + at, count, direction)
                    copy(u_past, u, order)
                    copy(v_past, v, order)
                    for step in loop(0, count, u.block):
                        block = signal + step
                        feed_back(feedback, order, u + step, [block[i] for i in range(u.block)])
                        results = feed_forward(taps, order, u + step)
                        for i, value in enumerate(results):
                            block[i] = value
                        feed_back(feedback, order, v + step, results)
                    keep_history(u + count, u_past, order)
                    keep_history(v + count, v_past, order)
                    tile.write_or_add(signal, dx + at, count, direction, way)
                    _correlate(inputs, u, count, order, sums)
    for way in loop(ways):
        for channel, tile, _, sums in each_tile(way, last):
            row = way * channels + channel
            tile.add_gradients(sums, sums + summed[0], db + row * (order + 1), da + row * order)


def forward(
    x: Tensor, b: Tensor, a: Tensor, lengths: Tensor | None, reset: Tensor | None
) -> Tensor:
    (batch, time, channels), order = x.shape, a.shape[1]
    filters = channels * (1 + (b.shape[0] > channels))
    runtime.expect(
        b=(b, (filters, order + 1)),
        a=(a, (filters, order)),
        lengths=(lengths, (batch,)),
        reset=(reset, (batch, time)),
    )
    return run_filters(x, b, a, lengths, reset)


def backward(
    dy: Tensor, x: Tensor, b: Tensor, a: Tensor, lengths: Tensor | None, reset: Tensor | None
) -> tuple[Tensor, Tensor, Tensor]:
    (batch, time, channels), order = x.shape, a.shape[1]
    segments, ways = find_segments(batch, time, lengths, reset), b.shape[0] // channels
    layout, jobs = plan(x, order, segments, lengths is None and reset is None)
    if x.dtype == torch.float32:
        safe = poles.safe_in_float32(b, a)
        safe = safe if ways == 1 else safe[:channels] & safe[channels:]
    else:
        safe = torch.zeros(channels, dtype=torch.bool, device="cpu")
    dx = runtime.output(x.shape, x.dtype, zeroed=lengths is not None)
    sums = runtime.Sums(jobs, torch.float64, b.shape, a.shape)
    tensors = map(runtime.dense, (x, dy, dx, b, a))
    arguments = *tensors, safe, segments.ctypes.data, time, channels, ways
    shared, own, summed = map(sum, _sizes(order))
    size = (shared + ways * -(-channels // layout.lanes) * (own + summed)) * layout.lanes * 8
    for is_safe in set(safe.tolist()):
        code = _backward(layout, torch.float32 if is_safe else torch.float64)
        workspace.run(code, arguments, sums.jobs, size)
    db, da = sums.totals()
    if abs(db.sum().item()) < torch.inf or x.isfinite().all():
        return dx, db, da
    clean, spoiled = quarantine(x, lengths, reset, ways == 2)
    return backward(dy.masked_fill(spoiled, 0), clean, b, a, lengths, reset)
