"""Threads and memory for the kernels."""

import ctypes
import itertools
import math
import os
import threading
import weakref
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import numpy as np
import torch
from numpy.typing import DTypeLike
from torch import Tensor

from spirula.errors import SpirulaError
from spirula.ops.cpu.jit import Array

Job = TypeVar("Job")

_Task = ctypes.CFUNCTYPE(None, ctypes.c_void_p)
_CACHE_LINE = 64
_HUGE_PAGE = 1 << 21
_CYCLES_PER_THREAD = 500_000  # less work than this does not pay for waking a thread
_MOST_KEPT = 1 << 25  # bytes of scratch for each thread
_MOST_SPARE = 1 << 30

# Freed outputs. Training makes the same ones again, and fresh pages can cost more than the work.
spare: dict[int, Array] = {}
_keys = itertools.count()
_kept: dict[int, Array] = {}  # not threading.local, which OpenMP's threads lose after each call

# Torch's OpenMP threads spin between its ops, so a pool of our own would fight them for cores.
_openmp = getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)


def _forget_openmp() -> None:
    global _openmp
    _openmp = None  # its threads do not exist in a forked child


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_openmp)


def threads_for(cycles: float) -> int:
    """How many of torch's threads a job of about this many processor cycles should use."""
    return max(1, min(torch.get_num_threads(), int(cycles / _CYCLES_PER_THREAD)))


def split(total: int, pieces: int, multiple: int = 1) -> list[tuple[int, int]]:
    """Cut range(total) into at most `pieces` even, non-empty ranges, at multiples of `multiple`."""
    if pieces == 1:
        return [(0, total)]
    units = -(-total // multiple)
    cuts = [min(total, units * piece // pieces * multiple) for piece in range(pieces + 1)]
    return [(start, stop) for start, stop in itertools.pairwise(cuts) if stop > start]


def split_rows(x: Tensor) -> list[tuple[int, int]]:
    """The jobs for a light pass over the `rows` of x."""
    return split(x.numel() // x.shape[-1], threads_for(x.numel()))


def run(work: Callable[[Job], None], jobs: Sequence[Job]) -> None:
    """Do the jobs at the same time. `work` spends its time in kernels, which release the GIL."""
    if len(jobs) == 1:
        work(jobs[0])
    elif _openmp is None:
        with ThreadPoolExecutor(max(1, len(jobs))) as pool:
            list(pool.map(work, jobs))
    else:
        _run_on_openmp(_openmp, work, jobs)


def _run_on_openmp(
    parallel: Callable[..., object], work: Callable[[Job], None], jobs: Sequence[Job]
) -> None:
    waiting, finished = iter(jobs), []
    errors: list[BaseException] = []

    def drain(_: object) -> None:
        try:
            for job in waiting:
                work(job)
                finished.append(job)
        except BaseException as error:  # it cannot cross the C frames
            errors.append(error)

    # Always torch's own team size: OpenMP would end and restart threads to change it.
    parallel(_Task(drain), None, torch.get_num_threads(), 0)
    if errors:
        raise errors[0]
    if len(finished) < len(jobs):
        raise KeyboardInterrupt


def aligned(shape: tuple[int, ...], dtype: DTypeLike, zeroed: bool = False) -> Array:
    """An array that starts on a cache line or, if it is large, fills whole huge pages."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    boundary = _HUGE_PAGE if size >= _HUGE_PAGE else _CACHE_LINE
    memory = np.empty(size + 2 * boundary, np.uint8)
    address = ctypes.addressof(ctypes.c_char.from_buffer(memory.data))
    result = np.ndarray(shape, dtype, memory, -address % boundary)
    if zeroed:
        result.fill(0)  # np.zeros maps pages that fault twice, to be read and then written
    return result


def scratch(dtype: DTypeLike, *shapes: tuple[int, ...]) -> list[Array]:
    """Arrays of whole vectors for this thread to work in, until its next call.

    Fresh pages cost as much as the work done in them, so each thread keeps a bounded block.
    """
    sizes = [math.prod(shape) * np.dtype(dtype).itemsize for shape in shapes]
    memory = _kept.get(thread := threading.get_ident())
    if memory is None or len(memory) < sum(sizes):
        memory = aligned((sum(sizes),), np.uint8)
        if len(memory) <= _MOST_KEPT:
            if len(_kept) > 2 * torch.get_num_threads():
                _kept.clear()  # most of their threads have ended
            _kept[thread] = memory
    offsets = itertools.accumulate(sizes, initial=0)
    return [
        np.ndarray(shape, dtype, memory, at) for shape, at in zip(shapes, offsets, strict=False)
    ]


def output(shape: Sequence[int], dtype: torch.dtype, zeroed: bool = False) -> Tensor:
    """A new float tensor. NumPy asks for huge pages, which are several times faster to touch."""
    if (size := math.prod(shape) * dtype.itemsize) < _HUGE_PAGE:
        return (torch.zeros if zeroed else torch.empty)(*shape, dtype=dtype, device="cpu")
    memory = _take(-(-size // _HUGE_PAGE) * _HUGE_PAGE)
    values = np.ndarray(tuple(shape), f"f{dtype.itemsize}", memory)
    if zeroed:
        values.fill(0)
    weakref.finalize(values, _give_back, memory).atexit = False  # it lives as long as the tensor
    return torch.from_numpy(values)


def _take(size: int) -> Array:
    """A spare block of this size or, to keep the peak down, a new one after freeing as much."""
    for key, memory in reversed(spare.copy().items()):
        if len(memory) == size and spare.pop(key, None) is not None:
            return memory
    _free(size)
    return aligned((size,), np.uint8)


def _give_back(memory: Array) -> None:
    spare[next(_keys)] = memory
    _free(sum(map(len, spare.copy().values())) - _MOST_SPARE)


def _free(size: int) -> None:
    for key in spare.copy():
        if size > 0:
            size -= len(spare.pop(key, ()))


def array(tensor: Tensor) -> Array:
    """The tensor's memory, or a copy if it is not contiguous."""
    return tensor.contiguous().numpy(force=True)


def rows(tensor: Tensor) -> Array:
    """`array`, as (everything else, channels)."""
    return array(tensor).reshape(-1, tensor.shape[-1])


def expect(**pairs: tuple[Tensor | None, tuple[int, ...]]) -> None:
    """Kernels check no bounds, so each entry point names the shapes that it relies on."""
    for name, (tensor, shape) in pairs.items():
        if tensor is not None and tensor.shape != shape:
            raise SpirulaError(f"Expected {name} of shape {shape}, not {tuple(tensor.shape)}.")
