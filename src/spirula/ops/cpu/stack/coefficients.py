"""From each block's raw weights to its filters' coefficients, and back for their gradients."""

import torch

from spirula.ops.codegen import (
    FLOAT64,
    UINT8,
    Pointer,
    Value,
    constant,
    integer,
    kernel,
    local,
    loop,
    variable,
    when,
    where,
)
from spirula.ops.cpu import denominator, folded_numerator, poles
from spirula.ops.cpu.lanes import WIDE
from spirula.ops.cpu.stack.memory import Call, Shape
from spirula.ops.reference.filters import REFLECTIONS


def _space(shape: Shape) -> Pointer:
    return local(FLOAT64, denominator.BUFFERS * (shape.order + REFLECTIONS + 1) * WIDE)


def _dtypes(shape: Shape) -> tuple[torch.dtype, torch.dtype]:
    dtype = torch.float32 if shape.step.layout.dtype.bits == 32 else torch.float64
    return dtype, dtype


def _folding(call: Call) -> tuple[Value | int, ...]:
    """The last arguments of the fold."""
    order, period, squarings = call.shape.order, call.sizes.period, variable(0)
    for bit in loop(32):
        with when((period // (order + 1)) >> bit > 0):
            squarings += 1
    return order, period, squarings.get(), 0, call.shape.channels


@kernel
def make_filters(shape: Shape) -> None:
    """For a range of blocks: b and a from the raw weights, and the precision that they need."""
    call, order, channels = Call(shape), shape.order, shape.channels
    memory, space, is_safe = call.forward, _space(shape), local(UINT8, channels)
    for block in loop(integer("start"), integer("stop")):
        first = shape.first_weight(block, "filters")
        raw, logits, numerator, direct = (call.weight(first + i) for i in range(4))
        b, a = memory.coefficients(memory.at.rows, block)
        sizes = call.sizes.ceiling, order, 0, channels
        denominator.step_up(*_dtypes(shape), False)(raw, logits, a, *sizes, space)
        fold = folded_numerator.fold(*_dtypes(shape), False)
        fold(a, b, 0, numerator, 0, direct, 0, *_folding(call))
        by_lag = memory.coefficients(memory.at.lags, block)
        for rows, lags, terms in zip((b, a), by_lag, (order + 1, order), strict=True):
            for channel in loop(channels):
                for lag in loop(terms):
                    lags[lag * channels + channel] = rows[channel * terms + lag]
        bits = variable(call.layout.dtype.bits)
        if call.layout.dtype.bits == 32:
            poles.bound_condition(True)(b, a, is_safe, channels, order, space)
            for channel in loop(channels):
                bits.set(where(is_safe[channel].equals(0), 64, bits.get()))
        memory.region(memory.at.bits, UINT8)[block] = bits.get().to(UINT8)


@kernel
def make_filters_backward(shape: Shape) -> None:
    """From every group's gradients of b and a to those of the raw weights, in the first copy."""
    call, order, channels = Call(shape), shape.order, shape.channels
    memory, space = call.own, _space(shape)
    for block in loop(integer("start"), integer("stop")):
        db, da = memory.coefficients(memory.at.rows, block)
        by_lag = memory.coefficients(memory.at.dlags, block)
        for rows, lags, terms in zip((db, da), by_lag, (order + 1, order), strict=True):
            for channel in loop(channels):
                for lag in loop(terms):
                    total = variable(constant(0, FLOAT64))
                    for group in loop(call.sizes.groups):
                        copy = lags + group * call.sizes.blocks * shape.coefficients
                        total += copy[lag * channels + channel]
                    rows[channel * terms + lag] = total.get()
        first, a = (
            shape.first_weight(block, "filters"),
            call.forward.coefficients(call.forward.at.rows, block)[1],
        )
        raw, logits, numerator, direct = (
            (call.weight(first + i), call.gradient(first + i)) for i in range(4)
        )
        folded_numerator.fold(*_dtypes(shape), True)(
            a, db, da, *numerator, *direct, *_folding(call)
        )
        sizes = call.sizes.ceiling, order, 0, channels
        denominator.step_up_backward(*_dtypes(shape), False)(*raw, *logits, da, *sizes, space)
