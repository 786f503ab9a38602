"""The one place that picks between an op's reference and its kernels."""

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar, cast

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad

from spirula.errors import check_choice

Function = TypeVar("Function", bound=Callable[..., Any])

_PLAIN = (Tensor, nn.Parameter)
_forced_reference = False


@contextmanager
def backend(name: str) -> Iterator[None]:
    """Make every thread's ops take the "reference", or pick for themselves ("auto")."""
    global _forced_reference
    check_choice("backend", name, ("auto", "reference"))
    before, _forced_reference = _forced_reference, name == "reference"
    try:
        yield
    finally:
        _forced_reference = before


def is_transformed() -> bool:
    """Whether `torch.func` or forward-mode differentiation is watching."""
    return torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0


def has_values(x: Tensor) -> bool:
    """Whether Python code may branch on the tensor's values."""
    return not (torch.compiler.is_compiling() or is_transformed() or x.is_meta) and (
        type(x) in _PLAIN
    )


def takes_kernels(arguments: Sequence[object]) -> bool:
    """Kernels need plain CPU memory. Transforms and exports need to see torch's own ops."""
    if _forced_reference or is_transformed() or torch.compiler.is_exporting():
        return False
    if torch.jit.is_tracing():  # type: ignore[attr-defined, no-untyped-call]
        return False
    for argument in arguments:
        if isinstance(argument, Tensor) and not (argument.is_cpu and type(argument) in _PLAIN):
            return False
    return True


def tuned(
    reference: Function,
    forward: Callable[..., Any],
    backward: Callable[..., Sequence[Tensor]],
    *,
    differentiable: int,
    outputs_like: Callable[..., Any],
    keeps: bool = False,
) -> Function:
    """Join a reference and its CPU kernels into one op.

    The first `differentiable` arguments have gradients. `backward` takes the outputs' gradients
    and then the arguments. `outputs_like` tells the compiler the shapes. A kernel that `keeps`
    returns its output and a memo, and `backward` takes both before the arguments.
    """

    def remember(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        values = (*output, *inputs) if keeps else inputs
        if keeps:
            ctx.mark_non_differentiable(output[1])
            ctx.set_materialize_grads(False)
        ctx.others = [None if isinstance(value, Tensor) else value for value in values]
        ctx.save_for_backward(*[value if isinstance(value, Tensor) else None for value in values])

    def recall(ctx: Any) -> list[Any]:
        return [b if a is None else a for a, b in zip(ctx.saved_tensors, ctx.others, strict=True)]

    def padded(ctx: Any, gradients: Sequence[Tensor | None]) -> tuple[Tensor | None, ...]:
        return (*gradients, *[None] * (len(ctx.needs_input_grad) - differentiable))

    class Eager(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, *arguments: Any) -> Any:
            output = forward(*arguments)
            remember(ctx, arguments, output)
            return output

        @staticmethod
        def backward(ctx: Any, *gradients: Tensor) -> Any:
            values, gradients = recall(ctx), gradients[: 1 if keeps else None]
            if gradients[0] is None:
                return padded(ctx, [None] * differentiable)
            is_batched = any(map(torch._C._functorch.is_legacy_batchedtensor, gradients))
            if torch.is_grad_enabled() or is_batched or is_transformed():
                return padded(ctx, through_reference(values[2 * keeps :], gradients))
            return padded(ctx, backward(*gradients, *values))

    def through_reference(arguments: list[Any], gradients: Sequence[Tensor]) -> Sequence[Tensor]:
        rest = arguments[differentiable:]
        pull = torch.func.vjp(lambda *a: reference(*a, *rest), *arguments[:differentiable])[1]
        return cast(Sequence[Tensor], pull(gradients if len(gradients) > 1 else gradients[0]))

    def gradients_like(*arguments: Any) -> Sequence[Tensor]:
        inputs = arguments[len(arguments) - reference.__code__.co_argcount :]
        return tuple(x.new_empty(x.shape) for x in inputs[:differentiable])

    @functools.wraps(backward)
    def unaliased(*arguments: Any) -> Sequence[Tensor]:
        """A registered op may not hand a gradient on as it came."""
        return tuple(
            x.clone(memory_format=torch.contiguous_format) if x is arguments[0] else x
            for x in backward(*arguments)
        )

    # The compiler needs registered ops. They cost tens of microseconds a call, so eager skips them.
    name = f"spirula::{reference.__name__}"
    Eager.__name__ = reference.__name__
    compiled = torch.library.custom_op(name, forward, mutates_args=())
    compiled_backward = torch.library.custom_op(f"{name}_backward", unaliased, mutates_args=())
    compiled.register_fake(outputs_like)
    compiled_backward.register_fake(gradients_like)
    compiled.register_autograd(
        lambda ctx, *g: padded(ctx, compiled_backward(*g[: 1 if keeps else None], *recall(ctx))),
        setup_context=remember,
    )

    apply: Callable[..., Any] = Eager.apply

    def op(*arguments: Any) -> Any:
        if not takes_kernels(arguments):
            return reference(*arguments)
        if torch.compiler.is_compiling():
            output = compiled(*arguments)
        else:
            output = apply(*arguments) if torch.is_grad_enabled() else forward(*arguments)
        return output[0] if keeps else output

    return cast(Function, op)
