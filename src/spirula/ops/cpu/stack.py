"""Runs a whole stack of blocks in one kernel each way, and shares it among threads."""

import array
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from spirula.ops.codegen import FLOAT32, FLOAT64, HOST, Kernel, type_of
from spirula.ops.cpu import runtime
from spirula.ops.cpu.batch_norm import TERMS, backward_terms, forward_terms
from spirula.ops.cpu.runtime import Sums, dense, output
from spirula.ops.cpu.stack_kernels import Shape, run_backward, run_forward
from spirula.ops.cpu.stack_layout import Layout
from spirula.ops.cpu.stack_steps import Step
from spirula.ops.cpu.threads import launch, split, threads_for
from spirula.ops.reference.stack import StackForm, StackWeights

_SPAN = 576  # steps that go through every block together
_TURNS = 4  # pieces of time for each thread of a pipeline
_SKEW = 80  # values between planes, so that equal places fall in different cache sets


@functools.cache
def _shape(
    form: StackForm, dtype: torch.dtype, width: int, order: int, bits: frozenset[int]
) -> Shape:
    step = Step(
        Layout(type_of(dtype), width),
        form.activations,
        form.gelu,
        form.rests,
        1 + form.bidirectional,
    )
    precisions = tuple(exact for exact in (FLOAT32, FLOAT64) if exact.bits in bits)
    return Shape(step, order, form.batch_norm, precisions)


class Run:
    """One call's plan. It holds nothing large, so that autograd can free or recompute the rest.

    Args:
        b, a: the filters of all blocks, as from `stable_coefficients`.
        in_float32: for each block, whether its filters are safe in float32.
        past: each filter's last inputs and outputs, as the reference takes them.
        keeps: without it, all blocks share one block's memory, and `backward` is not allowed.
    """

    def __init__(
        self, x: Tensor, form: StackForm, weights: StackWeights, lengths: Tensor | None,
        b: Tensor, a: Tensor, in_float32: Sequence[bool], past: Tensor | None, keeps: bool,
    ) -> None:  # fmt: skip
        (batch, self.time, _), self.dtype = x.shape, x.dtype
        self.blocks, self.width = weights.blocks, weights.steps[0].shape[1]
        bits = [32 if is_safe else 64 for is_safe in in_float32]
        self.shape = _shape(form, x.dtype, self.width, a.shape[1], frozenset(bits))
        self.pitch = self.shape.step.layout.pitch
        self.lengths, self.count = runtime.real_steps(lengths, batch, self.time)
        self.is_padded = self.count < batch * self.time
        self.inputs = x.shape[2] if weights.first else 0
        self.outputs = len(weights.last[0]) if weights.last else 0
        self.span = self.time if form.bidirectional else _SPAN

        work = self.blocks * self.count * self.pitch * (self.width + a.shape[1] + 16)
        threads = threads_for(work * x.itemsize / HOST.vector_bytes)
        self.rows = split(batch, min(batch, threads))
        is_causal = not (form.bidirectional or form.batch_norm)
        self.depth = min(threads // len(self.rows), self.blocks) if is_causal else 1

        self.bits, self.keeps, self.plane = bits, keeps, batch * self.time * self.pitch + _SKEW
        self.b, self.a = b.T.contiguous(), a.T.contiguous()
        norms = self.blocks * form.batch_norm
        self.terms = output((norms, TERMS, self.pitch), x.dtype, zeroed=form.batch_norm)
        self.moments = output((norms, 2, self.width), torch.float64)
        self.states = output((len(self.rows), self.blocks * self.shape.state_size), torch.float64)
        self.past = None if past is None else F.pad(past, (0, self.pitch - self.width)).contiguous()
        self.latest = None if self.past is None else self.past.clone()

    def _arguments(self, x: Tensor, weights: StackWeights, kept: Tensor) -> tuple[int, ...]:
        """What both kernels start with."""
        self.table = array.array("q", [0] * 4 + [w.data_ptr() for w in weights.steps] + self.bits)
        for place, end in ((0, weights.first), (2, weights.last)):
            for offset, weight in enumerate(end):
                self.table[place + offset] = weight.data_ptr()
        table = self.table.buffer_info()[0]
        return (
            *(x.data_ptr(), self.lengths.data_ptr(), self.time, self.span, self.blocks),
            *(self.inputs, self.outputs, table, table + 8 * (4 + len(weights.steps))),
            *(part.data_ptr() for part in (self.b, self.a, self.terms, kept)),
            *(self.plane, self.plane * self.shape.planes * self.keeps),
            *(*runtime.addresses(self.past), self.past is not None),
        )

    def forward(self, x: Tensor, weights: StackWeights) -> tuple[Tensor, Tensor]:
        """The output, and the values that `backward` needs."""
        x, planes = dense(x), self.shape.planes
        kept = output((self.blocks * planes + 1 if self.keeps else planes, self.plane), self.dtype)
        y = output((*x.shape[:2], self.outputs or self.width), self.dtype, self.is_padded)
        shared = *self._arguments(x, weights, kept), y.data_ptr()
        finish, norms = forward_terms(type_of(self.dtype)), weights.norms
        for block, totals in self._launches(run_forward, shared, [()] * len(self.rows)):
            given = self.moments[block], *norms[2 * block : 2 * block + 2], self.terms[block]
            finish(*totals, *given)
        return y, kept

    def backward(
        self, dy: Tensor, x: Tensor, weights: StackWeights, kept: Tensor
    ) -> tuple[Tensor, Tensor, Tensor, StackWeights]:
        """The gradients of the input, of b and a, and of the weights other than the filters'."""
        dtype, dy, x = self.dtype, dense(dy), dense(x)
        ends = [
            (self.width, self.inputs),
            (self.width,),
            (self.outputs, self.width),
            (self.outputs,),
        ]
        sums = Sums(self.rows, dtype, *(weight.shape for weight in weights.steps), *ends)
        filter_sums = Sums(self.rows, torch.float64, self.b.shape, self.a.shape)
        dx, slopes = output(x.shape, dtype, self.is_padded), torch.zeros_like(self.terms)
        running = output((1 + self.shape.normed, self.plane), dtype)
        filtered = output((len(self.rows) * self.depth, self.span * self.pitch), dtype)
        dnorms = [output((self.width,), dtype) for _ in weights.norms]

        at = running.data_ptr()
        shared = (
            *self._arguments(x, weights, kept),
            *(dy.data_ptr(), dx.data_ptr(), at, at + running.nbytes // 2, slopes.data_ptr()),
        )
        own = [(sums.address(i), filter_sums.address(i)) for i in range(len(self.rows))]
        finish = backward_terms(type_of(dtype))
        for block, totals in self._launches(run_backward, shared, own, filtered):
            given = (
                self.moments[block],
                weights.norms[2 * block],
                *dnorms[2 * block : 2 * block + 2],
            )
            finish(*totals, *given, slopes[block])
        *dsteps, first_weight, first_bias, last_weight, last_bias = sums.totals()
        dfirst = [first_weight, first_bias][: len(weights.first)]
        dlast = [last_weight, last_bias][: len(weights.last)]
        db, da = filter_sums.totals()
        return dx, db.T, da.T, StackWeights([], dnorms, dsteps, dfirst, dlast)

    def _launches(
        self, build: Callable[[Shape], Kernel], shared: Sequence[int], own: Sequence[Sequence[int]],
        scratch: Tensor | None = None,
    ) -> Iterator[tuple[int, tuple[int, ...]]]:  # fmt: skip
        """Run every stage. Whenever a norm's sums are complete, yield its block and their place.

        `own` has arguments for each group of rows. Only backward has `scratch`, a row for each job.
        """
        work, is_backward = build(self.shape), scratch is not None
        sums = (
            Sums(self.rows, torch.float64, (self.blocks, 2, self.pitch))
            if self.shape.normed
            else None
        )
        state, state_bytes = self.states.data_ptr(), self.states.nbytes // len(self.rows)
        if self.latest is not None and not is_backward:
            state, state_bytes = self.latest.data_ptr(), 0
        for wave in _waves(self.time, self.blocks, self.depth, self.shape.normed, is_backward):
            jobs = [
                (*own[i], state + i * state_bytes, sums.address(i) if sums else 0, *rows, *part)
                for part in wave
                for i, rows in enumerate(self.rows)
            ]
            if scratch is not None:
                at, size = scratch.data_ptr(), scratch.nbytes // len(scratch)
                jobs = [(at + i * size, *job) for i, job in enumerate(jobs)]
            launch(work, shared, jobs)
            if sums and 0 <= (block := wave[0][2] - is_backward) < self.blocks:
                at = sums.address(0) + block * 2 * self.pitch * 8
                yield block, (at, len(self.rows), sums.stride, self.count, self.width, self.pitch)


@functools.lru_cache(64)
def _waves(
    time: int, blocks: int, depth: int, is_normed: bool, is_backward: bool
) -> list[list[tuple[int, ...]]]:
    """The ranges of time and of stages that may run together, in the order of their launches.

    With fewer rows than threads, each thread takes some of the blocks, and follows the one before
    it through time.
    """
    if is_normed:
        waves: list[list[tuple[int, ...]]] = [[(0, time, s, s + 1)] for s in range(blocks + 2)]
    else:
        cuts = [0, *(1 + blocks * part // depth for part in range(1, depth)), blocks + 2]
        pieces = split(time, _TURNS * depth if depth > 1 else 1, _SPAN // 3)
        waves = [[] for _ in range(len(pieces) + depth - 1)]
        for (i, piece), (j, stages) in itertools.product(
            enumerate(pieces), enumerate(itertools.pairwise(cuts))
        ):
            waves[i + j].append((*piece, *stages))
    return waves[::-1] if is_backward else waves
