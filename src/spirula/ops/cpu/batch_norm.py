"""Batch norm over the real steps of padded rows, in two passes each way."""

import numpy as np
import torch
from torch import Tensor

from spirula.ops.cpu import runtime
from spirula.ops.cpu.jit import Array, kernel
from spirula.ops.cpu.runtime import array
from spirula.ops.cpu.segments import find_segments
from spirula.ops.cpu.simd import WIDE, lanes, load_some, splat, store_some
from spirula.ops.reference.norms import EPSILON

_RUN = 32  # steps summed in registers


@kernel
def _sum(x: Array, dy: Array, lengths: Array, sums: Array, start: int, stop: int) -> None:
    """Add x, x², dy and dy x to `sums`, in float64."""
    _, time, width = x.shape
    for row in range(start, stop):
        for first in range(0, lengths[row], _RUN):
            for j in range(0, width, WIDE):
                a = b = c = d = splat(sums, 0)
                for t in range(first, min(first + _RUN, lengths[row])):
                    at = (row * time + t) * width + j
                    value, other = (
                        load_some(sums, x, at, width - j),
                        load_some(sums, dy, at, width - j),
                    )
                    a, b, c, d = a + value, b + value * value, c + other, d + other * value
                for index, part in enumerate((a, b, c, d)):
                    at = index * width + j
                    store_some(sums, at, width - j, load_some(sums, sums, at, width - j) + part)


@kernel
def _combine(
    x: Array, dy: Array, lengths: Array, terms: Array, y: Array, start: int, stop: int
) -> None:
    """y = (x - mean) * a + dy * b + c, and zero on the padding. `terms` is mean, a, b and c."""
    _, time, width = x.shape
    for row in range(start, stop):
        for t in range(time):
            for j in range(0, width, lanes(x)):
                at, left, value = (row * time + t) * width + j, width - j, splat(x, 0)
                if t < lengths[row]:
                    value = load_some(x, x, at, left) - load_some(x, terms, j, left)
                    value *= load_some(x, terms, width + j, left)
                    value += load_some(x, dy, at, left) * load_some(x, terms, 2 * width + j, left)
                    value += load_some(x, terms, 3 * width + j, left)
                store_some(y, at, left, value)


class _Passes:
    def __init__(self, x: Tensor, dy: Tensor, lengths: Tensor | None) -> None:
        steps = find_segments(len(x), x.shape[1], lengths, None)[:, 1].copy()
        self.x, self.given, self.count = x, (array(x), array(dy), steps), max(1, steps.sum())
        self.jobs = runtime.split(len(x), runtime.threads_for(x.numel()))
        sums = np.zeros((len(self.jobs), 5, x.shape[2]))  # a spare row parts the threads
        runtime.run(lambda i: _sum(*self.given, sums[i], *self.jobs[i]), range(len(self.jobs)))
        self.mean, power, self.level, aligned, _ = sums.sum(0) / self.count
        self.variance = np.maximum(power - self.mean**2, 0)
        self.scale = (self.variance + EPSILON) ** -0.5
        self.tilt = (aligned - self.level * self.mean) * self.scale

    def combine(self, *terms: Array) -> Tensor:
        y = runtime.output(self.x.shape, self.x.dtype)
        rest = np.stack([self.mean, *terms]).astype(self.given[0].dtype), array(y)
        runtime.run(lambda job: _combine(*self.given, *rest, *job), self.jobs)
        return y

    def tensor(self, values: Array) -> Tensor:
        return torch.from_numpy(values).to(self.x.dtype)


@np.errstate(all="ignore")
def forward(
    x: Tensor, weight: Tensor, bias: Tensor, lengths: Tensor | None
) -> tuple[Tensor, Tensor, Tensor]:
    runtime.expect(
        weight=(weight, x.shape[2:]), bias=(bias, x.shape[2:]), lengths=(lengths, x.shape[:1])
    )
    passes = _Passes(x, x, lengths)
    y = passes.combine(array(weight) * passes.scale, np.zeros(len(bias)), array(bias))
    return y, passes.tensor(passes.mean), passes.tensor(passes.variance)


@np.errstate(all="ignore")
def backward(
    dy: Tensor, dmean: Tensor, dvariance: Tensor, x: Tensor, weight: Tensor, bias: Tensor,
    lengths: Tensor | None,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    passes = _Passes(x, dy, lengths)
    gain, count = array(weight) * passes.scale, passes.count
    slope = 2 * array(dvariance) / count - gain * passes.scale * passes.tilt
    dx = passes.combine(slope, gain, array(dmean) / count - gain * passes.level)
    return dx, passes.tensor(passes.tilt * count), passes.tensor(passes.level * count)
