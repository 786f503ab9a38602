"""A fast path for the commonest calls of a stream, with as little Python as possible.

A small model's step takes a fraction of a microsecond, so each attribute lookup is measurable.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from spirula.compiler.targets import Runner
from spirula.compiler.targets.cpu import Program
from spirula.compiler.tracing import Trace


class Shortcut:
    """Runs a compiled model of one input and one output, on float32 data on the CPU.

    Its methods return None for every other call, which then takes the general path.
    """

    def __init__(self, runner: Runner, trace: Trace, batch_size: int) -> None:
        (x, *others), (y, *more) = trace.inputs, trace.outputs
        self._step_shape: tuple[int, ...] | None = None
        self._chunk_shape: tuple[int, ...] | None = None
        self._block_shape: tuple[int, ...] | None = None
        if not isinstance(runner, Program) or others or more or y is None:
            return
        if not (x.dtype.is_floating_point and y.dtype.is_floating_point and trace.template == 0):
            return
        self._runner, self._driver = runner, runner.driver(torch.float32, torch.float32)
        self._step = runner.bound(self._driver, 1)
        self._step_shape = torch.Size([batch_size, *x.shape])
        self._chunk_shape = (batch_size, *x.shape) if len(x.shape) == 1 == len(y.shape) else None
        self._x, self._y = (np.empty((batch_size, *port.shape), np.float32) for port in (x, y))
        self._addresses = self._x.ctypes.data, self._y.ctypes.data
        self._like = torch.from_numpy(self._y)

    def step(self, x: Any) -> Any:
        if type(x) is Tensor:
            if x.shape != self._step_shape or x.dtype is not torch.float32 or not x.is_cpu:
                return None
            if not x.is_contiguous() or x.is_neg():
                x = x.detach().resolve_neg().contiguous()
            y = torch.empty_like(self._like)
            self._step(x.data_ptr(), y.data_ptr())
            return y
        if type(x) is not np.ndarray or x.shape != self._step_shape or x.dtype.char != "f":
            return None
        self._x[...] = x  # copying is quicker than asking NumPy for an address
        self._step(*self._addresses)
        return self._y.copy()

    def chunk(self, x: Any) -> Any:
        if type(x) is Tensor:
            if (x.shape != self._block_shape and not self._expect(x.shape)) or not x.is_cpu:
                return None
            if x.dtype is not torch.float32 or not x.is_contiguous() or x.is_neg():
                return None
            y = torch.empty_like(self._block_like)
            self._block(x.data_ptr(), y.data_ptr())
            return y
        if type(x) is not np.ndarray or (
            x.shape != self._block_shape and not self._expect(x.shape)
        ):
            return None
        if x.dtype != np.float32 or not x.flags.c_contiguous or not x.flags.aligned:
            return None
        out = np.empty(self._block_size, np.float32)
        self._block(x.ctypes.data, out.ctypes.data)
        return out

    def _expect(self, shape: tuple[int, ...]) -> bool:
        """Prepare for chunks of this shape, if possible. A live system keeps one block size."""
        if len(shape) != 3 or (shape[0], shape[2]) != self._chunk_shape:
            return False
        if not 0 < shape[1] <= self._runner.longest_block:
            return False
        self._block_shape, self._block_size = shape, (shape[0], shape[1], self._y.shape[1])
        self._block = self._runner.bound(self._driver, shape[1])
        self._block_like = self._like.new_empty(self._block_size)  # its memory is never touched
        return True
