"""The ops that turn a filter's weights into its coefficients or its taps, and that judge them."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from spirula.ops.cpu import (
    coefficients,
    denominator,
    poles,
)
from spirula.ops.cpu import folded_kernel as folding
from spirula.ops.cpu import folded_numerator as squaring
from spirula.ops.dispatch import (
    LARGEST_TRITON_INDEX,
    Route,
    dispatched,
    is_on_cpu,
    kernel_routes,
    make_autograd_op,
    on_triton,
)
from spirula.ops.gpu import signatures
from spirula.ops.portable import filters as portable
from spirula.ops.precision import widen, working
from spirula.ops.reference import filters as reference

MONTEL_BOUND = 1 - 1e-4  # far enough from 1 to survive rounding to float32

_MOST_STATE_GAIN = 512  # on a constant input, errors reach five roundings times this gain
_MOST_STEPPED_UP = 4096  # the order that a Triton program's registers hold


_stable_denominator = dispatched(
    reference.stable_denominator,
    kernel_routes(
        reference.stable_denominator,
        denominator,
        differentiable=2,
        outputs_like=lambda raw, *_: raw.new_empty(raw.shape, dtype=torch.float64),
    )
    | {Route.TORCH: portable.stable_denominator},
    {Route.TRITON: lambda raw, *_: raw.shape[1] <= _MOST_STEPPED_UP},
)


def stable_denominator(raw: Tensor, logits: Tensor, ceiling: float) -> Tensor:
    """(count, order) with all poles inside the circle, from any raw values and budget logits."""
    return _stable_denominator(working(raw), working(logits), ceiling)


def montel_denominator(raw: Tensor) -> Tensor:
    """(count, order) with an absolute sum under 1, which is enough for stability."""
    raw = widen(raw)
    return reference.shrink_into(raw, raw.new_full((1, 1), MONTEL_BOUND))


def is_stable(a: Tensor) -> Tensor:
    """(count,): whether each denominator's poles are all inside the unit circle."""
    is_eager = is_on_cpu(a) and not torch.compiler.is_compiling()
    return poles.is_stable(a.detach()) if is_eager else reference.is_stable(a)


def is_well_conditioned(a: Tensor) -> Tensor:
    """(count,), on the CPU: whether float32 holds each denominator's poles within the law."""
    return poles.is_well_conditioned(a.detach().cpu())


def safe_in_float32(b: Tensor, a: Tensor) -> Tensor:
    """(channels,): which filters obey the law in float32, in direct form I or transposed form II.

    Both forms round before the poles. So an error is at most the rounding times |A| |1/A|, in
    absolute sums, of a broadband output. An input's offset must not cancel in B either, as its
    rounding would stay. b is (channels, order + 1), and a may have its leading 1 or not.
    """
    b, a = b.detach(), a.detach()[:, a.shape[1] + 1 - b.shape[1] :]
    return poles.safe_in_float32(b.cpu(), a.cpu()).to(a.device)


def state_fits_float32(b: Tensor, a: Tensor, span: float = math.inf) -> bool:
    """Whether a bank of filters obeys the law with a float32 state, in direct form II.

    That form rounds w = x / A, which a tone or an offset can make far larger than the output. So
    at each frequency, that rounding is weighed against the output, over the channels together.
    If w is kept as its distance from a level that follows it every `span` steps, only what it
    moves in that time is rounded. b is (channels, order + 1), and a is (channels, order).
    """
    b, a = b.double(), F.pad(a.double(), (1, 0), value=1.0)
    for size in (max(1024, 16 * b.shape[1]), 32768):
        even = torch.arange(8, size // 2 + 1).to(b) * (2 * math.pi / size)
        low = even[0] * 1.25 ** torch.arange(-80, 0).to(b)
        turns = torch.polar(b.new_ones(()), -torch.arange(b.shape[1]).to(b)[:, None] * low)
        top, bottom = (
            torch.cat([terms.to(turns) @ turns, torch.fft.rfft(terms, size)[:, 8:]], dim=1)
            for terms in (b, a)
        )
        if (bottom.diff().abs() < bottom[:, 1:].abs() / 2).all():
            break
    else:
        return False  # a resonance is narrower than these frequencies are apart
    gain = (top / bottom).abs()
    broadband = gain[:, len(low) :].square().mean(1, keepdim=True).sqrt()
    passed, moved = gain.maximum(broadband), (span * torch.cat([low, even])).clamp(max=1)
    rounding = (b.abs().sum(1, keepdim=True) + a.abs().sum(1, keepdim=True) * passed) * moved
    rounding += top[:, :1].abs() + bottom[:, :1].abs() * passed
    # A tone is taken to come with 1% of noise. An offset may come with none.
    gain[:, 1:] = gain[:, 1:].maximum(broadband / 100)
    most = _MOST_STATE_GAIN * (1 if math.isinf(span) else 4)  # a level takes a constant away
    return bool(((rounding / bottom.abs()).norm(dim=0) <= most * gain.norm(dim=0)).all())


def _folded_like(
    a: Tensor, b: Tensor, h0: Tensor, period: int, length: int, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    taps = b.new_empty((b.shape[0], length), dtype=dtype)
    return taps, taps.new_empty((2, b.shape[0], period // 2 + 1, 2))


_folded_kernel = dispatched(
    reference.folded_kernel,
    {
        Route.CPU: make_autograd_op(
            "cpu",
            reference.folded_kernel,
            folding.forward,
            folding.backward,
            differentiable=3,
            outputs_like=lambda *arguments: _folded_like(*arguments)[0],
        ),
        Route.TRITON: make_autograd_op(
            "triton",
            reference.folded_kernel,
            **on_triton("folded_kernel", signatures.FoldedKernel),
            differentiable=3,
            outputs_like=_folded_like,
            keeps=True,
            saves_output=False,
        ),
    },
    {Route.TRITON: lambda a, b, h0, period, *_: a.shape[1] * period <= LARGEST_TRITON_INDEX},
)


def folded_kernel(
    a: Tensor, b: Tensor, h0: Tensor, period: int, length: int, dtype: torch.dtype
) -> Tensor:
    """(channels, length): the impulse response of B/A + h0, wrapped around an even period."""
    return _folded_kernel(working(a), working(b), working(h0), period, length, dtype)


def can_square(numerator: Tensor, *others: Tensor | None) -> bool:
    """Whether the CPU's kernels for low orders take stable filters with these tensors."""
    return numerator.shape[1] <= squaring.HIGHEST_ORDER and is_on_cpu(numerator, *others)


_folded_numerator = make_autograd_op(
    "cpu",
    reference.folded_numerator,
    squaring.forward,
    squaring.backward,
    differentiable=3,
    outputs_like=lambda a, *_: a.new_empty((a.shape[0], a.shape[1] + 1)),
)


def folded_numerator(
    a: Tensor, numerator: Tensor, direct: Tensor, period: int, all_stable: bool = True
) -> Tensor:
    """b (channels, order + 1), such that the response of B/A starts with the folded kernel.

    a and `numerator` are (channels, order). A row is NaN if a pole lies on one of the bins.
    """
    a, numerator, direct = widen(a), working(numerator), working(direct)
    if all_stable and can_square(numerator, a, direct):
        return _folded_numerator(a, numerator, direct, period)
    taps = folded_kernel(a, numerator, direct, period, a.shape[1] + 1, a.dtype)
    return reference.times_denominator(taps, a)


def coefficients_like(raw: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    a = raw.new_empty(raw.shape, dtype=torch.float64)
    return a.new_empty((raw.shape[0], raw.shape[1] + 1)), a


_stable_coefficients = make_autograd_op(
    "cpu",
    reference.stable_coefficients,
    coefficients.forward,
    coefficients.backward,
    differentiable=4,
    outputs_like=coefficients_like,
)


def stable_coefficients(
    raw: Tensor, logits: Tensor, numerator: Tensor, direct: Tensor, ceiling: float, period: int
) -> tuple[Tensor, Tensor]:
    """The filters that stable weights stand for, in one call for any number of layers.

    Args:
        raw, numerator: (channels, order), as an RTF's `denominator` and `numerator`.
        logits, direct: (channels,), as its `budget` and `direct`.

    Returns:
        b (channels, order + 1), and a (channels, order) without its leading 1, in float64.
    """
    weights = working(raw), working(logits), working(numerator), working(direct)
    if can_square(*weights):
        return _stable_coefficients(*weights, ceiling, period)
    a = stable_denominator(raw, logits, ceiling)
    return folded_numerator(a, numerator, direct, period), a
