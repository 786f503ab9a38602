"""A stack of dense blocks in one buffer, with one product for each layer."""

from collections.abc import Iterator

import numpy as np
from torch import Tensor

from spirula.ops.cpu import runtime
from spirula.ops.cpu.activations import sigmoid, tanh
from spirula.ops.cpu.jit import Array, inline, kernel
from spirula.ops.cpu.matmul import multiply
from spirula.ops.cpu.runtime import aligned, array, rows
from spirula.ops.cpu.simd import Vector, lanes, load_some, splat, store_some

_GROUP_BYTES = 1 << 22  # of the output; rows go in groups so that work space stays small


@inline
def open_gate(
    z: Array, at: int, bias: Array, past: Array, behind: int, column: int
) -> tuple[Vector, Vector]:
    """A vector of outputs and of their gates. `behind` locates the past term, or is negative."""
    filters = len(bias) // 2
    count, at = filters - column, at + 2 * filters + column
    value = load_some(z, z, at, count) + load_some(z, bias, column, count)
    gate = load_some(z, z, at + filters, count) + load_some(z, bias, filters + column, count)
    if behind >= 0:
        value += load_some(z, past, behind + column, count)
        gate += load_some(z, past, behind + filters + column, count)
    opening = sigmoid(z, gate)
    return tanh(z, value) * opening, opening


@kernel
def _gate(
    z: Array, bias: Array, age: Array, dilation: int, y: Array, width: int, gates: Array,
    start: int, stop: int,
) -> None:  # fmt: skip
    filters, stride = gates.shape[1], z.shape[1]
    for row in range(start, stop):
        behind = (row - dilation) * stride if age[row] >= dilation else -1
        for column in range(0, filters, lanes(z)):
            output, opening = open_gate(z, row * stride, bias, z, behind, column)
            store_some(y, row * y.shape[1] + width + column, filters - column, output)
            store_some(gates, row * filters + column, filters - column, opening)


@kernel
def _gate_backward(
    dy: Array, y: Array, width: int, gates: Array, age: Array, dilation: int, dz: Array,
    dbias: Array,
) -> None:  # fmt: skip
    filters, stride = gates.shape[1], dz.shape[1]
    for row in range(len(y)):
        for column in range(0, filters, lanes(y)):
            at, count = row * y.shape[1] + width + column, filters - column
            gradient, output = load_some(y, dy, at, count), load_some(y, y, at, count)
            opening = load_some(y, gates, row * filters + column, count)
            dvalue = gradient * (opening - output * (output / opening))
            dgate = gradient * (output - output * opening)
            for to, value in ((column, dvalue), (filters + column, dgate)):
                store_some(dz, row * stride + to, count, splat(y, 0))
                store_some(dz, row * stride + 2 * filters + to, count, value)
                if age[row] >= dilation:
                    store_some(dz, (row - dilation) * stride + to, count, value)
                store_some(dbias, to, count, load_some(y, dbias, to, count) + value)


def _layers(weights: Array, channels: int, biases: Tensor) -> Iterator[tuple[int, int, Array]]:
    """Each layer's number, input width and (4 * filters, width) matrix."""
    (layers, both), used = biases.shape, 0
    for layer in range(layers):
        width = channels + layer * both // 2
        yield layer, width, weights[used : used + 2 * both * width].reshape(-1, width)
        used += 2 * both * width


def _groups(y: Tensor, filters: int, age: Tensor | None) -> tuple[list[slice], Array, Array]:
    """Runs of whole rows, the age of each step, and room for one run's products."""
    batch, time, _ = y.shape
    spans = runtime.split(batch, min(batch, -(-y.nbytes // _GROUP_BYTES)))
    ages = np.tile(np.arange(time), batch) if age is None else array(age).reshape(-1)
    # The padding keeps a column's elements out of each other's cache sets.
    shape = max(stop - start for start, stop in spans) * time, 4 * filters + 16
    z = aligned(shape, f"f{y.element_size()}")
    return [slice(start * time, stop * time) for start, stop in spans], ages, z


def forward(
    x: Tensor, weights: Tensor, biases: Tensor, dilation: int, age: Tensor | None
) -> tuple[Tensor, Tensor]:
    (batch, time, channels), filters = x.shape, biases.shape[1] // 2
    size = sum(4 * filters * (channels + layer * filters) for layer in range(len(biases)))
    runtime.expect(
        weights=(weights, (size,)),
        biases=(biases, (len(biases), 2 * filters)),
        age=(age, (batch, time)),
    )
    y = runtime.output((batch, time, channels + len(biases) * filters), x.dtype)
    gates = runtime.output((len(biases), batch * time, filters), x.dtype)
    y[..., :channels] = x
    (groups, ages, space), bias = _groups(y, filters, age), array(biases)

    def work(span: tuple[int, int]) -> None:
        _gate(z, bias[layer], ages[group], dilation << layer, buffer, width, kept[layer], *span)

    for group in groups:
        buffer, kept = rows(y)[group], array(gates)[:, group]
        z = space[: len(buffer)]
        jobs = runtime.split(len(buffer), runtime.threads_for(2 * len(buffer) * filters))
        for layer, width, matrix in _layers(array(weights), channels, biases):  # noqa: B007
            multiply(buffer[:, :width], matrix.T, z[:, : 4 * filters])
            runtime.run(work, jobs)
    return y, gates


def backward(
    dy: Tensor, y: Tensor, gates: Tensor, x: Tensor, weights: Tensor, biases: Tensor,
    dilation: int, age: Tensor | None,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    channels, filters = x.shape[2], gates.shape[2]
    dx, dweights = runtime.output(x.shape, x.dtype), runtime.output(weights.shape, x.dtype)
    dbiases = runtime.output(biases.shape, x.dtype, zeroed=True)
    (groups, ages, space), dbias, incoming = (
        _groups(y, filters, age),
        array(dbiases),
        dy.flatten(0, 1),
    )
    both = (list(_layers(array(flat), channels, biases))[::-1] for flat in (weights, dweights))
    layers, running = (
        list(zip(*both, strict=True)),
        runtime.output((len(space), y.shape[2]), x.dtype),
    )
    for group in groups:
        buffer, kept = rows(y)[group], array(gates)[:, group]
        gradient, dz = array(running[: len(buffer)].copy_(incoming[group])), space[: len(buffer)]
        products = dz[:, : 4 * filters]
        for (layer, width, matrix), (_, _, dmatrix) in layers:
            late = dilation << layer
            _gate_backward(
                gradient, buffer, width, kept[layer], ages[group], late, dz, dbias[layer]
            )
            multiply(products, matrix, gradient[:, :width], gradient[:, :width])
            multiply(products.T, buffer[:, :width], dmatrix, dmatrix if group.start else None)
        rows(dx)[group] = gradient[:, :channels]
    return dx, dweights, dbiases


def outputs_like(x: Tensor, _: Tensor, biases: Tensor, *__: object) -> tuple[Tensor, Tensor]:
    (batch, time, channels), layers, filters = x.shape, biases.shape[0], biases.shape[1] // 2
    y = x.new_empty(batch, time, channels + layers * filters)
    return y, x.new_empty(layers, batch * time, filters)
