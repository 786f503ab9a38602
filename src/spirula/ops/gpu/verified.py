"""Where a Triton kernel has been seen on a real GPU to be right and faster than plain torch.

Automatic choice takes a kernel only there. Entries come from the table of `make gpu-check`.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch


class Seen(NamedTuple):
    op: str
    capability: tuple[int, int]
    dtype: torch.dtype
    least: tuple[int, ...]  # of the first argument's shape, axis by axis
    most: tuple[int, ...]


SEEN: tuple[Seen, ...] = ()


def is_verified(op: str, device: torch.device, dtype: torch.dtype, shape: Sequence[int]) -> bool:
    for seen in SEEN:
        if (seen.op, seen.dtype) == (op, dtype) and device.type == "cuda":
            bounds = zip(seen.least, shape, seen.most, strict=True)
            is_within = all(least <= size <= most for least, size, most in bounds)
            if is_within and torch.cuda.get_device_capability(device) == seen.capability:
                return True
    return False
