"""Which of the CPU's two routes filters a batch sooner, by a model fitted to their timings."""

from collections.abc import Sequence

ALWAYS_RECURRED = 8  # the order up to which the recurrence wins on any shape


def recurrence_is_faster(shape: Sequence[int], order: int, directions: int, period: int) -> bool:
    """For a forward and a backward pass on (batch, time, channels)."""
    return order <= ALWAYS_RECURRED or (order <= 32 and shape[2] >= 8)
