"""A bank of fixed filters, pooled over whole sequences."""

import torch
from torch import Tensor

from spirula.ops.cpu import bank as kernels
from spirula.ops.cpu.runtime import expect
from spirula.ops.dispatch import has_values, is_on_cpu
from spirula.ops.filters import recur
from spirula.ops.precision import working
from spirula.ops.reference import bank as reference
from spirula.ops.reference.bank import KERNELS, TAPS, BankWeights


def pooled_bank(
    x: Tensor, weights: BankWeights, lengths: Tensor | None, intervals: int, backward: int
) -> Tensor:
    """Pool the statistics of a filter bank's responses over time.

    Args:
        x: The input of each channel, of shape (batch, time, channels).
        weights: The bank.
        lengths: The real steps of each row, of shape (batch,), or None if all are real.
        intervals: The number of equal parts of a sequence that are also pooled on their own.
        backward: The number of channels, at the end, that read the sequence in reverse.

    Returns:
        Features of shape (batch, 1 + intervals, statistics, channels).
    """
    x = working(x if x.shape[1] else x.new_zeros(len(x), 1, x.shape[2]))
    (batch, time, channels), weights = x.shape, BankWeights(*(w.to(x.dtype) for w in weights))
    lengths = torch.full((batch,), time, device=x.device) if lengths is None else lengths
    needs_gradient = torch.is_grad_enabled() and any(v.requires_grad for v in (x, *weights))
    is_plain = has_values(x) and is_on_cpu(x, *weights) and not needs_gradient
    if is_plain and batch and lengths.all() and not (channels | backward) % kernels.PANEL:
        expect(
            sections=(weights.sections, (3, 5, channels)),
            curve=(weights.curve, (4, channels)),
            kernels=(weights.kernels, (KERNELS, TAPS, channels)),
            ramps=(weights.ramps, (KERNELS, 2, channels)),
            lengths=(lengths, (batch,)),
        )
        return kernels.pooled_bank(x, weights, lengths.long().clamp(1, time), intervals, backward)

    def apply(section: int, x: Tensor) -> Tensor:
        b, a = weights.sections[section].T.split(3, dim=1)
        return recur(x, b, a, x.new_zeros(batch, 2, channels))[0]

    with torch.autocast(x.device.type, enabled=False):
        return reference.pooled_bank(x, weights, lengths, intervals, backward, apply)
