"""Building blocks for kernels that hold one filter, or one signal, in each lane of a vector."""

from collections.abc import Iterator, Sequence
from typing import Self

from spirula.ops.codegen import (
    FLOAT64,
    HOST,
    INT64,
    Index,
    Operand,
    Pointer,
    Type,
    Value,
    constant,
    integer,
    kernel,
    lane_numbers,
    loop,
    minimum,
    otherwise,
    pointer,
    tiles,
    transpose,
    variable,
    when,
    where,
)

WIDE = FLOAT64.vector().lanes


class Lanes:
    """A buffer (terms, lanes), indexed by term. `buffer + t` starts t terms later."""

    def __init__(self, memory: Pointer, lanes: int = WIDE, step: Index = 1) -> None:
        self.memory, self.lanes, self._step = memory, lanes, step
        self.type = memory.element.vector(lanes)
        self.zero = constant(0, self.type)
        registers = -(-lanes * self.type.size // HOST.vector_bytes)
        self.block = 8 // registers  # enough sums at once to hide the latency of their products
        self.group = HOST.registers // 4 // registers  # factors that fit in registers beside them

    def __getitem__(self, t: Index) -> Value:
        return self.memory.load(t * (self._step * self.lanes), self.lanes)

    def __setitem__(self, t: Index, x: Operand) -> None:
        value = x if isinstance(x, Value) else constant(x, self.type)
        self.memory.store(t * (self._step * self.lanes), value)

    def __add__(self, t: Index) -> Self:
        return type(self)(self.memory + t * (self._step * self.lanes), self.lanes, self._step)

    def backwards(self, last: Index) -> Self:
        """The same terms, from `last` down."""
        return type(self)((self + last).memory, self.lanes, -self._step)

    def cut(self, *sizes: Index) -> Iterator[Self]:
        """Buffers of these sizes, one after another."""
        rest = self
        for size in sizes:
            yield rest
            rest = rest + size

    def clear(self, count: Index) -> None:
        for t in loop(count):
            self[t] = 0

    def gather(self, rows: Pointer, count: Index, terms: Index) -> None:
        """Fill the first `count` lanes from rows (count, terms), and the others with zeros."""
        _turn(self.memory.element, rows.element, True)(self.memory, rows, count, terms)

    def scatter(self, rows: Pointer, count: Index, terms: Index) -> None:
        """Write the first `count` lanes to rows (count, terms)."""
        _turn(self.memory.element, rows.element, False)(self.memory, rows, count, terms)


@kernel
def _turn(own: Type, element: Type, is_read: bool) -> None:
    """Move rows to or from the lanes of a register, in squares. The last may overlap another."""
    size = own.vector().lanes
    buffer, rows, count, terms = Lanes(pointer(own), size), pointer(element), integer(), integer()

    def squares(last: Value) -> None:
        """Lanes past the last share its row, so it is written last."""
        starts = [minimum(lane, last) for lane in range(size)]
        for first in loop(0, terms, size):
            t = minimum(first, terms - size)
            lines, square = [rows + (start * terms + t) for start in starts], buffer + t
            for at in range(0, size * size, 64 // element.size):
                rows.prefetch((terms + first) * size + at)  # the rows that come next
            if is_read:
                for i, value in enumerate(transpose([x.load(0, size).to(own) for x in lines])):
                    square[i] = where(lane_numbers(buffer.type) <= last.to(own), value, 0.0)
            else:
                values = transpose([square[i] for i in range(size)])
                for line, value in reversed(list(zip(lines, values, strict=True))):
                    line.store(0, value.to(element))

    with when(terms >= size):
        with when(count.equals(size)):
            squares(constant(size - 1, INT64))
        with otherwise():
            squares(count - 1)
    with otherwise():
        for t in loop(terms):
            if is_read:
                buffer[t] = 0
            for row in loop(count):
                if is_read:
                    (buffer + t).memory[row] = rows[row * terms + t].to(own)
                else:
                    rows[row * terms + t] = (buffer + t).memory[row].to(element)


def absolute_sum(u: Lanes, count: Index) -> Value:
    total = variable(u.zero)
    for j in loop(count):
        total += abs(u[j])
    return total.get()


def dot(u: Lanes, v: Lanes, count: Index) -> Value:
    total = variable(u.zero)
    for j in loop(count):
        total += u[j] * v[j]
    return total.get()


def slide(
    start: list[Value], u: Lanes, v: Lanes, count: Index, lags: Sequence[int] = ()
) -> list[Value]:
    """start[i] + the sum over j < count of u[j] * v[lags[i] + j]. By default, lags are 0, 1, ...

    With reversed coefficients for u this is a filter, and with a signal for u a correlation.
    """
    sums, lags = [variable(value) for value in start], lags or range(len(start))

    def add(first: Index, size: int) -> None:
        near, far = u + first, v + first
        factors, totals = [near[j] for j in range(size)], [total.get() for total in sums]
        for at in sorted({lag + j for lag in lags for j in range(size)}):
            term = far[at]
            for i, lag in enumerate(lags):
                if 0 <= at - lag < size:
                    totals[i] = totals[i] + factors[at - lag] * term
        for total, value in zip(sums, totals, strict=True):
            total.set(value)

    for first, size in tiles(count, u.group):
        if isinstance(size, int):
            add(first, size)
        else:
            for j in loop(size):
                add(first + j, 1)
    return [total.get() for total in sums]


def add_sliding(out: Lanes, terms: Index, u: Lanes, v: Lanes, count: Index) -> None:
    """Add `slide` to out[:terms]."""

    def add(first: Index, size: int) -> None:
        block = out + first
        for i, value in enumerate(slide([block[i] for i in range(size)], u, v + first, count)):
            block[i] = value

    for first, size in tiles(terms, out.block):
        if isinstance(size, int):
            add(first, size)
        else:
            for t in loop(size):
                add(first + t, 1)


def feed_forward(taps: Lanes, order: int, w: Lanes) -> list[Value]:
    """A block of B w. `w` starts `order` steps before it, and `taps` is B, the last term first."""
    return slide([w.zero] * w.block, taps, w, order + 1)


def feed_back(feedback: Lanes, order: int, w: Lanes, inputs: list[Value]) -> list[Value]:
    """The next block of inputs / A, which is also stored after the `order` past values in `w`.

    `feedback` is -A without its leading 1, the last term first.
    """
    old = max(0, order - len(inputs) + 1)  # the terms that reach nothing inside the block
    known = {t: w[t] for t in range(old, order)}
    for i, total in enumerate(slide(inputs, feedback, w, old)):
        for j in range(old, order):
            total = total + feedback[j] * known[i + j]
        w[order + i] = known[order + i] = total
    return [known[order + i] for i in range(len(inputs))]
