"""Runs the jobs of a filter kernel, each with memory of its own to work in."""

from collections.abc import Sequence

import torch
from torch import Tensor

from spirula.ops.codegen import Kernel
from spirula.ops.cpu import runtime, threads

_PAGE = 4096  # jobs that shared one would pull in each other's cache lines


def run(
    work: Kernel, shared: Sequence[Tensor | int], jobs: Sequence[Sequence[int]], size: int = 0
) -> None:
    """Call `work(*shared, *job)` for each job, and last, if asked, the address of `size` bytes.

    Tensors stand for their addresses, and must be contiguous.
    """
    numbers = [x if type(x) is int else x.data_ptr() for x in shared]  # type: ignore[union-attr]
    if size:
        pitch = -(-size // _PAGE) * _PAGE
        memory = runtime.output((len(jobs) * pitch,), torch.uint8)
        start = memory.data_ptr()
        jobs = [(*job, start + index * pitch) for index, job in enumerate(jobs)]
    threads.launch(work, numbers, jobs)
