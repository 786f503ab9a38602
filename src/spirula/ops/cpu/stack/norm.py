"""A fused stack's batch norm, in two passes each way.

The first takes sums, in float64. They are turned into each channel's terms, which the second
applies: (x - terms[0]) * terms[1] + terms[2], and in backward also + dy * terms[3].
"""

from collections.abc import Callable

from spirula.ops.codegen import (
    FLOAT64,
    Pointer,
    Value,
    constant,
    integer,
    kernel,
    loop,
    maximum,
    pointer,
    variable,
)
from spirula.ops.cpu.stack.layout import Layout
from spirula.ops.cpu.stack.memory import Call, Shape
from spirula.ops.reference.norms import EPSILON


def normalizer(terms: Pointer, pitch: int, lanes: int) -> Callable[[Value], Value]:
    mean, gain, shift = (terms.load(row * pitch, lanes) for row in range(3))
    return lambda x: (x - mean) * gain + shift


@kernel
def add_moments(layout: Layout) -> None:
    """Add the steps of u and of u v to the two rows of `sums`."""
    u, v, sums = pointer(layout.dtype, "u"), pointer(layout.dtype, "v"), pointer(FLOAT64, "sums")
    steps, pitch, lanes = integer("steps"), layout.pitch, layout.lanes
    for column in loop(0, pitch, lanes):
        first, second = (variable(constant(0, FLOAT64.vector(lanes))) for _ in range(2))
        for at in loop(column, steps * pitch, pitch):
            value = u.load(at, lanes).to(FLOAT64)
            first += value
            second += value * v.load(at, lanes).to(FLOAT64)
        for at, total in ((column, first), (pitch + column, second)):
            sums.store(at, sums.load(at, lanes) + total.get())


@kernel
def add_input_gradient(layout: Layout) -> None:
    x, dy, terms, dx = (pointer(layout.dtype, name) for name in ("x", "dy", "terms", "dx"))
    steps, pitch, lanes = integer("steps"), layout.pitch, layout.lanes
    for column in loop(0, pitch, lanes):
        through_moments = normalizer(terms + column, pitch, lanes)
        gain = terms.load(3 * pitch + column, lanes)
        for at in loop(column, steps * pitch, pitch):
            change = through_moments(x.load(at, lanes)) + dy.load(at, lanes) * gain
            dx.store(at, dx.load(at, lanes) + change)


@kernel
def finish_norm(shape: Shape, is_backward: bool) -> None:
    """From every group's sums over `count` steps to a block's terms.

    Forward also keeps the mean and the variance, or reads given ones. Backward writes the weights'
    gradients.
    """
    call, block, count = Call(shape), integer("block"), maximum(1, integer("count")).to(FLOAT64)
    (dtype, width), pitch, first = call.layout, call.layout.pitch, shape.first_weight(block, "norm")
    moments = call.forward.region(call.forward.at.moments) + block * (2 * width)
    for j in loop(width):
        totals = [variable(constant(0, FLOAT64)) for _ in range(2)]
        for group in loop(call.sizes.groups):
            for row, total in enumerate(totals):
                total += call.own.sums(group * call.sizes.blocks + block)[row * pitch + j]
        level, product = (total.get() / count for total in totals)
        if shape.measures and not is_backward:
            moments[j], moments[width + j] = level, maximum(0.0, product - level * level)
        mean, scale = moments[j], 1.0 / (moments[width + j] + EPSILON).sqrt()
        gain = call.weight(first)[j].to(FLOAT64) * scale
        terms = [mean, gain, call.weight(first + 1)[j]]
        if is_backward:
            tilt = (product - level * mean) * scale
            for index, part in enumerate((tilt, level)):
                call.gradient(first + index)[j] = (part * count).to(dtype)
            terms = [mean, -gain * scale * tilt, -gain * level, gain]
        for row, term in enumerate(terms):
            call.own.terms(block)[row * pitch + j] = term.to(dtype)
