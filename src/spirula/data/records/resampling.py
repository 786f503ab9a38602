"""Changing the sample rate of audio, in constant memory."""

from collections.abc import Iterable, Iterator

import numpy as np

from spirula.data.selection import Block

_ROWS = 1 << 13  # resample few rows at a time, as a much higher rate multiplies them


def resample(blocks: Iterable[Block], rate: int, new_rate: int) -> Iterator[Block]:
    """Resample audio to `new_rate`, with no delay. The blocks are (time, channels)."""
    if rate == new_rate:
        yield from blocks
        return
    import soxr

    stream = None
    for block in blocks:
        stream = stream or soxr.ResampleStream(rate, new_rate, block.shape[1], "float64", "VHQ")
        for first in range(0, len(block), _ROWS):
            yield stream.resample_chunk(np.ascontiguousarray(block[first : first + _ROWS]))
    if stream:
        yield stream.resample_chunk(np.empty((0, block.shape[1])), last=True)
