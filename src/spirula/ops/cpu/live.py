"""The stateful steps of a program, each for one row. `age` counts that row's steps since rest.

x and y are (time, width) views. Positions in a state follow from the age alone, so any split of the
input into calls does the same arithmetic.
"""

from spirula.ops.cpu.activations import absolute
from spirula.ops.cpu.attention import QUERIES, read_block
from spirula.ops.cpu.jit import Array, inline, routine
from spirula.ops.cpu.matmul import pitch
from spirula.ops.cpu.simd import (
    WIDE,
    Vector,
    if_less,
    lanes,
    load,
    load_some,
    registers,
    splat,
    store,
    store_some,
)
from spirula.ops.cpu.sliding import BLOCK

BIQUAD = 2  # the highest order that `biquad_row` takes
ROOM = 64  # steps that a filter's history slides before it moves back
_SILENT = 1e-200  # decaying states stop here, short of the slow denormal numbers


@inline
def copy_row(source: Array, at: int, target: Array, to: int, count: int) -> None:
    for j in range(0, count, lanes(source)):
        store_some(target, to + j, count - j, load_some(source, source, at + j, count - j))


@routine
def delay(x: Array, y: Array, ring: Array, age: int) -> None:
    (steps, width), slot = ring.shape, age % len(ring)
    for t in range(len(x)):
        copy_row(ring, slot * width, y, t * pitch(y), width)
        copy_row(x, t * pitch(x), ring, slot * width, width)
        slot = slot + 1 if slot + 1 < steps else 0


@routine
def mean_row(x: Array, y: Array, total: Array, age: int) -> None:
    for t in range(len(x)):
        for j in range(0, len(total), WIDE):
            left = len(total) - j
            value = load_some(total, total, j, left) + load_some(total, x, t * pitch(x) + j, left)
            store_some(total, j, left, value)
            store_some(y, t * pitch(y) + j, left, value * (1 / (age + t + 1)))


@routine
def biquad_row(x: Array, y: Array, filters: Array, state: Array) -> None:
    """Filters of order 1 or 2. Their small state stays in cache, even for hundreds of rows.

    filters is (tiles, 2, 3, lanes), and state (tiles, 2, lanes), the latest last.
    """
    zero, silent = splat(state, 0), splat(state, _SILENT)
    for t in range(len(x)):
        for tile in range(len(state)):
            column, b, at = tile * WIDE, tile * 6 * WIDE, tile * 2 * WIDE
            older, old = load(state, at), load(state, at + WIDE)
            w = load_some(state, x, t * pitch(x) + column, x.shape[1] - column)
            w = w - load(filters, b + 5 * WIDE) * older - load(filters, b + 4 * WIDE) * old
            echo = load(filters, b + 2 * WIDE) * older + load(filters, b + WIDE) * old
            store_some(y, t * pitch(y) + column, WIDE, echo + load(filters, b) * w)
            store(state, at, old)
            store(state, at + WIDE, if_less(absolute(w), silent, zero, w))


@inline
def _echoes(b: Array, a: Array, order: int, w: Array, at: int, sums: Vector) -> None:
    """What w[at : at + order] adds to the next block's outputs, and then to its feedback."""
    for i in range(BLOCK):
        sums[i], sums[BLOCK + i] = splat(w, 0), splat(w, 0)
        store(w, (at + order + i) * WIDE, splat(w, 0))
    for j in range(order):
        forward, feedback = load(b, (order - j) * WIDE), load(a, (order - j) * WIDE)
        for i in range(BLOCK):
            past = load(w, (at + j + i) * WIDE)
            sums[i], sums[BLOCK + i] = sums[i] + forward * past, sums[BLOCK + i] + feedback * past


@routine
def filter_row(x: Array, y: Array, filters: Array, state: Array, age: int) -> None:
    """Long sums are taken once for a block of steps, so a single step touches little memory.

    filters is (tiles, 2, terms, lanes). A tile's state is its history, then the block's echoes.
    """
    echoes = state.shape[1] - 2 * BLOCK
    order, sums = echoes - ROOM, registers(splat(state, 0))
    for tile in range(len(state)):
        b, a, w, column = filters[tile, 0], filters[tile, 1], state[tile], tile * WIDE
        count, t = x.shape[1] - column, 0
        while t < len(x):
            at = (age + t) & (ROOM - 1)
            phase = at & (BLOCK - 1)
            if at == 0:
                for j in range(order):
                    value = load(w, (ROOM + j) * WIDE)
                    store(
                        w, j * WIDE, if_less(absolute(value), splat(w, _SILENT), splat(w, 0), value)
                    )
            if phase == 0:
                _echoes(b, a, order, w, at, sums)
            if phase == 0 and t + BLOCK <= len(x):
                for i in range(BLOCK):
                    value = load_some(w, x, (t + i) * pitch(x) + column, count) - sums[BLOCK + i]
                    for later in range(BLOCK):
                        if later >= i:
                            sums[later] = sums[later] + load(b, (later - i) * WIDE) * value
                        if later > i:
                            feedback = load(a, (later - i) * WIDE)
                            sums[BLOCK + later] = sums[BLOCK + later] + feedback * value
                    store(w, (order + at + i) * WIDE, value)
                    store_some(y, (t + i) * pitch(y) + column, WIDE, sums[i])
                t += BLOCK
                continue
            if phase == 0:
                for i in range(2 * BLOCK):
                    store(w, (echoes + i) * WIDE, sums[i])
            output, feedback = (
                load(w, (echoes + phase) * WIDE),
                load(w, (echoes + BLOCK + phase) * WIDE),
            )
            for lag in range(phase, 0, -1):
                past = load(w, (order + at - lag) * WIDE)
                output += load(b, lag * WIDE) * past
                feedback += load(a, lag * WIDE) * past
            value = load_some(w, x, t * pitch(x) + column, count) - feedback
            store(w, (order + at) * WIDE, value)
            store_some(y, t * pitch(y) + column, WIDE, output + load(b, 0) * value)
            t += 1


@routine
def attend_row(
    qkv: Array, y: Array, memory: Array, age: int, heads: int, window: int, first: Array,
    scores: Array, panel: Array,
) -> None:  # fmt: skip
    """memory holds keys and values. With a window, the last ones move back when it is full."""
    size, kept = memory.shape[1], max(window - 1, 0)
    key_size, room, t = size - y.shape[1], len(memory) - kept, 0
    keys, values = key_size // heads, y.shape[1] // heads
    while t < len(qkv):
        at = kept + (age + t) % room
        count = min(len(qkv) - t, len(memory) - at, QUERIES)
        if at == kept:
            copy_row(memory, room * size, memory, 0, kept * size)
        for i in range(count):
            copy_row(qkv, (t + i) * pitch(qkv) + key_size, memory, (at + i) * size, size)
            first[i] = at + i - min(age + t + i, kept) if window else 0
        seen = memory[first[0] : at + count]
        for head in range(heads):
            k, v = slice(head * keys, (head + 1) * keys), slice(head * values, (head + 1) * values)
            q, out = qkv[t : t + count, k], y[t : t + count, v]
            read_block(q, seen[:, k], seen[:, key_size:][:, v], first[:count], out, scores, panel)
        t += count
