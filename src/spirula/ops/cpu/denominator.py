"""Stable denominators: the Levinson step-up as a lattice, with one denominator in each lane.

The lattice holds a polynomial as f[i] = a[i] and its reverse as g[i] = a[order - i]. Half of each
is enough. A sweep over them applies eight stages, whose delays stay in registers. Backward runs the
lattice in reverse, so it stores no intermediate polynomial.
"""

import math

import numpy as np
import torch
from torch import Tensor

from spirula.ops.cpu import runtime
from spirula.ops.cpu.jit import Array, inline, kernel, routine
from spirula.ops.cpu.runtime import aligned, array
from spirula.ops.cpu.simd import WIDE, Vector, load, registers, splat, store
from spirula.ops.reference import BUDGET_FLOOR, BUDGET_SHIFT, BUDGET_SLOPE

_STAGES = 8


@inline
def _tanh(x: Vector) -> Vector:
    """A Padé approximant at x / 64, doubled six times: exact to rounding for |x| up to 12."""
    x = x * (1 / 64)
    square = x * x
    top = x * ((square * (1 / 945) + 1 / 9) * square + 1.0)
    bottom = (square * (1 / 63) + 4 / 9) * square + 1.0
    for _ in range(6):
        top, bottom = top * bottom * 2.0, top * top + bottom * bottom
    return top / bottom


@routine
def _shrinkage(raw: Array, logit: float, ceiling: float) -> tuple[float, float, float]:
    """The factor that fits `raw` into its budget, sum|raw|, and the budget over the ceiling."""
    total = 0.0
    for j in range(len(raw)):
        total += abs(raw[j])
    share = 1 / (1 + math.exp(-max(BUDGET_SLOPE * logit + BUDGET_SHIFT, BUDGET_FLOOR)))
    larger = max(ceiling * share, total)
    budget = ceiling * share / larger
    return budget / math.sqrt(math.sqrt(budget**4 + (total / larger) ** 4)), total, share


@routine
def _reflections(raw: Array, logits: Array, ceiling: float, k: Array, factors: Array) -> None:
    """k (padded order, lanes) for a tile of denominators."""
    for j in range(len(k)):
        store(k, j * WIDE, splat(k, 0))
    for lane in range(len(raw)):
        shrink, total, share = _shrinkage(raw[lane], logits[lane], ceiling)
        factors[0, lane], factors[1, lane], factors[2, lane] = shrink, total, share
        for j in range(raw.shape[1]):
            k[j, lane] = raw[lane, j] * shrink
    for j in range(raw.shape[1]):
        store(k, j * WIDE, _tanh(load(k, j * WIDE)))


@inline
def _mirror(f: Array, g: Array, order: int, count: int) -> None:
    """Extend both halves by `count` terms past the middle."""
    for i in range(order // 2 + 1, order // 2 + 1 + count):
        store(f, i * WIDE, load(g, (order - i) * WIDE) if i <= order else splat(f, 0))
        store(g, i * WIDE, load(f, (order - i) * WIDE) if i <= order else splat(f, 0))


@kernel
def _step_up(
    raw: Array, logits: Array, ceiling: float, a: Array, start: int, stop: int, space: Array
) -> None:
    padded = -(-raw.shape[1] // _STAGES) * _STAGES
    k, f, g, zero = space[0, :padded], space[1], space[2], splat(space, 0)
    gains, delays = registers(zero), registers(zero)
    for tile in range(start, stop, WIDE):
        end = min(tile + WIDE, stop)
        _reflections(raw[tile:end], logits[tile:end], ceiling, k, space[3])
        store(f, 0, splat(f, 1))
        store(g, 0, splat(g, 1))
        for order in range(0, padded, _STAGES):
            _mirror(f, g, order, _STAGES // 2)
            for s in range(_STAGES):
                gains[s], delays[s] = load(k, (order + s) * WIDE), zero
            for i in range((order + _STAGES) // 2 + 1):
                ahead, behind = load(f, i * WIDE), load(g, i * WIDE)
                for s in range(_STAGES):
                    delayed, delays[s] = delays[s], behind
                    ahead, behind = ahead + gains[s] * delayed, delayed + gains[s] * ahead
                store(f, i * WIDE, ahead)
                store(g, i * WIDE, behind)
        for lane in range(end - tile):
            for j in range(1, a.shape[1] + 1):
                a[tile + lane, j - 1] = f[j, lane] if 2 * j <= padded else g[padded - j, lane]


@routine
def _step_down(k: Array, f: Array, g: Array, df: Array, dg: Array) -> None:
    """Undo the lattice, and replace each k with the gradient of the angle it is the tanh of."""
    zero, one = splat(k, 0), splat(k, 1)
    held, dheld, sums = registers(zero), registers(zero), registers(zero)
    for order in range(len(k) - _STAGES, -1, -_STAGES):
        _mirror(f, g, order + _STAGES, _STAGES)
        middle, scale = (order + _STAGES) // 2, one
        for s in range(_STAGES):
            held[s], dheld[s], sums[s] = zero, zero, zero
            gain = load(k, (order + s) * WIDE)
            scale *= one - gain * gain  # each stage's division waits until the end of the sweep
        scale = one / scale
        for i in range(middle + _STAGES, -1, -1):
            ahead, behind = load(f, i * WIDE), load(g, i * WIDE)
            dahead, dbehind = load(df, i * WIDE), load(dg, i * WIDE)
            for s in range(_STAGES - 1, -1, -1):
                gain = load(k, (order + s) * WIDE)
                ahead, delayed = ahead - gain * behind, behind - gain * ahead
                sums[s] = sums[s] + dahead * delayed + dbehind * ahead
                dahead, ddelayed = dahead + gain * dbehind, dbehind + gain * dahead
                behind, dbehind, held[s], dheld[s] = held[s], dheld[s], delayed, ddelayed
            store(f, i * WIDE, ahead * scale)
            store(g, i * WIDE, behind * scale)
            store(df, i * WIDE, dahead)
            store(dg, i * WIDE, dbehind)
        for i in range(order // 2 + 1, middle + 1):  # the adjoint of `_mirror`
            if i <= order:
                at = (order - i) * WIDE
                store(dg, at, load(dg, at) + load(df, i * WIDE))
                store(df, at, load(df, at) + load(dg, i * WIDE))
            store(df, i * WIDE, zero)
            store(dg, i * WIDE, zero)
        for s in range(_STAGES):
            gain = load(k, (order + s) * WIDE)
            scale *= one - gain * gain
            store(k, (order + s) * WIDE, sums[s] * scale)


@kernel
def _step_up_backward(
    da: Array, a: Array, raw: Array, logits: Array, ceiling: float, draw: Array, dlogits: Array,
    start: int, stop: int, space: Array,
) -> None:  # fmt: skip
    order, padded = raw.shape[1], -(-raw.shape[1] // _STAGES) * _STAGES
    k, f, g, df, dg, factors = space[0, :padded], space[1], space[2], space[3], space[4], space[5]
    for tile in range(start, stop, WIDE):
        end = min(tile + WIDE, stop)
        _reflections(raw[tile:end], logits[tile:end], ceiling, k, factors)
        for i in range(padded // 2 + _STAGES + 1):
            for half in range(1, 5):
                store(space[half], i * WIDE, splat(k, 0))
        for lane in range(end - tile):
            f[0, lane] = 1.0
            for j in range(1, min(order, padded // 2) + 1):
                f[j, lane], df[j, lane] = a[tile + lane, j - 1], da[tile + lane, j - 1]
            for j in range(padded // 2 + 1, order + 1):
                g[padded - j, lane] = a[tile + lane, j - 1]
                dg[padded - j, lane] = da[tile + lane, j - 1]
        store(g, padded // 2 * WIDE, load(f, padded // 2 * WIDE))
        _step_down(k, f, g, df, dg)
        for lane in range(end - tile):
            row, pull = raw[tile + lane], 0.0
            shrink, total, share = factors[0, lane], factors[1, lane], factors[2, lane]
            for j in range(order):
                pull += k[j, lane] * (row[j] * shrink)
            pull *= 1 - shrink**4  # now the gradient of log(budget / total)
            is_free = BUDGET_SLOPE * logits[tile + lane] + BUDGET_SHIFT >= BUDGET_FLOOR
            dlogits[tile + lane] = pull * BUDGET_SLOPE * (1 - share) * is_free
            pull = pull / total if total else 0.0
            for j in range(order):
                sign = np.float64(row[j] > 0) - np.float64(row[j] < 0)
                draw[tile + lane, j] = k[j, lane] * shrink - sign * pull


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
    threads = runtime.threads_for(weight * count * order * (10 + order / 32))
    return runtime.split(count, threads, WIDE)


def _workspace(raw: Tensor, parts: int) -> Array:
    return aligned((parts, raw.shape[1] + 3 * _STAGES + 1, WIDE), np.float64)


def forward(raw: Tensor, logits: Tensor, ceiling: float) -> Tensor:
    a = runtime.output(raw.shape, torch.float64)
    arguments = array(raw), array(logits), ceiling, array(a)
    runtime.run(lambda job: _step_up(*arguments, *job, _workspace(raw, 4)), _jobs(raw, 1))
    return a


def backward(
    da: Tensor, a: Tensor, raw: Tensor, logits: Tensor, ceiling: float
) -> tuple[Tensor, Tensor]:
    draw, dlogits = runtime.output(raw.shape, raw.dtype), runtime.output(logits.shape, logits.dtype)
    arguments = array(da), array(a), array(raw), array(logits), ceiling, array(draw), array(dlogits)
    runtime.run(lambda job: _step_up_backward(*arguments, *job, _workspace(raw, 6)), _jobs(raw, 3))
    return draw, dlogits


def is_stable(a: Tensor) -> Tensor:
    stable = np.ones(len(a), np.bool_)
    _schur_cohn(array(a).astype(np.float64), stable)
    return torch.from_numpy(stable)
