"""From the raw weights of stable filters to their (b, a), in one call each way."""

import torch
from torch import Tensor

from spirula.ops.cpu import denominator, folded_numerator


def forward(
    raw: Tensor, logits: Tensor, numerator: Tensor, direct: Tensor, ceiling: float, period: int
) -> tuple[Tensor, Tensor]:
    a = denominator.forward(raw, logits, ceiling)
    return folded_numerator.forward(a, numerator, direct, period), a


def backward(
    db: Tensor, da: Tensor, raw: Tensor, logits: Tensor, numerator: Tensor, direct: Tensor,
    ceiling: float, period: int,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:  # fmt: skip
    a = denominator.forward(raw, logits, ceiling)
    da = da.clone(memory_format=torch.contiguous_format)
    return pull_back(db, da, a, raw, logits, numerator, direct, ceiling, period)


def pull_back(
    db: Tensor, da: Tensor, a: Tensor, raw: Tensor, logits: Tensor, numerator: Tensor,
    direct: Tensor, ceiling: float, period: int,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:  # fmt: skip
    """`backward` for a caller that has kept a. It overwrites `da`, which must be contiguous."""
    others = folded_numerator.add_gradients(db, da, a, numerator, direct, period)
    return *denominator.backward(da, raw, logits, ceiling), *others
