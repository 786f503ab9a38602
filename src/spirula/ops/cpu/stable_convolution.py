"""From the raw weights of stable filters to their outputs, by FFT, in one call each way.

On a small input, each further op that autograd records would cost more than the filtering.
"""

from torch import Tensor

from spirula.ops.cpu import convolution, denominator, folded_kernel


def forward(
    x: Tensor, raw: Tensor, logits: Tensor, numerator: Tensor, direct: Tensor, ceiling: float,
    period: int, lengths: Tensor | None, reset: Tensor | None,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:  # fmt: skip
    a = denominator.forward(raw, logits, ceiling)
    sizes = period, x.shape[1], x.dtype
    samples = folded_kernel.room_for_samples(numerator, *sizes)
    taps = folded_kernel.fold(samples, a, numerator, direct, *sizes)
    return convolution.sharp_forward(x, taps, lengths, reset), a, taps, samples


def backward(
    dy: Tensor, a: Tensor, taps: Tensor, samples: Tensor, x: Tensor, raw: Tensor, logits: Tensor,
    numerator: Tensor, direct: Tensor, ceiling: float, period: int, lengths: Tensor | None,
    reset: Tensor | None,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:  # fmt: skip
    dx, dtaps = convolution.backward(dy, x, taps, lengths, reset)
    da, db, dh0 = folded_kernel.pull_back(samples, dtaps, a, numerator, direct, period)
    return dx, *denominator.backward(da, raw, logits, ceiling), db, dh0
