"""The ops that act on each time step alone."""

from torch import Tensor

from spirula.ops import reference
from spirula.ops.cpu import gate
from spirula.ops.dispatch import tuned
from spirula.ops.precision import cast, working

_gated_sum = tuned(
    reference.gated_sum,
    gate.forward,
    gate.backward,
    differentiable=3,
    outputs_like=lambda x, *_: x.new_empty(x.shape),
)


def gated_sum(x: Tensor, both: Tensor, bias: Tensor) -> Tensor:
    """x (..., channels) + GLU(both + bias), where both is (..., 2 * channels)."""
    signal = working(x)
    return cast(_gated_sum(signal, cast(both, signal.dtype), cast(bias, signal.dtype)), x.dtype)
