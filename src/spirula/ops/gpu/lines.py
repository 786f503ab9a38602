"""The size of each line of a signal. A line is one channel of one batch row."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from spirula.ops.gpu.launch import launch

_TILE = {"STEPS": 128, "LANES": 32}


class Lines(NamedTuple):
    """A signal (rows, time, channels), of which only the steps from `starts` to `ends` count.

    The other three are (rows, channels). Without `starts` or `ends`, that side has no limit.
    """

    signal: Tensor
    norms: Tensor
    starts: Tensor | None = None
    ends: Tensor | None = None


@triton.jit
def _scan(
    signal: tl.tensor, is_lane: tl.tensor, starts: tl.tensor, ends: tl.tensor, channels: int,
    FINDS_FAULT: tl.constexpr, STEPS: tl.constexpr, LANES: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Each lane's energy, or else its first step that is not finite."""
    last, energy = tl.max(ends), tl.zeros((STEPS, LANES), tl.float64)
    for first in tl.range(0, last, STEPS, num_stages=1 if FINDS_FAULT else 3):
        t = first + tl.arange(0, STEPS)[:, None]
        x = tl.load(signal[None, :] + t * channels, (t < last) & is_lane[None, :], 0.0)
        x = tl.where((t >= starts[None, :]) & (t < ends[None, :]), x.to(tl.float32), 0.0)
        if FINDS_FAULT:
            ends = tl.minimum(ends, tl.min(tl.where(tl.abs(x) < float("inf"), last, t), 0))
        else:
            energy += x.to(tl.float64) * x.to(tl.float64)
    return ends if FINDS_FAULT else tl.sum(energy, 0)


@triton.jit(do_not_specialize=["time"])
def _measure(
    signal: tl.tensor, norms: tl.tensor, starts: tl.tensor, ends: tl.tensor, lengths: tl.tensor,
    time: int, channels: int, FINDS_ENDS: tl.constexpr, BOTH_WAYS: tl.constexpr,
    STEPS: tl.constexpr, LANES: tl.constexpr,
) -> None:  # fmt: skip
    tiles = tl.cdiv(channels, LANES)
    row = (tl.program_id(0) // tiles).to(tl.int64)
    lanes = tl.program_id(0) % tiles * LANES + tl.arange(0, LANES)
    signal = signal + row * time * channels + lanes
    line = row * channels + lanes
    is_lane = lanes < channels
    start, end = tl.zeros((LANES,), tl.int32), tl.zeros((LANES,), tl.int32) + time
    if lengths is not None:
        end = tl.minimum(end, tl.load(lengths + row).to(tl.int32))
    if starts is not None:
        start = tl.load(starts + line, is_lane, 0)
    if ends is not None and not FINDS_ENDS:
        end = tl.load(ends + line, is_lane, 0)
    energy = _scan(signal, is_lane, start, end, channels, False, STEPS, LANES)
    if FINDS_ENDS:
        if tl.min((energy < float("inf")).to(tl.int32)) == 0:
            fault = _scan(signal, is_lane, start, end, channels, True, 16, LANES)
            end = tl.where(fault < end, 0, end) if BOTH_WAYS else fault
            energy = _scan(signal, is_lane, start, end, channels, False, 16, LANES)
        tl.store(ends + line, end, is_lane)
    tl.store(norms + line, tl.sqrt(energy), is_lane)


def _run(lines: Lines, lengths: Tensor | None, **constants: bool) -> Lines:
    rows, time, channels = lines.signal.shape
    programs = rows * triton.cdiv(channels, _TILE["LANES"])
    launch(_measure, programs, *lines, lengths, time, channels, **_TILE, **constants)
    return lines


def per_line(signal: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
    return signal.new_empty((len(signal), signal.shape[2]), dtype=dtype)


def measure(signal: Tensor, starts: Tensor | None = None, ends: Tensor | None = None) -> Lines:
    """A line that is not finite gets a norm that is not, which spoils all that is made of it."""
    lines = Lines(signal, per_line(signal), starts, ends)
    return _run(lines, None, FINDS_ENDS=False, BOTH_WAYS=False)


def measure_finite(signal: Tensor, lengths: Tensor | None, both_ways: bool) -> Lines:
    """Each line ends before its padding, and before the first output that a NaN would reach."""
    lines = Lines(signal, per_line(signal), None, per_line(signal, torch.int32))
    return _run(lines, lengths, FINDS_ENDS=True, BOTH_WAYS=both_ways)
