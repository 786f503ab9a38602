"""Tensor functions. Each has a plain reference, and tuned kernels that are tested against it."""

from spirula.ops.cpu.jit import Array
from spirula.ops.cpu.recurrence import LiveFilter
from spirula.ops.dispatch import backend, has_values
from spirula.ops.filters import (
    convolve,
    folded_kernel,
    impulse_response,
    is_stable,
    montel_denominator,
    recur,
    stable_denominator,
    times_denominator,
)
from spirula.ops.gates import gated_sum
from spirula.ops.precision import wide_dtype, widen, working_dtype
from spirula.ops.reference import clear_padding, last_true

__all__ = [
    "Array",
    "LiveFilter",
    "backend",
    "clear_padding",
    "convolve",
    "folded_kernel",
    "gated_sum",
    "has_values",
    "impulse_response",
    "is_stable",
    "last_true",
    "montel_denominator",
    "recur",
    "stable_denominator",
    "times_denominator",
    "wide_dtype",
    "widen",
    "working_dtype",
]
