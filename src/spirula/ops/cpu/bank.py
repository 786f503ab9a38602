"""The loops of a pooled filter bank, with a channel in each lane. `reference/bank.py` defines it.

A few steps at a time go through the filters, the kernels and the thresholds in the first cache.
Only sums leave it.
"""

from collections.abc import Sequence
from functools import reduce
from operator import add, mul

import torch
from torch import Tensor

from spirula.ops.codegen import (
    INT64,
    Index,
    Lanes,
    Pointer,
    Type,
    Value,
    Variable,
    constant,
    integer,
    kernel,
    local,
    loop,
    maximum,
    minimum,
    pointer,
    type_of,
    variable,
    where,
)
from spirula.ops.cpu import threads
from spirula.ops.cpu.runtime import addresses, dense
from spirula.ops.reference.bank import (
    FLOOR,
    KERNELS,
    RIVAL,
    STATISTICS,
    TAPS,
    WORDS,
    BankWeights,
    spell,
)

PANEL = 16  # channels, which fill the widest vector
_BLOCK = 16  # steps
SCRATCH = _BLOCK * (TAPS + 2 * KERNELS) * PANEL  # numbers
_CYCLES = 5  # for a step of one channel


class _Panel:
    """One vector of channels. The pointers are to its first channel."""

    def __init__(
        self, weights: Sequence[Pointer], scratch: Pointer, channels: int, lanes: int
    ) -> None:
        self.sections, self.curve, self.kernels, self.ramps = weights
        self.taps, self.responses = scratch, scratch + _BLOCK * TAPS * lanes
        self.above = self.responses + _BLOCK * KERNELS * lanes
        self.channels, self.lanes = channels, lanes
        self.zero = constant(0, scratch.element.vector(lanes))

    def rows(self, values: Pointer, first: Index, count: int) -> list[Value]:
        return [values.load((first + i) * self.channels, self.lanes) for i in range(count)]

    def kept(self, values: Pointer, t: Value, count: int) -> list[Value]:
        return [values.load((t * count + i) * self.lanes, self.lanes) for i in range(count)]

    def add_to(self, sums: Pointer, first: Index, totals: Sequence[Variable]) -> None:
        for i, before in enumerate(self.rows(sums, first, len(totals))):
            sums.store((first + i) * self.channels, before + totals[i].get())

    def fill_taps(
        self, x: Pointer, stride: Value, steps: Value, first: Value, states: Sequence[Variable]
    ) -> None:
        terms = self.rows(self.sections, 0, 15)
        level, linear, rectified, compression = self.rows(self.curve, 0, 4)

        def bend(u: Value) -> Value:
            return (linear * u + rectified * abs(u)) / (compression * abs(u) + 1.0).sqrt()

        def apply(section: int, own: Sequence[Variable], u: Value) -> Value:
            b, a = terms[5 * section :], terms[5 * section + 2 :]
            y = b[0] * u + own[0].get()
            for lag, state in enumerate(own, 1):
                fed = b[lag] * u + own[lag].get() if lag < len(own) else b[lag] * u
                state.set(fed - a[lag] * y)
            return y

        resting = bend(start := level * first)
        # The slow square root has a loop of its own, so that the delays need not wait for it.
        for t in loop(steps, name="t"):
            u = apply(0, states[:2], x.load(t * stride, self.lanes) - first) + start
            self.taps.store(t * TAPS * self.lanes, bend(u) - resting)
        for t in loop(steps, name="t"):
            u = self.taps.load(t * TAPS * self.lanes, self.lanes)
            for tap, state in enumerate(states[2:]):
                u = apply(2 if tap else 1, [state], u)
                self.taps.store((t * TAPS + tap) * self.lanes, u + resting)
        for state in states:  # denormal numbers are slow
            state.set(where(abs(state.get()) < 1e-20, 0.0, state.get()))

    def respond(self, steps: Value) -> None:
        """Two kernels share each load of the taps."""
        for pair in loop(0, KERNELS, 2, name="k"):
            own = [self.rows(self.kernels, (pair + i) * TAPS, TAPS) for i in range(2)]
            ramps = [self.rows(self.ramps, (pair + i) * 2, 2) for i in range(2)]
            for t in loop(steps, name="t"):
                line = self.kept(self.taps, t, TAPS)
                for i, (weights, (slope, offset)) in enumerate(zip(own, ramps, strict=True)):
                    y, at = (
                        reduce(add, map(mul, line, weights)),
                        (t * KERNELS + pair + i) * self.lanes,
                    )
                    self.responses.store(at, y)
                    self.above.store(at, minimum(maximum(y * slope + offset, 0.0), 1.0))

    def count_words(self, steps: Value, sums: Pointer) -> None:
        for i, word in enumerate(WORDS):
            totals = [variable(self.zero, "count") for _ in range(KERNELS)]
            for t in loop(steps, name="t"):
                truths = spell(word, self.kept(self.above, t, KERNELS))
                for total, truth in zip(totals, truths, strict=True):
                    total += truth
            self.add_to(sums, i * KERNELS, totals)

    def count_wins(self, steps: Value, sums: Pointer) -> None:
        totals = [variable(self.zero, "margin") for _ in range(KERNELS)]
        for t in loop(steps, name="t"):
            ys = self.kept(self.responses, t, KERNELS)
            bar = reduce(maximum, ys) * RIVAL
            for total, y in zip(totals, ys, strict=True):
                total += maximum(self.zero, y - bar)  # in this order, NaN comes through
        self.add_to(sums, KERNELS * len(WORDS), totals)


def pool(
    x: Pointer, features: Pointer, weights: Sequence[Pointer], scratch: Pointer, steps: Value,
    *, pitch: int, channels: int, intervals: int, backward: int, lanes: int,
) -> None:  # fmt: skip
    """Record the loops for one sequence of at least one step, whose steps are `pitch` apart."""
    pieces, size = max(intervals, 1), STATISTICS * channels

    def run(panel: _Panel, x: Pointer, stride: Value, whole: Pointer) -> None:
        first, parts = x.load(0, lanes), whole + (size if intervals else 0)
        states = [variable(panel.zero, "state") for _ in range(2 + TAPS)]
        for row in loop(pieces * STATISTICS, name="row"):
            parts.store(row * channels, panel.zero)
        for piece in loop(pieces, name="piece"):
            stop, sums = steps * (piece + 1) // pieces, parts + piece * size
            for start in loop(steps * piece // pieces, stop, _BLOCK, name="start"):
                count = minimum(stop - start, _BLOCK)
                panel.fill_taps(x + start * stride, stride, count, first, states)
                panel.respond(count)
                panel.count_words(count, sums)
                panel.count_wins(count, sums)
        counts = [steps * (i + 1) // pieces - steps * i // pieces for i in range(intervals)]
        shares = [1.0 / maximum(count, 1).to(x.element) for count in (steps, *counts)]
        for row in loop(STATISTICS, name="row"):
            totals = [parts.load(i * size + row * channels, lanes) for i in range(pieces)]
            for i, share in enumerate(shares):
                total = totals[i - 1] if i else reduce(add, totals)
                whole.store(i * size + row * channels, (total * share + FLOOR).sqrt())

    for j in loop(0, channels, Lanes(lanes), name="j"):
        is_ahead = j < channels - backward
        panel = _Panel([values + j for values in weights], scratch, channels, lanes)
        start = where(is_ahead, 0, (steps - 1) * pitch)
        run(panel, x + (start + j), where(is_ahead, pitch, -pitch), features + j)


@kernel
def _pool_rows(type: Type, channels: int, intervals: int, backward: int) -> None:
    x, features = pointer(type, "x"), pointer(type, "features")
    weights = [pointer(type, name) for name in BankWeights._fields]
    lengths, time = pointer(INT64, "lengths"), integer("time")
    scratch, size = local(type, SCRATCH), (1 + intervals) * STATISTICS * channels
    for row in loop(integer("start"), integer("stop")):
        pool(
            *(x + row * time * channels, features + row * size, weights, scratch, lengths[row]),
            pitch=channels,
            channels=channels,
            intervals=intervals,
            backward=backward,
            lanes=type.vector().lanes,
        )


def pooled_bank(
    x: Tensor, weights: BankWeights, lengths: Tensor, intervals: int, backward: int
) -> Tensor:
    """See `ops.pooled_bank`. No length may be zero."""
    batch, time, channels = x.shape
    features = torch.empty(batch, 1 + intervals, STATISTICS, channels, dtype=x.dtype, device="cpu")
    given = [dense(part) for part in (x, features, *weights, lengths)]
    jobs = threads.split(batch, 4 * threads.threads_for(_CYCLES * x.numel()))
    work = _pool_rows(type_of(x.dtype), channels, intervals, backward)
    threads.launch(work, (*addresses(*given), time), jobs)
    return features
