"""The loops of causal attention.

Keys are kept in tiles of positions, so that a vector holds the scores of neighbouring steps. With
a window, the latest keys and values move back to the front when the memory is full.
"""

import numpy as np

from spirula.compiler.graph import Attention, State
from spirula.compiler.loops.machine import (
    Machine,
    Routine,
    View,
    from_panels,
    in_panels,
    padded,
    panel_at,
    row_product,
    window,
)
from spirula.compiler.loops.stepwise import total_of
from spirula.ops.codegen import (
    INT32,
    INT64,
    Index,
    Kernel,
    Pointer,
    Value,
    constant,
    integer,
    kernel,
    lane_numbers,
    loop,
    maximum,
    minimum,
    otherwise,
    pointer,
    product_tile,
    variable,
    when,
    where,
)
from spirula.ops.codegen.activations import exp

QUERIES = 8  # that read together
_TILE, _LEAST_ROOM = 16, 64


def _whole_tiles(count: Index) -> Index:
    return (count + (_TILE - 1)) // _TILE * _TILE


def _kept(size: int) -> int:
    """The positions before the room for new steps, in the memory of a window."""
    return -(-(size - 1) // _TILE) * _TILE


class AttentionRoutine(Routine[Attention]):
    """Its kernel also takes a buffer for `QUERIES` rows of scores, as long as the memory."""

    room = _LEAST_ROOM  # for new steps, where there is no window

    def kernel(self) -> Kernel:
        node = self.node
        return _attention(self.machine, self.x, self.y, node.heads, node.key_size, node.window)

    def pack(self, state: State) -> State:
        (history, count), size = (state["history"], state["count"]), self.node.window
        if size:
            ends = _kept(size) + max(_kept(size), _LEAST_ROOM) - (size - 1), 0
            memory = np.pad(history, ((0, 0), ends, (0, 0)))
        else:  # each row's steps go to the front
            ends = 0, -(-(history.shape[1] + self.room) // _TILE) * _TILE - history.shape[1]
            memory = window(history, history.shape[1] - count, history.shape[1])
            memory = np.pad(memory, ((0, 0), ends, (0, 0)))
        keys, values = np.split(memory, [self.node.key_size], axis=2)
        is_finite = np.isfinite(values)
        keys = np.where(is_finite.all(2, keepdims=True), keys, np.nan)
        pitch = self.machine.pitch(self.y.width, self.y.type, self.node.heads > 1)
        return {
            "keys": in_panels(keys.swapaxes(1, 2), _TILE),
            "values": padded(np.where(is_finite, values, 0), pitch),
            "counts": np.stack([0 * count if size else count, count], axis=1).astype(np.int32),
        }

    def unpack(self, own: State) -> State:
        (position, count), size, length = own["counts"].T, self.node.window, own["values"].shape[1]
        keys = from_panels(own["keys"], length).swapaxes(1, 2)
        memory = np.concatenate([keys, own["values"][..., : self.y.width]], axis=2)
        ends = _kept(size) + (position - 1) % (length - _kept(size)) + 1 if size else position
        steps = size - 1 if size else int(count.max())
        history = window(memory, ends - steps, steps)
        history[np.arange(steps) < steps - count[:, None]] = 0
        return {"history": history, "count": count.astype(np.int64)}


@kernel
def _attention(
    machine: Machine, source: View, target: View, heads: int, key_size: int, size: int | None
) -> None:
    """Causal attention. x is queries, keys and values."""
    type = source.type
    x, y, keys, values = (pointer(type, name) for name in ("x", "y", "keys", "values"))
    counts, scores, steps = pointer(INT32, "counts"), pointer(type, "scores"), integer("steps")
    lanes, pitch = machine.lanes(_TILE, type), machine.pitch(target.width, type, heads > 1)
    depth, width = key_size // heads, target.width // heads
    kept = _kept(size) if size else 0
    room = max(kept, _LEAST_ROOM) if size else 2**31 - 1

    def remember(row: Pointer, at: Value) -> None:
        """A value that is not finite would pass a zero weight, so it spoils its key instead."""
        given = row + 2 * key_size
        spoiled = total_of(machine, target, lambda j, n: (v := given.load(j, n)) - v)
        for j in machine.columns(0, target.width, n := machine.lanes(target.width, type)):
            value = given.load(j, n)
            values.store(at * pitch + j, where((value - value).equals(0.0), value, 0.0))
        for d in loop(key_size, name="d"):
            panel_at(keys, at, key_size, _TILE)[d * _TILE] = row[d + key_size] + spoiled

    def score(p: Index, i: Index) -> Pointer:
        return panel_at(scores, p, QUERIES, _TILE) + i * _TILE

    def softmax(i: Value, first: Value, last: Value, low: Value, high: Index) -> None:
        largest = variable(constant(-np.inf, type.vector(lanes)), "largest")
        for p in machine.columns(low, high, lanes, "p"):
            lane = lane_numbers(type.vector(lanes))
            is_seen = (lane >= (first - p).to(type)) & (lane <= (last - p).to(type))
            value = where(is_seen, score(p, i).load(0, lanes) * depth**-0.5, -np.inf)
            score(p, i).store(0, value)
            largest.set(maximum(value, largest.get()))
        top, total = largest.get().max(), variable(constant(0, type.vector(lanes)), "total")
        for p in machine.columns(low, high, lanes, "p"):
            value = score(p, i).load(0, lanes)
            score(p, i).store(0, weight := where(value.equals(-np.inf), 0.0, exp(value - top)))
            total += weight
        share = 1.0 / total.get().sum()
        for p in machine.columns(low, high, lanes, "p"):
            score(p, i).store(0, score(p, i).load(0, lanes) * share)

    def read(t: Value, at: Value, seen: Value, rows: int, head: Index) -> None:
        """`rows` queries from step t, whose own keys start at `at`, with `seen` steps before."""
        low, high = (at - seen) // _TILE * _TILE, _whole_tiles(at + rows)
        queries, zero = x + (t * source.pitch + head * depth), constant(0, type.vector(lanes))
        for p in machine.columns(low, high, lanes, "p"):
            own = panel_at(keys, p, key_size, _TILE) + head * (depth * _TILE)

            def key(d: Index, _: int, own: Pointer = own) -> Value:
                return own.load(d * _TILE, lanes)

            if rows == 1:
                sums = [row_product([zero], depth, queries.__getitem__, key)]
            else:
                sums = product_tile(
                    [[zero]] * rows, depth, lambda i, d: queries[d + i * source.pitch], key
                )
            for i, (total,) in enumerate(sums):
                score(p, i).store(0, total)
        for row in loop(rows, name="i"):
            before = minimum(seen + row, size - 1) if size else seen + row
            softmax(row, at + row - before, at + row, low, high)
        n = machine.lanes(target.width, type)
        for j in machine.columns(0, width, n):
            totals = [variable(constant(0, type.vector(n)), "sum") for _ in range(rows)]
            for p in loop(low, high, _TILE, name="p"):
                weights, own = score(p, 0), values + (p * pitch + head * width + j)

                def value(k: Index, _: int, own: Pointer = own) -> Value:
                    return own.load(k * pitch, n)

                start = [[total.get()] for total in totals]
                if rows == 1:
                    sums = [row_product(start[0], _TILE, weights.__getitem__, value)]
                else:
                    sums = product_tile(start, _TILE, lambda i, k: weights[k + i * _TILE], value)  # noqa: B023
                for place, (new,) in zip(totals, sums, strict=True):
                    place.set(new)
            for i, place in enumerate(totals):
                y.store((t + i) * target.pitch + head * width + j, place.get())

    def advance(t: Value, rows: int) -> None:
        at, seen = position.get() + kept, count.get()
        if size:
            with when(position.get().equals(0)):
                for memory, step in ((keys, key_size), (values, pitch)):
                    for j in machine.columns(0, kept * step, lanes):
                        memory.store(j, memory.load(j + room * step, lanes))
        for i in loop(rows, name="i"):
            remember(x + (t + i) * source.pitch, at + i)
        for head in loop(heads, name="head") if heads > 1 else [0]:
            read(t, at, seen, rows, head)
        position.set((position.get() + rows) % room if size else position.get() + rows)
        count.set(minimum(seen + rows, size - 1) if size else seen + rows)
        done.set(t + rows)

    position, count = (
        variable(counts[0].to(INT64), "position"),
        variable(counts[1].to(INT64), "seen"),
    )
    done = variable(0, "done")
    for t in loop(steps, name="t"):
        with when(t >= done.get()):
            with when((t + QUERIES <= steps) & (position.get() + QUERIES <= room)):
                advance(t, QUERIES)
            with otherwise():
                advance(t, 1)
    counts[0], counts[1] = position.get().to(INT32), count.get().to(INT32)
