"""The loops of delays, filters and running means."""

from functools import reduce
from operator import add

import numpy as np

from spirula.compiler.graph import Array, Delay, Filter, Mean, State, numpy_type
from spirula.compiler.loops.machine import (
    Machine,
    Routine,
    View,
    flushed,
    from_panels,
    in_panels,
    padded,
    panel_at,
    window,
)
from spirula.ops.codegen import (
    FLOAT32,
    FLOAT64,
    INT32,
    INT64,
    Index,
    Kernel,
    Pointer,
    Type,
    Value,
    constant,
    integer,
    kernel,
    loop,
    otherwise,
    pointer,
    type_of,
    variable,
    when,
    where,
)

_ROOM = 64  # steps that a long filter's history slides before it moves back


class DelayRoutine(Routine[Delay]):
    def kernel(self) -> Kernel:
        return _delay(self.machine, self.x, self.y, self.node.steps)

    def pack(self, state: State) -> State:
        ring = padded(state["history"], _ring_pitch(self.machine, self.x))
        return {"ring": ring, "position": np.zeros(len(ring), np.int32)}

    def unpack(self, own: State) -> State:
        return {
            "history": window(own["ring"], own["position"], self.node.steps)[..., : self.x.width]
        }


def _ring_pitch(machine: Machine, view: View) -> int:
    lanes = machine.lanes(view.width, view.type)
    return -(-view.width // lanes) * lanes


@kernel
def _delay(machine: Machine, source: View, target: View, length: int) -> None:
    """A delay line, in a ring."""
    x, y = pointer(source.type, "x"), pointer(target.type, "y")
    ring, position = pointer(source.type, "ring"), pointer(INT32, "position")
    lanes, slot = machine.lanes(source.width, source.type), variable(position[0].to(INT64), "slot")
    for t in loop(integer("steps"), name="t"):
        oldest = ring + slot.get() * _ring_pitch(machine, source)
        for j in machine.columns(0, source.width, lanes):
            y.store(t * target.pitch + j, oldest.load(j, lanes))
            oldest.store(j, x.load(t * source.pitch + j, lanes))
        slot.set(where(slot.get() < length - 1, slot.get() + 1, 0))
    position[0] = slot.get().to(INT32)


class MeanRoutine(Routine[Mean]):
    def kernel(self) -> Kernel:
        return _mean(self.machine, self.x, self.y)

    def pack(self, state: State) -> State:
        total = padded(state["total"], self.machine.pitch(self.x.width, FLOAT64))
        return {"total": total, "count": state["count"].astype(np.float64)}

    def unpack(self, own: State) -> State:
        return {
            "total": own["total"][..., : self.x.width].copy(),
            "count": own["count"].astype(np.int64),
        }


@kernel
def _mean(machine: Machine, source: View, target: View) -> None:
    """The mean of the inputs so far."""
    x, y = pointer(source.type, "x"), pointer(target.type, "y")
    total, count = pointer(FLOAT64, "total"), pointer(FLOAT64, "count")
    lanes = machine.lanes(source.width, FLOAT64)
    for t in loop(integer("steps"), name="t"):
        count[0] = seen = count[0] + 1.0
        share = 1.0 / seen
        for j in machine.columns(0, source.width, lanes):
            total.store(
                j, value := total.load(j, lanes) + x.load(t * source.pitch + j, lanes).to(FLOAT64)
            )
            y.store(t * target.pitch + j, (value * share).to(target.type))


class FilterRoutine(Routine[Filter]):
    """The terms are b0 to bN and a1 to aN. In float32, B(1) and A(1) follow, for the level."""

    @property
    def _lanes(self) -> int:
        return self.machine.lanes(self.x.width, self.x.type, type_of(self.node.precision))

    @property
    def _block(self) -> int:
        """Outputs that a long filter makes at once, or 0 if the history fits in registers."""
        is_short = self.node.order <= (
            self.machine.registers // 4 if self.machine.vector_bytes else 8
        )
        return 0 if is_short else self.machine.registers // 4

    @property
    def _has_level(self) -> bool:
        return self.node.precision.itemsize == 4

    def kernel(self) -> Kernel:
        sizes = self.machine, self.x, self.y, type_of(self.node.precision), self.node.order
        return _long_filter(*sizes, self._block) if self._block else _filter(*sizes)

    def weights(self, node: Filter) -> dict[str, Array]:
        parts = node.b, node.a, node.level_terms
        terms = np.concatenate(parts[: 2 + self._has_level], axis=1).T
        return {"terms": in_panels(terms, self._lanes, numpy_type(node.precision))}

    def pack(self, state: State) -> State:
        history, own, dtype = state["history"], {}, numpy_type(self.node.precision)
        if self._has_level:
            own["level"] = in_panels(level := history[:, -1:].astype(dtype), self._lanes)
            history = history - level
        if self._block:
            history = np.pad(history, ((0, 0), (_ROOM, 2 * self._block), (0, 0)))
            own["position"] = np.zeros(len(history), np.int32)
        return {"history": in_panels(history, self._lanes, dtype), **own}

    def unpack(self, own: State) -> State:
        history = from_panels(own["history"], self.x.width)
        if self._block:
            history = window(history, (own["position"] - 1) % _ROOM + 1, self.node.order)
        level = from_panels(own["level"], self.x.width) if self._has_level else 0
        return {"history": history.astype(np.float64) + level}

    def refresh(self, own: State) -> None:
        if self._block and (own["position"] % self._block).any():  # in the midst of a block
            for name, values in self.pack(self.unpack(own)).items():
                own[name][...] = values


def _follow(level: Pointer, latest: Value) -> tuple[Value, Value]:
    """Move a level to the latest w. Returns it and, exactly, how far it has moved."""
    before = level.load(0, latest.type.lanes)
    after = before + latest
    level.store(0, after := where(abs(after) < 1e-20, 0.0, after))  # then w decays to be flushed
    return after, after - before


@kernel
def _filter(machine: Machine, source: View, target: View, type: Type, order: int) -> None:
    """w = x / A and y = B w, with the last values of w in registers."""
    x, y = pointer(source.type, "x"), pointer(target.type, "y")
    terms, history = pointer(type, "terms"), pointer(type, "history")
    levels, steps = pointer(type, "level") if type == FLOAT32 else None, integer("steps")
    lanes, count = machine.lanes(source.width, source.type, type), 2 * order + (3 if levels else 1)

    def run(j: Index, own: Pointer, kept: Pointer) -> None:
        b, a = (
            [own.load((first + i) * lanes, lanes) for i in range(order + 1)] for first in (0, order)
        )
        past = [variable(kept.load(i * lanes, lanes), "w") for i in range(order)]
        if levels:
            level, moved = _follow(levels + j, past[-1].get())
            for place in past:
                place.set(place.get() - moved)
            base, drain = (own.load((count - i) * lanes, lanes) * level for i in (2, 1))
        for t in loop(steps, name="t"):
            old = [value.get() for value in past]
            # The input and the latest w come last, as all else waits for them.
            echo, total = ([drain], [base]) if levels else ([], [])
            echo += [a[lag] * old[-lag] for lag in range(order, 1, -1)]
            total += [b[lag] * old[-lag] for lag in range(order, 0, -1)]
            w = x.load(t * source.pitch + j, lanes).to(type)
            w = (w - reduce(add, echo) if echo else w) - a[1] * old[-1]
            y.store(t * target.pitch + j, (reduce(add, total) + b[0] * w).to(target.type))
            for place, value in zip(past, [*old[1:], w], strict=True):
                place.set(value)
        for i, place in enumerate(past):
            kept.store(i * lanes, flushed(place.get()))

    for j in machine.columns(0, source.width, lanes):
        run(j, panel_at(terms, j, count, lanes), panel_at(history, j, order, lanes))


@kernel
def _long_filter(
    machine: Machine, source: View, target: View, type: Type, order: int, block: int
) -> None:
    """w = x / A and y = B w. The long sums are taken once for each block of steps.

    A history is followed by room to slide into, and then by what it adds to the present block.
    """
    x, y = pointer(source.type, "x"), pointer(target.type, "y")
    terms, history = pointer(type, "terms"), pointer(type, "history")
    levels = pointer(type, "level") if type == FLOAT32 else None
    position, steps = pointer(INT32, "position"), integer("steps")
    lanes, start = machine.lanes(source.width, source.type, type), position[0].to(INT64)
    zero = constant(0, type.vector(lanes))

    def run(j: Index, b: Pointer, a: Pointer, w: Pointer, echoes: Pointer) -> None:
        def read(values: Pointer, i: Index) -> Value:
            return values.load(i * lanes, lanes)

        def long_sums(at: Value) -> tuple[list[Value], list[Value]]:
            with when(at.equals(0)):
                moved = _follow(levels + j, read(w, order + _ROOM - 1))[1] if levels else 0
                for k in loop(order, name="k"):
                    w.store(k * lanes, flushed(read(w, k + _ROOM) - moved))
            firsts = (read(a, order + i) * read(levels + j, 0) if levels else zero for i in (1, 2))
            outputs, feedback = ([variable(first, "sum") for _ in range(block)] for first in firsts)

            def add_lag(lag: Index, count: int) -> None:
                forward, backward, oldest = (
                    read(b, lag),
                    read(a, lag),
                    w + (at + order - lag) * lanes,
                )
                for i in range(count):
                    past = read(oldest, i)
                    outputs[i] += forward * past
                    feedback[i] += backward * past

            for k in loop(order - block + 1, name="k"):
                add_lag(order - k, block)
            for lag in range(block - 1, 0, -1):  # it reaches the history from the first steps only
                add_lag(lag, lag)
            return [total.get() for total in outputs], [total.get() for total in feedback]

        def finish(t: Value, at: Value, output: Value, feedback: Value) -> Value:
            value = x.load(t * source.pitch + j, lanes).to(type) - feedback
            w.store((at + order) * lanes, value)
            y.store(t * target.pitch + j, (output + read(b, 0) * value).to(target.type))
            return value

        # Each turn is one block of the history's room, or as much of it as this call covers.
        for first in loop(0 - start % block, steps, block, name="t"):
            at = (start + first) % _ROOM
            with when(first >= 0):
                outputs, feedback = long_sums(at)
                with when(first + block <= steps):
                    whole = outputs.copy(), feedback.copy()
                    for i in range(block):
                        value = finish(first + i, at + i, whole[0][i], whole[1][i])
                        for later in range(i + 1, block):
                            whole[0][later] += read(b, later - i) * value
                            whole[1][later] += read(a, later - i) * value
                with otherwise():
                    for i, value in enumerate(outputs + feedback):
                        echoes.store(i * lanes, value)
            with when((first < 0) | (first + block > steps)):
                stop = where(first + block > steps, steps - first, block)
                for phase in loop(where(first < 0, 0 - first, 0), stop, name="phase"):
                    output = variable(read(echoes, phase), "output")
                    back = variable(read(echoes, phase + block), "feedback")
                    for earlier in loop(phase, name="earlier"):
                        past = read(w, at + earlier + order)
                        output += read(b, phase - earlier) * past
                        back += read(a, phase - earlier) * past
                    finish(first + phase, at + phase, output.get(), back.get())

    for j in machine.columns(0, source.width, lanes):
        own = panel_at(terms, j, 2 * order + (3 if levels else 1), lanes)
        kept = panel_at(history, j, order + _ROOM + 2 * block, lanes)
        run(j, own, own + order * lanes, kept, kept + (order + _ROOM) * lanes)
    position[0] = ((start + steps) % _ROOM).to(INT32)
