"""Causal attention, a block of queries at a time. It skips hidden keys and stores no weights.

Scores are (keys, queries), with a query in each lane, so that the softmax never crosses lanes.
"""

import math
from collections.abc import Iterator

from torch import Tensor

from spirula.errors import SpirulaError
from spirula.ops.codegen import (
    INT32,
    INT64,
    Pointer,
    Type,
    Value,
    constant,
    integer,
    kernel,
    lane_numbers,
    loop,
    maximum,
    minimum,
    pointer,
    type_of,
    variable,
    when,
    where,
)
from spirula.ops.codegen.activations import exp
from spirula.ops.cpu import linear, runtime
from spirula.ops.cpu.linear import Matrix, clear, copy, multiply, vectors
from spirula.ops.cpu.runtime import addresses, dense
from spirula.ops.cpu.threads import launch, split, threads_for


@kernel
def _softmax(dtype: Type) -> None:
    """The queries are the last keys. Each sees from its `first`, less `origin`, up to itself."""
    scores, first, origin = Matrix(pointer(dtype), integer()), pointer(INT64), integer("origin")
    keys, queries, size = integer("keys"), integer("queries"), integer("size")
    lanes, scale = dtype.vector().lanes, 1.0 / size.to(dtype).sqrt()
    for column in loop(0, queries, lanes):
        own = keys - queries + column
        low = (first.load(column, lanes, queries - column) - origin).to(INT32)
        high, stop = lane_numbers(low.type) + own.to(INT32), minimum(own + lanes, keys)
        top, mass = (variable(constant(start, dtype.vector())) for start in (-math.inf, 0))
        for key in loop(stop):
            is_seen = (low <= key.to(INT32)) & (high >= key.to(INT32))
            top.set(maximum(where(is_seen, scores.load(key, column, lanes), -math.inf), top.get()))
        for key in loop(stop):
            is_seen = (low <= key.to(INT32)) & (high >= key.to(INT32))
            weight = where(is_seen, exp((scores.load(key, column, lanes) - top.get()) * scale), 0.0)
            scores.store(key, column, lanes, weight)
            mass += weight
        share = 1.0 / mass.get()
        for key in loop(stop):
            scores.store(key, column, lanes, scores.load(key, column, lanes) * share)
        clear(scores.at(stop, column), keys - stop, lanes)


class _Job:
    """The parameters that both kernels start with. A step of `read` starts with `skip` others."""

    def __init__(self, dtype: Type) -> None:
        self.time, self.queries, self.heads = integer("time"), integer("queries"), integer("heads")
        self.key_size, self.value_size = integer("key_size"), integer("value_size")  # of a head
        self.skip, self.block = integer("skip"), integer("block")
        self.width = self.heads * (2 * self.key_size + self.value_size)
        self.qkv, self.first = pointer(dtype, "qkv"), pointer(INT64, "first")
        self.read = Matrix(pointer(dtype, "read"), self.skip + self.heads * self.value_size)

    def pairs(self) -> Iterator[tuple[Value, Value]]:
        """It reads the last parameters: room for scores, (row, head) pairs, and whose turn."""
        self.scores = Matrix(pointer(self.qkv.element, "scores"), self.block)
        start, stop, self.turn, self.turns = (integer() for _ in range(4))
        for pair in loop(start, stop):
            yield pair // self.heads, pair % self.heads

    def parts(self, qkv: Pointer, row: Value, head: Value) -> list[Matrix]:
        keys, steps = self.heads * self.key_size, Matrix(qkv, self.width).at(row * self.time)
        columns = (
            head * self.key_size,
            keys + head * self.key_size,
            2 * keys + head * self.value_size,
        )
        return [steps.at(0, column) for column in columns]

    def blocks(self, row: Value) -> Iterator["_Block"]:
        for start in loop(self.turn * self.block, self.queries, self.turns * self.block):
            yield _Block(self, row, start)


class _Block:
    """Some queries, and the keys from the first that any of them sees."""

    def __init__(self, job: _Job, row: Value, start: Value) -> None:
        self.job, self.place = job, row * job.queries + start
        self.queries, self.step = (
            minimum(job.block, job.queries - start),
            job.time - job.queries + start,
        )
        self.first = job.first + self.place
        self.origin = maximum(0, minimum(self.first[0], self.step))
        self.keys = self.step + self.queries - self.origin

    def cut(self, parts: list[Matrix]) -> list[Matrix]:
        return [parts[0].at(self.step), parts[1].at(self.origin), parts[2].at(self.origin)]

    def read(self, head: Value) -> Matrix:
        return self.job.read.at(self.place, self.job.skip + head * self.job.value_size)

    def weigh(self, q: Matrix, k: Matrix) -> Matrix:
        job = self.job
        multiply(k, q.T, job.scores, (self.keys, job.key_size, self.queries))
        sizes = self.origin, self.keys, self.queries, job.key_size
        _softmax(q.data.element)(*job.scores[:2], self.first, *sizes)
        return job.scores


@kernel
def _attend(dtype: Type) -> None:
    job = _Job(dtype)
    x = Matrix(pointer(dtype, "x"), job.skip)
    for row, head in job.pairs():
        for block in job.blocks(row):
            (q, k, v), out = block.cut(job.parts(job.qkv, row, head)), block.read(head)
            with when(head.equals(0) & (job.skip > 0)):
                copy(x.at(block.place), job.read.at(block.place), block.queries, job.skip)
            weights, check = block.weigh(q, k), variable(constant(0, dtype.vector()))
            multiply(weights.T, v, out, (block.queries, block.keys, job.value_size))
            for place in vectors(dtype, 1, job.value_size):
                check += out.load(*place) * 0.0
            # A zero weight does not hide a NaN, so each query then reads only what it sees.
            with when((~check.get().equals(0.0)).any()):
                for i in loop(block.queries):
                    own = block.keys - block.queries + i
                    low = maximum(0, minimum(block.first[i] - block.origin, own))
                    sizes = 1, own + 1 - low, job.value_size
                    multiply(weights.at(low, i).T, v.at(low), out.at(i), sizes)


@kernel
def _attend_backward(dtype: Type) -> None:
    """`read` is a gradient."""
    job, lanes = _Job(dtype), dtype.vector().lanes
    dqkv, scale = pointer(dtype, "dqkv"), 1.0 / job.key_size.to(dtype).sqrt()
    for row, head in job.pairs():
        gradients = job.parts(dqkv, row, head)
        for part, size in zip(gradients, (job.key_size, job.key_size, job.value_size), strict=True):
            clear(part, job.time, size)
        for block in job.blocks(row):
            (q, k, v), (dq, dk, dv) = block.cut(job.parts(job.qkv, row, head)), block.cut(gradients)
            keys, queries, dout = block.keys, block.queries, block.read(head)
            weights, dweights = block.weigh(q, k), job.scores.at(job.time)
            multiply(weights, dout, dv, (keys, queries, job.value_size), dv)
            multiply(v, dout.T, dweights, (keys, job.value_size, queries))
            for column in loop(0, queries, lanes):
                mean = variable(constant(0, dtype.vector()))
                for key in loop(keys):
                    mean += weights.load(key, column, lanes) * dweights.load(key, column, lanes)
                for key in loop(keys):
                    change = (dweights.load(key, column, lanes) - mean.get()) * scale
                    dweights.store(key, column, lanes, weights.load(key, column, lanes) * change)
            multiply(dweights.T, k, dq, (queries, keys, job.key_size))
            multiply(dweights, q, dk, (keys, queries, job.key_size), dk)


class _Call:
    """Threads split rows and heads or, if those are few, take turns at the blocks of queries."""

    def __init__(
        self, qkv: Tensor, first: Tensor, heads: int, key_size: int, read: Tensor, copies: int
    ) -> None:
        (batch, time, width), queries = qkv.shape, first.shape[1]
        runtime.expect(first=(first, (batch, min(queries, time))))
        values, pairs, block = width - 2 * key_size, batch * heads, 32 if time <= 192 else 64
        self.tensors = dense(qkv), dense(first.long()), dense(read)
        sizes = time, queries, heads, key_size // heads, values // heads, read.shape[2] - values
        self.shared = *sizes, block, *addresses(*self.tensors)
        threads = threads_for(copies * (qkv.numel() * (queries + 32) / 64 + 1000 * pairs))
        self.turns = 1 if pairs % threads == 0 or pairs >= 4 * threads else threads
        ranges = split(pairs, threads) if self.turns == 1 else [(0, pairs)] * threads
        self.space = runtime.output((len(ranges), copies * time * block), qkv.dtype)
        at, size = self.space.data_ptr(), self.space.nbytes // len(ranges)
        self.jobs = [
            (at + i * size, *own, i % self.turns, self.turns) for i, own in enumerate(ranges)
        ]


def _read(x: Tensor | None, qkv: Tensor, first: Tensor, heads: int, key_size: int) -> Tensor:
    """What each query reads, after its step of x."""
    if (values := qkv.shape[2] - 2 * key_size) <= 0 or values % heads or key_size % heads:
        raise SpirulaError(
            f"Expected queries and keys of {key_size}, then values, for {heads} heads, "
            f"not {qkv.shape[2]} in all."
        )
    read = runtime.output((*first.shape, values + (0 if x is None else x.shape[2])), qkv.dtype)
    call = _Call(qkv, first, heads, key_size, read, 1)
    launch(_attend(type_of(qkv.dtype)), (*call.shared, *addresses(x)), call.jobs)
    return read


def forward(qkv: Tensor, first: Tensor, heads: int, key_size: int) -> Tensor:
    return _read(None, qkv, first, heads, key_size)


def backward(dread: Tensor, qkv: Tensor, first: Tensor, heads: int, key_size: int) -> list[Tensor]:
    call = _Call(qkv, first, heads, key_size, dread, 2)
    dqkv, *others = shares = [runtime.output(qkv.shape, qkv.dtype) for _ in range(call.turns)]
    jobs = [(shares[job[3]].data_ptr(), *job) for job in call.jobs]
    launch(_attend_backward(type_of(qkv.dtype)), call.shared, jobs)
    for share in others:
        dqkv += share
    return [dqkv]


def append_forward(
    x: Tensor, weight: Tensor, bias: Tensor, first: Tensor, heads: int, key_size: int
) -> tuple[Tensor, Tensor]:
    runtime.expect(first=(first, x.shape[:2]))
    qkv = linear.forward(x := dense(x), weight, bias)
    return _read(x, qkv, first, heads, key_size), qkv


def append_backward(
    dy: Tensor, y: Tensor, qkv: Tensor, x: Tensor, weight: Tensor, bias: Tensor, first: Tensor,
    heads: int, key_size: int,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    (dqkv,) = backward(dy := dense(dy), qkv, first, heads, key_size)
    return linear.backward_onto((dy.data_ptr(), dy.shape[2]), dqkv, x, weight)
