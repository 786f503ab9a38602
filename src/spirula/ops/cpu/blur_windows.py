"""The windows in which a kernel checks its outputs for blur. `ops/blur.py` says why."""

from collections.abc import Iterator

from spirula.ops import blur
from spirula.ops.codegen import Value, loop, maximum, minimum, variable, when, where

MOST_WINDOWS = 32


def blur_windows(length: Value) -> Iterator[tuple[Value, Value, Value]]:
    """A loop over the number, start and stop of each."""
    reached, widest = variable(0), maximum(blur.HEAD, length // blur.PARTS)
    for window in loop(MOST_WINDOWS):
        with when((start := reached.get()) < length):
            stop = minimum(maximum(blur.HEAD, start * blur.GROWTH), start + widest)
            reached.set(where(length - stop < blur.HEAD, length, stop))
            yield window, start, reached.get()
