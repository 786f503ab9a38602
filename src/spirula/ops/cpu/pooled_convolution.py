"""An image's first 3 x 3 convolution and 2 x 2 max-pool, with output channels in the lanes.

It has little arithmetic, but its unpooled output is the largest tensor of a small image network.
Here that tensor never exists: backward computes it again.
"""

import numpy as np
import torch
from torch import Tensor

from spirula.ops.cpu import runtime
from spirula.ops.cpu.activations import maximum
from spirula.ops.cpu.jit import Array, inline, kernel
from spirula.ops.cpu.runtime import array
from spirula.ops.cpu.simd import (
    VECTOR_BYTES,
    Vector,
    broadcast,
    if_less,
    lanes,
    load,
    load_some,
    registers,
    splat,
    store,
    store_some,
)


@inline
def _pixel(image: Array, channel: int, corner: int, tap: int, quarter: int) -> Vector:
    row, column = tap // 3 + quarter // 2, tap % 3 + quarter % 2
    return broadcast(image, corner + (channel * image.shape[1] + row) * image.shape[2] + column)


@inline
def _quarters(image: Array, corner: int, taps: Array, sums: Vector) -> Vector:
    """The four convolutions under one pooled output, and the largest."""
    for quarter in range(4):
        sums[quarter] = splat(taps, 0)
    for channel in range(len(image)):
        for tap in range(9):
            weight = load(taps, (9 * channel + tap) * lanes(taps))
            for quarter in range(4):
                sums[quarter] = sums[quarter] + weight * _pixel(
                    image, channel, corner, tap, quarter
                )
    return maximum(maximum(sums[0], sums[1]), maximum(sums[2], sums[3]))


@kernel
def _pool(images: Array, taps: Array, y: Array) -> None:
    sums, (_, rows, columns, width) = registers(splat(y, 0)), y.shape
    for index in range(len(images)):
        for row in range(rows):
            for column in range(columns):
                at = ((index * rows + row) * columns + column) * width
                for group in range(len(taps)):
                    top = _quarters(
                        images[index], 2 * (row * images.shape[3] + column), taps[group], sums
                    )
                    store_some(y, at + group * lanes(y), width - group * lanes(y), top)


@kernel
def _pool_backward(images: Array, taps: Array, dy: Array, dtaps: Array) -> None:
    sums, (_, rows, columns, width), size = registers(splat(dy, 0)), dy.shape, lanes(dy)
    for index in range(len(images)):
        image = images[index]
        for row in range(rows):
            for column in range(columns):
                at, corner = (
                    ((index * rows + row) * columns + column) * width,
                    2 * (row * image.shape[2] + column),
                )
                for group in range(len(taps)):
                    top = _quarters(image, corner, taps[group], sums)
                    unclaimed = load_some(dy, dy, at + group * size, width - group * size)
                    for quarter in range(4):  # the first to reach the top takes the gradient
                        sums[quarter] = if_less(sums[quarter], top, splat(dy, 0), unclaimed)
                        unclaimed -= sums[quarter]
                    for channel in range(len(image)):
                        for tap in range(9):
                            to = ((group * len(image) + channel) * 9 + tap) * size
                            total = load(dtaps, to)
                            for quarter in range(4):
                                total += sums[quarter] * _pixel(
                                    image, channel, corner, tap, quarter
                                )
                            store(dtaps, to, total)


def _prepare(weight: Tensor, images: Tensor) -> tuple[Array, Array, list[slice]]:
    """Padded images, taps as (groups, channels * 9, lanes), and each thread's images."""
    size = VECTOR_BYTES // weight.element_size()
    flat = np.pad(array(weight).reshape(len(weight), -1), ((0, -len(weight) % size), (0, 0)))
    taps = np.ascontiguousarray(flat.reshape(-1, size, flat.shape[1]).transpose(0, 2, 1))
    spans = runtime.split(len(images), runtime.threads_for(images.numel() * len(weight) / 2))
    padded = np.pad(array(images), ((0, 0), (0, 0), (1, 1), (1, 1)))
    return padded, taps, [slice(*span) for span in spans]


def output_shape(weight: Tensor, images: Tensor) -> tuple[int, ...]:
    return images.shape[0], images.shape[2] // 2, images.shape[3] // 2, weight.shape[0]


def forward(weight: Tensor, images: Tensor) -> Tensor:
    runtime.expect(
        images=(images, (len(images), weight.shape[1], *images.shape[2:4])),
        weight=(weight, (*weight.shape[:2], 3, 3)),
    )
    (padded, taps, jobs), y = (
        _prepare(weight, images),
        runtime.output(output_shape(weight, images), weight.dtype),
    )
    runtime.run(lambda job: _pool(padded[job], taps, array(y)[job]), jobs)
    return y


def backward(dy: Tensor, weight: Tensor, images: Tensor) -> list[Tensor]:
    (padded, taps, jobs), gradient = _prepare(weight, images), array(dy)
    shares = runtime.aligned((len(jobs), *taps.shape), taps.dtype, zeroed=True)
    runtime.run(
        lambda i: _pool_backward(padded[jobs[i]], taps, gradient[jobs[i]], shares[i]),
        range(len(jobs)),
    )
    total = shares.sum(0).transpose(0, 2, 1).reshape(-1, *weight.shape[1:])[: len(weight)]
    return [torch.from_numpy(total.copy())]
