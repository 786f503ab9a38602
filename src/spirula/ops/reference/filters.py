"""Rational filters. A denominator `a` (count, order) leaves out its leading 1."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from spirula.ops.dispatch import has_values
from spirula.ops.precision import in_float64, widen
from spirula.ops.reference.masks import clear_padding, last_true

# The learned budget is ceiling * sigmoid(SLOPE * logit + SHIFT), kept away from zero.
BUDGET_SLOPE, BUDGET_SHIFT, BUDGET_FLOOR = 4.0, -1.6, -30.0
REFLECTIONS = 64  # later coefficients enter in one step, so that the cost is linear in the order
TAIL_FLOOR = 1e-8  # below this, tanh(x) / x is 1
POLE_ON_BIN = 1e-13  # |A| below this share of its RMS value is rounding error
LEVEL_BITS = 20  # float64 has this many bits to spare beyond the law


def shrink_into(raw: Tensor, budget: Tensor) -> Tensor:
    """Scale each row softly so that its absolute sum stays under its budget (count, 1)."""
    total = raw.abs().sum(-1, keepdim=True)
    larger = torch.maximum(total, budget).detach()  # keeps the fourth powers finite
    return raw * (budget / larger * ((budget / larger) ** 4 + (total / larger) ** 4) ** -0.25)


def stable_denominator(raw: Tensor, logits: Tensor, ceiling: float) -> Tensor:
    """Reflection coefficients within a budget, stepped up to a polynomial."""
    return denominator_by(_step_up, raw, logits, ceiling)


def _step_up(reflections: Tensor) -> Tensor:
    a = reflections[:, :0]
    for k in reflections.split(1, dim=1):
        a = torch.cat([a + k * a.flip(1), k], dim=1)
    return a


def denominator_by(
    step_up: Callable[[Tensor], Tensor], raw: Tensor, logits: Tensor, ceiling: float
) -> Tensor:
    share = (BUDGET_SLOPE * widen(logits) + BUDGET_SHIFT).clamp(min=BUDGET_FLOOR).sigmoid()
    angles = shrink_into(widen(raw), ceiling * share[:, None])
    a, tail = step_up(angles[:, :REFLECTIONS].tanh()), angles[:, REFLECTIONS:]
    if tail.shape[1] == 0:
        return a
    # One more step, whose reflection is a polynomial that stays below 1 on the unit circle.
    size, order = tail.abs().sum(1, keepdim=True).clamp(min=TAIL_FLOOR), raw.shape[1]
    mirrored = F.pad(a.flip(1), (0, 1), value=1.0)
    echo = _circular((tail * size.tanh() / size)[..., None], mirrored[:, None], order)
    return F.pad(a, (0, tail.shape[1])) + echo[..., 0]


def is_stable(a: Tensor) -> Tensor:
    """(count,): whether every pole is inside the unit circle, by the Schur-Cohn test."""
    a = widen(a.detach())
    stable = torch.ones_like(a[:, 0], dtype=torch.bool)
    for _ in range(a.shape[1]):
        a, k = a[:, :-1], a[:, -1:]
        stable = stable & (k[:, 0].abs() < 1)
        a = (a - k * a.flip(1)) / (1 - k * k)
    return stable


def folded_kernel(
    a: Tensor, b: Tensor, h0: Tensor, period: int, length: int, dtype: torch.dtype
) -> Tensor:
    """(channels, length): B/A + h0 at `period` roots of unity, inverted. NaN if a pole hits one."""
    a = F.pad(widen(a), (1, 0), value=1.0)
    denominator = torch.fft.rfft(a, period)
    margin = denominator.detach().abs().amin(1) / torch.linalg.vector_norm(a.detach(), dim=1)
    numerator = torch.fft.rfft(F.pad(widen(b), (1, 0)), period).unflatten(0, (a.shape[0], -1))
    taps: Tensor = torch.fft.irfft(numerator / denominator[:, None], period)[..., :length]
    taps = taps.masked_fill((margin < POLE_ON_BIN)[:, None, None], torch.nan).flatten(0, 1)
    return (taps + F.pad(widen(h0)[:, None], (0, length - 1))).to(dtype)


def times_denominator(taps: Tensor, a: Tensor) -> Tensor:
    """(channels, order + 1): the first terms of A times taps (channels, order + 1)."""
    terms = taps.shape[1]
    return _circular(taps.T, F.pad(a, (1, 0), value=1.0), 2 * terms)[:terms].T


def folded_numerator(a: Tensor, numerator: Tensor, direct: Tensor, period: int) -> Tensor:
    """b (channels, order + 1), such that the response of B/A starts with the folded kernel."""
    taps = folded_kernel(a, numerator, direct, period, a.shape[1] + 1, a.dtype)
    return times_denominator(taps, a)


def stable_coefficients(
    raw: Tensor, logits: Tensor, numerator: Tensor, direct: Tensor, ceiling: float, period: int
) -> tuple[Tensor, Tensor]:
    a = stable_denominator(raw, logits, ceiling)
    return folded_numerator(a, numerator, direct, period), a


def quarantine(
    x: Tensor, lengths: Tensor | None, reset: Tensor | None, both_ways: bool
) -> tuple[Tensor, Tensor]:
    """x without its padding and non-finite values, and the outputs that those values reach.

    An FFT would spread one NaN over everything, the past included.
    """
    x = clear_padding(x, lengths)
    bad = ~x.isfinite()

    def reached(bad: Tensor, reset: Tensor | None) -> Tensor:
        return last_true(bad) >= (0 if reset is None else last_true(reset).clamp(min=0)[..., None])

    spoiled = reached(bad, reset)
    if both_ways:
        spoiled = spoiled | reached(bad.flip(1), _reversed_resets(reset)).flip(1)
    return x.masked_fill(bad, 0), clear_padding(spoiled, lengths)


def loudness_levels(x: Tensor, reset: Tensor | None, both_ways: bool) -> list[tuple[Any, Any]]:
    """Masks of the inputs that each pass of a convolution reads, and of the outputs that it makes.

    An output is made by a pass that reads its whole past, and nothing far louder than that.
    """
    size, is_known = x.detach().abs(), has_values(x)
    if both_ways or (
        is_known and reset is None and (size.amax(1) <= size[:, 0] * 2.0**LEVEL_BITS).all()
    ):
        return [(True, True)]
    exponents = size.log2().clamp(min=-2048)
    segments = 0 if reset is None else reset.cumsum(1)[..., None] * 4096
    so_far = (exponents + segments).cummax(1).values - segments
    depth = ((exponents.amax(1, keepdim=True) - so_far) / LEVEL_BITS).floor().clamp(min=0)
    if not is_known:  # the number of passes must then be fixed
        return [(True, depth == 0), (depth > 0, depth > 0)]
    return [(depth >= level, depth == level) for level in depth.unique()]


def by_loudness(
    x: Tensor, lengths: Tensor | None, reset: Tensor | None, both_ways: bool,
    apply: Callable[[Tensor], Tensor],
) -> Tensor:  # fmt: skip
    """`apply` a convolution so that no loud or non-finite input reaches an output before it."""
    x, spoiled = quarantine(x, lengths, reset, both_ways)
    levels = loudness_levels(x, reset, both_ways)
    first, *others = (apply(x * read) * written for read, written in levels)
    return clear_padding(sum(others, first), lengths).masked_fill(spoiled, torch.nan)


def convolve(x: Tensor, taps: Tensor, lengths: Tensor | None, reset: Tensor | None) -> Tensor:
    """x (batch, time, channels) with taps (1 or 2, channels, time). Backward tap j reads t+1+j."""
    signal, taps = in_float64(x), in_float64(taps)
    lengths, reset = (None if mask is None else mask.to(signal.device) for mask in (lengths, reset))

    def apply(x: Tensor) -> Tensor:
        y = _causal(x, taps[0], reset)
        if taps.shape[0] == 1:
            return y
        ahead = F.pad(taps[1, :, :-1], (1, 0))
        return y + _causal(x.flip(1), ahead, _reversed_resets(reset)).flip(1)

    return by_loudness(signal, lengths, reset, taps.shape[0] == 2, apply).to(x.dtype).to(x.device)


def _reversed_resets(reset: Tensor | None) -> Tensor | None:
    return None if reset is None else reset.flip(1).roll(1, 1)


def _circular(x: Tensor, taps: Tensor, size: int) -> Tensor:
    spectrum = torch.fft.rfft(x.mT, size) * torch.fft.rfft(taps, size)
    result: Tensor = torch.fft.irfft(spectrum, size).mT
    return result


def _causal(x: Tensor, taps: Tensor, reset: Tensor | None) -> Tensor:
    time = x.shape[1]
    if reset is None:
        return _circular(x, taps, 2 * time)[:, :time]
    # Each pair of steps meets once, in the two halves of an aligned block. It counts if no reset
    # parts them, that is, if both are in the segment that ends the first half.
    size = 1 << (time - 1).bit_length()
    x, segment = F.pad(x, (0, 0, 0, size - time)), F.pad(reset.cumsum(1), (0, size - time))
    y = x * taps[:, 0]
    for half in (1 << power for power in range(size.bit_length() - 1)):
        blocks, ids = x.unflatten(1, (-1, 2 * half)), segment.unflatten(1, (-1, 2 * half))
        joined = (ids == ids[..., half - 1 : half])[..., None]
        echo = _circular((blocks * joined)[:, :, :half], taps[:, : 2 * half], 2 * half) * joined
        y = y + F.pad(echo[:, :, half:], (0, 0, half, 0)).flatten(1, 2)
    return y[:, :time]


def recur(
    x: Tensor, b: Tensor, a: Tensor, state: Tensor, lengths: Tensor | None, reset: Tensor | None
) -> tuple[Tensor, Tensor]:
    """w = x / A and y = B w. b is (channels, order + 1); the state is the last `order` of w."""
    b, a, outputs = b.flip(1).T, a.flip(1).T, []
    for t, x_t in enumerate(clear_padding(x, lengths).unbind(1)):
        past = state if reset is None else state.masked_fill(reset[:, t, None, None], 0)
        w = torch.cat([past, (x_t - (a * past).sum(1))[:, None]], dim=1)
        outputs.append((b * w).sum(1))
        is_live = None if lengths is None else (t < lengths)[:, None, None]
        state = w[:, 1:] if is_live is None else torch.where(is_live, w[:, 1:], state)
    return clear_padding(torch.stack(outputs, dim=1).to(x.dtype), lengths), state
