"""A whole stack of residual RTF blocks as one op. `reference/stack.py` defines it."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from spirula.errors import SpirulaError
from spirula.ops.cpu import coefficients
from spirula.ops.cpu.runtime import expect
from spirula.ops.cpu.stack import Run
from spirula.ops.dispatch import Route, choose, is_transformed
from spirula.ops.filters import safe_in_float32
from spirula.ops.norms import process_count
from spirula.ops.reference import stack as reference
from spirula.ops.reference.stack import StackForm, StackWeights

# Past these, the FFT and the general product are as fast, and take less memory.
_HIGHEST_ORDER, _WIDEST = 32, 128


def can_fuse(x: Tensor, form: StackForm, weights: StackWeights) -> bool:
    """Whether `block_stack` has kernels for these arguments. Its reference is slow."""
    flat, dtype = weights.flat(), x.dtype
    return (
        not torch.compiler.is_compiling()
        and choose("block_stack", [x, *flat]) is Route.NUMBA
        and dtype in (torch.float32, torch.float64)
        and not torch.is_autocast_enabled("cpu")
        and x.dim() == 3
        and x.numel() > 0
        and not (form.batch_norm and process_count() > 1)
        and (order := weights.filters[0].shape[-1]) <= _HIGHEST_ORDER
        and (width := weights.steps[0].shape[-1]) <= _WIDEST
        and all(w.dtype is dtype and w.is_contiguous() for w in flat)
        and [w.shape for w in flat] == _shapes(form, weights, x.shape[2], width, order)
    )


def _shapes(
    form: StackForm, weights: StackWeights, inputs: int, width: int, order: int
) -> list[Any]:
    """Kernels check no bounds, so these are the shapes that they rely on."""
    channels = width * (1 + form.bidirectional)
    sizes = [width * (1 + (name == "glu")) for name in form.activations]
    outputs = weights.last[0].shape[0] if weights.last else width
    if (inputs != width and not weights.first) or not outputs:
        return []
    return [
        *[(channels, order), (channels,)] * (2 * weights.blocks),
        *[(width,)] * (2 * weights.blocks * form.batch_norm),
        *[shape for size in sizes for shape in ((size, width), (size,))] * weights.blocks,
        *[(width, inputs), (width,)][: len(weights.first)],
        *[(outputs, width), (outputs,)][: len(weights.last)],
    ]


def block_stack(
    x: Tensor,
    form: StackForm,
    weights: StackWeights,
    lengths: Tensor | None = None,
    carried: Tensor | None = None,
) -> tuple[Tensor, Tensor] | None:
    """Residual blocks on x (batch, time, channels).

    Args:
        carried: float64 (batch, blocks, 2, order, width), with each filter's last inputs and then
            its last outputs. The rows go on from it, and it is updated in place. No gradient flows
            through it. Without it, or where it is zero, they start from rest.

    Returns:
        The output, with zeros in the padding, and the mean and variance (norms, 2, width) of each
        norm's input. It is None if no kernel suits the arguments, as single ops are then faster.
    """
    if not can_fuse(x, form, weights):
        return None
    width, order = weights.steps[0].shape[1], weights.filters[0].shape[1]
    expect(
        lengths=(lengths, x.shape[:1]), carried=(carried, (len(x), weights.blocks, 2, order, width))
    )
    if carried is not None and form.bidirectional:
        raise SpirulaError("Bidirectional filters read the future, so they carry no state.")
    with torch.no_grad():
        raw = [torch.cat(weights.filters[kind::4]) for kind in range(4)]
    b, a = coefficients.forward(raw[0], raw[1], raw[2], raw[3], form.ceiling, form.period)
    is_safe = [False] * weights.blocks
    if x.dtype == torch.float32:
        is_safe = safe_in_float32(b, a).view(weights.blocks, -1).all(1).tolist()
    past = None if carried is None else carried.detach().to("cpu", torch.float64, copy=True)
    run = Run(x, form, weights, lengths, b, a, is_safe, past, keeps=torch.is_grad_enabled())
    if run.keeps:
        y = _Stack.apply((run, form, weights, raw, past), x, *weights.flat())  # type: ignore[no-untyped-call]
    else:
        y = run.forward(x, weights)[0]
    if carried is not None and run.latest is not None:
        carried.copy_(run.latest[..., :width])
    return y, run.moments


class _Stack(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, plan: Any, x: Tensor, *flat: Tensor) -> Tensor:
        ctx.run, ctx.form, weights, ctx.raw, ctx.past = plan
        y, kept = ctx.run.forward(x, weights)
        ctx.sizes = [len(part) for part in weights]
        ctx.save_for_backward(kept, x, *flat)
        return y  # type: ignore[no-any-return]

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Any:
        (kept, x, *flat), (dy,), run, form = ctx.saved_tensors, gradients, ctx.run, ctx.form

        def plain(x: Tensor, *flat: Tensor) -> Tensor:
            weights = _regroup([*flat], ctx.sizes)
            return reference.block_stack(x, form, weights, run.lengths, ctx.past)[0]

        is_batched = torch._C._functorch.is_legacy_batchedtensor(dy)
        if torch.is_grad_enabled() or is_batched or is_transformed():
            return None, *torch.func.vjp(plain, x, *flat)[1](dy)
        dx, db, da, others = run.backward(dy, x, _regroup(flat, ctx.sizes), kept)
        kinds = coefficients.backward(db, da, *ctx.raw, form.ceiling, form.period)
        blocks = zip(*(kind.chunk(run.blocks) for kind in kinds), strict=True)
        return None, dx, *itertools.chain(*blocks), *others.flat()


def _regroup(flat: list[Tensor], sizes: Sequence[int]) -> StackWeights:
    cuts = itertools.pairwise(itertools.accumulate(sizes, initial=0))
    return StackWeights(*(flat[start:stop] for start, stop in cuts))
