"""A filter in a loop with a curve. It cannot run in parallel over time, so it runs on the CPU."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from spirula.ops.cpu import feedback as kernels
from spirula.ops.cpu.runtime import expect
from spirula.ops.dispatch import has_values, is_on_cpu
from spirula.ops.reference import feedback as reference


def feed_back(
    x: Tensor, a: Tensor, c: Tensor, curve: Tensor, state: Tensor,
    lengths: Tensor | None = None, reset: Tensor | None = None,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """v = x + C/A f(v) on each channel of x (batch, time, channels), and the next state.

    f(v) = g(level + v) - g(level), with v held within ±reach, where
    g(v) = square v² + cube v³ + (step + kink v) tanh(sharpness v).

    Args:
        a, c: (channels, order), both from lag 1.
        curve: (7, channels): square, cube, step, kink, sharpness, level and reach.
        state: (batch, order, channels), which is zero at rest.
    """
    weights = a, c, curve
    is_plain = lengths is None and reset is None and not any(w.requires_grad for w in weights)
    # A single step on a GPU stays there, so that a stream can record it.
    if is_plain and has_values(x) and (x.is_cpu or x.shape[1] > 1):
        given = [part.cpu().double() for part in (x, *weights, state)]
        if is_on_cpu(*given):
            v, after = _Loop.apply(*given)  # type: ignore[no-untyped-call]
            return v.to(x.dtype).to(x.device), after.to(state.dtype).to(state.device)
    return reference.feed_back(x, *weights, state, lengths, reset)


class _Loop(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, a: Tensor, c: Tensor, curve: Tensor, state: Tensor) -> Any:
        (batch, _, channels), order = x.shape, a.shape[1]
        shapes = (channels, order), (channels, order), (7, channels), (batch, order, channels)
        expect(
            **dict(
                zip(
                    ("a", "c", "curve", "state"),
                    zip((a, c, curve, state), shapes, strict=True),
                    strict=True,
                )
            )
        )
        v, a, c, curve, state = map(_copy, (x, a, c, curve, state))
        kernels.forward()(v, a, c, curve, state, *x.shape, order)
        ctx.save_for_backward(v, a, c, curve)
        return v, state

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *gradients: Tensor) -> Any:
        (v, a, c, curve), (dx, dstate) = ctx.saved_tensors, map(_copy, gradients)
        with torch.enable_grad():
            v = v.detach().requires_grad_()
            slopes = _copy(torch.autograd.grad(reference.force(v, curve).sum(), v)[0])
        kernels.backward()(dx, a, c, slopes, dstate, *v.shape, a.shape[1])
        return dx, None, None, None, dstate


def _copy(x: Tensor) -> Tensor:
    return x.clone(memory_format=torch.contiguous_format)
