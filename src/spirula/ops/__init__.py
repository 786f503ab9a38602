"""Tensor functions. Each has a plain reference, and tuned kernels that are tested against it."""

from spirula.ops.bank import pooled_bank
from spirula.ops.coefficients import (
    can_square,
    folded_kernel,
    folded_numerator,
    is_stable,
    is_well_conditioned,
    montel_denominator,
    safe_in_float32,
    stable_coefficients,
    stable_denominator,
    state_fits_float32,
)
from spirula.ops.cpu.filter_costs import recurrence_is_faster
from spirula.ops.cpu.runtime import Array
from spirula.ops.dispatch import backend, has_values, run_step
from spirula.ops.equation import simulate_equation
from spirula.ops.feedback import feed_back
from spirula.ops.filters import (
    convolve,
    convolve_unless_blurred,
    filter_from_rest,
    impulse_response,
    may_convolve_in_float32,
    recur,
    stable_convolve_unless_blurred,
    stable_filter,
)
from spirula.ops.norms import batch_norm, frozen_batch_norm, layer_norm, process_count
from spirula.ops.precision import cast, taps_dtype, wide_dtype, widen, working, working_dtype
from spirula.ops.reference.bank import BankWeights
from spirula.ops.reference.masks import ages, clear_padding, recent
from spirula.ops.reference.snail import attend_apart, delayed
from spirula.ops.reference.soap import SoapBatch
from spirula.ops.reference.stack import StackForm, StackWeights
from spirula.ops.snail import append_attention, append_gated, attend, dense_stack, short_convolution
from spirula.ops.soap import SoapStep
from spirula.ops.stack import block_stack
from spirula.ops.stepwise import dropout_mask, linear, mix, pooled_convolution

__all__ = [
    "Array",
    "BankWeights",
    "SoapBatch",
    "SoapStep",
    "StackForm",
    "StackWeights",
    "ages",
    "append_attention",
    "append_gated",
    "attend",
    "attend_apart",
    "backend",
    "batch_norm",
    "block_stack",
    "can_square",
    "cast",
    "clear_padding",
    "convolve",
    "convolve_unless_blurred",
    "delayed",
    "dense_stack",
    "dropout_mask",
    "feed_back",
    "filter_from_rest",
    "folded_kernel",
    "folded_numerator",
    "frozen_batch_norm",
    "has_values",
    "impulse_response",
    "is_stable",
    "is_well_conditioned",
    "layer_norm",
    "linear",
    "may_convolve_in_float32",
    "mix",
    "montel_denominator",
    "pooled_bank",
    "pooled_convolution",
    "process_count",
    "recent",
    "recur",
    "recurrence_is_faster",
    "run_step",
    "safe_in_float32",
    "short_convolution",
    "simulate_equation",
    "stable_coefficients",
    "stable_convolve_unless_blurred",
    "stable_denominator",
    "stable_filter",
    "state_fits_float32",
    "taps_dtype",
    "wide_dtype",
    "widen",
    "working",
    "working_dtype",
]
