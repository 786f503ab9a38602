"""Several ops of a stream's step in one launch. `compiler/targets/fused.py` writes their program.

A program is a constant, so Triton unrolls it. Each instruction is a name and its operands, and
makes one value for a few lanes of one batch row. Operands are the places of earlier values, the
places of `tensors`, or sizes.
"""

from collections.abc import Sequence
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from spirula.ops.gpu.launch import launch
from spirula.ops.gpu.recurrence import advance, load_filters

_DEPTH = tl.constexpr(1024)  # inputs that a linear map reads at a time

# Triton's tuples hold no strings, so an instruction has its name's place here.
_NAMES = "load store linear normalize delay filter add sub mul maximum sigmoid gelu".split()  # noqa: SIM905


@triton.constexpr_function
def _name(place: int) -> str:
    return _NAMES[place]


@triton.jit
def _map(NAME: tl.constexpr, x: tl.tensor, y: tl.tensor) -> tl.tensor:
    if NAME == "add":
        x = x + y
    elif NAME == "sub":
        x = x - y
    elif NAME == "mul":
        x = x * y
    elif NAME == "maximum":
        x = tl.maximum(x, y, tl.PropagateNan.ALL)
    elif NAME == "sigmoid":
        x = tl.sigmoid(x)
    else:
        tl.static_assert(NAME == "gelu")
        x = 0.5 * x * (1 + tl.erf(x * 0.5**0.5))
    return x


@triton.jit
def _linear(
    x: tl.tensor, weights: tl.tensor, is_lane: tl.tensor, INPUTS: tl.constexpr
) -> tl.tensor:
    SIZE: tl.constexpr = min(_DEPTH, triton.next_power_of_2(INPUTS))
    total = tl.zeros((weights.shape[0], SIZE), tl.float32)
    for first in tl.range(0, INPUTS, SIZE, loop_unroll_factor=4):
        k = first + tl.arange(0, SIZE)[None, :]
        weight = tl.load(weights[:, None] + k, (k < INPUTS) & is_lane[:, None], 0.0)
        total += weight * tl.load(x + k, k < INPUTS, 0.0)
    return tl.sum(total, 1)


@triton.jit
def _normalize(
    x: tl.tensor, is_lane: tl.tensor, WIDTH: tl.constexpr, CENTRED: tl.constexpr,
    EPSILON: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    if CENTRED:
        x = tl.where(is_lane, x - tl.sum(x) / WIDTH, 0.0)
    return x / tl.sqrt_rn(tl.sum(x * x) / WIDTH + EPSILON)


@triton.jit
def _delay(x: tl.tensor, history: tl.tensor, is_lane: tl.tensor) -> tl.tensor:
    before = tl.load(history, is_lane, 0.0)
    tl.debug_barrier()  # another thread may hold the same lane
    tl.store(history, x, is_lane)
    return before


@triton.jit
def _filter(
    x: tl.tensor, b: tl.tensor, a: tl.tensor, history: tl.tensor, lanes: tl.tensor,
    WIDTH: tl.constexpr, ORDER: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    SIZE: tl.constexpr = triton.next_power_of_2(ORDER)
    places, lanes = tl.arange(0, SIZE)[:, None], lanes[None, :]
    is_tile, direct, forward, feedback = load_filters(b, a, places, lanes, WIDTH, ORDER)
    past = tl.load(history + places * WIDTH + lanes, is_tile, 0.0)
    new, y = advance(x[None, :], past, direct, forward, feedback)
    tl.debug_barrier()
    tl.store(history + (places - 1) * WIDTH + lanes, past, is_tile & (places > 0))
    tl.store(history + (ORDER - 1) * WIDTH + lanes, new, lanes < WIDTH)
    return tl.sum(y, 0).to(tl.float32)


@triton.jit
def _execute(
    DO: tl.tuple, values: tl.tuple, tensors: tl.tuple, row: tl.tensor, lanes: tl.tensor,
    WIDTH: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    NAME: tl.constexpr = _name(DO[0])
    is_lane = lanes < WIDTH
    if NAME == "load":  # tensor, row's stride, first channel, lane's stride
        y = tl.load(tensors[DO[1]] + row * DO[2] + DO[3] + lanes * DO[4], is_lane, 0.0)
    elif NAME == "store":  # value, tensor
        y = values[DO[1]]
        tl.store(tensors[DO[2]] + row * WIDTH + lanes, y, is_lane)
    elif NAME == "linear":  # input, weight, bias, the input's width
        weights = tensors[DO[2]] + lanes.to(tl.int64) * DO[4]
        y = tl.load(tensors[DO[3]] + lanes, is_lane, 0.0)
        y += _linear(tensors[DO[1]] + row * DO[4], weights, is_lane, DO[4])
    elif NAME == "normalize":  # value, centred, epsilon
        y = _normalize(values[DO[1]], is_lane, WIDTH, DO[2], DO[3])
    elif NAME == "delay":  # value, history
        y = _delay(values[DO[1]], tensors[DO[2]] + row * WIDTH + lanes, is_lane)
    elif NAME == "filter":  # value, b, a, history, order
        history = tensors[DO[4]] + row * DO[5] * WIDTH
        y = _filter(values[DO[1]], tensors[DO[2]], tensors[DO[3]], history, lanes, WIDTH, DO[5])
    else:  # two values, which are the same for a function of one
        y = _map(NAME, values[DO[1]], values[DO[2]])
    return y


@triton.jit(do_not_specialize=["rows"])
def _step(
    tensors: tl.tuple, rows: int, PROGRAM: tl.tuple, WIDTH: tl.constexpr, LANES: tl.constexpr
) -> None:
    row = (tl.program_id(0) % rows).to(tl.int64)
    lanes, values = tl.program_id(0) // rows * LANES + tl.arange(0, LANES), ()
    for i in tl.static_range(len(PROGRAM)):
        values += (_execute(PROGRAM[i], values, tensors, row, lanes, WIDTH),)  # type: ignore[assignment]


def run(program: tuple[Any, ...], tensors: Sequence[Tensor], rows: int, width: int) -> None:
    names, whole = {name for name, *_ in program}, triton.next_power_of_2(width)
    if "normalize" in names:
        tile = {"LANES": whole, "num_warps": min(16, max(1, whole // 256))}
    elif "linear" in names:
        tile = {"LANES": 4, "num_warps": 4}
    else:
        tile = {"LANES": min(whole, 8 if "filter" in names else 128), "num_warps": 4}
    programs = rows * triton.cdiv(width, tile["LANES"])
    constants = tuple(
        tuple(map(tl.constexpr, (_NAMES.index(name), *operands))) for name, *operands in program
    )
    launch(_step, programs, tuple(tensors), rows, constants, WIDTH=width, **tile)
