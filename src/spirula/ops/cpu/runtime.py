"""Threads and memory for the kernels."""

import ctypes
import itertools
import math
import mmap
import os
import sys
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeAlias, TypeVar

import numpy as np
import torch
from numpy.typing import DTypeLike, NDArray
from torch import Tensor

from spirula.errors import SpirulaError
from spirula.ops.codegen import Type, integer, kernel, loop, pointer, tiles, type_of, variable

Array: TypeAlias = NDArray[Any]
Job = TypeVar("Job")

_Task = ctypes.CFUNCTYPE(None, ctypes.c_void_p)
_CACHE_LINE = 64
_HUGE_PAGE = 1 << 21
_CYCLES_PER_THREAD = 500_000  # less work than this does not pay for waking a thread
_MOST_KEPT = 1 << 25  # bytes of scratch for each thread
_TYPES = {
    **{torch.float32: "f4", torch.float64: "f8", torch.bool: "b1"},
    **{torch.int16: "i2", torch.int32: "i4", torch.int64: "i8"},
}

_linked = ctypes.CDLL(torch._C.__file__)  # torch, and every library that it links to
_kept: dict[int, Array] = {}  # not threading.local, which OpenMP's threads lose after each call

# Torch's OpenMP threads spin between its ops, so a pool of our own would fight them for cores.
_openmp = getattr(_linked, "GOMP_parallel", None)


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
    """A new tensor. A large one asks for huge pages, which are several times faster to touch."""
    result = torch.empty(shape, dtype=dtype, device="cpu")
    if result.nbytes >= 2 * _HUGE_PAGE and sys.platform == "linux":
        start = result.data_ptr() - result.data_ptr() % mmap.PAGESIZE
        _linked.madvise(ctypes.c_void_p(start), ctypes.c_size_t(result.nbytes), mmap.MADV_HUGEPAGE)
    return result.zero_() if zeroed else result


class Sums:
    """Gradients that several jobs add to. Each job has a copy, so the result is repeatable.

    A copy holds tensors of these shapes one after another, and starts as zeros. `jobs` are the
    given ones, each with the address of its copy put first.
    """

    def __init__(
        self, jobs: Sequence[Sequence[int]], dtype: torch.dtype, *shapes: Sequence[int]
    ) -> None:
        self._shapes, self._sizes = shapes, [math.prod(shape) for shape in shapes]
        self.stride = (sum(self._sizes) // 16 + 1) * 16  # no two copies share a cache line
        self._copies = output((len(jobs), self.stride), dtype, zeroed=True)
        self.jobs = [(self.address(index), *job) for index, job in enumerate(jobs)]

    def address(self, job: int) -> int:
        return self._copies.data_ptr() + job * self.stride * self._copies.itemsize

    def totals(self) -> list[Tensor]:
        """A tensor for each shape. They share no memory, as a registered op's outputs may not."""
        totals = [output(shape, self._copies.dtype) for shape in self._shapes]
        add, at = add_copies(type_of(self._copies.dtype)).run, self._copies.data_ptr()
        for total, size in zip(totals, self._sizes, strict=True):
            add(at, len(self.jobs), self.stride, total.data_ptr(), size)
            at += total.nbytes
        return totals


@kernel
def add_copies(dtype: Type) -> None:
    copies, count, pitch = pointer(dtype, "copies"), integer("count"), integer("pitch")
    totals, size = pointer(dtype, "totals"), integer("size")
    for at, lanes in tiles(size, dtype.vector().lanes):
        total = variable(copies.load(at, count=lanes))
        for copy in loop(1, count):
            total += copies.load(copy * pitch + at, count=lanes)
        totals.store(at, total.get(), lanes)


class _Memory:
    """Lends a tensor's memory to NumPy. `Tensor.numpy` would fix its storage's size for good."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor
        self.__array_interface__ = {
            "data": (tensor.data_ptr(), False),
            "shape": tensor.shape,
            "typestr": _TYPES[tensor.dtype],
            "version": 3,
        }


def dense(tensor: Tensor) -> Tensor:
    """The tensor, or a copy if its memory does not hold its values in order."""
    return tensor.contiguous().resolve_neg()


def array(tensor: Tensor) -> Array:
    """The tensor's memory, or a copy if it is not contiguous."""
    if tensor.numel() == 0:
        return np.empty(tensor.shape, _TYPES[tensor.dtype])
    return np.asarray(_Memory(dense(tensor)))


def rows(tensor: Tensor) -> Array:
    """`array`, as (everything else, channels)."""
    return array(tensor).reshape(-1, tensor.shape[-1])


def real_steps(lengths: Tensor | None, batch: int, time: int) -> tuple[Tensor, int]:
    """Each row's length, as int64 and within bounds, and their sum."""
    if lengths is None:
        return torch.full((batch,), time, device="cpu"), batch * time
    lengths = dense(lengths.clamp(0, time).long())
    return lengths, sum(lengths.tolist())


def steps_seen(age: Tensor | None, batch: int, time: int) -> Tensor:
    """(batch, time) in int64: how many earlier steps of its own row each step may read."""
    steps = torch.arange(time, device="cpu")
    return (steps.expand(batch, time) if age is None else age.minimum(steps).long()).contiguous()


def addresses(*tensors: Tensor | None) -> list[int]:
    """Where contiguous tensors start, for as long as the caller keeps them. None is null."""
    return [0 if tensor is None else tensor.data_ptr() for tensor in tensors]


def expect(**pairs: tuple[Tensor | None, tuple[int, ...]]) -> None:
    """Kernels check no bounds, so each entry point names the shapes that it relies on."""
    for name, (tensor, shape) in pairs.items():
        if tensor is not None and tensor.shape != shape:
            raise SpirulaError(f"Expected {name} of shape {shape}, not {tuple(tensor.shape)}.")
