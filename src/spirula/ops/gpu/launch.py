"""The one place where kernels start, so that a test can compile what would have run."""

from contextlib import nullcontext
from typing import Any

import torch
import triton
from torch import Tensor

INTERPRETED = triton.knobs.runtime.interpret


def launch(kernel: Any, programs: Any, *arguments: Any, **constants: Any) -> None:
    """The first argument is a tensor, whose device runs the kernel."""
    device = arguments[0].device
    with torch.cuda.device(device) if device.type == "cuda" else nullcontext():
        kernel[(programs,)](*arguments, **constants)


def dense(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.contiguous()
