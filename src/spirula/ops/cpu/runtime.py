"""Memory, and checks of shapes, for the kernels."""

import ctypes
import math
import mmap
import sys
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
import torch
from numpy.typing import DTypeLike, NDArray
from torch import Tensor

from spirula.errors import SpirulaError
from spirula.ops.codegen import Type, integer, kernel, loop, pointer, tiles, type_of, variable

Array: TypeAlias = NDArray[Any]

_CACHE_LINE = 64
_HUGE_PAGE = 1 << 21
_TYPES = {
    **{torch.float32: "f4", torch.float64: "f8", torch.bool: "b1"},
    **{torch.int16: "i2", torch.int32: "i4", torch.int64: "i8"},
}

_linked = ctypes.CDLL(torch._C.__file__)  # torch, and every library that it links to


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


def output(shape: Sequence[int], dtype: torch.dtype, zeroed: bool = False) -> Tensor:
    """A new tensor. A large one asks for huge pages, which are several times faster to touch."""
    result = torch.empty(size=shape, dtype=dtype, device="cpu")  # a keyword is parsed sooner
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
    return (tensor.resolve_neg() if tensor.is_neg() else tensor).contiguous()


def array(tensor: Tensor) -> Array:
    """The tensor's memory, or a copy if it is not contiguous."""
    if tensor.numel() == 0:
        return np.empty(tensor.shape, _TYPES[tensor.dtype])
    return np.asarray(_Memory(dense(tensor)))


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
