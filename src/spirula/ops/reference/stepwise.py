"""Ops that act on each time step alone."""

import torch.nn.functional as F
from torch import Tensor


def linear(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return F.linear(x, weight, bias)


def gated_sum(x: Tensor, both: Tensor, bias: Tensor) -> Tensor:
    """x (..., channels) plus the GLU of both (..., 2 * channels) and its bias."""
    return x + F.glu(both + bias)


def pooled_convolution(weight: Tensor, images: Tensor) -> Tensor:
    """A 3 x 3 convolution of images (count, channels, rows, columns), max-pooled, channels last."""
    return F.max_pool2d(F.conv2d(images, weight, padding=1), 2, ceil_mode=True).permute(0, 2, 3, 1)
