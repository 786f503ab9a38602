"""The one place that picks between an op's reference and its kernels."""

import functools
import importlib.util
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from enum import Enum
from types import ModuleType
from typing import Any, Literal, TypeVar, cast, get_args

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad

from spirula.errors import SpirulaError, check_choice
from spirula.ops.gpu.verified import is_verified

Function = TypeVar("Function", bound=Callable[..., Any])

Backend = Literal["auto", "reference", "torch", "triton"]

LARGEST_TRITON_INDEX = 2**31 - 1  # within one row of a tensor

_PLAIN = (Tensor, nn.Parameter)
_HAS_TRITON = importlib.util.find_spec("triton") is not None
_forced: Backend = "auto"


class Route(Enum):
    REFERENCE, CPU, TORCH, TRITON = range(4)


@contextmanager
def backend(name: Backend) -> Iterator[None]:
    """Choose which implementation Spirula's operations use inside a `with` block, in all threads.

    Args:
        name: "auto" picks the fastest for the device. "reference" is the plain definitions, and
            "torch" is the fastest plain torch, which on CUDA means cuFFT. "triton" uses a Triton
            kernel wherever there is one, and otherwise acts as "auto".

    Returns:
        A context manager.

    Example:
        >>> import torch
        >>> import spirula
        >>> layer, x = spirula.RTF(4, 8, 64, init="xavier"), torch.randn(2, 50, 4)
        >>> with spirula.backend("reference"):
        ...     expected = layer(x)
        >>> torch.allclose(layer(x), expected, atol=1e-4)
        True
    """
    global _forced
    check_choice("backend", name, get_args(Backend))
    if name == "triton" and not _HAS_TRITON:
        raise SpirulaError("Triton is not installed. It comes with torch's CUDA builds for Linux.")
    if name == "triton" and not (torch.cuda.is_available() or _is_interpreted()):
        raise SpirulaError('The "triton" back end needs a CUDA GPU, and there is none here.')
    before, _forced = _forced, name
    try:
        yield
    finally:
        _forced = before


def _is_interpreted() -> bool:
    return os.environ.get("TRITON_INTERPRET") == "1"


def is_transformed() -> bool:
    """Whether `torch.func` or forward-mode differentiation is watching."""
    return torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0


def has_values(x: Tensor) -> bool:
    """Whether Python code may branch on the tensor's values."""
    return not (torch.compiler.is_compiling() or is_transformed() or x.is_meta) and (
        type(x) in _PLAIN
    )


def choose(op: str, arguments: Sequence[Any], has_triton: bool = False) -> Route:
    """Kernels need plain memory. Transforms and exports need to see torch's own ops."""
    if _forced == "reference" or is_transformed() or torch.compiler.is_exporting():
        return Route.REFERENCE
    if torch.jit.is_tracing():  # type: ignore[attr-defined, no-untyped-call]
        return Route.REFERENCE
    x, is_cpu = arguments[0], True
    for argument in arguments:
        if type(argument) in _PLAIN:
            is_cpu = is_cpu and argument.is_cpu
        elif argument is not None and isinstance(argument, Tensor):
            return Route.REFERENCE
    if has_triton and _forced == "triton":
        if not (x.is_cuda or (x.is_cpu and _is_interpreted())):
            raise SpirulaError(f'The "triton" back end takes CUDA tensors, not ones on {x.device}.')
        return Route.TRITON
    if _forced == "torch":
        return Route.TORCH
    if is_cpu:
        return Route.CPU
    takes_triton = has_triton and _HAS_TRITON and is_verified(op, x.device, x.shape)
    return Route.TRITON if takes_triton else Route.TORCH


def on_triton(module: str, like: object) -> dict[str, Any]:
    """The `forward` and `backward` of a file in `gpu/`, which is imported when they are called.

    `like` has functions of the same names and types.
    """

    def lazy(name: str) -> Callable[..., Any]:
        @functools.wraps(getattr(like, name))  # the compiler reads the arguments' types
        def call(*arguments: Any) -> Any:
            return getattr(importlib.import_module(f"spirula.ops.gpu.{module}"), name)(*arguments)

        return call

    return {"forward": lazy("forward"), "backward": lazy("backward")}


def run_step(*arguments: Any) -> None:
    """Launch a program of `gpu/step.py`, for a stream whose route is Triton."""
    importlib.import_module("spirula.ops.gpu.step").run(*arguments)


def is_on_cpu(*arguments: Any) -> bool:
    """Whether an op would take its CPU kernels for these arguments."""
    return choose("", arguments) is Route.CPU


def dispatched(
    reference: Function,
    routes: Mapping[Route, Callable[..., Any]],
    limits: Mapping[Route, Callable[..., bool]] | None = None,
) -> Function:
    """An op that picks among its `routes` at each call, and is its reference where it has none.

    `limits` tell from the arguments whether a route can take them.
    """
    name, tests = reference.__name__, dict(limits or {})

    def takes(route: Route, arguments: Sequence[Any]) -> bool:
        return route in routes and (route not in tests or tests[route](*arguments))

    def op(*arguments: Any) -> Any:
        route = choose(name, arguments, takes(Route.TRITON, arguments))
        return (routes[route] if takes(route, arguments) else reference)(*arguments)

    return cast(Function, op)


def kernel_routes(
    plain: Callable[..., Any], cpu: ModuleType, **traits: Any
) -> dict[Route, Callable[..., Any]]:
    """An op's kernels, in the files of one name under `cpu/` and `gpu/`."""
    triton = on_triton(cpu.__name__.split(".")[-1], cpu)
    return {
        Route.CPU: make_autograd_op("cpu", plain, cpu.forward, cpu.backward, **traits),
        Route.TRITON: make_autograd_op("triton", plain, **triton, **traits),
    }


def tuned(
    reference: Function, forward: Callable[..., Any], backward: Callable[..., Any], **traits: Any
) -> Function:
    """An op that has CPU kernels, and is its reference elsewhere. See `make_autograd_op`."""
    kernels = make_autograd_op("cpu", reference, forward, backward, **traits)

    def op(*arguments: Any) -> Any:
        return (kernels if choose("", arguments) is Route.CPU else reference)(*arguments)

    return cast(Function, op)


def make_autograd_op(
    family: str,
    reference: Function,
    forward: Callable[..., Any],
    backward: Callable[..., Sequence[Tensor]],
    *,
    differentiable: int,
    outputs_like: Callable[..., Any],
    keeps: bool = False,
    saves_output: bool = True,
) -> Function:
    """Make a pair of kernels differentiable and compilable. Second derivatives use the reference.

    The first `differentiable` arguments have gradients. `backward` takes the outputs' gradients
    and then the arguments. `outputs_like` tells the compiler the shapes. A kernel that `keeps`
    returns its output and memos, and `backward` takes them all before the arguments. Without
    `saves_output` it takes only the memos, and callers may change the output in place.
    """
    arity = reference.__code__.co_argcount

    def remember(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        values = inputs
        if keeps:
            values = (*output[not saves_output :], *inputs)
            ctx.mark_non_differentiable(*output[1:])
            ctx.set_materialize_grads(False)
        tensors = [value if isinstance(value, Tensor) else None for value in values]
        ctx.others = [b if a is None else None for a, b in zip(tensors, values, strict=True)]
        ctx.save_for_backward(*tensors)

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
                return padded(ctx, through_reference(values[-arity:], gradients))
            return padded(ctx, backward(*gradients, *values))

    def through_reference(arguments: list[Any], gradients: Sequence[Tensor]) -> Sequence[Tensor]:
        rest = arguments[differentiable:]
        pull = torch.func.vjp(lambda *a: reference(*a, *rest), *arguments[:differentiable])[1]
        return cast(Sequence[Tensor], pull(gradients if len(gradients) > 1 else gradients[0]))

    def gradients_like(*arguments: Any) -> Sequence[Tensor]:
        inputs = arguments[-arity:]
        return tuple(x.new_empty(x.shape) for x in inputs[:differentiable])

    @functools.wraps(backward)
    def unaliased(*arguments: Any) -> Sequence[Tensor]:
        """A registered op may not hand a gradient on as it came."""
        return tuple(
            x.clone(memory_format=torch.contiguous_format) if x is arguments[0] else x
            for x in backward(*arguments)
        )

    # The compiler needs registered ops. They cost tens of microseconds a call, so eager skips them.
    name = f"spirula::{reference.__name__}_{family}"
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
        if torch.compiler.is_compiling():
            output = compiled(*arguments)
        else:
            output = apply(*arguments) if torch.is_grad_enabled() else forward(*arguments)
        return output[0] if keeps else output

    return cast(Function, op)
