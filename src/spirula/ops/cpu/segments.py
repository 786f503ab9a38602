"""Rows cut at their resets and stripped of padding: the runs that kernels filter."""

import functools
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from spirula.ops.cpu.runtime import array

Segments = NDArray[Any]


@functools.lru_cache(maxsize=16)
def _whole_rows(batch: int, time: int) -> Segments:
    segments = np.zeros((batch, 3), np.int64)
    segments[:, 0], segments[:, 1] = np.arange(batch) * time, time
    return segments


def find_segments(batch: int, time: int, lengths: Tensor | None, reset: Tensor | None) -> Segments:
    """(segments, 3): first index into batch * time, length, and whether a reset starts it.

    Each row has at least one segment, which is empty if the row is.
    """
    segments = _whole_rows(batch, time)
    if lengths is not None:
        segments = segments.copy()
        segments[:, 1] = array(lengths).clip(0, time)
    if reset is None or not time:
        return segments
    resets = array(reset) & (np.arange(time) < segments[:, 1:2])
    starts = np.union1d(segments[:, 0], np.flatnonzero(resets))
    row_ends = segments[:, :2].sum(1)[starts // time]
    stops = np.minimum(np.append(starts[1:], batch * time), row_ends)
    return np.stack([starts, stops - starts, resets.ravel()[starts]], axis=1)
