"""Runs the jobs of a filter kernel, each with memory of its own to work in."""

import ctypes
import threading
from collections.abc import Sequence
from typing import Any

import torch

from spirula.ops.codegen import Kernel
from spirula.ops.cpu import runtime, threads

_PAGE = 4096  # jobs that shared one would pull in each other's cache lines
_KEPT = 1 << 21  # bytes that each calling thread keeps, as allocating shows in a small call's time


class _Kept(threading.local):
    def __init__(self) -> None:
        self.memory = bytearray(_KEPT + _PAGE)
        self.start = (ctypes.addressof(ctypes.c_char.from_buffer(self.memory)) | (_PAGE - 1)) + 1


_kept = _Kept()


def run(work: Kernel, shared: Sequence[Any], jobs: Sequence[Sequence[int]], size: int = 0) -> None:
    """Call `work(*shared, *job)` for each job, and last, if asked, the address of `size` bytes.

    `shared` has whole numbers, and contiguous tensors, which stand for their addresses.
    """
    numbers = [x if type(x) is int else x.data_ptr() for x in shared]
    if size:
        pitch, start = -(-size // _PAGE) * _PAGE, _kept.start
        if len(jobs) * pitch > _KEPT:
            memory = runtime.output((len(jobs) * pitch,), torch.uint8)
            start = memory.data_ptr()
        jobs = [(*job, start + index * pitch) for index, job in enumerate(jobs)]
    threads.launch(work, numbers, jobs)
