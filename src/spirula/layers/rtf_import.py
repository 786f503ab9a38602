"""Weights for an unconstrained RTF, as (denominator, numerator, direct), from other forms."""

from collections.abc import Mapping

import torch
import torch.nn.functional as F
from numpy.typing import ArrayLike
from torch import Tensor

from spirula import ops
from spirula.errors import SpirulaError, check_count

Weights = tuple[Tensor, Tensor, Tensor]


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
    poles, taps = bottom[:, 1:], ops.impulse_response(top, bottom[:, 1:], period)
    # Around the circle, A times the kernel is the numerator plus what wraps in from the last taps.
    last = F.pad(taps[:, -order:], (0, order + 1))
    wrapped = ops.convolve(last.T[None], F.pad(bottom, (0, order))[None])[0, order:].T
    whole = top + wrapped
    h0 = whole[:, 0]
    numerator = whole[:, 1:] - h0[:, None] * poles

    kernel = ops.folded_kernel(poles, numerator, h0, period, period, taps.dtype)
    # A growing response drowns its first taps in rounding, so those are the ones to check.
    lost = ~((kernel - taps)[:, : order + 1].norm(dim=1) <= 1e-4 * taps[:, : order + 1].norm(dim=1))
    if lost.any():
        raise SpirulaError(
            f"Filters {lost.nonzero()[:, 0].tolist()} cannot be folded at {period} steps: they "
            "grow too fast, or have a pole too close to the unit circle at an FFT bin."
        )
    return poles, numerator, h0


def _polynomials(name: str, values: ArrayLike) -> Tensor:
    if torch.as_tensor(values).is_complex():
        raise SpirulaError(f"{name} must be real.")
    result: Tensor = torch.atleast_2d(torch.as_tensor(values, dtype=torch.float64).detach())
    if result.dim() > 2 or not result.numel() or not result.isfinite().all():
        raise SpirulaError(f"{name} must be finite, of shape (terms,) or (channels, terms).")
    return result
