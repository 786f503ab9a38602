"""SOAP's step for all the small weights of a model in one launch, with a job for each weight."""

import array
from collections.abc import Callable, Sequence

import torch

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
from spirula.ops.cpu.threads import launch, threads_for
from spirula.ops.reference.soap import EPSILON, SoapBatch

_LARGEST = 1 << 17  # a larger weight deserves all the threads
_NUMBERS, _FIELDS = 4, 9  # in a batch's two records


def _update(size: Value, target: Pointer, change: Callable[..., Value], *others: Pointer) -> None:
    for at, count in tiles(size, FLOAT32.vector().lanes):
        target.store(at, change(*(part.load(at, count=count) for part in (target, *others))), count)


@kernel
def _step() -> None:
    """A batch's record is its rows, columns, place in `space`, and its state's six addresses."""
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
        record.pointer_at(3 + i, FLOAT32) + index * count
        for i, count in enumerate((size, size, *[rows * rows] * 2, *[columns * columns] * 2))
    )
    has_left, has_right = (~record[field].equals(0) for field in (5, 7))
    half, turned = (space + (record[2] + (2 * index + i) * size) for i in range(2))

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


def suits(batch: SoapBatch) -> bool:
    """Whether the batch is small float32 weights, with a state that has the right shapes."""
    count, rows, columns = batch.state["mean"].shape
    shapes = dict.fromkeys(("mean", "variance"), (count, rows, columns))
    for side, size in (("left", rows), ("right", columns)):
        if side in batch.state:
            shapes[side] = shapes[f"{side}_covariance"] = count, size, size
    tensors = [*batch.weights, *batch.gradients, *map(batch.state.__getitem__, shapes)]
    return (
        0 < rows * columns == batch.weights[0].numel() <= _LARGEST
        and count == len(batch.weights)
        and all(batch.state[name].shape == shape for name, shape in shapes.items())
        and all(x.dtype is torch.float32 and x.is_cpu and x.is_contiguous() for x in tensors)
    )


def step(batches: Sequence[SoapBatch]) -> None:
    records, numbers, jobs = array.array("q"), array.array("f"), list[tuple[int, ...]]()
    used = cycles = 0
    for number, batch in enumerate(batches):
        state, (count, rows, columns) = batch.state, batch.state["mean"].shape
        sides = ["left", "right"]
        if columns == 1:  # a row fills the lanes, where a column would use one
            rows, columns, sides = columns, rows, sides[::-1]
        names = "mean", "variance", *(side + end for side in sides for end in ("", "_covariance"))
        records.extend((rows, columns, used))
        records.extend([state[name].data_ptr() if name in state else 0 for name in names])
        numbers.extend((1 - batch.betas[0], 1 - batch.betas[1], batch.rate, batch.shrink))
        pairs = enumerate(zip(batch.weights, batch.gradients, strict=True))
        jobs += [(number, i, w.data_ptr(), g.data_ptr()) for i, (w, g) in pairs]
        used += 2 * count * rows * columns
        cycles += count * (rows * columns * (rows + columns) // 4 + 1000)
    space = runtime.output((used,), torch.float32)
    shared = records.buffer_info()[0], numbers.buffer_info()[0], space.data_ptr()
    launch(_step(), shared, jobs, threads_for(cycles) > 1)
    torch.autograd.graph.increment_version([w for batch in batches for w in batch.weights])
