"""The folded kernel. The polynomials are sampled by float64 products, in one launch each way."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from spirula.ops.gpu.launch import launch
from spirula.ops.reference.filters import POLE_ON_BIN

_ROWS, _BINS, _TERMS = map(tl.constexpr, (64, 32, 16))
_TURN, _POLE = tl.constexpr(2 * math.pi), tl.constexpr(POLE_ON_BIN**2)
_PROGRAMS = 1024


@triton.jit
def _powers(terms: tl.tensor, bins: tl.tensor, period: int) -> tuple[tl.tensor, tl.tensor]:
    """z to the power of minus each term's lag, at these bins."""
    step = tl.full((), _TURN, tl.float64) / tl.cast(period, tl.float64)
    angles = ((terms + 1) * bins % period).to(tl.float64) * step
    return tl.cos(angles), -tl.sin(angles)


@triton.jit
def _store(at: tl.tensor, real: tl.tensor, imaginary: tl.tensor, is_there: tl.tensor) -> None:
    tl.store(at[:, :, None] + tl.arange(0, 2), tl.join(real, imaginary), is_there[:, :, None])


@triton.jit
def _load(at: tl.tensor, is_there: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    pairs = tl.load(at[:, :, None] + tl.arange(0, 2), is_there[:, :, None], 0.0)
    real, imaginary = tl.split(pairs.to(tl.float64))
    return real, imaginary


@triton.jit(do_not_specialize=["channels", "sharing", "period"])
def _sample(
    a: tl.tensor, b: tl.tensor, h0: tl.tensor, response: tl.tensor, inverse: tl.tensor,
    ratio: tl.tensor, channels: int, sharing: int, order: int, period: int,
) -> None:  # fmt: skip
    """Write (B/A + h0) / period and, for backward, 1/A and B/A."""
    count = period // 2 + 1
    tiles = tl.cdiv(count, _BINS)
    rows = tl.program_id(0) // tiles * _ROWS + tl.arange(0, _ROWS)[:, None]
    bins = tl.program_id(0) % tiles * _BINS + tl.arange(0, _BINS)[None, :]
    zero, norm = tl.zeros((_ROWS, _BINS), tl.float64), tl.full((_ROWS, 1), 1, tl.float64)
    ax, ay, bx, by = zero + 1, zero, zero, zero
    for first in range(0, order, _TERMS):
        terms = first + tl.arange(0, _TERMS)
        cos, sin = _powers(terms[:, None], bins, period)
        is_term = (rows < channels) & (terms[None, :] < order)
        below = tl.load(a + rows // sharing * order + terms[None, :], is_term, 0.0).to(tl.float64)
        above = tl.load(b + rows * order + terms[None, :], is_term, 0.0).to(tl.float64)
        norm += tl.sum(below * below, 1, keep_dims=True)
        ax = tl.dot(below, cos, ax, out_dtype=tl.float64)
        ay = tl.dot(below, sin, ay, out_dtype=tl.float64)
        bx = tl.dot(above, cos, bx, out_dtype=tl.float64)
        by = tl.dot(above, sin, by, out_dtype=tl.float64)
    power = ax * ax + ay * ay
    scale = tl.where(power < tl.full((), _POLE, tl.float64) * norm, float("nan"), 1 / power)
    ax, ay = ax * scale, -ay * scale
    bx, by = bx * ax - by * ay, bx * ay + by * ax
    at, is_there = 2 * (rows.to(tl.int64) * count + bins), (rows < channels) & (bins < count)
    _store(inverse + at, ax, ay, is_there)
    _store(ratio + at, bx, by, is_there)
    direct, share = tl.load(h0 + rows, rows < channels, 0.0), 1 / tl.cast(period, tl.float64)
    _store(response + at, (bx + direct) * share, by * share, is_there)


@triton.jit(do_not_specialize=["channels", "period", "groups"])
def _sample_backward(
    gradient: tl.tensor, inverse: tl.tensor, ratio: tl.tensor, shares: tl.tensor, channels: int,
    order: int, period: int, groups: int, TERMS: tl.constexpr,
) -> None:  # fmt: skip
    """`shares` (groups, 2, channels, order) is what each group of bins gives to da and to db."""
    program, count, tiles = tl.program_id(0), period // 2 + 1, tl.cdiv(order, TERMS)
    terms = program % tiles * TERMS + tl.arange(0, TERMS)[None, :]
    group = program // tiles % groups
    rows = program // tiles // groups * _ROWS + tl.arange(0, _ROWS)[:, None]
    da, db = tl.zeros((_ROWS, TERMS), tl.float64), tl.zeros((_ROWS, TERMS), tl.float64)
    for first in range(group * _TERMS, count, groups * _TERMS):
        bins = first + tl.arange(0, _TERMS)[None, :]
        at, is_there = 2 * (rows.to(tl.int64) * count + bins), (rows < channels) & (bins < count)
        weight = tl.where((bins == 0) | (2 * bins == period), 1, 2) / tl.cast(period, tl.float64)
        x, y = _load(gradient + at, is_there)
        u, v = _load(inverse + at, is_there)
        x, y = (x * u + y * v) * weight, (y * u - x * v) * weight
        u, v = _load(ratio + at, is_there)
        cos, sin = _powers(terms, first + tl.arange(0, _TERMS)[:, None], period)
        db = tl.dot(y, sin, tl.dot(x, cos, db, out_dtype=tl.float64), out_dtype=tl.float64)
        da = tl.dot(-(x * u + y * v), cos, da, out_dtype=tl.float64)
        da = tl.dot(x * v - y * u, sin, da, out_dtype=tl.float64)
    at = (2 * group * channels + rows) * order + terms
    is_there = (rows < channels) & (terms < order)
    tl.store(shares + at, da, is_there)
    tl.store(shares + channels * order + at, db, is_there)


def forward(
    a: Tensor, b: Tensor, h0: Tensor, period: int, length: int, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    (channels, order), bins = b.shape, period // 2 + 1
    response, memo = (b.new_empty((*n, channels, bins, 2), dtype=dtype) for n in ([], [2]))
    launch(
        *(_sample, triton.cdiv(channels, _ROWS.value) * triton.cdiv(bins, _BINS.value)),
        *(a.contiguous(), b.contiguous(), h0.contiguous(), response, *memo),
        *(channels, channels // len(a), order, period),
        num_warps=8,
    )
    taps = torch.fft.irfft(torch.view_as_complex(response), period, norm="forward")
    return taps[:, :length].contiguous(), memo


def backward(
    dtaps: Tensor, memo: Tensor, a: Tensor, b: Tensor, h0: Tensor, period: int, length: int,
    dtype: torch.dtype,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    (channels, order), gradient = b.shape, torch.view_as_real(torch.fft.rfft(dtaps, period))
    terms = min(64, max(16, triton.next_power_of_2(order)))
    programs = triton.cdiv(channels, _ROWS.value) * triton.cdiv(order, terms)
    groups = min(triton.cdiv(_PROGRAMS, programs), triton.cdiv(period, 8 * _TERMS.value))
    shares = b.new_empty((groups, 2, channels, order), dtype=torch.float64)
    launch(
        *(_sample_backward, programs * groups, gradient.contiguous(), *memo, shares),
        *(channels, order, period, groups),
        TERMS=terms,
        num_warps=8,
        num_stages=1,
    )
    da, db = shares.sum(0)
    da = da if len(a) == channels else da.unflatten(0, (len(a), -1)).sum(1)
    return da.to(a.dtype, copy=True), db.to(b.dtype, copy=True), dtaps[:, 0].to(h0.dtype, copy=True)
