"""Where a Triton kernel has been seen on a real GPU to be right and faster than plain torch.

Automatic choice takes a kernel only there. Entries come from the table of `make gpu-check`.
"""

from collections.abc import Callable, Sequence

import torch

# By compute capability and op, a test of the shape of the op's first argument.
SEEN: dict[tuple[int, int], dict[str, Callable[[Sequence[int]], bool]]] = {}


def is_verified(op: str, device: torch.device, shape: Sequence[int]) -> bool:
    if device.type != "cuda" or not SEEN:
        return False
    tests = SEEN.get(torch.cuda.get_device_capability(device), {})
    return op in tests and tests[op](shape)
