"""Batch norm over the real steps of padded rows, in two passes each way.

The first pass takes sums, in float64. They are turned into each channel's terms, which the second
applies. A fused stack uses the same kernels.
"""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from spirula.ops.codegen import (
    FLOAT64,
    INT64,
    Index,
    Kernel,
    Pointer,
    Type,
    Value,
    constant,
    integer,
    kernel,
    loop,
    maximum,
    minimum,
    pointer,
    tiles,
    type_of,
    variable,
)
from spirula.ops.cpu import runtime
from spirula.ops.cpu.runtime import dense
from spirula.ops.cpu.threads import launch, split, threads_for
from spirula.ops.reference.norms import EPSILON

TERMS = 4  # y = (x - terms[0]) * terms[1] + terms[2], and in backward also + dy * terms[3]
_RUN = 32  # steps that go through the registers for one vector of channels


def normalizer(
    terms: Pointer, pitch: Index, lanes: int, count: "Index | None" = None
) -> Callable[[Value], Value]:
    mean, gain, shift = (terms.load(row * pitch, lanes, count) for row in range(3))
    return lambda x: (x - mean) * gain + shift


def _runs(steps: Value, width: Value, lanes: int) -> Iterator[tuple[Index, Index, Iterator[Value]]]:
    """A vector of channels, its mask, and its places in a run of steps."""
    for first in loop(0, steps, _RUN):
        for column, count in tiles(width, lanes):
            yield (
                column,
                count,
                loop(first * width + column, minimum(first + _RUN, steps) * width, width),
            )


@kernel
def add_moments(dtype: Type) -> None:
    """Add u and u v, each (steps, width), to the two rows of `sums`."""
    u, v, sums = pointer(dtype, "u"), pointer(dtype, "v"), pointer(FLOAT64, "sums")
    steps, width, lanes = integer("steps"), integer("width"), dtype.vector().lanes
    for column, count, places in _runs(steps, width, lanes):
        first, second = (variable(constant(0, FLOAT64.vector(lanes))) for _ in range(2))
        for at in places:
            value = u.load(at, lanes, count).to(FLOAT64)
            first += value
            second += value * v.load(at, lanes, count).to(FLOAT64)
        for at, total in ((column, first), (width + column, second)):
            sums.store(at, sums.load(at, lanes, count) + total.get(), count)


@kernel
def apply_terms(dtype: Type, has_dy: bool, adds: bool) -> None:
    x, dy, terms, y = (pointer(dtype, name) for name in ("x", "dy", "terms", "y"))
    steps, width, lanes = integer("steps"), integer("width"), dtype.vector().lanes
    for column, count, places in _runs(steps, width, lanes):
        normalize = normalizer(terms + column, width, lanes, count)
        gain = terms.load(3 * width + column, lanes, count)
        for at in places:
            value = normalize(x.load(at, lanes, count))
            value = value + dy.load(at, lanes, count) * gain if has_dy else value
            y.store(at, value + y.load(at, lanes, count) if adds else value, count)


class _Totals:
    """The parameters that find every job's sums, each (2, pitch), and how many steps they hold."""

    def __init__(self) -> None:
        self.sums, self.jobs, self.stride = pointer(FLOAT64, "sums"), integer(), integer()
        self.count, self.width, self.pitch = maximum(1, integer()).to(FLOAT64), integer(), integer()

    def means(self, channel: Value) -> list[Value]:
        totals = [variable(constant(0, FLOAT64)) for _ in range(2)]
        for job in loop(self.jobs):
            for row, total in enumerate(totals):
                total += self.sums[job * self.stride + row * self.pitch + channel]
        return [total.get() / self.count for total in totals]


@kernel
def forward_terms(dtype: Type) -> None:
    """From the sums of x and x². It also writes the mean and variance, as (2, width)."""
    totals, moments = _Totals(), pointer(FLOAT64, "moments")
    weight, bias, terms = (pointer(dtype, name) for name in ("weight", "bias", "terms"))
    for j in loop(totals.width):
        mean, power = totals.means(j)
        variance = maximum(0.0, power - mean * mean)
        moments[j], moments[totals.width + j] = mean, variance
        gain = weight[j].to(FLOAT64) / (variance + EPSILON).sqrt()
        for row, term in enumerate((mean, gain, bias[j])):
            terms[row * totals.pitch + j] = term.to(dtype)


@kernel
def backward_terms(dtype: Type) -> None:
    """From the sums of dy and dy x. It also writes the gradients of the weight and the bias."""
    totals, moments = _Totals(), pointer(FLOAT64, "moments")
    weight, dweight, dbias, terms = (pointer(dtype) for _ in range(4))
    for j in loop(totals.width):
        (level, aligned), mean = totals.means(j), moments[j]
        scale = 1.0 / (moments[totals.width + j] + EPSILON).sqrt()
        tilt, gain = (aligned - level * mean) * scale, weight[j].to(FLOAT64) * scale
        dweight[j], dbias[j] = ((part * totals.count).to(dtype) for part in (tilt, level))
        for row, term in enumerate((mean, -gain * scale * tilt, -gain * level, gain)):
            terms[row * totals.pitch + j] = term.to(dtype)


@kernel
def _each_row(dtype: Type, task: str) -> None:
    """One of the passes, on a job's rows."""
    x, dy, terms, y = (pointer(dtype, name) for name in ("x", "dy", "terms", "y"))
    lengths, time, width = pointer(INT64, "lengths"), integer("time"), integer("width")
    sums, first, stop = pointer(FLOAT64, "sums"), integer("first"), integer("stop")
    for row in loop(first, stop):
        at = row * time * width
        if task == "sum":
            add_moments(dtype)(dy + at, x + at, sums, lengths[row], width)
        else:
            apply = apply_terms(dtype, task == "backward", False)
            apply(x + at, dy + at, terms, y + at, lengths[row], width)


class _Passes:
    """The passes over one input. Making them takes its moments, and the terms of `forward`."""

    def __init__(self, x: Tensor, weight: Tensor, bias: Tensor, lengths: Tensor | None) -> None:
        batch, time, width = x.shape
        runtime.expect(
            weight=(weight, (width,)), bias=(bias, (width,)), lengths=(lengths, (batch,))
        )
        self.x, self.weight, self.dtype = dense(x), dense(weight), type_of(x.dtype)
        self.lengths, self.count = runtime.real_steps(lengths, batch, time)
        self.rows = split(batch, threads_for(x.numel() / 4))
        self.y = runtime.output(x.shape, x.dtype, zeroed=self.count < batch * time)
        self.terms = runtime.output((TERMS, width), x.dtype)
        self.moments = runtime.output((2, width), torch.float64)
        self.take_terms(forward_terms(self.dtype), self.x, dense(bias))

    def run(self, task: str, dy: Tensor, jobs: list[tuple[int, ...]] | None = None) -> Tensor:
        tensors = self.x, dy, self.terms, self.y, self.lengths
        shared = *(tensor.data_ptr() for tensor in tensors), *self.x.shape[1:]
        launch(_each_row(self.dtype, task), shared, jobs or [(0, *rows) for rows in self.rows])
        return self.y

    def take_terms(self, finish: Kernel, dy: Tensor, *others: Tensor) -> None:
        width = len(self.weight)
        sums = runtime.Sums(self.rows, torch.float64, (2, width))
        self.run("sum", dy, sums.jobs)
        totals = sums.address(0), len(self.rows), sums.stride, self.count, width, width
        finish(*totals, self.moments, self.weight, *others, self.terms)


def forward(
    x: Tensor, weight: Tensor, bias: Tensor, lengths: Tensor | None
) -> tuple[Tensor, Tensor]:
    passes = _Passes(x, weight, bias, lengths)
    return passes.run("forward", passes.x), passes.moments.to(x.dtype)


def backward(
    dy: Tensor, _: Tensor, x: Tensor, weight: Tensor, bias: Tensor, lengths: Tensor | None
) -> tuple[Tensor, Tensor, Tensor]:
    passes, dy = _Passes(x, weight, bias, lengths), dense(dy)
    dweight, dbias = (runtime.output(bias.shape, x.dtype) for _ in range(2))
    passes.take_terms(backward_terms(passes.dtype), dy, dweight, dbias)
    return passes.run("backward", dy), dweight, dbias
