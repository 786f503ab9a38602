"""From the raw weights of stable filters to their outputs, by the recurrence, in one call each way.

On a small input, each further op that autograd records would cost more than the filtering.
"""

from torch import Tensor

from spirula.ops.cpu import coefficients, from_rest


def forward(
    x: Tensor, raw: Tensor, logits: Tensor, numerator: Tensor, direct: Tensor, ceiling: float,
    period: int, lengths: Tensor | None, reset: Tensor | None,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    b, a = coefficients.forward(raw, logits, numerator, direct, ceiling, period)
    return from_rest.forward(x, b, a, lengths, reset), b, a


def backward(
    dy: Tensor, b: Tensor, a: Tensor, x: Tensor, raw: Tensor, logits: Tensor, numerator: Tensor,
    direct: Tensor, ceiling: float, period: int, lengths: Tensor | None, reset: Tensor | None,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:  # fmt: skip
    dx, db, da = from_rest.backward(dy, x, b, a, lengths, reset)
    return dx, *coefficients.pull_back(db, da, a, raw, logits, numerator, direct, ceiling, period)
