"""A few causal taps for each channel, applied directly."""

import numpy as np
import torch
from torch import Tensor

from spirula.ops.cpu import runtime
from spirula.ops.cpu.jit import Array, kernel
from spirula.ops.cpu.runtime import array, rows
from spirula.ops.cpu.simd import lanes, load_some, splat, store_some


@kernel
def _convolve(
    x: Array, taps: Array, bias: Array, age: Array, y: Array, start: int, stop: int
) -> None:
    width = x.shape[1]
    for row in range(start, stop):
        for j in range(0, width, lanes(x)):
            left = width - j
            value = load_some(x, bias, j, left)
            for lag in range(min(len(taps), age[row] + 1)):
                past = load_some(x, x, (row - lag) * width + j, left)
                value += past * load_some(x, taps, lag * width + j, left)
            store_some(y, row * width + j, left, value)


@kernel
def _convolve_backward(
    dy: Array, x: Array, taps: Array, age: Array, dx: Array, sums: Array, start: int, stop: int
) -> None:
    """`sums` gets the gradients of the taps, and then the bias's."""
    width = x.shape[1]
    for row in range(start, stop):
        for j in range(0, width, lanes(x)):
            at, left = row * width + j, width - j
            value, gradient = load_some(x, x, at, left), splat(x, 0)
            for lag in range(min(len(taps), len(x) - row)):
                if age[row + lag] < lag:
                    continue
                tap, later = lag * width + j, load_some(x, dy, at + lag * width, left)
                gradient += later * load_some(x, taps, tap, left)
                store_some(sums, tap, left, load_some(x, sums, tap, left) + later * value)
            store_some(dx, at, left, gradient)
            own, to = load_some(x, dy, at, left), taps.size + j
            store_some(sums, to, left, load_some(x, sums, to, left) + own)


def _ages(x: Tensor, age: Tensor | None) -> Array:
    steps = np.arange(x.shape[1])
    return np.tile(steps, len(x)) if age is None else np.minimum(array(age), steps).ravel()


def forward(x: Tensor, taps: Tensor, bias: Tensor, age: Tensor | None) -> Tensor:
    width = x.shape[2]
    runtime.expect(taps=(taps, (len(taps), width)), bias=(bias, (width,)), age=(age, x.shape[:2]))
    y = runtime.output(x.shape, x.dtype)
    given = rows(x), array(taps), array(bias), _ages(x, age), rows(y)
    runtime.run(lambda job: _convolve(*given, *job), runtime.split_rows(x))
    return y


def backward(
    dy: Tensor, x: Tensor, taps: Tensor, bias: Tensor, age: Tensor | None
) -> tuple[Tensor, Tensor, Tensor]:
    jobs, dx = runtime.split_rows(x), runtime.output(x.shape, x.dtype)
    # A spare row parts the threads.
    sums = torch.zeros(len(jobs), len(taps) + 2, len(bias), dtype=x.dtype)
    given, shares = (rows(dy), rows(x), array(taps), _ages(x, age), rows(dx)), array(sums)
    runtime.run(lambda i: _convolve_backward(*given, shares[i], *jobs[i]), range(len(jobs)))
    return dx, sums[:, :-2].sum(0), sums[:, -2].sum(0)
