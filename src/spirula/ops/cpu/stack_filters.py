"""A fused stack's filters, in direct form I, with one channel in each lane.

They work on a span of one row, and carry their last inputs and outputs to the next span. With g
the output's gradient run backward through 1/A, the input's gradient is g run backward through B,
and those of b and a are g's correlations with the input and the output.
"""

import functools
from collections.abc import Callable, Iterator
from typing import NamedTuple

from spirula.ops.codegen import (
    FLOAT64,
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
    minimum,
    pointer,
    variable,
    when,
    where,
)
from spirula.ops.cpu.batch_norm import normalizer
from spirula.ops.cpu.stack_layout import Layout

_BLOCK = 8 if HOST.registers > 16 else 6  # outputs that stay in registers
_TILE = 96  # steps between two copies, in whole blocks
_MOST_LAGS = HOST.registers // 2 - 2  # correlated at once, each with two sums in registers
_TINY = {32: 1e-25, 64: 1e-250}  # a decay ends here, as subnormal numbers can be very slow


class Bank(NamedTuple):
    layout: Layout
    order: int
    exact: Type  # what the filters compute in
    normed: bool


class _Pass:
    """The parameters that both kernels start with, and the loops that both go through.

    `b` and `a` are float64 (lags, channels), and `step` is 1 or -1, the direction of travel.
    """

    def __init__(self, bank: Bank) -> None:
        self.bank, dtype = bank, bank.layout.dtype
        self.lanes = min(bank.layout.lanes, bank.exact.vector().lanes)
        self.b, self.a = pointer(FLOAT64, "b"), pointer(FLOAT64, "a")
        self.channels, self.terms = integer("channels"), pointer(dtype, "norm")
        self.state, self.has_state = pointer(FLOAT64, "state"), integer("has_state") > 0
        self.steps, self.step = integer("steps"), integer("step")
        self.zero = constant(0, bank.exact.vector(self.lanes))

    def columns(self) -> Iterator[Value]:
        return loop(0, self.bank.layout.width, self.lanes)

    def tiles(self) -> Iterator[tuple[Value, Value]]:
        for first in loop(0, self.steps, _TILE):
            yield first, minimum(self.steps - first, _TILE)

    def place(self, t: Index, column: Value) -> Value:
        """Where the t-th step of the journey lies in the span."""
        row = where(self.step > 0, 0, self.steps - 1) + t * self.step
        return row * self.bank.layout.pitch + column

    def reader(self, x: Pointer, column: Value, is_input: bool = False) -> Callable[[Index], Value]:
        normalize: Callable[[Value], Value] = lambda value: value  # noqa: E731
        if is_input and self.bank.normed:
            normalize = normalizer(self.terms + column, self.bank.layout.pitch, self.lanes)
        return lambda t: normalize(x.load(self.place(t, column), self.lanes)).to(self.bank.exact)

    def coefficients(self, column: Value) -> tuple["_Line", "_Line"]:
        """b and a, each indexed by its lag."""
        lines = _Line(self, self.bank.order + 1), _Line(self, self.bank.order + 1)
        for line, source, first in zip(lines, (self.b, self.a), (0, 1), strict=True):
            for lag in loop(first, self.bank.order + 1):
                at, count = (lag - first) * self.channels + column, self.bank.layout.real(column)
                line[lag] = source.load(at, self.lanes, count).to(self.bank.exact)
        return lines

    def history(self, column: Value, slot: int) -> Iterator["_Line"]:
        """A tile's values, after the `order` that came before. These come from the state."""
        order = self.bank.order
        state = self.state + column
        line = _Line(self, order + _TILE, order)
        for i in loop(order + _TILE):
            line[i - order] = self.zero
        with when(self.has_state):
            for i in loop(order):
                line[i - order] = self.recalled(state, slot, i)
        yield line
        for i in loop(order):
            state.store((slot * order + i) * self.bank.layout.pitch, line[i - order].to(FLOAT64))

    def recalled(self, state: Pointer, slot: int, i: Value) -> Value:
        """A vector of a state, which is (2, order, pitch)."""
        at = (slot * self.bank.order + i) * self.bank.layout.pitch
        return state.load(at, self.lanes).to(self.bank.exact)

    def advance(self, line: "_Line", count: Value) -> None:
        for i in loop(-self.bank.order, 0):
            value = line[count + i]
            line[i] = where(abs(value) < _TINY[self.bank.exact.bits], 0.0, value)


class _Line:
    """Vectors on the stack, indexed from `-before`."""

    def __init__(self, owner: _Pass, size: int, before: int = 0) -> None:
        self._lanes = owner.lanes
        self._data = local(owner.bank.exact, size * owner.lanes) + before * owner.lanes

    def __getitem__(self, at: Index) -> Value:
        return self._data.load(at * self._lanes, self._lanes)

    def __setitem__(self, at: Index, x: Value) -> None:
        self._data.store(at * self._lanes, x)

    def around(self, t: Value) -> Callable[[int], Value]:
        """Reads by the distance from t, each place once."""
        here = self._data + t * self._lanes
        return functools.cache(lambda i: here.load(i * self._lanes, self._lanes))


def _times_b(b: _Line, x: _Line, t: Value, order: int) -> list[Value]:
    """A block of B x, from step t on."""
    read, tap = x.around(t), b[order]
    sums = [tap * read(i - order) for i in range(_BLOCK)]
    for lag in range(order - 1, -1, -1):
        tap = b[lag]
        sums = [total + tap * read(i - lag) for i, total in enumerate(sums)]
    return sums


def _over_a(sums: list[Value], a: _Line, y: _Line, t: Value, order: int) -> None:
    """Divide a block by A, into y. The latest outputs are used last, as they come late."""
    read, tap = y.around(t), functools.cache(a.__getitem__)
    for lag in range(order, 0, -1):
        for i in range(min(lag, _BLOCK)):
            sums[i] -= tap(lag) * read(i - lag)
    for i in range(_BLOCK):
        y[t + i] = sums[i]
        for later in range(i + 1, min(_BLOCK, i + order + 1)):
            sums[later] -= tap(later - i) * sums[i]


@kernel
def filter_span(bank: Bank) -> None:
    run, dtype = _Pass(bank), bank.layout.dtype
    x, y = pointer(dtype, "x"), pointer(dtype, "y")
    for column in run.columns():
        (b, a), read = run.coefficients(column), run.reader(x, column, is_input=True)
        for inputs in run.history(column, 0):
            for outputs in run.history(column, 1):
                for first, count in run.tiles():
                    for t in loop(count):
                        inputs[t] = read(first + t)
                    for t in loop(0, count, _BLOCK):
                        _over_a(_times_b(b, inputs, t, bank.order), a, outputs, t, bank.order)
                    for t in loop(count):
                        y.store(run.place(first + t, column), outputs[t].to(dtype))
                    run.advance(inputs, count)
                    run.advance(outputs, count)


@kernel
def filter_span_backward(bank: Bank) -> None:
    """It travels the other way. It adds to dx, and to db and da, which are laid out as b and a.

    `past` is the state before the row if the span reaches back to it, and otherwise null.
    """
    run, dtype, order = _Pass(bank), bank.layout.dtype, bank.order
    x, y, dy, dx = (pointer(dtype, name) for name in ("x", "y", "dy", "dx"))
    db, da = pointer(FLOAT64, "db"), pointer(FLOAT64, "da")
    past = pointer(FLOAT64, "past")
    size = -(-(order + 1) // -(-(order + 1) // _MOST_LAGS))
    for column in run.columns():
        (b, a), read = run.coefficients(column), run.reader(dy, column)
        sources = run.reader(x, column, is_input=True), run.reader(y, column)
        changes, sums = _Line(run, _TILE), _Line(run, 2 * (order + size))
        for i in loop(2 * (order + size)):
            sums[i] = run.zero
        for g in run.history(column, 0):
            for first, count in run.tiles():
                for t in loop(count):
                    g[t] = read(first + t)
                    for source in (x, y):
                        source.prefetch(run.place(first + t, column))
                for t in loop(0, count, _BLOCK):
                    _over_a([g[t + i] for i in range(_BLOCK)], a, g, t, order)
                    for i, change in enumerate(_times_b(b, g, t, order)):
                        changes[t + i] = change
                for t in loop(count):
                    at = run.place(first + t, column)
                    dx.store(at, dx.load(at, run.lanes) + changes[t].to(dtype))
                for lag in range(0, order + 1, size):
                    lags = range(lag, min(lag + size, order + 1))
                    totals = [[variable(run.zero), variable(run.zero)] for _ in lags]
                    for t in loop(count):
                        factors, earlier = [source(first + t) for source in sources], g.around(t)
                        for k, pair in zip(lags, totals, strict=True):
                            for total, factor in zip(pair, factors, strict=True):
                                total += earlier(-k) * factor
                    for k, pair in zip(lags, totals, strict=True):
                        for side, total in enumerate(pair):
                            sums[2 * k + side] += total.get()
                run.advance(g, count)
            with when(~past.address.to(INT64).equals(0)):
                for back in loop(1, order + 1):
                    for side in range(2):
                        factor = run.recalled(past + column, side, order - back)
                        for k in loop(back, order + 1):
                            sums[2 * k + side] += g[back - 1 - k] * factor
        for side, (gradient, sign) in enumerate(((db, 1.0), (da, -1.0))):
            for k in loop(side, order + 1):
                at, real = (k - side) * run.channels + column, bank.layout.real(column)
                change = sums[2 * k + side].to(FLOAT64) * sign
                gradient.store(at, gradient.load(at, run.lanes, real) + change, real)
