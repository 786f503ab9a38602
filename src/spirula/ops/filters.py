"""The ops that filter a signal. `reference/` defines them; this file fits them to any input."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from spirula.ops import blur
from spirula.ops.coefficients import coefficients_like, stable_coefficients
from spirula.ops.cpu import (
    convolution,
    from_rest,
    recurrence,
    stable_convolution,
)
from spirula.ops.cpu import stable_filter as whole
from spirula.ops.cpu.runtime import expect
from spirula.ops.dispatch import (
    LARGEST_TRITON_INDEX,
    Route,
    dispatched,
    is_on_cpu,
    kernel_routes,
    make_autograd_op,
    on_triton,
    tuned,
)
from spirula.ops.gpu import signatures
from spirula.ops.portable import convolution as by_fft
from spirula.ops.portable import filters as portable
from spirula.ops.precision import cast, widen, working
from spirula.ops.reference import filters as reference

_MOST_RECURRED = 1024  # the order that a Triton program's registers hold
_LONGEST_TRANSFORM = 2**16  # in Triton, whose repair of a blurred prefix is quadratic


def _like_x(x: Tensor, *_: Any) -> Tensor:
    return x.new_empty(x.shape)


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
    _, time, channels = x.shape
    is_small = time <= _LONGEST_TRANSFORM and 2 * time * channels <= LARGEST_TRITON_INDEX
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
    kernel_routes(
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
    outputs_like=lambda x, raw, *_: (_like_x(x), *coefficients_like(raw)),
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
