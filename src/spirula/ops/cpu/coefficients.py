"""From the raw weights of stable filters to their (b, a), in one call each way."""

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
    through_b, dnumerator, ddirect = folded_numerator.backward(db, a, numerator, direct, period)
    return *denominator.backward(through_b.add_(da), raw, logits, ceiling), dnumerator, ddirect
