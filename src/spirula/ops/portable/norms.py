"""Batch norm on torch's own kernel, which is given the real steps alone."""

import torch
from torch import Tensor

from spirula.ops.reference import norms as reference


def batch_norm(
    x: Tensor, weight: Tensor, bias: Tensor, lengths: Tensor | None
) -> tuple[Tensor, Tensor]:
    steps = real = x.flatten(0, 1)
    if lengths is not None:
        places = (torch.arange(x.shape[1], device=x.device) < lengths[:, None]).flatten().nonzero()
        real = steps.index_select(0, places[:, 0])
    if real.numel() == 0:
        return reference.batch_norm(x, weight, bias, lengths)
    y, mean, scale = torch.native_batch_norm(
        real, weight, bias, None, None, True, 0.0, reference.EPSILON
    )
    if lengths is not None:
        y = torch.zeros_like(steps).index_copy_(0, places[:, 0], y)
    variance = (scale.detach() ** -2 - reference.EPSILON).clamp(min=0)
    return y.view(x.shape), torch.stack([mean.detach(), variance])
