"""The stable denominator in one launch each way. A program holds one filter, in float64."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from spirula.ops.gpu.launch import launch
from spirula.ops.reference import filters as reference

_SLOPE, _SHIFT, _FLOOR = map(
    tl.constexpr, (reference.BUDGET_SLOPE, reference.BUDGET_SHIFT, reference.BUDGET_FLOOR)
)
_TERMS = tl.constexpr(2 * reference.REFLECTIONS)


@triton.jit
def _tanh_over(x: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """tanh(x) / x, and its slope. Near zero, a series avoids the cancellation."""
    is_small, square = tl.abs(x) < 1e-2, x * x
    safe = tl.where(is_small, 1.0, x)
    tanh = 1 - 2 / (tl.exp(2 * safe) + 1)
    series = 1 + square * (square * (2 / 15 - square * (17 / 315)) - 1 / 3)
    series_slope = x * (square * (8 / 15 - square * (102 / 315)) - 2 / 3)
    slope = (1 - tanh * tanh - tanh / safe) / safe
    return tl.where(is_small, series, tanh / safe), tl.where(is_small, series_slope, slope)


@triton.jit
def _pick(values: tl.tensor, places: tl.tensor, place: int) -> tl.tensor:
    return tl.sum(tl.where(places == place, values, 0.0))


@triton.jit
def _mirrored(polynomial: tl.tensor, degree: int) -> tl.tensor:
    places = degree - tl.arange(0, _TERMS)
    return tl.where(places >= 0, tl.gather(polynomial, tl.maximum(places, 0), 0), 0.0)


@triton.jit
def _denominator(
    raw: tl.tensor, logits: tl.tensor, a: tl.tensor, history: tl.tensor, draw: tl.tensor,
    dlogits: tl.tensor, ORDER: tl.constexpr, HEAD: tl.constexpr, SIZE: tl.constexpr,
    CEILING: tl.constexpr,
) -> None:  # fmt: skip
    """Write `a`. Given `draw`, read its gradient there instead, and go backward."""
    row, places, terms = tl.program_id(0).to(tl.int64), tl.arange(0, SIZE), tl.arange(0, _TERMS)
    raw, a = raw + row * ORDER, a + row * ORDER
    w = tl.load(raw + places, places < ORDER, 0.0).to(tl.float64)
    logit = _SLOPE * tl.load(logits + row).to(tl.float64) + _SHIFT
    share = 1 / (1 + tl.exp(-tl.where(logit < _FLOOR, _FLOOR, logit)))
    budget, total = CEILING * share, tl.sum(tl.abs(w))
    larger = tl.where(total > budget, total, budget)  # keeps the fourth powers finite
    room, used = budget / larger, total / larger
    powers = room * room * room * room + used * used * used * used
    shrink = room / tl.sqrt(tl.sqrt(powers))

    # Term m of `head` is the reflection of step m. Polynomials have their leading 1.
    is_head, is_tail = (terms > 0) & (terms <= HEAD), (places >= HEAD) & (places < ORDER)
    head = tl.load(raw + terms - 1, is_head, 0.0).to(tl.float64)
    reflections = head * shrink * _tanh_over(head * shrink)[0]
    polynomial = (terms == 0).to(tl.float64)
    for step in range(1, HEAD + 1):
        mirrored = _mirrored(polynomial, step)
        if draw is not None:
            tl.store(history + (row * HEAD + step - 1) * _TERMS + terms, mirrored)
        polynomial += _pick(reflections, terms, step) * mirrored
    mass = tl.sum(tl.where(is_tail, tl.abs(w), 0.0))
    damping, damping_slope = _tanh_over(mass * shrink)

    if draw is None:
        result = tl.gather(polynomial, tl.minimum(places + 1, _TERMS - 1), 0)
        if ORDER > HEAD:
            for lag in range(HEAD + 1):
                tail = tl.load(
                    raw + places + lag, (places + lag >= HEAD) & (places + lag < ORDER), 0.0
                )
                result += _pick(polynomial, terms, lag) * shrink * damping * tail.to(tl.float64)
        tl.store(a + places, result, places < ORDER)
    else:
        gradient, dtail = tl.load(a + terms - 1, is_head, 0.0), tl.zeros((SIZE,), tl.float64)
        if ORDER > HEAD:
            for lag in range(HEAD + 1):
                later = tl.load(a + places - lag, is_tail, 0.0)
                dtail += _pick(polynomial, terms, lag) * later
                gradient += tl.where(terms == lag, tl.sum(later * w) * shrink * damping, 0.0)
        tl.debug_barrier()
        dhead = tl.zeros((_TERMS,), tl.float64)
        for back in range(HEAD):
            step = HEAD - back
            mirrored = tl.load(history + (row * HEAD + step - 1) * _TERMS + terms)
            dhead += tl.where(terms == step, tl.sum(gradient * mirrored), 0.0)
            gradient += _pick(reflections, terms, step) * _mirrored(gradient, step)
        dhead *= 1 - reflections * reflections
        signs = tl.where(w > 0, 1.0, tl.where(w < 0, -1.0, 0.0)).to(tl.float64)
        dmass = tl.sum(dtail * w) * shrink * damping_slope
        dangles = tl.gather(dhead, tl.minimum(places + 1, _TERMS - 1), 0)
        dangles += tl.where(is_tail, dtail * damping + dmass * signs, 0.0)
        pressure = tl.sum(dangles * w) * shrink * used * used * used / powers
        tl.store(
            draw + row * ORDER + places,
            dangles * shrink - signs * pressure / larger,
            places < ORDER,
        )
        tl.store(
            dlogits + row, tl.where(logit < _FLOOR, 0.0, pressure * used * (1 - share) * _SLOPE)
        )


def _run(raw: Tensor, logits: Tensor, ceiling: float, *rest: Tensor | None) -> None:
    count, order = raw.shape
    size = max(_TERMS.value, triton.next_power_of_2(order))
    launch(
        *(_denominator, count, raw.contiguous(), logits.contiguous(), *rest),
        ORDER=order,
        HEAD=min(order, reference.REFLECTIONS),
        SIZE=size,
        CEILING=ceiling,
        num_warps=min(16, size // 128),
    )


def forward(raw: Tensor, logits: Tensor, ceiling: float) -> Tensor:
    a = raw.new_empty(raw.shape, dtype=torch.float64)
    _run(raw, logits, ceiling, a, None, None, None)
    return a


def backward(da: Tensor, raw: Tensor, logits: Tensor, ceiling: float) -> tuple[Tensor, Tensor]:
    history = da.new_empty(len(raw), min(raw.shape[1], reference.REFLECTIONS), _TERMS.value)
    draw, dlogits = raw.new_empty(raw.shape), logits.new_empty(logits.shape)
    _run(raw, logits, ceiling, da.contiguous(), history, draw, dlogits)
    return draw, dlogits
