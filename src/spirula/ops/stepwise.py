"""The ops that act on each time step alone."""

import torch
import torch.nn.functional as F
from torch import Tensor

from spirula.ops.cpu import linear as products
from spirula.ops.cpu import mix as mixing
from spirula.ops.cpu import pooled_convolution as pooling
from spirula.ops.dispatch import tuned
from spirula.ops.precision import cast, working_dtype
from spirula.ops.reference import stepwise as reference

_mix = tuned(
    reference.mix,
    mixing.forward,
    mixing.backward,
    differentiable=4,
    outputs_like=lambda x, *_: x.new_empty(x.shape),
)
_linear = tuned(
    reference.linear,
    products.forward,
    products.backward,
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


def is_full(x: Tensor) -> bool:
    """Whether x has values, and products of it are taken in full precision."""
    is_autocast = torch.is_autocast_enabled("cpu" if x.is_cpu else "cuda")
    return x.numel() > 0 and x.dtype == working_dtype(x.dtype) and not is_autocast


def dropout_mask(like: Tensor, chance: float) -> Tensor:
    """Zeros by `chance`, in factors of mean 1. A draw is split in four, as draws are what costs."""
    count, dropped = like.numel(), min(round(chance * 2**16), 2**16 - 1)
    draws = torch.randint(-(2**63), 2**63 - 1, (-(-count // 4),), device=like.device)
    levels = draws.view(torch.int16)[:count].view(like.shape).to(working_dtype(like.dtype))
    return levels.ge_(dropped - 2**15).mul_(2**16 / (2**16 - dropped))


def mix(
    x: Tensor, hidden: Tensor, weight: Tensor, bias: Tensor, inner: Tensor | None = None,
    outer: Tensor | None = None, *, gelu: bool,
) -> Tensor:  # fmt: skip
    """The end of a residual block. `outer` may be (batch, 1, channels), shared over time."""
    op, dtype = (_mix, x.dtype) if is_full(x) else (reference.mix, hidden.dtype)
    inner, outer = (mask if mask is None else cast(mask, dtype) for mask in (inner, outer))
    y = op(x, cast(hidden, dtype), cast(weight, dtype), cast(bias, dtype), inner, outer, gelu)
    return cast(y, x.dtype)


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`torch.nn.functional.linear` in the input's type. Half types are left to torch."""
    weight = cast(weight, x.dtype)
    bias = weight.new_zeros(weight.shape[0]) if bias is None else cast(bias, x.dtype)
    return (_linear if is_full(x) else F.linear)(x, weight, bias)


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
