"""A graph as one compiled call, on state that is allocated once."""

import sys
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from spirula.compiler.graph import Array, Graph, State, check_ids, id_limits, rest_state
from spirula.compiler.loops.attention import QUERIES, AttentionRoutine
from spirula.compiler.loops.machine import THIS_MACHINE, Machine, View
from spirula.compiler.loops.plan import Argument, Call, Memories, Outside, Plan, Slot, Weights
from spirula.ops.codegen import (
    INT64,
    UINT8,
    Kernel,
    Pointer,
    Value,
    integer,
    loop,
    maximum,
    minimum,
    pointer,
    type_of,
)
from spirula.ops.cpu import threads
from spirula.ops.cpu.runtime import aligned, dense

_CACHE_LINE, _CPU = 64, torch.device("cpu")


class Program:
    """A `Runner` for a graph whose nodes all have loops."""

    longest_block = sys.maxsize  # that `advance` is the fastest way to take

    def __init__(self, graph: Graph, batch_size: int, machine: Machine = THIS_MACHINE) -> None:
        self._graph, self._machine, self._limits = graph, machine, id_limits(graph)
        self._drivers: dict[tuple[torch.dtype, ...], Kernel] = {}
        self._plan = self._make_plan([node.dtype for node in (*graph.inputs, *graph.outputs)])
        self._weights = [_aligned_copies(arrays) for arrays in self._plan.weights(graph)]
        size = sum(x.nbytes for arrays in self._weights for x in arrays.values())
        self._cycles = 20 * len(self._plan.calls) + size / 128  # of one step of one row
        self._growing = {
            name: routine
            for name, routine in self._plan.routines.items()
            if isinstance(routine, AttentionRoutine) and not routine.node.window
        }
        self._batch, self._state = 0, dict[str, State]()
        self.set_state(rest_state(graph, batch_size), batch_size)

    def __call__(self, inputs: Sequence[Tensor], dtype: torch.dtype | None = None) -> list[Tensor]:
        """Real outputs come as `dtype`, if it is given."""
        inputs, time = [dense(x) for x in inputs], inputs[0].shape[1]
        check_ids(inputs, self._limits)
        outputs = []
        for node in self._graph.outputs:
            own = dtype if dtype and node.dtype.is_floating_point else node.dtype
            outputs.append(torch.empty(self._batch, time, node.width, dtype=own, device=_CPU))
        tensors = inputs + outputs
        driver = self.driver(*[x.dtype for x in tensors])
        self.advance(driver, time, *[x.data_ptr() for x in tensors])
        return outputs

    def advance(self, driver: Kernel, time: int, *addresses: int) -> None:
        """The addresses are of contiguous inputs and outputs, of the driver's types."""
        if self._growing:
            self._make_room(time)
        if (
            self._batch == 1
            or (count := threads.threads_for(self._cycles * self._batch * time)) == 1
        ):
            driver.run(self._table_address, time, self._work_address, 0, self._batch, *addresses)
            return
        while len(self._works) < count:
            self._works.append(aligned(self._works[0].shape, np.uint8, zeroed=True))
        spans = zip(self._works, threads.split(self._batch, count), strict=False)
        jobs = [(work.ctypes.data, *rows, *addresses) for work, rows in spans]
        threads.launch(driver, (self._table_address, time), jobs)

    def bound(self, driver: Kernel, time: int) -> Callable[..., None]:
        """`advance` by so many steps, as a function of the addresses, until the rows change."""
        rows = self._batch
        if self._growing or (rows > 1 and threads.threads_for(self._cycles * rows * time) > 1):
            return partial(self.advance, driver, time)
        return partial(driver.run, self._table_address, time, self._work_address, 0, rows)

    def driver(self, *dtypes: torch.dtype) -> Kernel:
        """The code for inputs, and then outputs, of these types."""
        if dtypes not in self._drivers:
            plan = self._make_plan(dtypes)
            self._drivers[dtypes] = Kernel("stream", lambda: self._drive(plan, dtypes))
        return self._drivers[dtypes]

    def reset(self, rows: Array) -> None:
        for arrays in self._state.values():
            for values in arrays.values():
                values[rows] = 0

    def get_state(self) -> State:
        return {
            f"{name}.{key}": values
            for name, routine in self._plan.routines.items()
            for key, values in routine.unpack(self._state[name]).items()
        }

    def set_state(self, state: State, batch_size: int) -> None:
        packed = {
            name: routine.pack(self._graph.part_of(state, routine.node))
            for name, routine in self._plan.routines.items()
        }
        if batch_size == self._batch and not self._growing:  # the memory stays where it is
            for name, arrays in packed.items():
                _copy_into(self._state[name], arrays)
            return
        self._state = {name: _aligned_copies(arrays) for name, arrays in packed.items()}
        self._batch, table = batch_size, [x.ctypes.data for w in self._weights for x in w.values()]
        for arrays in self._state.values():
            table += [n for x in arrays.values() for n in (x.ctypes.data, x.nbytes // batch_size)]
        lengths = [own["values"].shape[1] for own in self._state.values() if "values" in own]
        size = self._offsets(self._plan)[-1] + 8 * QUERIES * max(lengths, default=0)
        self._table, self._works = (
            np.array(table, np.int64),
            [aligned((size,), np.uint8, zeroed=True)],
        )
        self._table_address, self._work_address = (
            self._table.ctypes.data,
            self._works[0].ctypes.data,
        )
        self._room = 0

    def update(self, graph: Graph) -> None:
        for old, new in zip(self._weights, self._plan.weights(graph), strict=True):
            _copy_into(old, new)
        for name, routine in self._plan.routines.items():
            routine.refresh(self._state[name])

    def _make_room(self, time: int) -> None:
        """Attention without a window keeps every step, in a memory that doubles when it is full."""
        if self._room < time and (self._room_left()) < time:
            for name, routine in self._growing.items():
                routine.room = max(time, self._state[name]["values"].shape[1])
            self.set_state(self.get_state(), self._batch)
        self._room = (self._room if self._room >= time else self._room_left()) - time

    def _room_left(self) -> int:
        own = (self._state[name] for name in self._growing)
        return min(int(x["values"].shape[1] - x["counts"].max()) for x in own)

    def _make_plan(self, dtypes: Sequence[torch.dtype]) -> Plan:
        ends = zip((*self._graph.inputs, *self._graph.outputs), dtypes, strict=True)
        return Plan(
            self._graph, self._machine, [View(type_of(t), n.width, n.width) for n, t in ends]
        )

    @staticmethod
    def _offsets(plan: Plan) -> list[int]:
        """In bytes, of each array in a thread's work, and then of the scores."""
        sizes = (-(-plan.length(x) * x.type.size // _CACHE_LINE) * _CACHE_LINE for x in plan.arrays)
        return np.cumsum([0, *sizes]).tolist()  # type: ignore[no-any-return]

    def _drive(self, plan: Plan, dtypes: Sequence[torch.dtype]) -> None:
        """Rows [start, stop) go through the calls a few steps at a time, to stay in the cache."""
        table, time, work = pointer(INT64, "table"), integer("time"), pointer(UINT8, "work")
        start, stop, offsets = integer("start"), integer("stop"), self._offsets(plan)
        ports = [pointer(type_of(dtype), "port") for dtype in dtypes]
        widths = [node.width for node in (*self._graph.inputs, *self._graph.outputs)]
        firsts = np.cumsum(
            [0, *map(len, self._weights), *(2 * len(x) for x in self._state.values())]
        )
        places = dict(
            zip(
                plan.routines.values(),
                enumerate(self._state.values(), len(self._weights)),
                strict=True,
            )
        )

        def addresses(x: Argument, row: Value, step: Any, skip: Any) -> list[Pointer]:
            if isinstance(x, Slot):
                own = (work + offsets[x.buffer.index]).view(x.buffer.type)
                return [own + (skip * x.buffer.pitch + x.column)]
            if isinstance(x, Outside):
                return [ports[x.place] + (row * time + step) * widths[x.place]]
            if isinstance(x, Weights):
                return [table.pointer_at(i, UINT8) for i in range(*firsts[x.place : x.place + 2])]
            if isinstance(x, Memories):
                entries = range(firsts[at := places[x.routine][0]], firsts[at + 1], 2)
                return [table.pointer_at(i, UINT8) + row * table[i + 1] for i in entries]
            return [work + offsets[-1]]

        def run(call: Call, row: Value, step: Value, count: Value, skip: Any = 0) -> None:
            call.kernel(*(p for x in call.arguments for p in addresses(x, row, step, skip)), count)

        group = maximum(plan.machine.steps // time, 1)
        for row in loop(start, stop, group):
            rows = minimum(group, stop - row)
            for step in loop(0, time, plan.machine.steps):
                count = minimum(plan.machine.steps, time - step)
                for call in plan.calls:
                    if any(isinstance(x, Memories) for x in call.arguments):
                        for i in loop(rows):
                            run(call, row + i, step, count, i * count)
                    else:
                        run(call, row, step, rows * count)


def _aligned_copies(arrays: dict[str, Array]) -> dict[str, Array]:
    copies = {key: aligned(values.shape, values.dtype) for key, values in arrays.items()}
    _copy_into(copies, arrays)
    return copies


def _copy_into(targets: dict[str, Array], arrays: dict[str, Array]) -> None:
    for key, values in arrays.items():
        targets[key][...] = values
