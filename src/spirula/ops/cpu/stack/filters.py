"""A fused stack's filters, in direct form I, with one channel in each lane.

They work on a span of one row, and carry their last inputs and outputs to the next span. With g
the output's gradient run backward through 1/A, the input's gradient is g run backward through B,
and those of b and a are g's correlations with the input and the output.
"""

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
from spirula.ops.cpu.lanes import Lanes, feed_back, feed_forward
from spirula.ops.cpu.stack.layout import Layout
from spirula.ops.cpu.stack.norm import normalizer

_TILE = 96  # steps between two copies, in whole blocks
_MOST_LAGS = HOST.registers // 2 - 2  # correlated at once, each with two sums in registers
_TINY = {32: 1e-32, 64: 1e-280}  # a decay ends here, as subnormal numbers can be very slow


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

    def line(self, size: int) -> Lanes:
        return Lanes(local(self.bank.exact, size * self.lanes), self.lanes)

    def coefficients(self, column: Value) -> tuple[Lanes, Lanes]:
        """B, and -A without its leading 1, each with its last term first."""
        order, real = self.bank.order, self.bank.layout.real(column)
        lines = self.line(order + 1), self.line(order)
        for line, source, terms, sign in zip(
            lines, (self.b, self.a), (order + 1, order), (1, -1), strict=True
        ):
            for i in loop(terms):
                value = source.load(i * self.channels + column, self.lanes, real)
                line[terms - 1 - i] = value.to(self.bank.exact) * sign
        return lines

    def history(self, column: Value, slot: int) -> Iterator[Lanes]:
        """A tile's values, after the `order` that came before. These come from the state."""
        order = self.bank.order
        state = self.state + column
        line = self.line(order + _TILE)
        line.clear(order + _TILE)
        with when(self.has_state):
            for i in loop(order):
                line[i] = self.recalled(state, slot, i)
        yield line + order
        for i in loop(order):
            state.store((slot * order + i) * self.bank.layout.pitch, line[i].to(FLOAT64))

    def recalled(self, state: Pointer, slot: int, i: Value) -> Value:
        """A vector of a state, which is (2, order, pitch)."""
        at = (slot * self.bank.order + i) * self.bank.layout.pitch
        return state.load(at, self.lanes).to(self.bank.exact)

    def advance(self, line: Lanes, count: Value) -> None:
        for i in loop(-self.bank.order, 0):
            value = line[count + i]
            line[i] = where(abs(value) < _TINY[self.bank.exact.bits], 0.0, value)


@kernel
def filter_span(bank: Bank) -> None:
    run, dtype, order = _Pass(bank), bank.layout.dtype, bank.order
    x, y = pointer(dtype, "x"), pointer(dtype, "y")
    for column in run.columns():
        (b, a), read = run.coefficients(column), run.reader(x, column, is_input=True)
        for inputs in run.history(column, 0):
            for outputs in run.history(column, 1):
                for first, count in run.tiles():
                    for t in loop(count):
                        inputs[t] = read(first + t)
                    for t in loop(-order, count - order, inputs.block):
                        feed_back(a, order, outputs + t, feed_forward(b, order, inputs + t))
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
        changes, sums = run.line(_TILE), run.line(2 * (order + 1))
        sums.clear(2 * (order + 1))
        for g in run.history(column, 0):
            for first, count in run.tiles():
                for t in loop(count):
                    g[t] = read(first + t)
                    for source in (x, y):
                        source.prefetch(run.place(first + t, column))
                for t in loop(0, count, g.block):
                    feed_back(a, order, g + (t - order), [g[t + i] for i in range(g.block)])
                    for i, change in enumerate(feed_forward(b, order, g + (t - order))):
                        changes[t + i] = change
                for t in loop(count):
                    at = run.place(first + t, column)
                    dx.store(at, dx.load(at, run.lanes) + changes[t].to(dtype))
                for lag in range(0, order + 1, size):
                    lags = range(lag, min(lag + size, order + 1))
                    totals = [[variable(run.zero), variable(run.zero)] for _ in lags]
                    for t in loop(count):
                        factors, earlier = [source(first + t) for source in sources], g + t
                        for own, pair in zip(lags, totals, strict=True):
                            for total, factor in zip(pair, factors, strict=True):
                                total += earlier[-own] * factor
                    for own, pair in zip(lags, totals, strict=True):
                        for side, total in enumerate(pair):
                            sums[2 * own + side] += total.get()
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
