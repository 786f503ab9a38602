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
    working_dtype,
)
from spirula.ops.reference import clear_padding, last_true, wide_dtype, widen

__all__ = [
    "Array",
    "LiveFilter",
    "backend",
    "clear_padding",
    "convolve",
    "folded_kernel",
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
