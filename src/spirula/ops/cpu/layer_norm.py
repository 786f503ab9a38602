"""The rows of a stream's layer norm."""

from spirula.ops.cpu.jit import Array, inline
from spirula.ops.cpu.simd import lane, lanes, load_some, splat, store_some, total


@inline
def centre(
    x: Array, at: int, y: Array, to: int, width: int, subtract: bool, epsilon: float
) -> float:
    """Copy a row to y, less its mean if `subtract`. Returns the scale that gives it unit power."""
    mean, power = splat(x, 0), splat(x, 0)
    for j in range(0, width * subtract, lanes(x)):
        mean += load_some(x, x, at + j, width - j)
    mean = total(mean) * (1 / width)
    for j in range(0, width, lanes(x)):
        store_some(y, to + j, width - j, load_some(x, x, at + j, width - j) - mean)
        centred = load_some(y, y, to + j, width - j)
        power += centred * centred
    scale: float = 1 / (lane(total(power), 0) / width + epsilon) ** 0.5
    return scale


@inline
def rescale(y: Array, to: int, width: int, scale: float, weight: Array, bias: Array) -> None:
    for j in range(0, width, lanes(y)):
        left = width - j
        value = load_some(y, y, to + j, left) * scale * load_some(y, weight, j, left)
        store_some(y, to + j, left, value + load_some(y, bias, j, left))
