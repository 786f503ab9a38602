"""A whole stack of residual RTF blocks as one op. `reference/stack.py` defines it."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from spirula.errors import SpirulaError
from spirula.ops.cpu.runtime import dense, expect
from spirula.ops.cpu.stack.run import Plan, Run, plan_for
from spirula.ops.dispatch import is_on_cpu, is_transformed
from spirula.ops.norms import process_count
from spirula.ops.reference import stack as reference
from spirula.ops.reference.stack import StackForm, StackWeights

# Past this order the FFT is as fast, and past this width a tile outgrows a thread's stack.
_HIGHEST_ORDER, _WIDEST = 32, 128


def block_stack(
    x: Tensor,
    form: StackForm,
    weights: StackWeights,
    lengths: Tensor | None = None,
    carried: Tensor | None = None,
    frozen: Tensor | None = None,
) -> tuple[Tensor, Tensor | None] | None:
    """Residual blocks on x (batch, time, channels).

    Args:
        carried: float64 (batch, blocks, 2, order, width), with each filter's last inputs and then
            its last outputs. The rows go on from it, and it is updated in place. No gradient flows
            through it. Without it, or where it is zero, they start from rest.
        frozen: (blocks, 2, width), each norm's mean and variance in the place of the batch's. The
            kernels take it only where no gradient is recorded.

    Returns:
        The output, with zeros in the padding, and the mean and variance (blocks, 2, width) that any
        norms measured. It is None if no kernel suits the arguments, as single ops are then faster.
    """
    flat = [*weights.first, *weights.last, *weights.blocks]
    if (plan := _plan(x, form, weights, flat, frozen is not None)) is None:
        return None
    layout, past = plan.shape.step.layout, None
    if carried is not None:
        if form.bidirectional:
            raise SpirulaError("Bidirectional filters read the future, so they carry no state.")
        expect(carried=(carried, (len(x), plan.sizes.blocks, 2, plan.shape.order, layout.width)))
        past = dense(
            F.pad(carried.detach().to("cpu", torch.float64), (0, layout.pitch - layout.width))
        )
    expect(lengths=(lengths, x.shape[:1]))
    run = Run(plan, lengths, past)
    if frozen is not None:
        expect(frozen=(frozen, (plan.sizes.blocks, 2, layout.width)))
        run.moments().copy_(frozen)
    y = _Stack.apply(run, x, *flat) if torch.is_grad_enabled() else run.forward(x, flat)[0]  # type: ignore[no-untyped-call]
    if carried is not None and run.latest is not None:
        carried.copy_(run.latest[..., : layout.width])
    return y, run.moments() if plan.shape.measures else None


def _plan(
    x: Tensor, form: StackForm, weights: StackWeights, flat: list[Tensor], is_frozen: bool
) -> Plan | None:
    dtype = x.dtype
    if (
        torch.compiler.is_compiling()
        or not is_on_cpu(x, *flat)
        or dtype not in (torch.float32, torch.float64)
        or torch.is_autocast_enabled("cpu")
        or x.dim() != 3
        or (torch.is_grad_enabled() if is_frozen else form.batch_norm and process_count() > 1)
        or {w.dtype for w in flat} != {dtype}
        or not all(map(Tensor.is_contiguous, flat))
    ):
        return None
    order, width = weights.blocks[0].shape[-1], weights.blocks[-2].shape[-1]
    sizes = *x.shape, width, order, len(weights.last[0]) if weights.last else width
    if 0 in sizes or order > _HIGHEST_ORDER or width > _WIDEST:
        return None
    blocks, ends = (
        len(weights.blocks) // form.weights_per_block,
        (len(weights.first), len(weights.last)),
    )
    plan = plan_for(
        form,
        dtype,
        blocks,
        ends,
        sizes,
        torch.is_grad_enabled(),
        is_frozen,
        torch.get_num_threads(),
    )
    # Kernels check no bounds.
    fits = [w.shape for w in flat] == plan.weight_shapes and (weights.first or x.shape[2] == width)
    return plan if fits else None


class _Stack(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, run: Run, x: Tensor, *weights: Tensor) -> Tensor:
        ctx.run, (y, kept) = run, run.forward(x, weights)
        ctx.save_for_backward(kept, x, *weights)
        return y

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Any:
        (kept, x, *weights), (dy,), run = ctx.saved_tensors, gradients, ctx.run
        is_batched = torch._C._functorch.is_legacy_batchedtensor(dy)
        if not (torch.is_grad_enabled() or is_batched or is_transformed()):
            return None, *run.backward(dy, x, [*map(Tensor.contiguous, weights)], kept)

        def plain(x: Tensor, *flat: Tensor) -> Tensor:
            first, both = run.plan.ends[0], sum(run.plan.ends)
            weights = StackWeights([*flat[:first]], [*flat[first:both]], [*flat[both:]])
            past = None if run.past is None else run.past[..., : run.plan.shape.step.layout.width]
            return reference.block_stack(x, run.plan.form, weights, run.lengths, past)[0]

        return None, *torch.func.vjp(plain, x, *weights)[1](dy)
