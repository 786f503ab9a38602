"""Torch's ops in terms of simpler ones, under torch's own argument names. These are traced."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from spirula.compiler.tracing.signals import NoRuleError, UnstreamableError

_SELU_ALPHA, _SELU_SCALE = 1.6732632423543772, 1.0507009873554805


def _clamp(input: Tensor, min: Any = None, max: Any = None) -> Tensor:
    for bound, keep in ((min, torch.maximum), (max, torch.minimum)):
        if bound is not None:
            input = keep(torch.as_tensor(bound, dtype=input.dtype, device=input.device), input)
    return input


def _elu(input: Tensor, alpha: float = 1.0, inplace: bool = False) -> Tensor:
    return torch.where(input > 0, input, alpha * input.expm1())


def _gelu(input: Tensor, approximate: str) -> Tensor:
    inner = math.sqrt(2 / math.pi) * (input + 0.044715 * input * input * input)
    return input * (2 * inner).sigmoid()


def _glu(input: Tensor, dim: int = -1) -> Tensor:
    if input.shape[dim] % 2:
        raise UnstreamableError(f"needs an even number of channels, not {input.shape[dim]}")
    value, opening = input.chunk(2, dim)
    return value * opening.sigmoid()


def _softplus(input: Tensor, beta: float = 1.0, threshold: float = 20.0) -> Tensor:
    scaled = input * beta
    return torch.where(scaled > threshold, input, F.softplus(scaled) / beta)


def _by_channel(weight: Tensor, like: Tensor) -> Tensor:
    """For torch's modules whose channels are on axis 1."""
    return weight.reshape(-1, *[1] * (like.dim() - 2))


def _softmax(
    input: Tensor, dim: int | None = None, _stacklevel: Any = 3, dtype: Any = None
) -> Tensor:
    shares = _from_largest(input, dim).exp()
    return (shares / shares.sum(dim, keepdim=True)).to(dtype or input.dtype)


def _log_softmax(
    input: Tensor, dim: int | None = None, _stacklevel: Any = 3, dtype: Any = None
) -> Tensor:
    lowered = _from_largest(input, dim)
    return (lowered - lowered.exp().sum(dim, keepdim=True).log()).to(dtype or input.dtype)


def _from_largest(x: Tensor, dim: int | None) -> Tensor:
    if dim is None:
        raise NoRuleError
    return x - x.amax(dim, keepdim=True)


def _mean(input: Tensor, dim: Any = None, keepdim: bool = False) -> Tensor:
    total = input.sum(dim, keepdim=keepdim)
    return total * (total.numel() / input.numel())


def _var(
    input: Tensor, dim: Any = None, unbiased: bool = True, keepdim: bool = False, *,
    correction: float | None = None,
) -> Tensor:  # fmt: skip
    total = (input - input.mean(dim, keepdim=True)).square().sum(dim, keepdim=keepdim)
    return total / (
        input.numel() // total.numel() - (unbiased if correction is None else correction)
    )


def _norm(
    input: Tensor, p: Any = 2, dim: Any = None, keepdim: bool = False, **unset: Any
) -> Tensor:
    if p not in (2, "fro") or any(value is not None for value in unset.values()):
        raise NoRuleError
    return input.square().sum(dim, keepdim=keepdim).sqrt()


def _normalize(
    input: Tensor, p: float = 2.0, dim: int = 1, eps: float = 1e-12, out: None = None
) -> Tensor:
    return input / _norm(input, p, dim, True).clamp(min=eps)


def _batch_norm(
    input: Tensor, running_mean: Tensor | None, running_var: Tensor | None,
    weight: Tensor | None = None, bias: Tensor | None = None, training: bool = False,
    momentum: float = 0.1, eps: float = 1e-5,
) -> Tensor:  # fmt: skip
    if training or running_mean is None or running_var is None:
        raise UnstreamableError("takes its statistics from the whole sequence")
    scale = (running_var + eps).rsqrt() * (1 if weight is None else weight)
    y = (input - _by_channel(running_mean, input)) * _by_channel(scale, input)
    return y if bias is None else y + _by_channel(bias, input)


def _group_norm(
    input: Tensor, num_groups: int, weight: Tensor | None = None, bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:  # fmt: skip
    groups = input.unflatten(1, (num_groups, -1))
    y = F.layer_norm(groups, groups.shape[2:], eps=eps).flatten(1, 2)
    y = y if weight is None else y * _by_channel(weight, y)
    return y if bias is None else y + _by_channel(bias, y)


def _dropout(input: Tensor, p: float = 0.5, training: bool = True, *_: Any, **named: Any) -> Tensor:
    if named.get("train", training) and p:
        raise UnstreamableError("is random, even in evaluation mode")
    return input


def _pow(input: Any, exponent: Any) -> Tensor:
    if isinstance(exponent, Tensor) or exponent not in (0.5, -0.5, *range(-4, 0), *range(1, 9)):
        raise NoRuleError
    power: Any = input.sqrt() if abs(exponent) < 1 else math.prod([input] * int(abs(exponent)))
    result: Tensor = power if exponent > 0 else 1 / power
    return result


def _matmul(input: Tensor, other: Tensor) -> Tensor:
    if input.dim() == 2 and other.dim() > 2:
        return F.linear(other.mT, input).mT
    if other.dim() > 2:
        raise NoRuleError
    return F.linear(input, other.T) if other.dim() == 2 else F.linear(input, other[None])[..., 0]


def _conv1d(
    input: Tensor, weight: Tensor, bias: Tensor | None = None, stride: Any = 1, padding: Any = 0,
    dilation: Any = 1, groups: int = 1,
) -> Tensor:  # fmt: skip
    """Each tap is a slice of time. Where they meet, the earlier ones become delays."""
    stride, padding, dilation = (
        size[0] if isinstance(size, tuple | list) else size for size in (stride, padding, dilation)
    )
    if stride != 1:
        raise NoRuleError
    reach = dilation * (weight.shape[2] - 1)
    ends = {"valid": (0, 0), "same": (reach // 2, reach - reach // 2)}.get(padding, (padding,) * 2)
    x = F.pad(input, ends).mT
    if (length := x.shape[-2] - reach) < 2:
        raise UnstreamableError("reads the future, as its input is not padded at the start")
    taps = [x.narrow(-2, start, length) for start in range(reach, -1, -dilation)]
    weight = weight.flip(2).mT  # (outputs, lags, inputs of a group)
    if groups == x.shape[-1] == len(weight):
        joined = torch.cat(taps, -1) * weight[..., 0].T.flatten()
        first, *others = joined.chunk(len(taps), -1)
        y = sum(others, first)
    else:
        inputs = torch.stack(taps, -2).chunk(groups, -1)
        pairs = zip(inputs, weight.flatten(1).chunk(groups), strict=True)
        biases = [None] * groups if bias is None else bias.chunk(groups)
        outputs = [F.linear(x.flatten(-2), w, b) for (x, w), b in zip(pairs, biases, strict=True)]
        return torch.cat(outputs, -1).mT
    return (y if bias is None else y + bias).mT


def _stack(tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    return torch.cat([x.unsqueeze(dim) for x in tensors], dim)


DECOMPOSITIONS: dict[str, Callable[..., Tensor]] = {
    "neg": lambda input: input * -1,
    "rsub": lambda input, other: input * -1 + other,
    "rdiv": lambda input, other: torch.div(torch.as_tensor(other, dtype=input.dtype), input),
    "reciprocal": lambda input: 1 / input,
    "rsqrt": lambda input: 1 / input.sqrt(),
    "square": lambda input: input * input,
    "pow": _pow,
    "log1p": lambda input: torch.where(
        input.abs() < 1e-3, input * (1 + input * (input / 3 - 0.5)), (input + 1).log()
    ),
    "addcmul": lambda input, tensor1, tensor2, *, value=1: input + tensor1 * tensor2 * value,
    "lerp": lambda input, end, weight: input + (end - input) * weight,
    "masked_fill": lambda input, mask, value: torch.where(mask, value, input),
    "clamp": _clamp,
    "clip": _clamp,
    "clamp_min": lambda input, min: _clamp(input, min),
    "clamp_max": lambda input, max: _clamp(input, None, max),
    "relu": lambda input, inplace=False: _clamp(input, 0),
    "relu6": lambda input, inplace=False: _clamp(input, 0, 6),
    "hardtanh": lambda input, min_val=-1.0, max_val=1.0, inplace=False: (
        _clamp(input, min_val, max_val)
    ),
    "hardsigmoid": lambda input, inplace=False: _clamp(input / 6 + 0.5, 0, 1),
    "hardswish": lambda input, inplace=False: input * F.hardsigmoid(input),
    "leaky_relu": lambda input, negative_slope=0.01, inplace=False: (
        torch.where(input > 0, input, input * negative_slope)
    ),
    "prelu": lambda input, weight: (
        torch.where(input > 0, input, input * _by_channel(weight, input))
    ),
    "elu": _elu,
    "celu": lambda input, alpha=1.0, inplace=False: alpha * _elu(input / alpha),
    "selu": lambda input, inplace=False: _SELU_SCALE * _elu(input, _SELU_ALPHA),
    "silu": lambda input, inplace=False: input * input.sigmoid(),
    "mish": lambda input, inplace=False: input * F.softplus(input).tanh(),
    "softsign": lambda input: input / (1 + input.abs()),
    "tanhshrink": lambda input: input - input.tanh(),
    "log_sigmoid": lambda input: -F.softplus(-input),
    "gelu": _gelu,
    "glu": _glu,
    "softplus": _softplus,
    "softmax": _softmax,
    "softmin": lambda input, dim=None, _stacklevel=3, dtype=None: _softmax(-input, dim, 3, dtype),
    "log_softmax": _log_softmax,
    "amin": lambda input, dim, keepdim=False: -(-input).amax(dim, keepdim),
    "mean": _mean,
    "var": _var,
    "std": lambda *given, **named: _var(*given, **named).sqrt(),
    "norm": _norm,
    "normalize": _normalize,
    "batch_norm": _batch_norm,
    "group_norm": _group_norm,
    "matmul": _matmul,
    "mm": _matmul,
    "conv1d": _conv1d,
    "stack": _stack,
    **dict.fromkeys(["dropout", "dropout1d", "dropout2d", "alpha_dropout"], _dropout),
}  # fmt: skip
