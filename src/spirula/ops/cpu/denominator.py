"""Stable denominators: the Levinson step-up, with one denominator in each lane.

Backward undoes each step, so no intermediate polynomial is stored.
"""

import struct

import torch
from torch import Tensor

from spirula.ops.codegen import (
    FLOAT64,
    Index,
    Kernel,
    Operand,
    Pointer,
    Value,
    integer,
    kernel,
    loop,
    maximum,
    minimum,
    pointer,
    type_of,
    variable,
    when,
    where,
)
from spirula.ops.codegen.activations import clamp, sigmoid, tanh
from spirula.ops.cpu import runtime, threads, workspace
from spirula.ops.cpu.lanes import WIDE, Lanes, absolute_sum, add_sliding, dot
from spirula.ops.reference.filters import (
    BUDGET_FLOOR,
    BUDGET_SHIFT,
    BUDGET_SLOPE,
    REFLECTIONS,
    TAIL_FLOOR,
)

BUFFERS = 6
_CYCLES_PER_TERM = 12


def reflect(a: Lanes, order: Index, k: Value, scale: Operand = 1) -> None:
    """a[:order] becomes (a + k * its reverse) * scale."""
    for i in loop((order + 1) // 2):
        low, high = a[i], a[order - 1 - i]
        a[i], a[order - 1 - i] = (low + k * high) * scale, (high + k * low) * scale


class _StepUp:
    """The forward pass of a tile, up to the polynomial of its reflections and its scaled tail."""

    def __init__(
        self, raw: Pointer, logits: Pointer, count: Value, order: Value, ceiling: Value,
        space: Pointer,
    ) -> None:  # fmt: skip
        self.steps = steps = minimum(order, REFLECTIONS)
        self.raw, self.k, self.head, self.tail, *self.spare = Lanes(space).cut(
            *[order + REFLECTIONS + 1] * BUFFERS
        )
        self.raw.gather(raw, count, order)
        tail_sum = absolute_sum(self.raw + steps, order - steps)
        self.total = absolute_sum(self.raw, steps) + tail_sum
        self.logit = logits.load(0, WIDE, count).to(FLOAT64) * BUDGET_SLOPE + BUDGET_SHIFT
        self.share = sigmoid(maximum(BUDGET_FLOOR, self.logit))
        larger = maximum(self.share * ceiling, self.total)  # keeps the fourth powers finite
        budget, total = self.share * ceiling / larger, self.total / larger
        self.shrink = budget / (_fourth(budget) + _fourth(total)).sqrt().sqrt()
        self.size = maximum(TAIL_FLOOR, tail_sum * self.shrink)
        self.gain = tanh(self.size) / self.size

        self.head[0] = 1
        for step in loop(steps):
            self.k[step] = tanh(self.raw[step] * self.shrink)
        for step in loop(steps):
            reflect(self.head + 1, step, self.k[step])
            self.head[step + 1] = self.k[step]
        with when(order > steps):
            self.tail.clear(order + steps + 1)
            for j in loop(steps, order):
                self.tail[j] = self.raw[j] * (self.shrink * self.gain)


def _fourth(x: Value) -> Value:
    return x * x * (x * x)


@kernel
def step_up(raw_type: torch.dtype, logit_type: torch.dtype, has_tail: bool) -> None:
    raw, logits, a = pointer(type_of(raw_type)), pointer(type_of(logit_type)), pointer(FLOAT64)
    ceiling, order = integer().view(FLOAT64), integer()
    start, stop, space = integer(), integer(), pointer(FLOAT64)
    for first in loop(start, stop, WIDE):
        count = minimum(WIDE, stop - first)
        up = _StepUp(raw + first * order, logits + first, count, order, ceiling, space)
        result = up.head + 1
        if has_tail:
            result = up.spare[0]
            for j in loop(order):
                result[j] = where(j < REFLECTIONS, up.head[j + 1], 0.0)
            for j in loop(0, order, result.block):  # each block skips the zeros around the tail
                low = maximum(0, REFLECTIONS + 1 - result.block - j) & -result.group
                terms = minimum(REFLECTIONS + 1, order - j) - low
                add_sliding(result + j, result.block, up.head + low, up.tail + (j + low), terms)
        result.scatter(a + first * order, count, order)


@kernel
def step_up_backward(raw_type: torch.dtype, logit_type: torch.dtype, has_tail: bool) -> None:
    raw, draw = pointer(type_of(raw_type)), pointer(type_of(raw_type))
    logits, dlogits = pointer(type_of(logit_type)), pointer(type_of(logit_type))
    da, ceiling, order = pointer(FLOAT64), integer().view(FLOAT64), integer()
    start, stop, space = integer(), integer(), pointer(FLOAT64)
    for first in loop(start, stop, WIDE):
        count = minimum(WIDE, stop - first)
        up = _StepUp(raw + first * order, logits + first, count, order, ceiling, space)
        (gradient, dw), steps, a = up.spare, up.steps, up.head + 1
        gradient.gather(da + first * order, count, order)
        if has_tail:
            (dw + steps).clear(order - steps)
            mirrored = up.head.backwards(REFLECTIONS)
            add_sliding(dw + steps, order - steps, mirrored, gradient, REFLECTIONS + 1)
            dw.clear(REFLECTIONS)
            add_sliding(dw, REFLECTIONS, up.tail + steps, gradient, order - steps)
            for j in loop(REFLECTIONS):
                gradient[j] = gradient[j] + dw[REFLECTIONS - 1 - j]
        for step in loop(steps - 1, -1, -1):
            dw[step] = _step_down(a, gradient, step, up.k[step])
        dlogit = _unshrink(up, dw, order)
        dlogits.store(first, dlogit.to(dlogits.element), count)
        dw.scatter(draw + first * order, count, order)


def _step_down(a: Lanes, gradient: Lanes, order: Value, k: Value) -> Value:
    """Undo one `reflect` of a, and pull its gradient back. Returns the gradient of k's angle."""
    slope = 1.0 - k * k
    scale, lower, upper = 1.0 / slope, variable(gradient[order]), variable(a.zero)

    def undo(i: Value, j: Value) -> tuple[Value, Value]:
        low, high, dlow, dhigh = a[i], a[j], gradient[i], gradient[j]
        a[i], a[j] = low, high = (low - k * high) * scale, (high - k * low) * scale
        gradient[i], gradient[j] = dlow + k * dhigh, dhigh + k * dlow
        return high * dlow, low * dhigh

    for i in loop(order // 2):
        terms = undo(i, order - 1 - i)
        lower += terms[0]
        upper += terms[1]
    with when((order & 1) > 0):
        lower += undo(order // 2, order // 2)[0]
    return (lower.get() + upper.get()) * slope


def _unshrink(up: _StepUp, dw: Lanes, order: Value) -> Value:
    """Turn the gradients of the angles and the tail into the raw ones. Returns the logit's."""
    head_pull = dot(dw, up.raw, up.steps) * up.shrink
    tail_pull = dot(dw + up.steps, up.raw + up.steps, order - up.steps) * up.shrink
    slope = 1.0 - (up.gain * up.size) * (up.gain * up.size)
    pull = (head_pull + tail_pull * slope) * (1.0 - _fourth(up.shrink))  # on log(budget / total)
    on_all = where(up.total.equals(0.0), 0.0, -pull / up.total)
    on_tail = on_all + tail_pull * (slope - up.gain) / up.size * up.shrink
    for j in loop(order):
        sign, is_head = clamp(up.raw[j] * 1e300, -1.0, 1.0), j < up.steps
        scale = where(is_head, up.shrink, up.shrink * up.gain)
        dw[j] = dw[j] * scale + sign * where(is_head, on_all, on_tail)
    return where(up.logit < BUDGET_FLOOR, 0.0, pull * BUDGET_SLOPE * (1.0 - up.share))


def _launch(code: Kernel, shape: torch.Size, ceiling: float, *tensors: Tensor) -> None:
    count, order = shape
    (bits,) = struct.unpack("q", struct.pack("d", ceiling))  # jobs take only whole numbers
    jobs = threads.split(count, threads.threads_for(_CYCLES_PER_TERM * count * order), WIDE)
    size = BUFFERS * (order + REFLECTIONS + 1) * WIDE * 8
    workspace.run(code, (*tensors, bits, order), jobs, size)


def forward(raw: Tensor, logits: Tensor, ceiling: float) -> Tensor:
    runtime.expect(budgets=(logits, raw.shape[:1]))
    a = runtime.output(raw.shape, torch.float64)
    code = step_up(raw.dtype, logits.dtype, raw.shape[1] > REFLECTIONS)
    _launch(code, raw.shape, ceiling, runtime.dense(raw), runtime.dense(logits), a)
    return a


def backward(da: Tensor, raw: Tensor, logits: Tensor, ceiling: float) -> tuple[Tensor, Tensor]:
    draw, dlogits = runtime.output(raw.shape, raw.dtype), runtime.output(logits.shape, logits.dtype)
    code = step_up_backward(raw.dtype, logits.dtype, raw.shape[1] > REFLECTIONS)
    da, raw, logits = map(runtime.dense, (da, raw, logits))
    _launch(code, raw.shape, ceiling, raw, draw, logits, dlogits, da)
    return draw, dlogits
