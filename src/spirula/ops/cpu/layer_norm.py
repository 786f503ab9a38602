"""Layer norm. Torch's pays a fixed cost for each row, which narrow rows never earn back."""

import torch
from torch import Tensor

from spirula.ops.cpu import runtime
from spirula.ops.cpu.jit import Array, inline, kernel
from spirula.ops.cpu.runtime import array, rows
from spirula.ops.cpu.simd import lane, lanes, load_some, splat, store_some, total
from spirula.ops.reference.norms import EPSILON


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


@kernel
def _norm(x: Array, weight: Array, bias: Array, y: Array, start: int, stop: int) -> None:
    width = x.shape[1]
    for at in range(start * width, stop * width, width):
        rescale(y, at, width, centre(x, at, y, at, width, True, EPSILON), weight, bias)


@kernel
def _norm_backward(
    dy: Array, x: Array, weight: Array, dx: Array, sums: Array, start: int, stop: int
) -> None:
    width = x.shape[1]
    for at in range(start * width, stop * width, width):
        scale = centre(x, at, dx, at, width, True, EPSILON)
        level, tilt = splat(x, 0), splat(x, 0)
        for j in range(0, width, lanes(x)):
            left = width - j
            gradient, gain = load_some(x, dy, at + j, left), load_some(x, weight, j, left)
            aligned = gradient * load_some(x, dx, at + j, left) * scale
            level, tilt = level + gradient * gain, tilt + aligned * gain
            store_some(sums, j, left, load_some(x, sums, j, left) + aligned)
            store_some(sums, width + j, left, load_some(x, sums, width + j, left) + gradient)
        level, tilt = total(level) * (1 / width), total(tilt) * (scale / width)
        for j in range(0, width, lanes(x)):
            left = width - j
            gradient = load_some(x, dy, at + j, left) * load_some(x, weight, j, left)
            gradient -= level + load_some(x, dx, at + j, left) * tilt
            store_some(dx, at + j, left, gradient * scale)


def forward(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    runtime.expect(weight=(weight, x.shape[-1:]), bias=(bias, x.shape[-1:]))
    y = runtime.output(x.shape, x.dtype)
    given = rows(x), array(weight), array(bias), rows(y)
    runtime.run(lambda job: _norm(*given, *job), runtime.split_rows(x))
    return y


def backward(dy: Tensor, x: Tensor, weight: Tensor, bias: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    jobs, dx = runtime.split_rows(x), runtime.output(x.shape, x.dtype)
    sums = torch.zeros(len(jobs), 3, len(bias), dtype=x.dtype)  # a spare row parts the threads
    given, shares = (rows(dy), rows(x), array(weight), rows(dx)), array(sums)
    runtime.run(lambda i: _norm_backward(*given, shares[i], *jobs[i]), range(len(jobs)))
    return dx, sums[:, 0].sum(0), sums[:, 1].sum(0)
