"""Convolutions of a few taps, and causal attention."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import handle_torch_function, has_torch_function_unary

from spirula.ops.reference.masks import last_true


def gate(pre: Tensor) -> Tensor:
    value, opening = pre.chunk(2, dim=-1)
    return value.tanh() * opening.sigmoid()


def append_gated(x: Tensor, pre: Tensor) -> Tensor:
    return torch.cat([x, gate(pre)], dim=-1)


def delayed(x: Tensor, steps: int, age: Tensor | None) -> Tensor:
    """x (batch, time, channels), later by `steps`. `age` counts the steps since each row's rest."""
    if has_torch_function_unary(x):  # so that a tracer sees one call
        return handle_torch_function(delayed, (x,), x, steps, age)
    late = x.roll(steps, 1)
    age = torch.arange(x.shape[1], device=x.device) if age is None else age
    return late.masked_fill((age < steps)[..., None], 0)


def short_convolution(x: Tensor, taps: Tensor, bias: Tensor, age: Tensor | None) -> Tensor:
    """Each channel of x with its own few taps (lags, channels)."""
    return sum((delayed(x, lag, age) * tap for lag, tap in enumerate(taps.unbind())), bias)


def dense_stack(
    x: Tensor, weights: Tensor, biases: Tensor, dilation: int, age: Tensor | None
) -> Tensor:
    """Append gated convolutions to x, one for each row of `biases` (layers, 2 * filters).

    The dilation doubles with each. `weights` is flat: for each layer, a (4 * filters, width) matrix
    whose first half reads the past step and whose second half reads the present one.
    """
    used = 0
    for layer, bias in enumerate(biases.unbind()):
        size = 2 * bias.shape[0] * x.shape[2]
        past, present = F.linear(x, weights[used : used + size].view(-1, x.shape[2])).chunk(2, -1)
        x = append_gated(x, present + bias + delayed(past, dilation << layer, age))
        used += size
    return x


def split_heads(qkv: Tensor, heads: int, key_size: int) -> tuple[Tensor, Tensor, Tensor]:
    """Scaled queries, keys and values, each (batch, heads, time, size)."""
    parts = qkv.split([key_size, key_size, qkv.shape[2] - 2 * key_size], dim=2)
    q, k, v = (part.unflatten(2, (heads, -1)).transpose(1, 2) for part in parts)
    return q * q.shape[3] ** -0.5, k, v  # before the product, which could overflow half types


def attend(qkv: Tensor, first: Tensor, heads: int, key_size: int) -> Tensor:
    """The last steps of qkv (batch, time, 2 * key_size + values) each read from `first` on.

    `first` is (batch, queries), and never falls along a row.
    """

    def read(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        hidden = hidden_steps(qkv.shape[1], first)
        return (q @ k.mT).masked_fill(hidden, -torch.inf).softmax(-1) @ v

    return attend_by(read, qkv, first, heads, key_size)


def append_attention(
    x: Tensor, weight: Tensor, bias: Tensor, first: Tensor, heads: int, key_size: int
) -> Tensor:
    return torch.cat([x, attend(F.linear(x, weight, bias), first, heads, key_size)], dim=2)


def hidden_steps(time: int, first: Tensor) -> Tensor:
    """(batch, 1, queries, time)."""
    steps = torch.arange(time, device=first.device)
    return ((steps > steps[time - first.shape[1] :, None]) | (steps < first[..., None]))[:, None]


def attend_by(
    read: Callable[[Tensor, Tensor, Tensor], Tensor],
    qkv: Tensor,
    first: Tensor,
    heads: int,
    key_size: int,
) -> Tensor:
    start = qkv.shape[1] - first.shape[1]
    bad = ~qkv.isfinite().all(2)  # a zero weight would not hide these from other steps
    q, k, v = split_heads(qkv.masked_fill(bad[..., None], 0), heads, key_size)
    spoiled = last_true(bad)[:, start:] >= first
    return (
        read(q[:, :, start:], k, v)
        .transpose(1, 2)
        .flatten(2)
        .masked_fill(spoiled[..., None], torch.nan)
    )


def attend_apart(past: Tensor, qkv: Tensor, first: Tensor, heads: int, key_size: int) -> Tensor:
    """Each step of qkv reads itself, and `past` from `first` (batch,) on, but no other step."""
    (_, keys, values), (q, k, v) = (split_heads(part, heads, key_size) for part in (past, qkv))
    hidden = torch.arange(past.shape[1], device=past.device) < first[:, None, None, None]
    scores = (q @ keys.mT).masked_fill(hidden, -torch.inf)
    weights = torch.cat([scores, (q * k).sum(3, keepdim=True).to(scores.dtype)], dim=3).softmax(3)
    return (weights[..., :-1] @ values + weights[..., -1:] * v).transpose(1, 2).flatten(2)
