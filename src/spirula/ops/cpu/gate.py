"""A bias, a GLU and a residual sum in one pass. Torch takes five, and is slow on narrow rows."""

import torch
from torch import Tensor

from spirula.ops.cpu import runtime
from spirula.ops.cpu.activations import sigmoid
from spirula.ops.cpu.jit import Array, inline, kernel
from spirula.ops.cpu.runtime import array, rows
from spirula.ops.cpu.simd import Vector, lanes, load_some, store_some


@inline
def _halves(both: Array, bias: Array, row: int, column: int) -> tuple[Vector, Vector]:
    width = len(bias) // 2
    at, left = 2 * row * width + column, width - column
    value = load_some(both, both, at, left) + load_some(both, bias, column, left)
    gate = load_some(both, both, at + width, left) + load_some(both, bias, width + column, left)
    return value, sigmoid(both, gate)


@kernel
def _gate(x: Array, both: Array, bias: Array, y: Array, start: int, stop: int) -> None:
    width = x.shape[1]
    for row in range(start, stop):
        for column in range(0, width, lanes(x)):
            value, gate = _halves(both, bias, row, column)
            at, left = row * width + column, width - column
            store_some(y, at, left, load_some(x, x, at, left) + value * gate)


@kernel
def _gate_backward(
    dy: Array, both: Array, bias: Array, dboth: Array, dbias: Array, start: int, stop: int
) -> None:
    width = dy.shape[1]
    for row in range(start, stop):
        for column in range(0, width, lanes(dy)):
            value, gate = _halves(both, bias, row, column)
            left = width - column
            dvalue = load_some(dy, dy, row * width + column, left) * gate
            for at, gradient in (
                (column, dvalue),
                (width + column, dvalue * (value - value * gate)),
            ):
                store_some(dboth, 2 * row * width + at, left, gradient)
                store_some(dbias, at, left, load_some(dy, dbias, at, left) + gradient)


def _jobs(x: Tensor) -> list[tuple[int, int]]:
    return runtime.split(x.numel() // x.shape[-1], runtime.threads_for(x.numel()))


def forward(x: Tensor, both: Tensor, bias: Tensor) -> Tensor:
    width = 2 * x.shape[-1]
    runtime.expect(gates=(both, (*x.shape[:-1], width)), bias=(bias, (width,)))
    y = runtime.output(x.shape, x.dtype)
    arrays = rows(x), rows(both), array(bias), rows(y)
    runtime.run(lambda job: _gate(*arrays, *job), _jobs(x))
    return y


def backward(dy: Tensor, x: Tensor, both: Tensor, bias: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    jobs, dboth = _jobs(x), runtime.output(both.shape, both.dtype)
    # A spare cache line keeps the threads' sums apart.
    dbias = runtime.output((len(jobs), len(bias) + 16), bias.dtype, zeroed=True)
    arrays, sums = (rows(dy), rows(both), array(bias), rows(dboth)), array(dbias)
    runtime.run(lambda i: _gate_backward(*arrays, sums[i], *jobs[i]), range(len(jobs)))
    dx = dy.clone(memory_format=torch.contiguous_format)
    return dx, dboth, dbias[:, : len(bias)].sum(0)
