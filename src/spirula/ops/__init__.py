"""Tensor functions. Each has a plain reference, and tuned kernels that are tested against it."""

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
from spirula.ops.precision import cast, wide_dtype, widen, working, working_dtype
from spirula.ops.reference.masks import ages, clear_padding, recent
from spirula.ops.reference.snail import attend_apart, delayed, gate
from spirula.ops.snail import attend, dense_stack
from spirula.ops.stepwise import gated_sum, linear, pooled_convolution

__all__ = [
    "ages",
    "attend",
    "attend_apart",
    "backend",
    "cast",
    "clear_padding",
    "convolve",
    "delayed",
    "dense_stack",
    "folded_kernel",
    "gate",
    "gated_sum",
    "has_values",
    "impulse_response",
    "is_stable",
    "linear",
    "montel_denominator",
    "pooled_convolution",
    "recent",
    "recur",
    "stable_denominator",
    "times_denominator",
    "wide_dtype",
    "widen",
    "working",
    "working_dtype",
]
