"""Weights for an unconstrained RTF, as (denominator, numerator, direct), from other forms."""

from collections.abc import Mapping

import torch
import torch.nn.functional as F
from numpy.typing import ArrayLike
from torch import Tensor

from spirula import ops
from spirula.errors import SpirulaError, check_count

Weights = tuple[Tensor, Tensor, Tensor]

_ROUNDS = 4  # of refinement: a sharp filter's response has the rounding of its own recurrence
_HORIZON = 8192  # the taps over which an imported filter is checked


def split_reference(state_dict: Mapping[str, Tensor], bidirectional: bool) -> Weights:
    """The authors' layer stacks its denominators on its numerators, in one tensor."""
    if not {"ab", "h_0"} <= state_dict.keys():
        raise SpirulaError(f"Expected the keys 'ab' and 'h_0', but found {sorted(state_dict)}.")
    stacked, h0 = state_dict["ab"].detach(), state_dict["h_0"].detach()
    count = len(stacked) - h0.numel()
    if (
        (stacked.dim(), h0.dim()) != (2, 1)
        or count < 1
        or count % (1 + bidirectional)
        or len(h0) % count
    ):
        raise SpirulaError(
            f"'ab' of shape {tuple(stacked.shape)} and 'h_0' of shape {tuple(h0.shape)} are not "
            f"the weights of a layer with bidirectional={bidirectional}."
        )
    return stacked[:count], stacked[count:], h0


def fold_coefficients(b: ArrayLike, a: ArrayLike, trunc_len: int) -> Weights:
    """The weights whose folded kernel is the start of the true impulse response of b / a."""
    top, bottom = _polynomials("b", b), _polynomials("a", a)
    if len(top) != len(bottom) and 1 not in (len(top), len(bottom)):
        raise SpirulaError(f"b has {len(top)} filters, but a has {len(bottom)}.")
    if (bottom[:, 0] == 0).any():
        raise SpirulaError("The first coefficient of a must not be zero.")
    order = max(top.shape[1], bottom.shape[1], 2) - 1
    period = check_count("trunc_len", trunc_len, order + 1) + trunc_len % 2
    top, bottom = torch.broadcast_tensors(
        *(F.pad(part, (0, order + 1 - part.shape[1])) / bottom[:, :1] for part in (top, bottom))
    )
    poles, is_stable = bottom[:, 1:], ops.is_stable(bottom[:, 1:])
    whole, missing = torch.zeros_like(top), top
    for _ in range(_ROUNDS):
        whole = whole + _unfold(missing, bottom, period)
        h0 = whole[:, 0]
        numerator = whole[:, 1:] - h0[:, None] * poles
        missing = top - ops.folded_numerator(poles, numerator, h0, period, bool(is_stable.all()))
        if not (is_stable.all() and ops.can_square(poles)):
            break  # the fold is then no more exact than its inverse

    # A growing response drowns its first taps in rounding, so those are the ones to check.
    error, taps = (ops.impulse_response(b, poles, order + _HORIZON) for b in (missing, top))
    is_past = ~is_stable[:, None] & (torch.arange(taps.shape[1], device=taps.device) > order)
    error, taps = (response.masked_fill(is_past, 0).norm(dim=1) for response in (error, taps))
    if (lost := ~(error <= 1e-4 * taps)).any():
        raise SpirulaError(
            f"Filters {lost.nonzero()[:, 0].tolist()} cannot be folded at {period} steps: they "
            "grow too fast, or have a pole too close to the unit circle at an FFT bin."
        )
    return poles, numerator, h0


def _unfold(b: Tensor, a: Tensor, period: int) -> Tensor:
    """Around the circle, A times the kernel is b plus what wraps in from the last taps."""
    order = a.shape[1] - 1
    last = F.pad(ops.impulse_response(b, a[:, 1:], period)[:, -order:], (0, order + 1))
    return b + ops.convolve(last.T[None], F.pad(a, (0, order))[None])[0, order:].T


def _polynomials(name: str, values: ArrayLike) -> Tensor:
    if torch.as_tensor(values).is_complex():
        raise SpirulaError(f"{name} must be real.")
    result: Tensor = torch.atleast_2d(torch.as_tensor(values, dtype=torch.float64).detach())
    if result.dim() > 2 or not result.numel() or not result.isfinite().all():
        raise SpirulaError(f"{name} must be finite, of shape (terms,) or (channels, terms).")
    return result
