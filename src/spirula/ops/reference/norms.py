"""Norms over the channels of a step, and over the steps of a batch."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from spirula.ops.reference.masks import clear_padding

EPSILON = 1e-5


def layer_norm(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return F.layer_norm(x, weight.shape, weight, bias, EPSILON)


def batch_norm(
    x: Tensor, weight: Tensor, bias: Tensor, lengths: Tensor | None
) -> tuple[Tensor, Tensor]:
    """x (batch, time, channels) normalised by its real steps, and their moments.

    Those are the mean and the variance, as (2, channels). They have no gradient.
    """
    return pooled_batch_norm(x, weight, bias, lengths, lambda sums: sums)


def pooled_batch_norm(
    x: Tensor,
    weight: Tensor,
    bias: Tensor,
    lengths: Tensor | None,
    pool: Callable[[Tensor], Tensor],
) -> tuple[Tensor, Tensor]:
    """`pool` adds up a tensor over the processes that share the batch."""
    count = pool(clear_padding(torch.ones_like(x[..., :1]), lengths).sum()).clamp(min=1)
    mean = pool(clear_padding(x, lengths).sum((0, 1))) / count
    centred = clear_padding(x - mean, lengths)
    variance = pool(centred.square().sum((0, 1))) / count
    y = torch.addcmul(bias, centred, weight * (variance + EPSILON).rsqrt())
    return clear_padding(y, lengths), torch.stack([mean, variance]).detach()
