"""Keeps a convolution by FFT within the law on any input.

An FFT's rounding is relative to the whole sequence. So a late loud passage blurs the outputs before
it, and an offset blurs what a high-pass leaves of it. Each result is checked against that rounding,
window by window, and a blurred one is made again in float64, one level of loudness at a time.
"""

import itertools
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from spirula.ops.precision import cast, in_float64, working_dtype
from spirula.ops.reference import filters as reference
from spirula.ops.reference.masks import clear_padding

HEAD = 16  # the first window, and the shortest
GROWTH, PARTS = 4, 4  # windows grow by this factor, up to this part of the sequence
ALONE = 16  # one channel is often quiet by chance, so its error may be this many times the law's


def floors(dtype: torch.dtype) -> tuple[float, float]:
    """The least power of a window, as a share of the power that the rounding is relative to.

    The first is for channels together, which is the law's measure. The second is for one alone.
    """
    rounding, law = (2.2e-16, 1e-9) if dtype == torch.float64 else (1.2e-7, 1e-4)
    return GROWTH * (rounding / law) ** 2, (rounding / (ALONE * law)) ** 2


def is_blurred(x: Tensor, taps: Tensor, y: Tensor, lengths: Tensor | None) -> bool:
    """Whether y may be further from the convolution than the law allows, or is not finite."""
    if x.is_meta or (x.is_cuda and torch.cuda.is_current_stream_capturing()):
        return False  # no value can be read
    time, edges = x.shape[1], [0]
    while edges[-1] < time:
        edges.append(min(max(1, GROWTH * edges[-1]), edges[-1] + max(HEAD, time // PARTS)))
        edges[-1] = time if edges[-1] > HEAD and time - edges[-1] < HEAD else min(edges[-1], time)

    def energy(values: Tensor, dim: int | tuple[int, int]) -> Tensor:
        return torch.square(torch.linalg.vector_norm(values, dim=dim, dtype=taps.dtype))

    spans = list(itertools.pairwise(edges))
    windows = torch.stack([energy(y[:, start:stop], 1) for start, stop in spans], dim=1)
    real = x.new_full((len(x),), time, dtype=torch.int64) if lengths is None else lengths
    steps = torch.stack([real.clamp(start, stop) - start for start, stop in spans], dim=1)[
        ..., None
    ]
    scale = energy(clear_padding(x, lengths), 1) * energy(taps, (0, 2)) + windows.sum(1)
    rounding = (scale / real.clamp(min=1)[:, None])[:, None] * steps
    (together, alone), is_long = floors(x.dtype), steps >= HEAD
    tests = (
        rounding.sum((0, 2)) * together <= windows.sum((0, 2)),
        (rounding * is_long).sum(2) * together <= windows.sum(2),
        rounding * is_long * alone <= windows,
        scale.isfinite(),
    )
    return not torch.stack([test.all() for test in tests]).all()


def checked(forward: Callable[..., Tensor]) -> Callable[..., tuple[Tensor, bool]]:
    """A convolution that also tells whether it is blurred, as the CPU's does by itself."""

    def call(x: Tensor, taps: Tensor, lengths: Tensor | None, reset: Tensor | None) -> Any:
        y = forward(x, taps, lengths, reset)
        return y, is_blurred(x, taps, y, lengths)

    return call


def guarded(
    fast_forward: Callable[..., tuple[Tensor, bool]],
    fast_backward: Callable[..., tuple[Tensor, Tensor]],
    wide: ModuleType,
) -> dict[str, Any]:
    """The `forward` and `backward` of a convolution that is never blurred.

    They try the fast pair, and fall back on that of the module `wide`, which takes float64.
    """

    def forward(
        x: Tensor, taps: Tensor, lengths: Tensor | None, reset: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        y, blurred = fast_forward(x, cast(taps, working_dtype(x.dtype)), lengths, reset)
        if blurred:
            signal, taps, lengths, reset = _widened(x, taps, lengths, reset)
            exact = reference.by_loudness(
                signal, lengths, reset, len(taps) == 2,
                lambda part: wide.forward(part, taps, lengths, reset),
            )  # fmt: skip
            y.copy_(exact.to(y.dtype))
        return y, torch.tensor(blurred, device="cpu")

    def backward(
        dy: Tensor, blurred: Tensor, x: Tensor, taps: Tensor, lengths: Tensor | None,
        reset: Tensor | None,
    ) -> tuple[Tensor, Tensor]:  # fmt: skip
        if not blurred:
            dx, dtaps = fast_backward(dy, x, cast(taps, working_dtype(x.dtype)), lengths, reset)
            return dx, cast(dtaps, taps.dtype)
        signal, filters, lengths, reset = _widened(x, taps, lengths, reset)
        signal, spoiled = reference.quarantine(signal, lengths, reset, len(taps) == 2)
        dy, dx, dtaps = (
            in_float64(dy).masked_fill(spoiled, 0),
            *map(torch.zeros_like, (signal, filters)),
        )
        for read, written in reference.loudness_levels(signal, reset, len(taps) == 2):
            parts = wide.backward(dy * written, signal * read, filters, lengths, reset)
            dx, dtaps = dx + parts[0] * read, dtaps + parts[1]
        return dx.to(x.dtype).to(x.device).contiguous(), dtaps.to(taps.dtype).to(
            x.device
        ).contiguous()

    return {"forward": forward, "backward": backward}


def _widened(x: Tensor, taps: Tensor, *masks: Tensor | None) -> tuple[Any, ...]:
    x = in_float64(x)
    return x, in_float64(taps), *(None if mask is None else mask.to(x.device) for mask in masks)
