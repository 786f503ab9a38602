"""Tests of denominators, with one in each lane: are they stable, and well conditioned?"""

import torch
from torch import Tensor

from spirula.ops.codegen import (
    FLOAT64,
    UINT8,
    Kernel,
    constant,
    integer,
    kernel,
    loop,
    minimum,
    pointer,
    variable,
    when,
)
from spirula.ops.cpu import runtime, workspace
from spirula.ops.cpu.denominator import reflect
from spirula.ops.cpu.lanes import WIDE, Lanes, absolute_sum

# Rounding is 6e-8 in float32, so this much gain keeps an error under the law's 1e-4.
FLOAT32_CONDITION = 1024.0

_STEPS, _ROUNDS = 16, 256


@kernel
def _schur_cohn() -> None:
    rows, stable, total, order = pointer(FLOAT64), pointer(UINT8), integer(), integer()
    a = Lanes(pointer(FLOAT64))
    for first in loop(0, total, WIDE):
        count = minimum(WIDE, total - first)
        a.gather(rows + first * order, count, order)
        inside = variable(a.zero < 1.0)
        for step in loop(order - 1, -1, -1):
            k = a[step]
            inside.set(inside.get() & (abs(k) < 1.0))
            reflect(a, step, -k, 1.0 / (1.0 - k * k))
        stable.store(first, inside.get().to(UINT8), count)


@kernel
def bound_condition(has_numerators: bool) -> None:
    """After t steps, 1/A = g + R/(A z^t), so |1/A| <= |g| / (1 - |R|) in absolute sums."""
    numerators = pointer(FLOAT64)
    rows, within, total, order = pointer(FLOAT64), pointer(UINT8), integer(), integer()
    a, rest = Lanes(pointer(FLOAT64)).cut(order, order + 1)
    for first in loop(0, total, WIDE):
        count = minimum(WIDE, total - first)
        a.gather(rows + first * order, count, order)
        for j in loop(order):
            rest[j] = -a[j]
        rest[order] = 0
        allowed = FLOAT32_CONDITION / (absolute_sum(a, order) + 1.0)
        summed = variable(constant(1, a.type))
        is_proven, is_open = variable(a.zero < 0.0), variable(count > 0)
        for _ in loop(_ROUNDS):
            with when(is_open.get()):
                slack = 1.0 - absolute_sum(rest, order)
                is_proven.set(is_proven.get() | (summed.get() <= allowed * slack))
                is_open.set((~is_proven.get() & (summed.get() <= allowed)).any())
                for _ in loop(0, is_open.get().to(total.type) * _STEPS):
                    tap = rest[0]
                    summed += abs(tap)
                    for j in loop(order):
                        rest[j] = rest[j + 1] - tap * a[j]
        if has_numerators:
            rest.gather(numerators + first * (order + 1), count, order + 1)
            gain = variable(a.zero)
            for j in loop(order + 1):
                gain += rest[j]
            keeps_offsets = absolute_sum(rest, order + 1) <= abs(gain.get()) * FLOAT32_CONDITION
            is_proven.set(is_proven.get() & keeps_offsets)
        within.store(first, is_proven.get().to(UINT8), count)


def _test(code: Kernel, a: Tensor, *others: Tensor | int) -> Tensor:
    count, order = a.shape
    result = runtime.output((count,), torch.bool)
    shared = *others, runtime.dense(a.double()), result, count, order
    workspace.run(code, shared, [()], (2 * order + 1) * WIDE * 8)
    return result


def is_stable(a: Tensor) -> Tensor:
    """(count,): whether all the poles of each row of a (count, order) are inside the circle."""
    return _test(_schur_cohn(), a)


def is_well_conditioned(a: Tensor) -> Tensor:
    """(count,): whether the absolute sums of A and of 1/A's response have a small product.

    That product bounds how much a recurrence amplifies its rounding. True is a proof.
    """
    return _test(bound_condition(False), a, 0)


def safe_in_float32(b: Tensor, a: Tensor) -> Tensor:
    """(count,): whether A is well conditioned, and B (count, order + 1) cancels no offset."""
    runtime.expect(b=(b, (a.shape[0], a.shape[1] + 1)))
    return _test(bound_condition(True), a, runtime.dense(b.double()))
