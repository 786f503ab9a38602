"""How a recurrence spreads (batch, time, channels) over the lanes of its vectors, and over threads.

A tile is a vector's worth of channels. Where channels are few, it holds several rows side by side.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from spirula.ops.codegen import (
    FLOAT32,
    INT32,
    Index,
    Pointer,
    Value,
    lane_numbers,
    loop,
    maximum,
    minimum,
    otherwise,
    transpose,
    variable,
    when,
    where,
)
from spirula.ops.cpu import threads
from spirula.ops.cpu.lanes import WIDE, Lanes
from spirula.ops.cpu.segments import Segments

SPAN = 64  # steps that all tiles take before any goes on, so that memory is read in order

_SHARING_CYCLES = 48
_NARROW = FLOAT32.vector().lanes


class Layout(NamedTuple):
    """What a kernel is compiled for."""

    dtype: torch.dtype
    order: int
    lanes: int
    packed: int = 0  # the number of channels, if rows share a vector

    @property
    def rows(self) -> int:
        return self.lanes // self.packed if self.packed else 1


Job = tuple[int, int, int, int]  # a range of segments, and one of channels


def choose_lanes(batch: int, channels: int, may_pack: bool) -> tuple[int, int]:
    """The lanes of a tile, and how many rows share it."""
    is_packed = may_pack and batch > 1 and 2 * channels <= _NARROW
    lanes = _NARROW if (channels * batch if is_packed else channels) > WIDE else WIDE
    return lanes, lanes // channels if is_packed else 1


def plan(x: Tensor, order: int, segments: Segments, may_pack: bool) -> tuple[Layout, list[Job]]:
    """Threads split the rows, or else the channels. A row's segments stay in one job."""
    batch, time, channels = x.shape
    lanes, rows = choose_lanes(batch, channels, may_pack)
    layout = Layout(x.dtype, order, lanes, channels if rows > 1 else 0)
    groups, tiles = -(-batch // layout.rows), -(-channels // lanes)
    count = threads.threads_for(groups * tiles * time * (2 * order + 8))
    # Threads that split the channels write to the same cache lines at each step.
    sharing = _SHARING_CYCLES / (2 * order + 8)
    if -(-groups // count) * tiles > (-(-tiles // count) + sharing) * groups:
        return layout, [(0, len(segments), *span) for span in threads.split(channels, count, lanes)]
    spans = threads.split(batch, count, layout.rows)
    if len(segments) > batch:
        spans = np.searchsorted(segments[:, 0], np.multiply(spans, time)).tolist()
    return layout, [(start, stop, 0, channels) for start, stop in spans]


class Tile:
    """Moves one tile between memory and `Lanes`.

    `width` counts the channels from its first one on or, if packed, the rows, `pitch` apart.
    """

    def __init__(self, layout: Layout, channels: Value, width: Value, pitch: Index = 0) -> None:
        self.layout, self.channels, self.width, self.pitch = layout, channels, width, pitch

    def _squares(
        self, buffer: Lanes, signal: Pointer, count: Index, direction: Index,
        move: Callable[[list[Pointer], list[Lanes]], None],
    ) -> Index:  # fmt: skip
        """Packed rows that fill a vector are transposed, as many steps at a time.

        `move` gets their places in memory, where missing rows repeat the last, and the steps' in
        the buffer. Returns how many steps were moved.
        """
        _, _, lanes, packed = self.layout
        if (size := self.layout.rows) * packed != lanes:
            return 0
        whole, earliest = count // size * size, (1 - direction) // 2 * (size - 1)
        rows = [signal + minimum(row, self.width - 1) * self.pitch for row in range(size)]
        for t in loop(0, whole, size):
            at = (t + earliest) * direction * packed
            for row in rows:
                row.prefetch(at + SPAN * direction * packed)
            steps = [buffer + (t + earliest + i * direction) for i in range(size)]
            move([row + at for row in rows], steps)
        return whole

    def _pieces(
        self, start: Index, count: Index, move: Callable[[Value, Index, Index, int, Index], None]
    ) -> None:
        """`move` gets the step, the offset in memory, the first lane, lanes and live lanes."""
        lanes, packed = self.layout.lanes, self.layout.packed
        if packed:
            for row in loop(minimum(self.width, self.layout.rows)):
                for t in loop(start, count):
                    move(t, row * self.pitch, row * packed, packed, packed)
            return
        with when(self.width >= lanes):
            for t in loop(count):
                move(t, 0, 0, lanes, lanes)
        with otherwise():
            for t in loop(count):
                move(t, 0, 0, lanes, self.width)

    def read(self, buffer: Lanes, signal: Pointer, count: Index, direction: Index = 1) -> None:
        step = self.channels * direction

        def move(t: Value, offset: Index, lane: Index, lanes: int, live: Index) -> None:
            value = signal.load(t * step + offset, lanes, live)
            (buffer + t).memory.store(lane, value.to(buffer.type))
            if not self.layout.packed:
                signal.prefetch((t + SPAN) * step)

        def turn(rows: list[Pointer], steps: list[Lanes]) -> None:
            is_live = lane_numbers(INT32.vector(buffer.lanes)) < (
                self.width * self.layout.packed
            ).to(INT32)
            values = transpose([row.load(0, buffer.lanes) for row in rows])
            for target, value in zip(steps, values, strict=True):
                target[0] = where(is_live, value, 0.0).to(buffer.type)

        self._pieces(self._squares(buffer, signal, count, direction, turn), count, move)

    def write(
        self, buffer: Lanes, signal: Pointer, count: Index, direction: Index = 1, add: bool = False
    ) -> None:
        step = self.channels * direction

        def move(t: Value, offset: Index, lane: Index, lanes: int, live: Index) -> None:
            value, at = (buffer + t).memory.load(lane, lanes).to(signal.element), t * step + offset
            signal.store(at, value + signal.load(at, lanes, live) if add else value, live)
            if not self.layout.packed:
                signal.prefetch((t + SPAN) * step)

        def turn(rows: list[Pointer], steps: list[Lanes]) -> None:
            values = transpose([source[0].to(signal.element) for source in steps])
            if add:
                values = [
                    x + row.load(0, buffer.lanes) for x, row in zip(values, rows, strict=True)
                ]
            for row, value in zip(rows[::-1], values[::-1], strict=True):
                row.store(0, value)

        self._pieces(self._squares(buffer, signal, count, direction, turn), count, move)

    def write_or_add(
        self, buffer: Lanes, signal: Pointer, count: Value, direction: Value, way: Value
    ) -> None:
        """The filters that read the future add to what the others wrote."""
        with when(way.equals(0)):
            self.write(buffer, signal, count, direction)
        with otherwise():
            self.write(buffer, signal, count, direction, add=True)

    def _coefficients(self, terms: int, move: Callable[[Value, Value, Value], None]) -> None:
        packed = self.layout.packed
        live = packed * self.layout.rows if packed else minimum(self.width, self.layout.lanes)
        for lane in loop(live):
            row = (lane % packed if packed else lane) * terms
            for j in loop(terms):
                move(j, lane, row + (terms - 1) - j)

    def read_filters(self, taps: Lanes, feedback: Lanes, b: Pointer, a: Pointer) -> None:
        """B and -A, with their last terms first, from the rows of this tile's channels."""
        order = self.layout.order
        for buffer, rows, terms, sign in ((taps, b, order + 1, 1.0), (feedback, a, order, -1.0)):

            def move(j: Value, lane: Value, at: Value) -> None:
                (buffer + j).memory[lane] = (rows[at] * sign).to(buffer.type)  # noqa: B023

            buffer.clear(terms)
            self._coefficients(terms, move)

    def add_gradients(self, dtaps: Lanes, dfeedback: Lanes, db: Pointer, da: Pointer) -> None:
        """The adjoint of `read_filters`."""
        order = self.layout.order
        for buffer, rows, terms, sign in (
            (dtaps, db, order + 1, 1.0),
            (dfeedback, da, order, -1.0),
        ):

            def move(j: Value, lane: Value, at: Value) -> None:
                rows[at] = rows[at] + (buffer + j).memory[lane] * sign  # noqa: B023

            self._coefficients(terms, move)


def copy(source: Lanes, target: Lanes, count: int) -> None:
    for t in loop(count):
        target[t] = source[t]


def keep_history(source: Lanes, target: Lanes, count: int) -> None:
    """Copy a filter's past. One that has died out becomes zero, as subnormal numbers are slow."""
    peak = variable(source.zero)
    for t in loop(count):
        peak.set(maximum(abs(source[t]), peak.get()))
    least = 2.0**-116 if source.type.bits == 32 else 2.0**-1000
    scale = where(peak.get() < least, source.zero, 1.0)
    for t in loop(count):
        target[t] = source[t] * scale
