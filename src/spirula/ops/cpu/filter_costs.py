"""Which of the CPU's two routes filters a batch sooner.

The costs are nanoseconds, fitted to timings of both routes on random shapes with AVX2 and AVX-512.
"""

import functools
import math
from collections.abc import Sequence

import torch

from spirula.ops.cpu.lanes import WIDE
from spirula.ops.cpu.tiles import choose_lanes

_MOST_COMPILED = 32  # the orders that recur where shapes may be symbols


def recurrence_is_faster(shape: Sequence[int], order: int, directions: int, period: int) -> bool:
    """For a forward and a backward pass on (batch, time, channels)."""
    if torch.compiler.is_compiling():
        return order <= _MOST_COMPILED
    return _compare(tuple(shape), order, directions, period, torch.get_num_threads())


@functools.lru_cache(maxsize=256)
def _compare(shape: tuple[int, ...], order: int, ways: int, period: int, threads: int) -> bool:
    batch, time, channels = shape
    if not math.prod(shape):
        return True

    def shared(cost: float, pieces: int) -> float:
        return cost * -(-pieces // threads) / pieces

    lanes, rows = choose_lanes(batch, channels, may_pack=True)
    tiles, filters = -(-batch // rows) * -(-channels // lanes), ways * channels
    stepping = ways * tiles * (lanes // WIDE) * time * (4.5 + 0.76 * order)
    vectors = -(-filters // WIDE)
    squaring = 4.2 * vectors * (order + 4) ** 2 * math.log2(4 * period / order)
    recurrence = shared(stepping, tiles) + shared(squaring, vectors) + 10_000

    narrowness = (8 / WIDE) ** 0.66  # an FFT gains less than the recurrence from wide vectors
    convolving = batch * time * (channels * 0.3 * math.log2(2 * time) * narrowness + 0.9)
    folding = 6.4 * filters * period * narrowness
    return recurrence < shared(convolving, batch * channels) + shared(folding, filters)
