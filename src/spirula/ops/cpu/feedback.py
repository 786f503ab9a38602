"""The loops of a filter with a nonlinear feedback. `reference/feedback.py` defines it."""

from collections.abc import Callable

from spirula.ops.codegen import (
    FLOAT64,
    Index,
    Pointer,
    Value,
    integer,
    kernel,
    loop,
    maximum,
    minimum,
    pointer,
    variable,
    where,
)
from spirula.ops.codegen.activations import tanh


def advance(
    read: Callable[[Value, Value], Value], write: Callable[[Value, Value, Value], None],
    a: Pointer, c: Pointer, curve: Pointer, state: Pointer,
    steps: Value, channels: Index, order: Index,
) -> None:  # fmt: skip
    """One row. `read` and `write` take a step and a channel."""
    for j in loop(channels, name="j"):
        square, cube, step, kink, sharpness, level, reach = (
            curve[i * channels + j] for i in range(7)
        )
        shape = square, cube, step, kink, sharpness
        resting = _bend(level, *shape)
        for t in loop(steps, name="t"):
            echo = state[j]
            write(t, j, v := read(t, j) + echo)
            force = _bend(level + minimum(reach, maximum(-reach, v)), *shape) - resting
            for k in loop(order, name="k"):
                later = where(k + 1 < order, state[minimum(k + 1, order - 1) * channels + j], 0.0)
                new = later + c[j * order + k] * force - a[j * order + k] * echo
                state[k * channels + j] = where(abs(new) < 1e-200, 0.0, new)  # no denormals


def _bend(
    v: Value, square: Value, cube: Value, step: Value, kink: Value, sharpness: Value
) -> Value:
    return v * v * (square + cube * v) + (step + kink * v) * tanh(sharpness * v)


@kernel
def forward() -> None:
    """x becomes v, and the state moves on."""
    x, a, c, curve, state = (pointer(FLOAT64) for _ in range(5))
    batch, steps, channels, order = (integer() for _ in range(4))
    for row in loop(batch):
        own = x + row * steps * channels
        advance(
            lambda t, j: own[t * channels + j],  # noqa: B023
            lambda t, j, v: own.__setitem__(t * channels + j, v),  # noqa: B023
            *(a, c, curve, state + row * order * channels, steps, channels, order),
        )


@kernel
def backward() -> None:
    """The gradients of v and of the last state become those of x and of the first."""
    gradient, a, c, slopes, state = (pointer(FLOAT64) for _ in range(5))
    batch, steps, channels, order = (integer() for _ in range(4))
    for line in loop(batch * channels):
        row, j = line // channels, line % channels
        own = state + (row * order * channels + j)
        for t in loop(steps - 1, -1, -1):
            at = (row * steps + t) * channels + j
            total, echo = variable(gradient[at]), variable(0.0 * slopes[at])
            for k in loop(order - 1, -1, -1):
                total += slopes[at] * c[j * order + k] * own[k * channels]
                echo += a[j * order + k] * own[k * channels]
                own[k * channels] = own[maximum(k - 1, 0) * channels]
            gradient[at], own[0] = total.get(), total.get() - echo.get()
