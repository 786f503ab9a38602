"""Ops that act on each time step alone."""

import torch.nn.functional as F
from torch import Tensor


def linear(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return F.linear(x, weight, bias)


def mix(
    x: Tensor, hidden: Tensor, weight: Tensor, bias: Tensor, inner: Tensor | None,
    outer: Tensor | None, gelu: bool,
) -> Tensor:  # fmt: skip
    """x + outer * Linear(inner * GELU(hidden)). A Linear twice as wide as x ends in a GLU."""
    hidden = F.gelu(hidden) if gelu else hidden
    y = F.linear(hidden if inner is None else hidden * inner, weight, bias)
    y = y if y.shape[2] == x.shape[2] else F.glu(y)
    return x + (y if outer is None else y * outer)


def pooled_convolution(weight: Tensor, images: Tensor) -> Tensor:
    """A 3 x 3 convolution of images (count, channels, rows, columns), max-pooled, channels last."""
    return F.max_pool2d(F.conv2d(images, weight, padding=1), 2, ceil_mode=True).permute(0, 2, 3, 1)
