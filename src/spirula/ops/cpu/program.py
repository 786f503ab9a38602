"""A graph with its weights packed, its slots assigned and its state in place, ready to run."""

import math
from collections import defaultdict
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from spirula.errors import SpirulaError
from spirula.ops.cpu import machine, runtime
from spirula.ops.cpu.attention import QUERIES, scores_pitch
from spirula.ops.cpu.jit import Array, entry_point
from spirula.ops.cpu.live import BIQUAD, ROOM
from spirula.ops.cpu.matmul import PANEL_VECTORS, VECTORS
from spirula.ops.cpu.recurrence import pack_filters
from spirula.ops.cpu.runtime import aligned
from spirula.ops.cpu.simd import VECTOR_BYTES, WIDE
from spirula.ops.cpu.sliding import BLOCK
from spirula.ops.graph import Graph, Node, Op

_LARGEST_STATE = 1 << 33  # bytes, for one node
Slot = tuple[int, int, int]  # offset, pitch, width


class Program:
    """`state` is a list of arrays, batch first and all zero at rest. The first counts steps."""

    def __init__(self, graph: Graph, batch_size: int, dtype: torch.dtype) -> None:
        self._nodes = [node for node in graph.nodes if node.op != Op.SLICE]
        self._dtype = np.dtype(f"f{dtype.itemsize}")
        self._lanes = VECTOR_BYTES // dtype.itemsize
        self.in_width, self.out_width = graph.nodes[0].width, graph.nodes[-1].width
        self._slots, self._slots_end = _assign_slots(graph, self._lanes)
        self._constants = [self._pack(node) for node in self._nodes]
        self._cycles = sum(part.nbytes for parts in self._constants for part in parts) / 128
        self._stateful = [node for node in self._nodes if node.op >= Op.DELAY]
        states = [self._rest(node, batch_size) for node in self._stateful]
        self.state = [np.zeros(batch_size, np.int64), *states]
        self._link()

    def __call__(self, x: Tensor) -> Tensor:
        """x is a float32 or float64 CPU tensor of (batch, in_width) or (batch, time, in_width)."""
        x, shape, batch = x.contiguous().resolve_neg(), x.shape, self._batch
        if not 2 <= len(shape) <= 3 or shape[0] != batch or shape[-1] != self.in_width:
            raise SpirulaError(
                f"Expected {batch} rows of {self.in_width} channels, not {tuple(shape)}."
            )
        time = shape[1] if len(shape) == 3 else 1
        y = x.new_empty(*shape[:-1], self.out_width)
        if self._capacity:
            self._make_room(time)
        call = x.data_ptr(), y.data_ptr(), x.dtype is torch.float64, time
        if batch > 1 and (threads := runtime.threads_for(self._cycles * batch * time)) > 1:
            self._run_on_threads(call, threads)
        elif time:
            self._execute(self._code, self._work, *call, 0, batch)
        return y

    def quick_step(self, x: Any) -> Any:
        """One float32 step of a tensor or array, or None if x needs the general call.

        A small model's step takes under a microsecond, so every attribute read here shows.
        """
        if type(x) is Tensor:
            is_plain = x.shape == self._step_shape and x.dtype is torch.float32 and x.is_cpu
            if not is_plain or not x.is_contiguous() or x.is_neg():
                return None
            if self._capacity:
                self._make_room(1)
            y = torch.empty_like(self._output)
            self._execute(
                self._code, self._work, x.data_ptr(), y.data_ptr(), False, 1, 0, self._batch
            )
            return y
        if type(x) is not np.ndarray or x.shape != self._step_shape or x.dtype.char != "f":
            return None
        if self._capacity:
            self._make_room(1)
        self._array_in[...] = x  # copying is quicker than asking NumPy for an address
        self._execute(self._code, self._work, *self._array_call)
        return self._array_out.copy()

    def _run_on_threads(self, call: tuple[int, int, bool, int], threads: int) -> None:
        def work(rows: tuple[int, int]) -> None:
            (space,) = runtime.scratch(self._dtype, self._work.shape)
            self._execute(self._code, space, *call, *rows)

        runtime.run(work, runtime.split(self._batch, threads))

    def reset(self, rows: Array) -> None:
        for part in self.state:
            part[rows] = 0

    def set_state(self, state: list[Array]) -> None:
        """Take a copy of a state, which may have another batch size."""
        ages, batch = state[0], len(state[0])
        if len(state) != 1 + len(self._stateful) or ages.shape != (batch,) or (ages < 0).any():
            raise SpirulaError("This state is not of this model.")
        for node, part in zip(self._stateful, state[1:], strict=True):
            rest = self._rest(node, 0)
            length = max(part.shape[1], ages.max(), 1) if node.is_unbounded else rest.shape[1]
            if part.shape != (batch, length, *rest.shape[2:]) or part.dtype != rest.dtype:
                raise SpirulaError("This state is not of this model, or of this kind of processor.")
        self.state = [_aligned_copy(ages.astype(np.int64)), *map(_aligned_copy, state[1:])]
        self._link()

    def filter_history(self) -> Tensor:
        """(batch, order, channels): the latest values of w, in a program of a single filter."""
        ages, w = self.state
        at = (ages - 1) % ROOM + 1
        rows = [
            row[:, start : start + w.shape[2] - ROOM - 2 * BLOCK]
            for row, start in zip(w, at, strict=True)
        ]
        return torch.from_numpy(np.stack(rows)).transpose(1, 2).flatten(2)[..., : self.in_width]

    def set_filter_history(self, history: Tensor) -> None:
        ages, w = self.state
        tiles = F.pad(history, (0, -self.in_width % WIDE)).unflatten(2, (-1, WIDE)).transpose(1, 2)
        ages[:], w[:, :, ROOM : -2 * BLOCK] = 0, tiles.numpy()

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_execute"}

    def __setstate__(self, fields: dict[str, Any]) -> None:
        self.__dict__.update(fields)  # a copy's arrays are at other addresses
        self._link()

    def _link(self) -> None:
        states = dict(zip(self._stateful, self.state[1:], strict=True))
        code = np.zeros((len(self._nodes) + 1, machine.COLUMNS), np.int64)
        for step, node, constants in zip(code, self._nodes, self._constants, strict=False):
            slots = [n for value in (node, *node.inputs) for n in self._slots[value]]
            step[machine.OP], step[machine.TARGET : machine.TARGET + len(slots)] = node.op, slots
            step[machine.WEIGHT : machine.WEIGHT + len(constants)] = [
                c.ctypes.data for c in constants
            ]
            if node in states:
                step[machine.STATE], step[machine.LENGTH] = (
                    states[node].ctypes.data,
                    states[node].shape[-2],
                )
            if node.sizes:
                step[machine.SIZE], step[machine.WINDOW] = node.sizes[0], node.sizes[-1]
        lengths = [part.shape[1] for node, part in states.items() if node.op == Op.ATTEND]
        pitch = scores_pitch(max(lengths)) if lengths else 0
        scores = self._slots_end + PANEL_VECTORS * self._lanes + 2 * QUERIES
        code[-1, :4] = self.state[0].ctypes.data, self._slots_end, scores, pitch
        self._code, self._batch = code, len(self.state[0])
        self._work = aligned((scores + QUERIES * pitch,), self._dtype, zeroed=True)
        unbounded = [part.shape[1] for node, part in states.items() if node.is_unbounded]
        self._capacity, self._oldest = min(unbounded, default=0), int(self.state[0].max())
        self._prepare_steps()

    def _prepare_steps(self) -> None:
        batch = self._batch
        is_light = batch == 1 or runtime.threads_for(self._cycles * batch) == 1
        self._step_shape = torch.Size([batch, self.in_width]) if is_light else None
        self._array_in = np.empty((batch, self.in_width), np.float32)
        self._array_out = np.empty((batch, self.out_width), np.float32)
        self._output = torch.from_numpy(self._array_out)
        self._array_call = self._array_in.ctypes.data, self._output.data_ptr(), False, 1, 0, batch
        self._execute = entry_point(machine.execute, self._code, self._work, *self._array_call)

    def _make_room(self, time: int) -> None:
        """Attention without a window keeps every step, in a memory that doubles when it is full."""
        if self._oldest + time > self._capacity:
            self._oldest = int(self.state[0].max())  # resets may have made room
        if self._oldest + time > self._capacity:
            more = (0, 0), (0, max(self._capacity, self._oldest + time - self._capacity)), (0, 0)
            pairs = zip(self._stateful, self.state[1:], strict=True)
            grown = [np.pad(part, more) if node.is_unbounded else part for node, part in pairs]
            self.state[1:] = grown
            self._link()
        self._oldest += time

    def _rest(self, node: Node, batch: int) -> Array:
        shape: tuple[int, ...]
        dtype, shape = self._dtype, (batch, node.sizes[0] if node.sizes else 0, node.width)
        if node.op == Op.MEAN:
            dtype, shape = np.dtype(np.float64), (batch, 1, node.width)
        if node.op == Op.FILTER:
            order = node.constants[0].shape[1] - 1
            length = BIQUAD if order <= BIQUAD else order + ROOM + 2 * BLOCK
            dtype, shape = np.dtype(np.float64), (batch, -(-node.width // WIDE), length, WIDE)
        if node.op == Op.ATTEND:
            _, key_size, window = node.sizes
            shape = batch, window - 1 + max(window, ROOM) if window else ROOM, key_size + node.width
        if math.prod(shape) * dtype.itemsize > _LARGEST_STATE:
            raise SpirulaError(
                f"A stream of this model needs a state of shape {shape}, over 8 GiB."
            )
        return aligned(shape, dtype, zeroed=True)

    def _pack(self, node: Node) -> list[Array]:
        if node.op == Op.FILTER:
            b, a = map(torch.from_numpy, node.constants)
            order = b.shape[1] - 1
            return [pack_filters(b, a[:, 1:], BIQUAD + 1 if order <= BIQUAD else order + BLOCK)]
        constants, dtype = list(node.constants), np.float64 if node.op <= Op.OUTPUT else self._dtype
        if node.op == Op.LINEAR:
            weight, width = (
                np.pad(constants[0], ((0, -node.width % self._lanes), (0, 0))),
                VECTORS * self._lanes,
            )
            panels = [weight[j : j + width].T.ravel() for j in range(0, len(weight), width)]
            constants[0] = np.concatenate(panels)
        if node.op == Op.NORM:
            constants[0] = np.append(constants[0], constants.pop())
        return [_aligned_copy(np.pad(part, (0, self._lanes)).astype(dtype)) for part in constants]


def _aligned_copy(values: Array) -> Array:
    copy = aligned(values.shape, values.dtype)
    copy[...] = values
    return copy


def _assign_slots(graph: Graph, lanes: int) -> tuple[dict[Node, Slot], int]:
    """Slices are views, a concatenation grows its first input, and dead slots are reused."""
    owner: dict[Node, tuple[Node, int]] = {}
    widths: dict[Node, int] = {}
    last_use: dict[Node, Node] = {}
    for node in graph.nodes:
        root, column = owner[node.inputs[0]] if node.inputs else (node, 0)
        if node.op == Op.SLICE:
            owner[node] = root, column + node.sizes[0]
        else:
            can_grow = node.op == Op.CONCAT and node.inputs[0].width == widths[root]
            owner[node] = root if can_grow else node, 0
            widths[owner[node][0]] = node.width
        for value in (node, *node.inputs):
            last_use[owner[value][0]] = node

    slots: dict[Node, Slot] = {}
    free, end = defaultdict[int, list[int]](list), 0
    for node in graph.nodes:
        root, column = owner[node]
        if root is node:
            pitch = (-(-widths[root] // lanes) | 1) * lanes  # odd, to spread over the cache's sets
            if not free[pitch]:
                free[pitch].append(end)
                end += machine.STEPS * pitch
            slots[node] = free[pitch].pop(), pitch, node.width
        else:
            slots[node] = slots[root][0] + column, slots[root][1], node.width
        for dead in dict.fromkeys(owner[value][0] for value in (node, *node.inputs)):
            if last_use[dead] is node:
                free[slots[dead][1]].append(slots[dead][0])
    return slots, end
