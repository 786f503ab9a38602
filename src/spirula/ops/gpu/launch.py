"""The one place where kernels start, so that a test can compile what would have run."""

from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor


def launch(kernel: Any, programs: Any, *arguments: Any, **constants: Any) -> None:
    """The first argument is a tensor or a tuple of them, whose device runs the kernel."""
    device = (arguments[0] if isinstance(arguments[0], Tensor) else arguments[0][0]).device
    with torch.cuda.device(device) if device.type == "cuda" else nullcontext():
        kernel[(programs,)](*arguments, **constants)


def shared_bytes(device: torch.device) -> int:
    """The shared memory that a program may take. Triton's interpreter has no limit."""
    if device.type != "cuda":
        return 1 << 30
    properties: Any = torch.cuda.get_device_properties(device)  # torch's stubs lack the field
    return int(properties.shared_memory_per_block_optin)


def dense(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.contiguous()
