"""The ops of rational filters. `reference/` defines them; this file fits them to any input."""

from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from spirula.ops.cpu import coefficients, convolution, denominator, poles, recurrence
from spirula.ops.cpu import folded_kernel as folding
from spirula.ops.cpu import folded_numerator as squaring
from spirula.ops.cpu.runtime import expect
from spirula.ops.dispatch import Route, choose, make_autograd_op, on_triton, tuned
from spirula.ops.portable import convolution as by_fft
from spirula.ops.portable import filters as portable
from spirula.ops.precision import cast, widen, working, working_dtype
from spirula.ops.reference import filters as reference

MONTEL_BOUND = 1 - 1e-4  # far enough from 1 to survive rounding to float32

_MOST_STEPPED_UP, _MOST_RECURRED = 4096, 1024  # the orders that a Triton program's registers hold


def _routes(
    plain: Callable[..., Any], cpu: ModuleType, **traits: Any
) -> dict[Route, Callable[..., Any]]:
    """An op's reference, and its kernels in the files of one name under `cpu/` and `gpu/`."""
    return {
        Route.REFERENCE: plain,
        Route.NUMBA: make_autograd_op("cpu", plain, cpu.forward, cpu.backward, **traits),
        Route.TRITON: make_autograd_op(
            "triton", plain, **on_triton(cpu.__name__.split(".")[-1], cpu), **traits
        ),
    }


def _convolve_any_type(
    x: Tensor, taps: Tensor, lengths: Tensor | None, reset: Tensor | None
) -> Tensor:
    return cast(reference.convolve(working(x), taps, lengths, reset), x.dtype)


_LIKE_X: dict[str, Any] = {"differentiable": 2, "outputs_like": lambda x, *_: x.new_empty(x.shape)}
_CONVOLVE = _routes(_convolve_any_type, convolution, **_LIKE_X) | {
    Route.TORCH: make_autograd_op(
        "torch", _convolve_any_type, by_fft.forward, by_fft.backward, **_LIKE_X
    )
}
_STABLE_DENOMINATOR = _routes(
    reference.stable_denominator,
    denominator,
    differentiable=2,
    outputs_like=lambda raw, *_: raw.new_empty(raw.shape, dtype=torch.float64),
) | {Route.TORCH: portable.stable_denominator}
_RECUR = _routes(
    reference.recur,
    recurrence,
    differentiable=4,
    outputs_like=lambda x, b, a, state, *_: (x.new_empty(x.shape), state.new_empty(state.shape)),
) | {Route.TORCH: portable.recur}
_folded_kernel = tuned(
    reference.folded_kernel,
    folding.forward,
    folding.backward,
    differentiable=3,
    outputs_like=lambda a, b, *rest: b.new_empty((b.shape[0], rest[2]), dtype=rest[3]),
)
_folded_numerator = make_autograd_op(
    "cpu",
    reference.folded_numerator,
    squaring.forward,
    squaring.backward,
    differentiable=3,
    outputs_like=lambda a, *_: a.new_empty((a.shape[0], a.shape[1] + 1)),
)
_stable_coefficients = make_autograd_op(
    "cpu",
    reference.stable_coefficients,
    coefficients.forward,
    coefficients.backward,
    differentiable=4,
    outputs_like=lambda raw, *_: tuple(
        raw.new_empty((raw.shape[0], raw.shape[1] + more), dtype=torch.float64) for more in (1, 0)
    ),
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
    if _can_square(weights):
        return _stable_coefficients(*weights, ceiling, period)
    a = stable_denominator(raw, logits, ceiling)
    return folded_numerator(a, numerator, direct, period), a


def folded_numerator(
    a: Tensor, numerator: Tensor, direct: Tensor, period: int, all_stable: bool = True
) -> Tensor:
    """b (channels, order + 1), such that the response of B/A starts with the folded kernel."""
    weights = widen(a), working(numerator), working(direct)
    if all_stable and _can_square(weights):
        return _folded_numerator(*weights, period)
    return times_denominator(folded_kernel(*weights, period, a.shape[1] + 1, weights[0].dtype), a)


def _can_square(weights: tuple[Tensor, ...]) -> bool:
    return weights[0].shape[1] <= squaring.HIGHEST_ORDER and choose("", weights) is Route.NUMBA


def safe_in_float32(b: Tensor, a: Tensor) -> Tensor:
    """(channels,): which filters obey the law in float32, in direct form I or transposed form II.

    Both forms round before the poles. So an error is at most the rounding times |A| |1/A|, in
    absolute sums, of a broadband output. An input's offset must not cancel in B either, as its
    rounding would stay. b is (channels, order + 1), and a may have its leading 1 or not.
    """
    b, a = b.detach(), a.detach()[:, a.shape[1] + 1 - b.shape[1] :]
    return poles.safe_in_float32(b.cpu(), a.cpu()).to(a.device)


def stable_denominator(raw: Tensor, logits: Tensor, ceiling: float) -> Tensor:
    """(count, order) with all poles inside the circle, from any raw values and budget logits."""
    given = working(raw), working(logits), ceiling
    route = choose("stable_denominator", given, raw.shape[1] <= _MOST_STEPPED_UP)
    a: Tensor = _STABLE_DENOMINATOR[route](*given)
    return a


def montel_denominator(raw: Tensor) -> Tensor:
    """(count, order) with an absolute sum under 1, which is enough for stability."""
    raw = widen(raw)
    return reference.shrink_into(raw, raw.new_full((1, 1), MONTEL_BOUND))


def is_stable(a: Tensor) -> Tensor:
    """(count,): whether each denominator's poles are all inside the unit circle."""
    eager = choose("is_stable", [a]) is Route.NUMBA and not torch.compiler.is_compiling()
    if eager:
        return poles.is_stable(a.detach())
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
    taps = cast(taps, working_dtype(x.dtype))
    route = choose(
        "convolve", (x, taps, lengths, reset), reset is None and x.dtype != torch.float64
    )
    if route is Route.TORCH and reset is not None:
        route = Route.REFERENCE
    if route is not Route.NUMBA:
        expect(
            taps=(taps, (min(len(taps), 2), x.shape[2], x.shape[1])), lengths=(lengths, x.shape[:1])
        )
    return cast(
        _CONVOLVE[route](working(x) if route is Route.NUMBA else x, taps, lengths, reset), x.dtype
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
    b, a, state = map(widen, (b, a, state))
    given = working(x), b, a, state, lengths, reset
    y, state = _RECUR[choose("recur", given, a.shape[1] <= _MOST_RECURRED)](*given)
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
