"""The interpreter that runs a whole graph in one call, on code from `program.py`.

Code has a row for each step. Weights and states appear in it by address, because every array
passed from Python would cost as much as a small layer. Values live in slots of `work`.
"""

from typing import Any

import numpy as np
from numba import types
from numba.core import cgutils
from numba.np import arrayobj

from spirula.ops.cpu.activations import maximum, normal, sigmoid, tanh
from spirula.ops.cpu.attention import QUERIES
from spirula.ops.cpu.jit import Array, inline, kernel, routine, view
from spirula.ops.cpu.layer_norm import centre, rescale
from spirula.ops.cpu.live import (
    BIQUAD,
    ROOM,
    attend_row,
    biquad_row,
    copy_row,
    delay,
    filter_row,
    mean_row,
)
from spirula.ops.cpu.matmul import PANEL_VECTORS, VECTORS, apply_panel, pitch, strided
from spirula.ops.cpu.simd import (
    WIDE,
    intrinsic,
    lanes,
    load,
    load_some,
    splat,
    store,
    store_some,
)
from spirula.ops.cpu.sliding import BLOCK
from spirula.ops.graph import Op

STEPS = 96  # rows times steps that go through the graph together
# Columns of code. A slot takes three: offset, pitch and width. The last row is the header.
OP, TARGET, SOURCE, OTHER = 0, 1, 4, 7
WEIGHT, BIAS, STATE, LENGTH, SIZE, WINDOW, COLUMNS = range(10, 17)
AGES, PANEL, SCORES, SCORES_PITCH = range(4)


@intrinsic
def _array_at(_: Any, address: Any, shape: Any, dtype: Any) -> Any:
    """The contiguous array at an address. Numba's own `carray` needs reference counts."""
    kind = types.Array(dtype.dtype, len(shape), "C")

    def emit(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        view = context.make_array(kind)(context, builder)
        sizes = cgutils.unpack_tuple(builder, arguments[1])
        strides = [context.get_constant(types.intp, kind.dtype.bitwidth // 8)]
        for size in sizes[:0:-1]:
            strides.insert(0, builder.mul(strides[0], size))
        data = builder.inttoptr(arguments[0], view.data.type)
        arrayobj.populate_array(view, data, sizes, strides, strides[-1], None)
        return view._getvalue()

    return kind(types.int64, types.UniTuple(types.intp, len(shape)), dtype), emit


@view
def _slot(work: Array, step: Array, column: int, rows: int) -> Array:
    matrix: Array = _array_at(
        work.ctypes.data + step[column] * work.itemsize, (rows, step[column + 1]), work.dtype
    )
    return matrix[:, : step[column + 2]]


@inline
def _transfer(
    outside: Array, inside: Array, step: Array, time: int, count: int, is_input: bool
) -> None:
    """Scale in float64, from or to the caller's rows of `time` steps, `count` steps of each."""
    width = inside.shape[1]
    scale = _array_at(step[WEIGHT], (width,), np.float64)
    shift = _array_at(step[BIAS], (width,), np.float64)
    for row in range(len(inside) // count):
        for t in range(count):
            far, near = (row * time + t) * width, (row * count + t) * pitch(inside)
            for j in range(0, width, WIDE):
                gain, offset = load(scale, j), load(shift, j)
                if is_input:
                    value = load_some(scale, outside, far + j, width - j)
                    store_some(inside, near + j, WIDE, (value - offset) * gain)
                else:
                    value = load_some(scale, inside, near + j, WIDE)
                    store_some(outside, far + j, width - j, value * gain + offset)


@inline
def _each(op: int, x: Array, other: Array, y: Array) -> None:
    """Slots are padded, so whole vectors may be read and written."""
    for row in range(len(y)):
        for j in range(0, y.shape[1], lanes(y)):
            value = load(x, row * pitch(x) + j)
            if op == Op.ADD.value:
                value += load(other, row * pitch(other) + j)
            elif op == Op.MULTIPLY.value:
                value *= load(other, row * pitch(other) + j)
            elif op == Op.SIGMOID.value:
                value = sigmoid(y, value)
            elif op == Op.TANH.value:
                value = tanh(y, value)
            elif op == Op.RELU.value:
                value = maximum(splat(y, 0), value)
            else:
                value *= normal(y, value)[0]
            store(y, row * pitch(y) + j, value)


@inline
def _linear(x: Array, y: Array, step: Array) -> None:
    width, depth = VECTORS * lanes(y), x.shape[1]
    panels = _array_at(step[WEIGHT], (depth * (y.shape[1] + width),), y.dtype)
    bias = _array_at(step[BIAS], (1, y.shape[1]), y.dtype)
    for j in range(0, y.shape[1], width):
        apply_panel(x, panels[j * depth :], y[:, j : j + width], strided(bias[:, j:]))


@routine
def _norm(x: Array, y: Array, step: Array) -> None:
    width = x.shape[1]
    weight = _array_at(step[WEIGHT], (width + 1,), x.dtype)  # then epsilon
    bias = _array_at(step[BIAS], (width,), x.dtype)
    for row in range(len(x)):
        at, to, scale = row * pitch(x), row * pitch(y), 1.0
        if step[OP] == Op.NORM.value:
            scale = centre(x, at, y, to, width, step[SIZE] > 0, weight[width])
        else:
            copy_row(x, at, y, to, width)
        rescale(y, to, width, scale, weight, bias)


@inline
def _stateful(
    step: Array, x: Array, y: Array, row: int, age: int, header: Array, work: Array
) -> None:
    length, size = step[LENGTH], step[SIZE]
    if step[OP] == Op.DELAY.value:
        rings = _array_at(step[STATE], (row + 1, length, x.shape[1]), x.dtype)
        delay(x, y, rings[row], age)
    elif step[OP] == Op.MEAN.value:
        mean_row(x, y, _array_at(step[STATE], (row + 1, x.shape[1]), np.float64)[row], age)
    elif step[OP] == Op.FILTER.value:
        tiles, terms = -(-x.shape[1] // WIDE), length - ROOM - BLOCK
        states = _array_at(step[STATE], (row + 1, tiles, length, WIDE), np.float64)
        filters = _array_at(step[WEIGHT], (tiles, 2, max(terms, BIQUAD + 1), WIDE), np.float64)
        if length == BIQUAD:
            biquad_row(x, y, filters, states[row])
        else:
            filter_row(x, y, filters, states[row], age)
    else:
        width = (x.shape[1] + y.shape[1]) // 2
        memory = _array_at(step[STATE], (row + 1, length, width), x.dtype)
        base, panel = work.ctypes.data, work[header[PANEL] :]
        first = _array_at(
            base + (header[PANEL] + PANEL_VECTORS * lanes(x)) * x.itemsize, (QUERIES,), np.int64
        )
        scores = _array_at(
            base + header[SCORES] * x.itemsize, (QUERIES, header[SCORES_PITCH]), x.dtype
        )
        attend_row(x, y, memory[row], age, size, step[WINDOW], first, scores, panel)


@kernel
def execute(
    code: Array,
    work: Array,
    source: int,
    target: int,
    is_double: bool,
    time: int,
    start: int,
    stop: int,
) -> None:
    """Advance rows [start, stop). `source` and `target` address contiguous (batch, time, width)."""
    header = code[len(code) - 1]
    ages, group = _array_at(header[AGES], (stop,), np.int64), max(1, STEPS // time)
    for row in range(start, stop, group):
        rows = min(group, stop - row)
        for done in range(0, time, STEPS):
            count = min(STEPS, time - done)
            for index in range(len(code) - 1):
                step = code[index]
                op, y = step[OP], _slot(work, step, TARGET, rows * count)
                x = _slot(work, step, SOURCE, rows * count)
                other = _slot(work, step, OTHER, rows * count)
                if op <= Op.OUTPUT.value:
                    is_input = op == Op.INPUT.value
                    address, inside = (source, y) if is_input else (target, x)
                    skip = (row * time + done) * inside.shape[1]
                    if is_double:
                        wide = _array_at(address + 8 * skip, (1,), np.float64)
                        _transfer(wide, inside, step, time, count, is_input)
                    else:
                        narrow = _array_at(address + 4 * skip, (1,), np.float32)
                        _transfer(narrow, inside, step, time, count, is_input)
                elif op == Op.CONCAT.value:
                    for i in range(len(y)):
                        if step[SOURCE] != step[TARGET]:
                            copy_row(x, i * pitch(x), y, i * pitch(y), x.shape[1])
                        copy_row(
                            other, i * pitch(other), y, i * pitch(y) + x.shape[1], other.shape[1]
                        )
                elif op <= Op.GELU.value:
                    _each(op, x, other, y)
                elif op == Op.LINEAR.value:
                    _linear(x, y, step)
                elif op <= Op.NORM.value:
                    _norm(x, y, step)
                else:
                    for i in range(rows):
                        own = slice(i * count, (i + 1) * count)
                        _stateful(step, x[own], y[own], row + i, ages[row + i], header, work)
            for i in range(row, row + rows):
                ages[i] += count
