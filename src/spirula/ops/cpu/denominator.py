"""Stable denominators: the Levinson step-up, with one denominator in each lane.

Buffers are (terms, lanes). Backward undoes each step, so no intermediate polynomial is stored.
"""

import math

import numpy as np
import torch
from torch import Tensor

from spirula.ops.cpu import runtime
from spirula.ops.cpu.activations import absolute, tanh
from spirula.ops.cpu.jit import Array, inline, kernel, routine
from spirula.ops.cpu.runtime import array
from spirula.ops.cpu.simd import WIDE, Vector, load, splat, store
from spirula.ops.cpu.sliding import accumulate, clear, dot
from spirula.ops.reference.filters import (
    BUDGET_FLOOR,
    BUDGET_SHIFT,
    BUDGET_SLOPE,
    REFLECTIONS,
    TAIL_FLOOR,
)

_SHRINK, _TOTAL, _SHARE, _TAIL_SIZE, _TAIL_GAIN, _HEAD_PULL, _TAIL_PULL = range(
    7
)  # rows of `facts`


@routine
def _gather(rows: Array, buffer: Array) -> None:
    if len(rows) < WIDE:
        clear(buffer[: rows.shape[1]])
    for j in range(rows.shape[1]):
        for lane in range(len(rows)):
            buffer[j, lane] = rows[lane, j]


@routine
def _scatter(buffer: Array, rows: Array) -> None:
    for j in range(rows.shape[1]):
        for lane in range(len(rows)):
            rows[lane, j] = buffer[j, lane]


@inline
def _reflect(a: Array, order: int, k: Vector, scale: Vector) -> None:
    """a[:order] becomes (a + k * its reverse) * scale."""
    for i in range((order + 1) // 2):
        low, high = load(a, i * WIDE), load(a, (order - 1 - i) * WIDE)
        store(a, i * WIDE, (low + k * high) * scale)
        store(a, (order - 1 - i) * WIDE, (high + k * low) * scale)


@routine
def _measure(w: Array, logits: Array, ceiling: float, facts: Array) -> None:
    """How far each lane must shrink to fit its budget, and its tail to stay below 1."""
    head, tail = splat(w, 0), splat(w, 0)
    for j in range(min(len(w), REFLECTIONS)):
        head += absolute(load(w, j * WIDE))
    for j in range(REFLECTIONS, len(w)):
        tail += absolute(load(w, j * WIDE))
    store(facts, _TOTAL * WIDE, head + tail)
    store(facts, _TAIL_SIZE * WIDE, tail)
    for lane in range(len(logits)):
        share = 1 / (1 + math.exp(-max(BUDGET_SLOPE * logits[lane] + BUDGET_SHIFT, BUDGET_FLOOR)))
        larger = max(ceiling * share, facts[_TOTAL, lane])
        budget, total = ceiling * share / larger, facts[_TOTAL, lane] / larger
        shrink = budget / math.sqrt(math.sqrt(budget**4 + total**4))
        size = max(facts[_TAIL_SIZE, lane] * shrink, TAIL_FLOOR)
        facts[_SHRINK, lane], facts[_SHARE, lane] = shrink, share
        facts[_TAIL_SIZE, lane], facts[_TAIL_GAIN, lane] = size, math.tanh(size) / size


@routine
def _prepare(w: Array, facts: Array, k: Array, head: Array, tail: Array) -> None:
    """The reflections k, their polynomial `head` with its leading 1, and the tail between zeros."""
    shrink, one = load(facts, _SHRINK * WIDE), splat(w, 1)
    store(head, 0, one)
    for order in range(len(k)):
        reflection = tanh(w, load(w, order * WIDE) * shrink)
        _reflect(head[1:], order, reflection, one)
        store(head, (1 + order) * WIDE, reflection)
        store(k, order * WIDE, reflection)
    gain = shrink * load(facts, _TAIL_GAIN * WIDE)
    for j in range(len(k), len(w)):
        store(tail, j * WIDE, load(w, j * WIDE) * gain)


@kernel
def _step_up(
    raw: Array, logits: Array, ceiling: float, a: Array, start: int, stop: int, space: Array
) -> None:
    order, steps = raw.shape[1], min(raw.shape[1], REFLECTIONS)
    w, facts, k, head, tail = space[0, :order], space[1], space[2, :steps], space[3], space[4]
    mirrored, result = space[5], space[6, :order]
    for tile in range(start, stop, WIDE):
        end = min(tile + WIDE, stop)
        _gather(raw[tile:end], w)
        _measure(w, logits[tile:end], ceiling, facts)
        _prepare(w, facts, k, head, tail)
        clear(result[steps:])
        for j in range(steps):
            store(result, j * WIDE, load(head, (1 + j) * WIDE))
        if order > steps:
            for j in range(steps + 1):
                store(mirrored, j * WIDE, load(head, (steps - j) * WIDE))
            accumulate(result, 1.0, mirrored, steps, steps + 1, tail)
        _scatter(result, a[tile:end])


@routine
def _step_down(k: Array, a: Array, da: Array, dangles: Array) -> None:
    one = splat(k, 1)
    for order in range(len(k) - 1, -1, -1):
        reflection = load(k, order * WIDE)
        slope = one - reflection * reflection
        _reflect(a, order, reflection * -1.0, one / slope)
        store(
            dangles,
            order * WIDE,
            (load(da, order * WIDE) + dot(a, order - 1, order, da, 0)) * slope,
        )
        _reflect(da, order, reflection, one)


@routine
def _unshrink(w: Array, dw: Array, facts: Array, logits: Array, dlogits: Array) -> None:
    """From the gradients of the head's angles and of the tail, to those of the raw values."""
    steps, shrink, zero = min(len(w), REFLECTIONS), load(facts, _SHRINK * WIDE), splat(w, 0)
    for row, first, last in ((_HEAD_PULL, 0, steps), (_TAIL_PULL, steps, len(w))):
        pull = zero
        for j in range(first, last):
            pull += load(dw, j * WIDE) * (load(w, j * WIDE) * shrink)
        store(facts, row * WIDE, pull)
    for lane in range(len(logits)):
        size, gain, total = facts[_TAIL_SIZE, lane], facts[_TAIL_GAIN, lane], facts[_TOTAL, lane]
        slope, tail_pull = 1 - (gain * size) ** 2, facts[_TAIL_PULL, lane]
        # The gradient of log(budget / total).
        pull = (facts[_HEAD_PULL, lane] + tail_pull * slope) * (1 - facts[_SHRINK, lane] ** 4)
        is_free = BUDGET_SLOPE * logits[lane] + BUDGET_SHIFT >= BUDGET_FLOOR
        dlogits[lane] = pull * BUDGET_SLOPE * (1 - facts[_SHARE, lane]) * is_free
        facts[_HEAD_PULL, lane] = -pull / total if total else 0.0
        facts[_TAIL_PULL, lane] = tail_pull * (slope - gain) / size * facts[_SHRINK, lane]
    gain, pull = shrink, load(facts, _HEAD_PULL * WIDE)
    for j in range(len(w)):
        if j == steps:
            gain, pull = (
                gain * load(facts, _TAIL_GAIN * WIDE),
                pull + load(facts, _TAIL_PULL * WIDE),
            )
        value = load(w, j * WIDE)
        sign = value / (absolute(value) + 1e-300)
        store(dw, j * WIDE, load(dw, j * WIDE) * gain + sign * pull)


@kernel
def _step_up_backward(
    da: Array, raw: Array, logits: Array, ceiling: float, draw: Array, dlogits: Array,
    start: int, stop: int, space: Array,
) -> None:  # fmt: skip
    order, steps = raw.shape[1], min(raw.shape[1], REFLECTIONS)
    w, facts, k, head, tail = space[0, :order], space[1], space[2, :steps], space[3], space[4]
    gradient, dw, backwards = space[5], space[6, :order], space[7]
    for tile in range(start, stop, WIDE):
        end = min(tile + WIDE, stop)
        _gather(raw[tile:end], w)
        _gather(da[tile:end], gradient)
        _measure(w, logits[tile:end], ceiling, facts)
        _prepare(w, facts, k, head, tail)
        if order > steps:
            clear(dw[steps:])
            accumulate(dw[steps:], 1.0, head, steps, steps + 1, gradient)
            for j in range(order):
                store(backwards, j * WIDE, load(gradient, (order - 1 - j) * WIDE))
            accumulate(gradient[:steps], 1.0, tail, order - 1, order - steps, backwards[1:])
        _step_down(k, head[1:], gradient, dw)
        _unshrink(w, dw, facts, logits[tile:end], dlogits[tile:end])
        _scatter(dw, draw[tile:end])


@kernel
def _schur_cohn(a: Array, stable: Array) -> None:
    for row in range(len(a)):
        for order in range(a.shape[1], 0, -1):
            k = a[row, order - 1]
            if not abs(k) < 1:
                stable[row] = False
                break
            scale = 1 / (1 - k * k)
            for i in range(order // 2):
                low, high = a[row, i], a[row, order - 2 - i]
                a[row, i], a[row, order - 2 - i] = (
                    (low - k * high) * scale,
                    (high - k * low) * scale,
                )


def _jobs(raw: Tensor, weight: int) -> list[tuple[int, int]]:
    count, order = raw.shape
    threads = runtime.threads_for(weight * count * order * 12)
    return runtime.split(count, threads, WIDE)


def _workspace(raw: Tensor) -> Array:
    (space,) = runtime.scratch(np.float64, (8, raw.shape[1] + REFLECTIONS + 1, WIDE))
    space.fill(0)
    return space


def forward(raw: Tensor, logits: Tensor, ceiling: float) -> Tensor:
    runtime.expect(budgets=(logits, (len(raw),)))
    a = runtime.output(raw.shape, torch.float64)
    arguments = array(raw), array(logits), ceiling, array(a)
    runtime.run(lambda job: _step_up(*arguments, *job, _workspace(raw)), _jobs(raw, 1))
    return a


def backward(da: Tensor, raw: Tensor, logits: Tensor, ceiling: float) -> tuple[Tensor, Tensor]:
    draw, dlogits = runtime.output(raw.shape, raw.dtype), runtime.output(logits.shape, logits.dtype)
    arguments = array(da), array(raw), array(logits), ceiling, array(draw), array(dlogits)
    runtime.run(lambda job: _step_up_backward(*arguments, *job, _workspace(raw)), _jobs(raw, 2))
    return draw, dlogits


def schur_cohn(a: Array) -> Array:
    """Whether each row of a (count, order) is a stable denominator."""
    stable = np.ones(len(a), np.bool_)
    _schur_cohn(a.astype(np.float64), stable)
    return stable
