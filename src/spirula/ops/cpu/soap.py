"""SOAP's step for all the small weights of a model in one launch, with a job for each weight."""

import array
from collections.abc import Callable, Sequence
from itertools import repeat
from operator import attrgetter

import torch
from torch import Tensor

from spirula.ops.codegen import (
    FLOAT32,
    INT64,
    Pointer,
    Value,
    integer,
    kernel,
    pointer,
    tiles,
    variable,
    when,
    where,
)
from spirula.ops.cpu import runtime
from spirula.ops.cpu.linear import Matrix, multiply
from spirula.ops.cpu.threads import launch
from spirula.ops.reference.soap import EPSILON, SoapBatch

_LARGEST = 1 << 17  # a larger weight deserves all the threads
_WORTH_SHARING = 400_000  # cycles: a weight that another thread moves has left this one's cache
_NUMBERS, _FIELDS = 4, 9  # in a batch's two records
_FACTS = attrgetter("dtype", "is_cpu", "nbytes")


def _update(size: Value, target: Pointer, change: Callable[..., Value], *others: Pointer) -> None:
    for at, count in tiles(size, FLOAT32.vector().lanes):
        target.store(at, change(*(part.load(at, count=count) for part in (target, *others))), count)


@kernel
def _step() -> None:
    """A batch's record is its rows, columns, six addresses of state, and its place in `space`."""
    records, numbers, space = pointer(INT64), pointer(FLOAT32), pointer(FLOAT32, "space")
    batch, index = integer("batch"), integer("index")
    weight, gradient = pointer(FLOAT32, "weight"), pointer(FLOAT32, "gradient")
    record = records + batch * _FIELDS
    rows, columns = record[0], record[1]
    size, (fast, slow, rate, shrink) = (
        rows * columns,
        (numbers[batch * _NUMBERS + i] for i in range(4)),
    )
    mean, variance, left, left_covariance, right, right_covariance = (
        record.pointer_at(2 + i, FLOAT32) + index * count
        for i, count in enumerate((size, size, *[rows * rows] * 2, *[columns * columns] * 2))
    )
    has_left, has_right = (~record[field].equals(0) for field in (4, 6))
    half, turned = (space + (record[8] + (2 * index + i) * size) for i in range(2))

    def rotate(x: Pointer, back: bool = False) -> None:
        """Into `turned`, which x may be."""
        first, second = Matrix(left, rows), Matrix(right, columns)
        source = variable(x.address)
        with when(has_left):
            sizes = rows, rows, columns
            multiply(first if back else first.T, Matrix(x, columns), Matrix(half, columns), sizes)
            source.set(half.address)
        x, out = Pointer(source.get(), FLOAT32), where(has_left, turned.address, half.address)
        with when(has_right):
            target, sizes = Matrix(Pointer(out, FLOAT32), columns), (rows, columns, columns)
            multiply(Matrix(x, columns), second.T if back else second, target, sizes)
            source.set(out)
        with when(~source.get().to(INT64).equals(turned.address.to(INT64))):
            _update(size, turned, lambda _, value: value, Pointer(source.get(), FLOAT32))

    _update(size, mean, lambda old, g: old + (g - old) * fast, gradient)
    rotate(gradient)
    _update(size, variance, lambda old, g: old + (g * g - old) * slow, turned)
    rotate(mean)
    _update(size, turned, lambda m, v: m / (v.sqrt() + EPSILON), variance)
    rotate(turned, back=True)
    _update(size, weight, lambda old, step: old * shrink - step * rate, turned)

    _update(size, half, lambda _, g: g * slow, gradient)
    lines, scaled = Matrix(gradient, columns), Matrix(half, columns)
    for is_rotated, covariance, side, a, b in (
        (has_left, left_covariance, rows, lines, scaled.T),
        (has_right, right_covariance, columns, lines.T, scaled),
    ):
        with when(is_rotated):
            _update(side * side, covariance, lambda old: old - old * slow)
            total = Matrix(covariance, side)
            multiply(a, b, total, (side, size // side, side), total)


def describe(batch: SoapBatch) -> list[int] | None:
    """A batch's record, if the kernel suits it. The record keeps while its state's tensors do."""
    state, (count, rows, columns) = batch.state, batch.state["mean"].shape
    sides = [("left", rows), ("right", columns)]
    if columns == 1:  # a row fills the lanes, where a column would use one
        sides.reverse()
    record, shapes = (
        [size for _, size in sides],
        {"mean": (rows, columns), "variance": (rows, columns)},
    )
    for side, size in sides:
        shapes[side] = shapes[f"{side}_covariance"] = size, size
    for name, shape in shapes.items():
        if name.removesuffix("_covariance") not in state:
            record.append(0)
        elif (x := state[name]).shape == (count, *shape) and _are_plain([x], x.numel()):
            record.append(x.data_ptr())
        else:
            return None
    return record if 0 < rows * columns <= _LARGEST and count == len(batch.weights) else None


def _are_plain(tensors: list[Tensor], size: int) -> bool:
    """Whether each holds so many float32 in order. It runs at every step, so it has no loop."""
    is_alike = {*map(_FACTS, tensors)} == {(torch.float32, True, 4 * size)}
    return is_alike and all(map(Tensor.is_contiguous, tensors))


def step(batches: Sequence[tuple[SoapBatch, list[int] | None]]) -> list[SoapBatch]:
    """Move the batches that suit the kernel, each given with its record. Returns the others."""
    records, numbers, jobs = array.array("q"), array.array("f"), list[tuple[int, ...]]()
    used, cycles, moved, others = 0, 0, list[Tensor](), []
    for batch, record in batches:
        weights, size = batch.weights, record[0] * record[1] if record else 0
        if not (record and _are_plain(weights + batch.gradients, size)):
            others.append(batch)
            continue
        places = map(Tensor.data_ptr, weights), map(Tensor.data_ptr, batch.gradients)
        jobs += zip(repeat(len(records) // _FIELDS), range(len(weights)), *places, strict=False)
        records.extend((*record, used))
        numbers.extend((1 - batch.betas[0], 1 - batch.betas[1], batch.rate, batch.shrink))
        used += 2 * len(weights) * size
        cycles += len(weights) * (size * (record[0] + record[1]) // 4 + 1000)
        moved += weights
    if jobs:
        space = runtime.output((used,), torch.float32)
        shared = records.buffer_info()[0], numbers.buffer_info()[0], space.data_ptr()
        launch(_step(), shared, jobs, cycles > _WORTH_SHARING)
        torch.autograd.graph.increment_version(moved)
    return others
