"""The ops of rational filters. `reference/` defines them; this file fits them to any input."""

import math
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from spirula.ops import blur
from spirula.ops.cpu import (
    coefficients,
    convolution,
    denominator,
    from_rest,
    poles,
    recurrence,
    stable_convolution,
)
from spirula.ops.cpu import folded_kernel as folding
from spirula.ops.cpu import folded_numerator as squaring
from spirula.ops.cpu import stable_filter as whole
from spirula.ops.cpu.runtime import expect
from spirula.ops.dispatch import Route, dispatched, is_on_cpu, make_autograd_op, on_triton, tuned
from spirula.ops.gpu import signatures
from spirula.ops.portable import convolution as by_fft
from spirula.ops.portable import filters as portable
from spirula.ops.precision import cast, widen, working
from spirula.ops.reference import filters as reference

MONTEL_BOUND = 1 - 1e-4  # far enough from 1 to survive rounding to float32

_MOST_STATE_GAIN = 512  # on a constant input, errors reach five roundings times this gain
_MOST_STEPPED_UP, _MOST_RECURRED = 4096, 1024  # the orders that a Triton program's registers hold
_LARGEST_INDEX = 2**31 - 1  # within a row, in Triton
_LONGEST_TRANSFORM = 2**16  # in Triton, whose repair of a blurred prefix is quadratic


def _kernels(
    plain: Callable[..., Any], cpu: ModuleType, **traits: Any
) -> dict[Route, Callable[..., Any]]:
    """An op's kernels, in the files of one name under `cpu/` and `gpu/`."""
    triton = on_triton(cpu.__name__.split(".")[-1], cpu)
    return {
        Route.CPU: make_autograd_op("cpu", plain, cpu.forward, cpu.backward, **traits),
        Route.TRITON: make_autograd_op("triton", plain, **triton, **traits),
    }


def _like_x(x: Tensor, *_: Any) -> Tensor:
    return x.new_empty(x.shape)


_stable_denominator = dispatched(
    reference.stable_denominator,
    _kernels(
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
    {Route.TRITON: lambda a, b, h0, period, *_: a.shape[1] * period <= _LARGEST_INDEX},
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


def _coefficients_like(raw: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    a = raw.new_empty(raw.shape, dtype=torch.float64)
    return a.new_empty((raw.shape[0], raw.shape[1] + 1)), a


_stable_coefficients = make_autograd_op(
    "cpu",
    reference.stable_coefficients,
    coefficients.forward,
    coefficients.backward,
    differentiable=4,
    outputs_like=_coefficients_like,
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


def _guarded(family: str, *kernels: Any) -> Callable[..., Tensor]:
    return make_autograd_op(
        family,
        reference.convolve,
        **blur.guarded(*kernels),
        differentiable=2,
        outputs_like=lambda x, *_: (_like_x(x), x.new_empty((), dtype=torch.bool, device="cpu")),
        keeps=True,
        saves_output=False,
    )


def _convolved_like(x: Tensor, *_: Any) -> tuple[Tensor, ...]:
    types = torch.float32, torch.int32, torch.int32
    return _like_x(x), *(x.new_empty((x.shape[0], x.shape[2]), dtype=dtype) for dtype in types)


def _fits_triton(x: Tensor, taps: Tensor, lengths: Tensor | None, reset: Tensor | None) -> bool:
    is_small = x.shape[1] <= _LONGEST_TRANSFORM and 2 * x.shape[1] * x.shape[2] <= _LARGEST_INDEX
    return reset is None and x.dtype != torch.float64 and is_small


_on_cpu = _guarded("cpu", convolution.checked_forward, convolution.backward, convolution)
_on_gpu = make_autograd_op(
    "triton",
    reference.convolve,
    **on_triton("convolution", signatures.Convolution),
    differentiable=2,
    outputs_like=_convolved_like,
    keeps=True,
    saves_output=False,
)
_convolve = dispatched(
    reference.convolve,
    {
        Route.CPU: lambda x, *rest: _on_cpu(working(x), *rest),
        Route.TORCH: _guarded("torch", blur.checked(by_fft.forward), by_fft.backward, by_fft),
        Route.TRITON: _on_gpu,
    },
    {
        Route.TORCH: lambda x, taps, lengths, reset: reset is None,
        Route.TRITON: _fits_triton,
    },
)


def convolve(
    x: Tensor, taps: Tensor, lengths: Tensor | None = None, reset: Tensor | None = None
) -> Tensor:
    """x (batch, time, channels) with taps (directions, channels, time), from rest.

    Every prefix is exact on its own scale, as far as the taps are. So give them in float64.
    """
    if x.numel() == 0:
        return x * taps.sum().to(x.dtype)
    expect(
        taps=(taps, (min(taps.shape[0], 2) or 1, x.shape[2], x.shape[1])),
        lengths=(lengths, x.shape[:1]),
        reset=(reset, x.shape[:2]),
    )
    return cast(_convolve(x, working(taps), lengths, reset), x.dtype)


def _convolve_rows(x: Tensor, taps: Tensor, lengths: Tensor | None, reset: Tensor | None) -> Tensor:
    return reference.convolve(x, taps.unflatten(0, (-1, x.shape[2])), lengths, reset)


_convolve_sharp = make_autograd_op(
    "cpu",
    _convolve_rows,
    convolution.sharp_forward,
    convolution.backward,
    differentiable=2,
    outputs_like=_like_x,
)


def _stable_convolution(
    x: Tensor, raw: Tensor, logits: Tensor, numerator: Tensor, direct: Tensor, ceiling: float,
    period: int, lengths: Tensor | None, reset: Tensor | None,
) -> Tensor:  # fmt: skip
    a = reference.stable_denominator(raw, logits, ceiling)
    taps = reference.folded_kernel(a, numerator, direct, period, x.shape[1], a.dtype)
    return _convolve_rows(x, taps, lengths, reset)


_stable_convolution_sharp = make_autograd_op(
    "cpu",
    _stable_convolution,
    stable_convolution.forward,
    stable_convolution.backward,
    differentiable=5,
    outputs_like=_like_x,
    keeps=True,
    saves_output=False,
)


def may_convolve_in_float32(x: Tensor, *others: Tensor | None) -> bool:
    """Whether to try the two ops below, whose taps cost less to make than those of `convolve`."""
    if x.dtype == torch.float64 or torch.compiler.is_compiling():
        return False
    return is_on_cpu(x, *others) and x.numel() > 0


def convolve_unless_blurred(
    x: Tensor, taps: Tensor, lengths: Tensor | None, reset: Tensor | None
) -> Tensor | None:
    """`convolve` with taps (directions * channels, time) in float32, or None if they won't do."""
    try:
        return cast(_convolve_sharp(working(x), taps, lengths, reset), x.dtype)
    except convolution.Blurred:
        return None


def stable_convolve_unless_blurred(
    x: Tensor, raw: Tensor, logits: Tensor, numerator: Tensor, direct: Tensor, ceiling: float,
    period: int, lengths: Tensor | None, reset: Tensor | None,
) -> Tensor | None:  # fmt: skip
    """The same with the folded kernel of stable weights, for at most `period` steps."""
    tensors = working(x), working(raw), working(logits), working(numerator), working(direct)
    try:
        return cast(_stable_convolution_sharp(*tensors, ceiling, period, lengths, reset), x.dtype)
    except convolution.Blurred:
        return None


_recur = dispatched(
    reference.recur,
    _kernels(
        reference.recur,
        recurrence,
        differentiable=4,
        outputs_like=lambda x, b, a, state, *_: (_like_x(x), _like_x(state)),
    )
    | {Route.TORCH: portable.recur},
    {Route.TRITON: lambda x, b, a, *_: a.shape[1] <= _MOST_RECURRED},
)


def recur(
    x: Tensor,
    b: Tensor,
    a: Tensor,
    state: Tensor,
    lengths: Tensor | None = None,
    reset: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Filter x (batch, time, channels) by B/A on from a state (batch, order, channels)."""
    if x.numel() == 0:
        return x * b.sum().to(x.dtype), state
    y, state = _recur(working(x), widen(b), widen(a), widen(state), lengths, reset)
    return cast(y, x.dtype), state


def impulse_response(
    b: Tensor, a: Tensor, length: int, by: Callable[..., tuple[Tensor, Tensor]] = recur
) -> Tensor:
    """(channels, length) of B/A, `by` any form of the recurrence."""
    channels, order = a.shape
    impulse = F.pad(b.new_ones(1, 1, channels), (0, 0, 0, length - 1))
    return by(impulse, b, a, b.new_zeros(1, order, channels), None, None)[0][0].T


def _convolve_with_response(
    x: Tensor, b: Tensor, a: Tensor, lengths: Tensor | None, reset: Tensor | None
) -> Tensor:
    taps = impulse_response(b, a, x.shape[1], by=portable.recur)
    return _convolve_rows(x, taps, lengths, reset)


_filter_from_rest = tuned(
    _convolve_with_response,
    from_rest.forward,
    from_rest.backward,
    differentiable=3,
    outputs_like=_like_x,
)


def filter_from_rest(
    x: Tensor, b: Tensor, a: Tensor, lengths: Tensor | None = None, reset: Tensor | None = None
) -> Tensor:
    """`convolve` with the responses of stable filters B/A, by their recurrence.

    b is (directions * channels, order + 1), and a (directions * channels, order).
    """
    if x.numel() == 0:
        return x * b.sum().to(x.dtype)
    return cast(_filter_from_rest(working(x), widen(b), widen(a), lengths, reset), x.dtype)


def _stable_filter(
    x: Tensor, raw: Tensor, logits: Tensor, numerator: Tensor, direct: Tensor, ceiling: float,
    period: int, lengths: Tensor | None, reset: Tensor | None,
) -> Tensor:  # fmt: skip
    a = reference.stable_denominator(raw, logits, ceiling)
    b = reference.folded_numerator(a, numerator, direct, period)
    return _convolve_with_response(x, b, a, lengths, reset)


_stable_filter_tuned = tuned(
    _stable_filter,
    whole.forward,
    whole.backward,
    differentiable=5,
    outputs_like=lambda x, raw, *_: (_like_x(x), *_coefficients_like(raw)),
    keeps=True,
    saves_output=False,
)


def stable_filter(
    x: Tensor, raw: Tensor, logits: Tensor, numerator: Tensor, direct: Tensor, ceiling: float,
    period: int, lengths: Tensor | None, reset: Tensor | None,
) -> Tensor:  # fmt: skip
    """`filter_from_rest` by the `stable_coefficients` of weights that `can_square`."""
    weights = working(raw), working(logits), working(numerator), working(direct)
    if x.numel() == 0:
        return filter_from_rest(x, *stable_coefficients(*weights, ceiling, period))
    y = _stable_filter_tuned(working(x), *weights, ceiling, period, lengths, reset)
    return cast(y, x.dtype)
