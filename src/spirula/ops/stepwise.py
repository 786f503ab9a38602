"""The ops that act on each time step alone."""

import torch
import torch.nn.functional as F
from torch import Tensor

from spirula.ops.cpu import gate, matmul
from spirula.ops.cpu import pooled_convolution as pooling
from spirula.ops.dispatch import tuned
from spirula.ops.precision import cast, working, working_dtype
from spirula.ops.reference import stepwise as reference

_gated_sum = tuned(
    reference.gated_sum,
    gate.forward,
    gate.backward,
    differentiable=3,
    outputs_like=lambda x, *_: x.new_empty(x.shape),
)
_linear = tuned(
    reference.linear,
    matmul.forward,
    matmul.backward,
    differentiable=3,
    outputs_like=lambda x, weight, _: x.new_empty((*x.shape[:-1], weight.shape[0])),
)
_pooled_convolution = tuned(
    reference.pooled_convolution,
    pooling.forward,
    pooling.backward,
    differentiable=1,
    outputs_like=lambda weight, images: weight.new_empty(pooling.output_shape(weight, images)),
)


def gated_sum(x: Tensor, both: Tensor, bias: Tensor) -> Tensor:
    """x (..., channels) + GLU(both + bias), where both is (..., 2 * channels)."""
    signal = working(x)
    return cast(_gated_sum(signal, cast(both, signal.dtype), cast(bias, signal.dtype)), x.dtype)


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`torch.nn.functional.linear` in the input's type. Half types are left to torch."""
    weight = cast(weight, x.dtype)
    bias = weight.new_zeros(weight.shape[0]) if bias is None else cast(bias, x.dtype)
    is_half = x.dtype != working_dtype(x.dtype) or (x.is_cpu and torch.is_autocast_enabled("cpu"))
    return (F.linear if is_half or x.numel() == 0 else _linear)(x, weight, bias)


def pooled_convolution(images: Tensor, weight: Tensor) -> Tensor:
    """max_pool2d(conv2d(images, weight, padding=1), 2, ceil_mode=True), for 3 x 3 weights."""
    is_even = images.numel() > 0 and images.shape[2] % 2 == images.shape[3] % 2 == 0
    is_tuned = (
        is_even
        and not images.requires_grad
        and weight.dtype == working_dtype(images.dtype) == images.dtype
    )
    y = (_pooled_convolution if is_tuned else reference.pooled_convolution)(weight, images)
    if y.is_cpu and torch.is_autocast_enabled("cpu"):
        y = y.to(torch.get_autocast_dtype("cpu"))
    return y.permute(0, 3, 1, 2)
