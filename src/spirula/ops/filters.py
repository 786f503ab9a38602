"""The ops of rational filters. `reference.py` defines them; this file fits them to any input."""

import torch
import torch.nn.functional as F
from torch import Tensor

from spirula.ops.cpu import convolution, denominator, recurrence
from spirula.ops.cpu import folded_kernel as folding
from spirula.ops.dispatch import takes_kernels, tuned
from spirula.ops.precision import cast, widen, working
from spirula.ops.reference import filters as reference

MONTEL_BOUND = 1 - 1e-4  # far enough from 1 to survive rounding to float32

_stable_denominator = tuned(
    reference.stable_denominator,
    denominator.forward,
    denominator.backward,
    differentiable=2,
    outputs_like=lambda raw, *_: raw.new_empty(raw.shape, dtype=torch.float64),
)
_folded_kernel = tuned(
    reference.folded_kernel,
    folding.forward,
    folding.backward,
    differentiable=3,
    outputs_like=lambda a, b, *rest: b.new_empty((b.shape[0], rest[2]), dtype=rest[3]),
)
_convolve = tuned(
    reference.convolve,
    convolution.forward,
    convolution.backward,
    differentiable=2,
    outputs_like=lambda x, *_: x.new_empty(x.shape),
)
_recur = tuned(
    reference.recur,
    recurrence.forward,
    recurrence.backward,
    differentiable=4,
    outputs_like=lambda x, b, a, state, *_: (x.new_empty(x.shape), state.new_empty(state.shape)),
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
    eager = takes_kernels([a]) and not torch.compiler.is_compiling()
    if eager:
        return torch.from_numpy(denominator.schur_cohn(working(a).numpy(force=True)))
    return reference.is_stable(a)


def folded_kernel(
    a: Tensor, b: Tensor, h0: Tensor, period: int, length: int, dtype: torch.dtype
) -> Tensor:
    """(channels, length): the impulse response of B/A + h0, wrapped around an even period."""
    return _folded_kernel(working(a), working(b), working(h0), period, length, dtype)


def convolve(
    x: Tensor, taps: Tensor, lengths: Tensor | None = None, reset: Tensor | None = None
) -> Tensor:
    """x (batch, time, channels) with taps (directions, channels, time), from rest."""
    if x.numel() == 0:
        return x * taps.sum().to(x.dtype)
    signal = working(x)
    return cast(_convolve(signal, cast(taps, signal.dtype), lengths, reset), x.dtype)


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
    b, a, state = map(widen, (b, a, state))
    y, state = _recur(working(x), b, a, state, lengths, reset)
    return cast(y, x.dtype), state


def impulse_response(b: Tensor, a: Tensor, length: int) -> Tensor:
    """(channels, length) of B/A."""
    channels, order = a.shape
    impulse = F.pad(b.new_ones(1, 1, channels), (0, 0, 0, length - 1))
    return recur(impulse, b, a, b.new_zeros(1, order, channels))[0][0].T


def times_denominator(taps: Tensor, a: Tensor) -> Tensor:
    """(channels, order + 1): the first terms of A times taps (channels, order + 1)."""
    monic = F.pad(widen(a), (1, 0), value=1.0)
    return convolve(taps.T[None], monic[None])[0].T
