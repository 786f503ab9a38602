"""An image's first 3 x 3 convolution and 2 x 2 max-pool, with output channels in the lanes.

It has little arithmetic, but its unpooled output is the largest tensor of a small image network.
Here that tensor never exists: backward computes it again.
"""

import functools
import itertools
from collections.abc import Iterator

import torch.nn.functional as F
from torch import Tensor

from spirula.ops.codegen import (
    Type,
    Value,
    constant,
    integer,
    kernel,
    loop,
    maximum,
    pointer,
    tiles,
    type_of,
    variable,
    where,
)
from spirula.ops.cpu import runtime
from spirula.ops.cpu.linear import Matrix
from spirula.ops.cpu.runtime import addresses, dense
from spirula.ops.cpu.threads import launch, split, threads_for

_QUARTERS = list(itertools.product(range(2), repeat=2))


@kernel
def _pool(dtype: Type, is_backward: bool) -> None:
    """Images are padded, and taps are (channels * 9, width). Backward, y is a gradient."""
    channels, rows, columns, width = (integer(n) for n in ("channels", "rows", "columns", "width"))
    images, zero = Matrix(pointer(dtype, "images"), 2 * columns + 2), constant(0, dtype.vector())
    taps, y, dtaps = (Matrix(pointer(dtype, name), width) for name in ("taps", "y", "dtaps"))
    height = 2 * rows + 2

    def patches(corner: Matrix) -> Iterator[tuple[Value, list[Value]]]:
        """Each tap's row, and the pixel that it meets under each quarter of an output."""
        for channel in loop(channels):
            patch = corner.at(channel * height)
            pixels = {at: patch.at(*at).data[0] for at in itertools.product(range(4), repeat=2)}
            for tap, (i, j) in enumerate(itertools.product(range(3), repeat=2)):
                yield 9 * channel + tap, [pixels[i + down, j + right] for down, right in _QUARTERS]

    for index in loop(integer("start"), integer("stop")):
        for group, count in tiles(width, zero.type.lanes):
            for row in loop(rows):
                for column in loop(columns):
                    corner = images.at(index * channels * height + 2 * row, 2 * column)
                    place, sums = (
                        (index * rows + row) * columns + column,
                        [variable(zero) for _ in _QUARTERS],
                    )
                    for tap, pixels in patches(corner):
                        weight = taps.load(tap, group, count)
                        for total, pixel in zip(sums, pixels, strict=True):
                            total += weight * pixel
                    values = [total.get() for total in sums]
                    top = functools.reduce(maximum, values)
                    if not is_backward:
                        y.store(place, group, count, top)
                        continue
                    unclaimed, shares = y.load(place, group, count), []
                    for value in values:  # the first to reach the top takes the gradient
                        shares.append(where(value < top, 0.0, unclaimed))
                        unclaimed -= shares[-1]
                    for tap, pixels in patches(corner):
                        terms = (share * pixel for share, pixel in zip(shares, pixels, strict=True))
                        dtaps.store(tap, group, count, sum(terms, dtaps.load(tap, group, count)))


def _launch(weight: Tensor, images: Tensor, y: Tensor, is_backward: bool) -> runtime.Sums:
    taps, padded = dense(weight.flatten(1).T), dense(F.pad(images, (1, 1, 1, 1)))
    jobs = split(len(images), threads_for(images.numel() * len(weight) / 4))
    sums = runtime.Sums(jobs, weight.dtype, taps.shape if is_backward else (0,))
    shared = images.shape[1], *y.shape[1:], *addresses(padded, taps, y)
    launch(_pool(type_of(weight.dtype), is_backward), shared, sums.jobs)
    return sums


def output_shape(weight: Tensor, images: Tensor) -> tuple[int, ...]:
    return images.shape[0], images.shape[2] // 2, images.shape[3] // 2, weight.shape[0]


def forward(weight: Tensor, images: Tensor) -> Tensor:
    runtime.expect(
        images=(images, (len(images), weight.shape[1], *images.shape[2:4])),
        weight=(weight, (*weight.shape[:2], 3, 3)),
    )
    y = runtime.output(output_shape(weight, images), weight.dtype)
    _launch(weight, images, y, is_backward=False)
    return y


def backward(dy: Tensor, weight: Tensor, images: Tensor) -> list[Tensor]:
    (dtaps,) = _launch(weight, images, dense(dy), is_backward=True).totals()
    return [dense(dtaps.T.reshape(weight.shape))]
