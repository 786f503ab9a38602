"""The norms of residual blocks. `reference/norms.py` defines them."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from spirula.ops.dispatch import has_values, is_on_cpu
from spirula.ops.portable import norms as portable
from spirula.ops.precision import cast, working
from spirula.ops.reference import norms as reference


def process_count() -> int:
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1


class _SumOverProcesses(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        dist.all_reduce(total := x.clone(memory_format=torch.contiguous_format))
        return total

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Any:
        return _SumOverProcesses.apply(*gradients)  # type: ignore[no-untyped-call]


def layer_norm(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """x (..., channels), with each step normalised over its channels."""
    signal, op = working(x), reference.layer_norm
    return cast(op(signal, cast(weight, signal.dtype), cast(bias, signal.dtype)), x.dtype)


def batch_norm(
    x: Tensor, weight: Tensor, bias: Tensor, lengths: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor]:
    """x normalised, and its mean and variance, over the real steps of every process's batch."""
    signal = working(x)
    given = signal, cast(weight, signal.dtype), cast(bias, signal.dtype), lengths
    if process_count() > 1:
        y, moments = reference.pooled_batch_norm(*given, _SumOverProcesses.apply)
    elif is_on_cpu(*given) and has_values(x):  # elsewhere, finding the real steps would stall
        y, moments = portable.batch_norm(*given)
    else:
        y, moments = reference.batch_norm(*given)
    mean, variance = moments.detach()
    return cast(y, x.dtype), mean, variance


def frozen_batch_norm(
    weight: Tensor, bias: Tensor, mean: Tensor, variance: Tensor
) -> tuple[Tensor, Tensor]:
    """The scale and shift that a batch norm is, once its statistics are fixed."""
    scale = working(weight) * (working(variance) + reference.EPSILON).rsqrt()
    return scale, bias - mean * scale
