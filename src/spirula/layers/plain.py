"""Fused kernels read a submodule's weights, which is right only if calling it would do no more."""

from torch import Tensor, nn
from torch.nn.modules import module as hooks

from spirula import ops


def is_plain(module: nn.Module | None, kind: type[nn.Module]) -> bool:
    """Check whether a fused kernel may read a module's weights instead of calling the module.

    No module is plain while it is traced for a stream, so a fused path needs no streaming form.

    Args:
        module: The module to check.
        kind: The class that the kernel implements.

    Returns:
        True if it is exactly a `kind`, with no subclass, hook, parametrisation or patched forward.
    """
    return (
        module is not None
        and type(module) is kind
        and "forward" not in module.__dict__
        and not (module._forward_hooks or module._forward_pre_hooks)
        and not (module._backward_hooks or module._backward_pre_hooks)
        and not (hooks._global_forward_hooks or hooks._global_forward_pre_hooks)
        and not (hooks._global_backward_hooks or hooks._global_backward_pre_hooks)
    )


def call_linear(linear: nn.Linear, x: Tensor) -> Tensor:
    """Apply a linear layer, by Spirula's own kernel if the layer is plain (see `is_plain`).

    Args:
        linear: The layer.
        x: The input, of shape (..., in_features) and of any floating-point type.

    Returns:
        The output, of shape (..., out_features).
    """
    if is_plain(linear, nn.Linear):
        return ops.linear(x, linear.weight, linear.bias)
    weight = next((weight for weight in linear.parameters() if weight.is_floating_point()), x)
    return ops.cast(linear(ops.cast(x, weight.dtype)), x.dtype)
