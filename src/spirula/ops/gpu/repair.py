"""Keeps a causal convolution within the law, without making the host wait.

The transform's rounding is relative to a whole line, so it blurs a prefix that is far quieter. One
kernel finds the longest such prefix, and another sums its outputs directly. Both usually end at
once. Where they do not, the time grows as the square of that prefix.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from spirula.ops.blur import ALONE, HEAD
from spirula.ops.gpu.launch import launch
from spirula.ops.gpu.lines import Lines, per_line

# The transform's rounding at an unlucky step, over the error that a prefix may have.
_FLOAT32_FLOOR, _HALF_FLOOR = 1e-6 / 1e-4, 5e-4 / 1e-2
_HEAD, _ALONE = tl.constexpr(HEAD), tl.constexpr(ALONE**2)
_STEPS, _LANES = tl.constexpr(32), tl.constexpr(32)
_PROGRAMS = 4096


@triton.jit(do_not_specialize=["time", "blocks", "size"])
def _find(
    y: tl.tensor, norms: tl.tensor, ends: tl.tensor, energies: tl.tensor, blurred: tl.tensor,
    floor: float, time: int, channels: int, blocks: int, size: int,
) -> None:  # fmt: skip
    """It reads on only until what it has seen would be loud enough for the whole line."""
    tiles, steps = tl.cdiv(channels, _LANES), tl.arange(0, _STEPS)[:, None]
    row = (tl.program_id(0) // tiles).to(tl.int64)
    lanes = tl.program_id(0) % tiles * _LANES + tl.arange(0, _LANES)[None, :]
    line, is_lane = row * channels + lanes, lanes < channels
    shares = tl.zeros((_STEPS, _LANES), tl.float32)
    for block in range(0, blocks, _STEPS):
        at = (row * blocks + block + steps) * channels + lanes
        shares += tl.load(energies + at, (block + steps < blocks) & is_lane, 0.0)
    # The rounding before the product is that of a white input, and after it that of the output.
    norm, end = tl.load(norms + line, is_lane, 0.0).to(tl.float64), tl.load(ends + line, is_lane, 0)
    least = norm * norm * (floor * floor * (tl.sum(shares, 0, keep_dims=True) + 1 / size) / size)

    seen, first, last, found = tl.zeros((1, _LANES), tl.float64), 0, tl.max(end), 0
    while first < last:
        t = first + steps
        values = tl.load(y + (row * time + t) * channels + lanes, (t < last) & is_lane, 0.0)
        values = tl.where(t < end, values.to(tl.float32), 0.0).to(tl.float64)
        energy, needed = seen + tl.cumsum(values * values, 0), least * tl.minimum(t + 1, end)
        is_quiet = tl.sum(energy - needed, 1, keep_dims=True) < 0
        is_quiet |= (t >= _HEAD) & (tl.min(energy * _ALONE - needed, 1, keep_dims=True) < 0)
        found = tl.maximum(found, tl.max(tl.where(is_quiet & (t < last), t + 1, 0)))
        seen += tl.sum(values * values, 0, keep_dims=True)
        is_open = (tl.sum(seen - least * end) < 0) | (tl.min(seen * _ALONE - least * end) < 0)
        first = tl.where(is_open, first + _STEPS, last)
    tl.store(blurred + line, tl.zeros((1, _LANES), tl.int32) + found, is_lane)


def blurred_steps(y: Lines, energies: Tensor, size: int) -> Tensor:
    """(rows, channels): how many first steps of y are blurred. A tile's lanes share one count."""
    (rows, time, channels), blurred = y.signal.shape, per_line(y.signal, torch.int32)
    floor = _FLOAT32_FLOOR if y.signal.dtype == torch.float32 else _HALF_FLOOR
    launch(
        *(_find, rows * triton.cdiv(channels, _LANES.value), y.signal, y.norms, y.ends, energies),
        *(blurred, floor, time, channels, energies.shape[1], size),
    )
    return blurred


@triton.jit(do_not_specialize=["rows", "group", "turns", "time", "shifted_rows"])
def _sum_directly(
    target: tl.tensor, signal: tl.tensor, shifted: tl.tensor, blurred: tl.tensor, ends: tl.tensor,
    rows: int, group: int, turns: int, time: int, channels: int, shifted_rows: int,
    CORRELATES: tl.constexpr, TYPE: tl.constexpr,
) -> None:  # fmt: skip
    """A group of rows sums into one of `target`, and `turns` programs share its steps."""
    program, tiles = tl.program_id(0), tl.cdiv(channels, _LANES)
    place, lane = (program // turns // tiles).to(tl.int64), program // turns % tiles * _LANES
    lanes, stop = lane + tl.arange(0, _LANES)[None, :], tl.minimum(place * group + group, rows)
    longest, is_lane = 0, lanes < channels
    for some in range(place * group, stop, 128):
        each = some + tl.arange(0, 128)
        longest = tl.maximum(
            longest, tl.max(tl.load(blurred + each * channels + lane, each < stop, 0))
        )
    for first in range(program % turns * _STEPS, longest, turns * _STEPS):
        t, total = first + tl.arange(0, _STEPS)[:, None], tl.zeros((_STEPS, _LANES), TYPE)
        end = tl.zeros((1, _LANES), tl.int32)
        for row in range(place * group, stop):
            last = tl.load(blurred + row * channels + lane)
            end = tl.minimum(tl.load(ends + row * channels + lanes, is_lane, 0), last)
            u = signal + row * time * channels + lanes
            v = shifted + row % shifted_rows * time * channels + lanes
            low, high = (first, last) if CORRELATES else (0, tl.minimum(first + _STEPS, last))
            for s in tl.range(low, high, loop_unroll_factor=4):
                lag = s - t if CORRELATES else t - s
                a = tl.load(u + s * channels, is_lane, 0.0).to(TYPE)
                b = tl.load(v + lag * channels, (lag >= 0) & (lag < time) & is_lane, 0.0).to(TYPE)
                total += tl.where((s < end) & (lag >= 0), a * b, 0.0)
        at, is_there = target + (place * time + t) * channels + lanes, (t < longest) & is_lane
        if CORRELATES:
            tl.store(at, (tl.load(at, is_there, 0.0).to(TYPE) + total).to(tl.float32), is_there)
        else:
            tl.store(at, total.to(tl.float32), t < end)


def _run(
    target: Tensor, signal: Tensor, shifted: Tensor, blurred: Tensor, ends: Tensor, group: int,
    correlates: bool,
) -> None:  # fmt: skip
    rows, time, channels = signal.shape
    programs = len(target) * triton.cdiv(channels, _LANES.value)
    turns = min(triton.cdiv(_PROGRAMS, programs), triton.cdiv(time, _STEPS.value))
    launch(
        *(_sum_directly, programs * turns, target, signal, shifted, blurred, ends),
        *(rows, group, turns, time, channels, len(shifted)),
        CORRELATES=correlates,
        TYPE=tl.float64 if signal.dtype == torch.float32 else tl.float32,
    )


def convolve(y: Tensor, x: Tensor, taps: Tensor, blurred: Tensor, ends: Tensor) -> None:
    """Write the blurred steps of y again."""
    _run(y, x, taps, blurred, ends, 1, False)


def add_correlation(
    target: Tensor, dy: Tensor, other: Tensor, blurred: Tensor, ends: Tensor, group: int
) -> None:
    """Add the blurred steps' share of a gradient: x's if `other` is the taps, and theirs if x."""
    _run(target, dy, other, blurred, ends, group, True)
