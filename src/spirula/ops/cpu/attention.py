"""Causal attention, a block of queries at a time. It skips hidden keys and stores no weights."""

import math

import numpy as np
from torch import Tensor

from spirula.errors import SpirulaError
from spirula.ops.cpu import runtime
from spirula.ops.cpu.activations import exp, maximum
from spirula.ops.cpu.jit import Array, kernel, routine, view
from spirula.ops.cpu.matmul import panel_shape, product
from spirula.ops.cpu.runtime import array
from spirula.ops.cpu.simd import lanes, largest, load, splat, store, total

Job = tuple[int, int, int, int]  # a range of (row, head) pairs; a first block and a step

QUERIES = 48
_SLACK = 16  # a row of scores may be overrun by one vector


@routine
def softmax(scores: Array, start: int, stop: int, end: int, scale: float) -> None:
    """scores[start:stop] become weights, and the rest of scores[:end] zero."""
    size, top, mass = lanes(scores), splat(scores, -np.inf), splat(scores, 0)
    store(scores, stop, top)
    for at in range(start, stop, size):
        top = maximum(top, load(scores, at))
    top = largest(top)
    for at in range(start, stop, size):
        weight = exp(scores, (load(scores, at) - top) * scale)
        store(scores, at, weight)
        mass += weight  # lanes past `stop` saturate far below rounding
    share = splat(scores, 1) / total(mass)
    for at in range(start, stop, size):
        store(scores, at, load(scores, at) * share)
    for at in range(stop, end + 1, size):
        store(scores, at, splat(scores, 0))
    scores[:start] = 0


@view
def _head(qkv: Array, head: int, heads: int, key_size: int) -> tuple[Array, Array, Array]:
    keys, values = key_size // heads, (qkv.shape[1] - 2 * key_size) // heads
    q, k, v = head * keys, key_size + head * keys, 2 * key_size + head * values
    return qkv[:, q : q + keys], qkv[:, k : k + keys], qkv[:, v : v + values]


@routine
def _weigh(q: Array, k: Array, first: Array, scores: Array, panel: Array) -> None:
    """Fill `scores` for queries that are the last steps of k, which starts at step first[0]."""
    product(q, k.T, scores[: len(q), : len(k)], False, panel)
    for i in range(len(q)):
        stop = len(k) - len(q) + i + 1
        softmax(scores[i], first[i] - first[0], stop, len(k), 1 / math.sqrt(q.shape[1]))


@routine
def read_block(
    q: Array, k: Array, v: Array, first: Array, out: Array, scores: Array, panel: Array
) -> None:
    _weigh(q, k, first, scores, panel)
    weights, check = scores[: len(q), : len(k)], 0.0
    product(weights, v, out, False, panel)
    for j in range(out.shape[1]):
        check += out[0, j]
    if not np.isfinite(check):  # a zero weight does not hide a NaN, so read only what is seen
        for i in range(len(q)):
            own = slice(first[i] - first[0], len(k) - len(q) + i + 1)
            product(weights[i : i + 1, own], v[own], out[i : i + 1], False, panel)


@kernel
def _attend(
    qkv: Array, first: Array, heads: int, key_size: int, read: Array, job: Job,
    scores: Array, panel: Array,
) -> None:  # fmt: skip
    queries, width = first.shape[1], read.shape[2] // heads
    offset = qkv.shape[1] - queries
    for index in range(job[0], job[1]):
        row, head = index // heads, index % heads
        q, k, v = _head(qkv[row], head, heads, key_size)
        for start in range(job[2] * QUERIES, queries, job[3] * QUERIES):
            stop = min(start + QUERIES, queries)
            seen, asking = (
                slice(first[row, start], offset + stop),
                slice(offset + start, offset + stop),
            )
            out = read[row, start:stop, head * width : (head + 1) * width]
            read_block(q[asking], k[seen], v[seen], first[row, start:stop], out, scores, panel)


@kernel
def _attend_backward(
    dread: Array, qkv: Array, first: Array, heads: int, key_size: int, dqkv: Array,
    job: Job, scores: Array, dscores: Array, panel: Array,
) -> None:  # fmt: skip
    queries, width, size = first.shape[1], dread.shape[2] // heads, lanes(qkv)
    offset = qkv.shape[1] - queries
    for index in range(job[0], job[1]):
        row, head = index // heads, index % heads
        q, k, v = _head(qkv[row], head, heads, key_size)
        dq, dk, dv = _head(dqkv[row], head, heads, key_size)
        for start in range(job[2] * QUERIES, queries, job[3] * QUERIES):
            stop = min(start + QUERIES, queries)
            seen, asking = (
                slice(first[row, start], offset + stop),
                slice(offset + start, offset + stop),
            )
            _weigh(q[asking], k[seen], first[row, start:stop], scores, panel)
            weights = scores[: stop - start, : seen.stop - seen.start]
            dout = dread[row, start:stop, head * width : (head + 1) * width]
            count, scale = weights.shape[1], 1 / math.sqrt(q.shape[1])
            dweights = dscores[: len(weights), :count]
            product(weights.T, dout, dv[seen], True, panel)
            product(dout, v[seen].T, dweights, False, panel)
            for i in range(len(weights)):
                weight, gradient, mean = scores[i], dscores[i], splat(qkv, 0)
                store(weight, count, mean)
                store(gradient, count, mean)
                for at in range(0, count, size):
                    mean += load(weight, at) * load(gradient, at)
                mean = total(mean)
                for at in range(0, count, size):
                    store(gradient, at, load(weight, at) * (load(gradient, at) - mean) * scale)
            product(dweights, k[seen], dq[asking], False, panel)
            product(dweights.T, q[asking], dk[seen], True, panel)


def _jobs(qkv: Tensor, first: Tensor, heads: int) -> list[Job]:
    """Threads split rows and heads or, if those are few, take turns at the blocks of queries."""
    pairs = len(qkv) * heads
    threads = runtime.threads_for(qkv.numel() * (first.shape[1] + 32) / 32 + 2000 * pairs)
    if pairs % threads == 0 or pairs >= 4 * threads:
        return [(start, stop, 0, 1) for start, stop in runtime.split(pairs, threads)]
    return [(0, pairs, turn, threads) for turn in range(threads)]


def scores_pitch(keys: int) -> int:
    return (-(-keys // _SLACK) + 1 | 1) * _SLACK


def _workspace(qkv: Array, copies: int) -> list[Array]:
    scores = QUERIES, scores_pitch(qkv.shape[1])
    return runtime.scratch(qkv.dtype, *[scores] * copies, panel_shape(qkv))


def forward(qkv: Tensor, first: Tensor, heads: int, key_size: int) -> Tensor:
    runtime.expect(first=(first, (len(qkv), min(first.shape[1], qkv.shape[1]))))
    if qkv.shape[2] <= 2 * key_size:
        raise SpirulaError(
            f"Expected queries and keys of {key_size}, then values, not {qkv.shape[2]} in all."
        )
    read = runtime.output((*first.shape, qkv.shape[2] - 2 * key_size), qkv.dtype)
    arguments = array(qkv), array(first), heads, key_size, array(read)
    runtime.run(
        lambda job: _attend(*arguments, job, *_workspace(arguments[0], 1)), _jobs(qkv, first, heads)
    )
    return read


def backward(dread: Tensor, qkv: Tensor, first: Tensor, heads: int, key_size: int) -> list[Tensor]:
    jobs = _jobs(qkv, first, heads)
    shares = [runtime.output(qkv.shape, qkv.dtype, zeroed=True) for _ in range(jobs[0][3])]
    arguments = array(dread), array(qkv), array(first), heads, key_size

    def work(job: Job) -> None:
        _attend_backward(*arguments, array(shares[job[2]]), job, *_workspace(arguments[1], 2))

    runtime.run(work, jobs)
    return [sum(shares[1:], shares[0])]
