"""Runs a whole stack of blocks in one kernel each way, and shares it among threads.

Python's share of a small model's step is as large as the kernels'. So all that depends on the
sizes alone is worked out once, and a pass allocates its memory in one piece.
"""

import array
import ctypes
import functools
import itertools
import math
import struct
from collections.abc import Sequence

import torch
from torch import Tensor

from spirula.ops.codegen import HOST, type_of
from spirula.ops.cpu import runtime
from spirula.ops.cpu.runtime import dense, output
from spirula.ops.cpu.stack.coefficients import make_filters, make_filters_backward
from spirula.ops.cpu.stack.kernels import run_backward, run_forward
from spirula.ops.cpu.stack.layout import Layout
from spirula.ops.cpu.stack.memory import ENDS, TERMS, Regions, Shape, Sizes
from spirula.ops.cpu.stack.norm import finish_norm
from spirula.ops.cpu.stack.steps import Step
from spirula.ops.cpu.threads import launch, split, threads_for
from spirula.ops.reference.stack import StackForm

_SPAN = 576  # steps that go through every block together
_TURNS = 4  # pieces of time for each thread of a pipeline
_SKEW = 80  # values between planes, so that equal places fall in different cache sets


class Plan:
    """How to run a stack of these sizes.

    Args:
        ends: how many weights the entry has, and the exit. An end with none only copies.
        sizes: the batch, the time, the input's channels, the width, the order and the output's
            channels.
        keeps: without it, all blocks share one block's memory, and there is no backward pass.
        is_frozen: the norms' moments are given.
    """

    def __init__(
        self, form: StackForm, dtype: torch.dtype, blocks: int, ends: tuple[int, int],
        sizes: tuple[int, ...], keeps: bool, is_frozen: bool, most_threads: int,
    ) -> None:  # fmt: skip
        batch, time, inputs, width, order, outputs = sizes
        layout, self.form, self.dtype, self.ends = Layout(type_of(dtype), width), form, dtype, ends
        step = Step(layout, form.activations, form.gelu, form.rests, 1 + form.bidirectional)
        self.shape = shape = Shape(step, order, form.batch_norm, form.batch_norm and not is_frozen)
        self.output_shape, self.lengths = (
            (batch, time, outputs),
            torch.full((batch,), time, device="cpu"),
        )

        work = blocks * batch * time * layout.pitch * (width + order + 16)
        threads = min(most_threads, threads_for(work * dtype.itemsize / HOST.vector_bytes))
        rows = split(batch, min(batch, threads))
        is_causal = not (form.bidirectional or shape.measures)
        depth = min(threads // len(rows), blocks) if is_causal else 1
        self.block_jobs = split(blocks, threads)
        self.waves = [
            [(index, group, *own, *part) for index, (part, (group, own)) in enumerate(jobs)]
            for wave in _waves(time, blocks, depth, shape.measures)
            for jobs in [itertools.product(wave, enumerate(rows))]
        ]

        block = [(shape.channels, order), (shape.channels,)] * 2 + [(width,)] * 2 * form.batch_norm
        block += [
            x
            for layer in step.layers
            for x in ((layer.inputs * width, width), (layer.inputs * width,))
        ]
        entry, leave = [(width, inputs), (width,)], [(outputs, width), (outputs,)]
        self.weight_shapes = entry[: ends[0]] + leave[: ends[1]] + block * blocks
        # A Linear's backward always writes a bias's gradient, so each end has room for one.
        counts = [math.prod(x) for x in entry + leave + block * blocks]
        places = [*itertools.accumulate(counts, initial=0)]
        self.pieces = [
            (0, places[ends[0]]),
            (places[2], places[2 + ends[1]]),
            (places[ENDS], places[-1]),
        ]

        plane = batch * time * layout.pitch + _SKEW
        self.kept = plane * (blocks * shape.planes + 1 if keeps else shape.planes)
        self.sizes = Sizes(
            *(time, time if form.bidirectional else _SPAN, blocks, len(rows)),
            *(inputs * bool(ends[0]), outputs * bool(ends[1])),
            *(plane, plane * shape.planes * keeps, (places[-1] // 16 + 1) * 16, form.period),
            *struct.unpack("q", struct.pack("d", form.ceiling)),
        )
        self.record = array.array("q", [*self.sizes, *places])
        self.regions = [self._regions(is_backward, depth) for is_backward in (False, True)]

    def _regions(self, is_backward: bool, depth: int) -> "array.array[int]":
        """Where each region of a pass starts, and last where they end."""
        shape, sizes, item = self.shape, self.sizes, self.dtype.itemsize
        blocks, groups, layout = sizes.blocks, sizes.groups, shape.step.layout
        coefficients = 8 * blocks * shape.coefficients
        spans = Regions(
            sums=8 * groups * blocks * 2 * layout.pitch * shape.normed,
            terms=item * blocks * TERMS * layout.pitch * shape.normed,
            copies=item * groups * sizes.copy * is_backward,
            dlags=groups * coefficients * is_backward,
            states=8 * groups * blocks * shape.state_size,
            rows=coefficients,
            lags=coefficients * (not is_backward),
            bits=blocks,
            moments=8 * blocks * 2 * layout.width,
            running=item * sizes.plane * is_backward,
            normed=item * sizes.plane * is_backward * shape.normed,
            filtered=item * groups * depth * sizes.span * layout.pitch * is_backward,
        )
        return array.array("q", itertools.accumulate((-(-n // 64) * 64 for n in spans), initial=0))


plan_for = functools.lru_cache(maxsize=256)(Plan)


def _waves(time: int, blocks: int, depth: int, measures: bool) -> list[list[tuple[int, ...]]]:
    """The ranges of time and of stages that may run together, in the order of forward's launches.

    With fewer rows than threads, each thread takes some of the blocks, and follows the one before
    it through time.
    """
    if measures:
        return [[(0, time, stage, stage + 1)] for stage in range(blocks + 2)]
    cuts = [0, *(1 + blocks * part // depth for part in range(1, depth)), blocks + 2]
    pieces = split(time, _TURNS * depth if depth > 1 else 1, _SPAN // 3)
    waves: list[list[tuple[int, ...]]] = [[] for _ in range(len(pieces) + depth - 1)]
    for i, piece in enumerate(pieces):
        for j, stages in enumerate(itertools.pairwise(cuts)):
            waves[i + j].append((*piece, *stages))
    return waves


class Run:
    """One call. It holds nothing large, so that autograd can free or recompute the rest.

    `past` is None, or float64 (batch, blocks, 2, order, pitch), which forward leaves in `latest`.
    Weights are contiguous, and have the plan's shapes.
    """

    def __init__(self, plan: Plan, lengths: Tensor | None, past: Tensor | None) -> None:
        self.plan, (batch, time, _) = plan, plan.output_shape
        self.lengths, self.count = plan.lengths, batch * time
        if lengths is not None:
            self.lengths, self.count = runtime.real_steps(lengths, batch, time)
        self.is_padded = self.count < batch * time
        self.past, self.latest = past, None if past is None else past.clone()
        self.memory, self.at = self._allocate(is_backward=False)

    def _allocate(self, is_backward: bool) -> tuple[Tensor, Regions[int]]:
        *starts, size = self.plan.regions[is_backward]
        memory, at = output((size,), torch.uint8), Regions(*starts)
        ctypes.memset(memory.data_ptr(), 0, at.states)
        return memory, at

    def _table(self, weights: Sequence[Tensor]) -> "array.array[int]":
        (first, last), places = self.plan.ends, [weight.data_ptr() for weight in weights]
        places[first + last : first + last] = [0] * (2 - last)
        places[first:first] = [0] * (2 - first)
        return array.array("q", places)

    def _call(self, table: "array.array[int]", own: Tensor) -> tuple[int, ...]:
        """The arguments that every kernel starts with."""
        forward, regions = self.plan.regions[0], self.plan.regions[own is not self.memory]
        record, weights, *starts = (
            x.buffer_info()[0] for x in (self.plan.record, table, forward, regions)
        )
        return record, weights, starts[0], self.memory.data_ptr(), starts[1], own.data_ptr()

    def _stages(
        self, call: tuple[int, ...], tensors: Sequence[Tensor | None], is_backward: bool
    ) -> None:
        plan, shared = self.plan, (*call, *runtime.addresses(*tensors))
        work = (run_backward if is_backward else run_forward)(plan.shape, self.bits)
        for jobs in reversed(plan.waves) if is_backward else plan.waves:
            launch(work, shared, jobs)
            if (
                plan.shape.measures
                and 0 <= (block := jobs[0][-2] - is_backward) < plan.sizes.blocks
            ):
                finish_norm(plan.shape, is_backward).run(*call, block, self.count)

    def forward(self, x: Tensor, weights: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        """The output, and the values that `backward` needs."""
        plan, table = self.plan, self._table(weights)
        call = self._call(table, self.memory)
        launch(make_filters(plan.shape), call, plan.block_jobs)
        if plan.shape.normed and not plan.shape.measures:
            for block in range(plan.sizes.blocks):
                finish_norm(plan.shape, False).run(*call, block, self.count)
        self.bits = frozenset(
            ctypes.string_at(self.memory.data_ptr() + self.at.bits, plan.sizes.blocks)
        )
        y, kept = (
            output(plan.output_shape, plan.dtype, self.is_padded),
            output((plan.kept,), plan.dtype),
        )
        self._stages(call, (dense(x), y, None, kept, self.lengths, self.latest), is_backward=False)
        return y, kept

    def moments(self) -> Tensor:
        """(blocks, 2, width): the mean and the variance of each norm's input."""
        shape = self.plan.sizes.blocks, 2, self.plan.shape.step.layout.width
        return (
            self.memory[self.at.moments :][: 8 * math.prod(shape)].view(torch.float64).view(shape)
        )

    def backward(
        self, dy: Tensor, x: Tensor, weights: Sequence[Tensor], kept: Tensor
    ) -> list[Tensor]:
        """The gradients of the input and of the weights."""
        plan, table, (memory, at) = (
            self.plan,
            self._table(weights),
            self._allocate(is_backward=True),
        )
        call, dx = self._call(table, memory), output(x.shape, plan.dtype, self.is_padded)
        self._stages(
            call, (dense(x), dense(dy), dx, kept, self.lengths, self.past), is_backward=True
        )
        launch(make_filters_backward(plan.shape), call, plan.block_jobs)
        flat, item = output((plan.sizes.copy,), plan.dtype), plan.dtype.itemsize
        add, copies, to = (
            runtime.add_copies(plan.shape.step.layout.dtype).run,
            memory.data_ptr() + at.copies,
            flat.data_ptr(),
        )
        for start, stop in plan.pieces:
            add(copies + start * item, plan.sizes.groups, plan.sizes.copy, to, stop - start)
            to += (stop - start) * item
        return [dx, *torch._C._nn.unflatten_dense_tensors(flat, [*weights])]
