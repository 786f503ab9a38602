"""Convolutions of a few taps, and attention. `reference/snail.py` defines them."""

from functools import partial

import torch
from torch import Tensor

from spirula.ops.cpu import causal_attention as attention
from spirula.ops.cpu import dense, gate
from spirula.ops.cpu import short_convolution as short
from spirula.ops.dispatch import Route, dispatched, is_on_cpu, make_autograd_op, tuned
from spirula.ops.portable import attention as portable
from spirula.ops.precision import cast, working
from spirula.ops.reference import snail as reference
from spirula.ops.stepwise import is_full, linear

_short_convolution = tuned(
    reference.short_convolution,
    short.forward,
    short.backward,
    differentiable=3,
    outputs_like=lambda x, *_: x.new_empty(x.shape),
)
_append_gated = tuned(
    reference.append_gated,
    gate.forward,
    gate.backward,
    differentiable=2,
    outputs_like=lambda x, pre: x.new_empty(gate.output_shape(x, pre)),
)
_dense_stack = tuned(
    reference.dense_stack,
    dense.forward,
    dense.backward,
    differentiable=3,
    outputs_like=dense.outputs_like,
    keeps=True,
)
_attend_on_cpu = make_autograd_op(
    "cpu",
    reference.attend,
    attention.forward,
    attention.backward,
    differentiable=1,
    outputs_like=lambda qkv, first, _, keys: qkv.new_empty((*first.shape, qkv.shape[2] - 2 * keys)),
)
_attend = {
    sees_all: dispatched(
        reference.attend,
        {Route.CPU: _attend_on_cpu, Route.TORCH: partial(portable.attend, sees_all=sees_all)},
    )
    for sees_all in (False, True)
}
_append_attention = make_autograd_op(
    "cpu",
    reference.append_attention,
    attention.append_forward,
    attention.append_backward,
    differentiable=3,
    outputs_like=lambda x, weight, _, __, ___, keys: (
        x.new_empty(*x.shape[:2], x.shape[2] + weight.shape[0] - 2 * keys),
        x.new_empty(*x.shape[:2], weight.shape[0]),
    ),
    keeps=True,
)


def short_convolution(x: Tensor, taps: Tensor, bias: Tensor, age: Tensor | None = None) -> Tensor:
    """x (batch, time, channels) with causal taps (lags, channels). `age` counts steps from rest."""
    signal, op = working(x), _short_convolution if x.numel() else reference.short_convolution
    return cast(op(signal, cast(taps, signal.dtype), cast(bias, signal.dtype), age), x.dtype)


def append_gated(x: Tensor, pre: Tensor) -> Tensor:
    """x (..., channels), and then the tanh of one half of `pre` times the sigmoid of the other."""
    signal, op = working(x), _append_gated if x.numel() else reference.append_gated
    return cast(op(signal, cast(pre, signal.dtype)), x.dtype)


def dense_stack(
    x: Tensor, weights: Tensor, biases: Tensor, dilation: int, age: Tensor | None = None
) -> Tensor:
    """x (batch, time, channels) with the outputs of its dense blocks appended."""
    signal, op = working(x), _dense_stack if x.numel() else reference.dense_stack
    weights, biases = cast(weights, signal.dtype), cast(biases, signal.dtype)
    return cast(op(signal, weights, biases, dilation, age), x.dtype)


def attend(qkv: Tensor, first: Tensor, heads: int, key_size: int, sees_all: bool = False) -> Tensor:
    """(batch, queries, values): what the last steps of qkv read, each from step `first` on.

    `sees_all` promises that every step is a query, and that `first` is all zeros.
    """
    given = working(qkv), first, heads, key_size
    op = _attend[sees_all] if first.numel() else reference.attend
    return cast(op(*given), qkv.dtype)


def append_attention(
    x: Tensor, weight: Tensor, bias: Tensor, first: Tensor, heads: int, key_size: int,
    sees_all: bool = False,
) -> Tensor:  # fmt: skip
    """x (batch, time, channels), and then what it reads, by `attend` on its linear projection."""
    if is_full(x) and is_on_cpu(x, weight, bias, first):
        weights = cast(weight, x.dtype), cast(bias, x.dtype)
        return _append_attention(x, *weights, first, heads, key_size)
    read = attend(linear(working(x), weight, bias), first, heads, key_size, sees_all)
    return torch.cat([x, cast(read, x.dtype)], dim=2)
