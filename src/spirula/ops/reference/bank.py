"""A bank of fixed filters, and the statistics of its responses that are pooled over time."""

import functools
import itertools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

Word = dict[int, bool]  # for a few kernels, whether each response is above its threshold

TAPS, KERNELS, INTERVALS = 8, 8, 4
WORDS = {0: True, 1: True, 3: True}, {0: True, 2: False, 3: False}
STATISTICS = KERNELS * (len(WORDS) + 1)  # of one channel
RIVAL = 0.9  # a response scores where it exceeds this share of the largest one
FLOOR = 1e-4  # under each square root, whose slope at zero would amplify rounding errors

Filter = Callable[[int, Tensor], Tensor]  # applies the section with this index


class BankWeights(NamedTuple):
    """The last axis of each is the channel."""

    # (3, 5, channels): b0, b1, b2, a1 and a2 of the band-pass, the low-pass and the all-pass.
    sections: Tensor  # The last two are of first order.
    curve: Tensor  # (4, channels): level, linear, rectified and compression
    kernels: Tensor  # (KERNELS, TAPS, channels)
    ramps: Tensor  # (KERNELS, 2, channels): the slope and offset of a soft threshold


def taps(x: Tensor, first: Tensor, curve: Tensor, apply: Filter) -> list[Tensor]:
    """Filter x, bend it, smooth it, and pass it down a line of all-pass delays.

    Each filter starts as if the input had always had its `first` value.
    """
    level, linear, rectified, compression = curve

    def bend(u: Tensor) -> Tensor:
        return torch.div(linear * u + rectified * u.abs(), (1 + compression * u.abs()).sqrt())

    resting = bend(start := level * first)
    line = [apply(1, bend(apply(0, x - first) + start) - resting)]
    while len(line) < TAPS:
        line.append(apply(2, line[-1]))
    return [tap + resting for tap in line]


def responses(line: Sequence[Tensor], kernels: Tensor) -> list[Tensor]:
    """Each kernel's weighted sum of the taps."""
    return [functools.reduce(operator.add, map(operator.mul, line, kernel)) for kernel in kernels]


def spell(word: Word, above: Sequence[Any]) -> list[Any]:
    """A word's soft truth, from each kernel onward. `above` is 1 where a response is high."""
    sides = {True: above, False: [1.0 - bit for bit in above] if False in word.values() else []}
    return [
        functools.reduce(operator.mul, (sides[high][(k + i) % KERNELS] for i, high in word.items()))
        for k in range(KERNELS)
    ]


def statistics(line: Sequence[Tensor], kernels: Tensor, ramps: Tensor) -> Iterator[Tensor]:
    """Whether the responses spell each word, and then by how much each beats the others.

    Both are continuous, so that a rounding error cannot flip a count.
    """
    ys = responses(line, kernels)
    above = [(y * slope + offset).clamp(0, 1) for y, (slope, offset) in zip(ys, ramps, strict=True)]
    for word in WORDS:
        yield from spell(word, above)
    bar = RIVAL * functools.reduce(torch.maximum, ys)
    yield from ((y - bar).clamp(min=0) for y in ys)


def feature(mean: Tensor) -> Tensor:
    """The square root evens out the spread of rare and of common events."""
    return (mean + FLOOR).sqrt()


def pooled_bank(
    x: Tensor, weights: BankWeights, lengths: Tensor, intervals: int, backward: int, apply: Filter
) -> Tensor:
    """See `ops.pooled_bank`."""
    places, ends = torch.arange(x.shape[1], device=x.device), lengths[:, None]
    is_real, ahead = places < ends, x.shape[2] - backward
    mirrored = x[..., ahead:].take_along_dim((ends - 1 - places).clamp(min=0)[..., None], 1)
    x = torch.cat([x[..., :ahead], mirrored], dim=2).where(is_real[..., None], 0)
    cuts = [ends * i // max(intervals, 1) for i in range(intervals + 1)]
    spans = [is_real, *((a <= places) & (places < b) for a, b in itertools.pairwise(cuts))]
    shares = torch.stack(spans, dim=1).to(x.dtype)
    shares = shares / shares.sum(2, keepdim=True).clamp(min=1)
    line = taps(x, x[:, :1], weights.curve, apply)
    means = [shares @ values for values in statistics(line, weights.kernels, weights.ramps)]
    return feature(torch.stack(means, dim=2))
