"""Runs a kernel's jobs on torch's own threads, without going back to Python."""

import array
import ctypes
import itertools
import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import Tensor

from spirula.ops.codegen import (
    INT64,
    Index,
    Kernel,
    call_address,
    integer,
    kernel,
    loop,
    pointer,
    when,
)

_CYCLES_PER_THREAD = 40_000  # less work than this does not pay for waking a thread


def _find_openmp() -> list[int] | None:
    """Where the calls are that start and end a parallel region, in GNU's or LLVM's library."""
    linked = ctypes.CDLL(torch._C.__file__)
    if not hasattr(linked, "GOMP_parallel_start"):
        return None
    calls = linked.GOMP_parallel_start, linked.GOMP_parallel_end
    return [ctypes.cast(call, ctypes.c_void_p).value or 0 for call in calls]


# Torch's OpenMP threads spin between its ops, so a pool of our own would fight them for cores.
_openmp = _find_openmp()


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
    """The jobs for a light pass over x, taken as (everything else, channels)."""
    return split(x.numel() // x.shape[-1], threads_for(x.numel() / 2))


@kernel
def _take_jobs(arity: int, is_caller: bool) -> None:
    """The table holds the number of jobs taken, their total, a function, and its arguments.

    The first job is always the caller's. So it finds what it wrote last time in its own cache.
    """
    table = pointer(INT64, "table")

    def run(job: Index) -> None:
        call_address(table[2], *(table[3 + job * arity + i] for i in range(arity)))

    if is_caller:
        run(0)
    for _ in loop(1, table[1]):
        job = table.fetch_add(0, 1)
        with when(job < table[1]):
            run(job)


@kernel
def _run_team(arity: int) -> None:
    start, end, task = integer("start"), integer("end"), integer("task")
    table = pointer(INT64, "table")
    call_address(start, task, table, integer("threads"))
    _take_jobs(arity, True)(table)
    call_address(end)


def launch(
    work: Kernel, shared: Sequence[int], jobs: Sequence[Sequence[int]], in_parallel: bool = True
) -> None:
    """Call `work(*shared, *job)` for every job, and wait for them all.

    Every parameter of `work` is a pointer or an `integer`, and addresses are given as numbers. The
    caller keeps their tensors alive. Jobs may run in any order, and on any one thread.
    """
    threads = torch.get_num_threads()
    if len(jobs) < 2 or threads == 1 or not in_parallel:
        for job in jobs:
            work.run(*shared, *job)
        return
    arity, table = len(work.body.parameters), array.array("q", (1, len(jobs), work.address))
    for job in jobs:
        table.extend((*shared, *job))
    if len(table) != 3 + arity * len(jobs):
        raise TypeError(f"{work.name} takes {arity} arguments.")
    worker, address = _take_jobs(arity, False), table.buffer_info()[0]
    if _openmp is not None:
        # Always torch's own team size: OpenMP would end and restart threads to change it.
        _run_team(arity).run(*_openmp, worker.address, address, threads)
        return
    with ThreadPoolExecutor(threads - 1) as pool:
        for _ in range(min(threads, len(jobs)) - 1):
            pool.submit(worker.run, address)
        _take_jobs(arity, True).run(address)
