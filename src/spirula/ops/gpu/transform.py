"""The transform modulo x^n - i as a few matrix products, and the tables for them.

Splitting x^n - c into r factors x^(n/r) - c_k takes the r blocks of a polynomial to r sums of them,
weighted by powers of c_k. With channels innermost, each such level is one product of a small real
matrix with the data as it lies. No twiddle pass and no transpose.

Products are in float16, which has three more bits than bfloat16. Every level is unitary, so a line
that is scaled to a norm of PEAK cannot overflow. Float32 goes as a high and a low float16 part.
"""

import functools
import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from spirula.ops.gpu.launch import launch, shared_bytes
from spirula.ops.gpu.lines import Lines

PEAK, TINY = tl.constexpr(2.0**15), tl.constexpr(1e-33)
PROGRAMS = 2048  # enough to fill a large GPU several times
LAST, MIDDLE, FIRST = 32, 32, 128  # the levels' radices; the first may be smaller
LANES, ROWS = 64, 64  # the most channels in a tile, and the rows of a product
MATRIX_BYTES, STAGES = 1 << 16, 3  # of a program's matrix, and of its loads' pipeline
_ROOMY = 200 << 10  # bytes of shared memory, below which tiles and pipelines are smaller


class Level(NamedTuple):
    """A matrix has real and imaginary parts interleaved, and is padded to a power of two."""

    radix: int
    blocks: int  # how many polynomials it splits
    high: Tensor  # (blocks, inputs, outputs), without the factor that makes it unitary
    low: Tensor | None  # what rounding to float16 took from it


class Plan(NamedTuple):
    size: int
    levels: tuple[Level, ...]
    dtype: torch.dtype  # of values between levels
    lanes: int  # channels in a tile
    stages: int  # of the loads' pipelines


class Spectrum(NamedTuple):
    """Some tiles of channels, split by all levels but the last."""

    values: Tensor  # (rows, tiles, size, 2, lanes)
    norms: Tensor  # (rows, all channels): what PEAK stands for in each line
    tiles: range


@functools.lru_cache(32)
def _levels(radices: tuple[int, ...], is_split: bool, device: torch.device) -> tuple[Level, ...]:
    levels: list[Level] = []
    turns = torch.full((1,), 0.25, dtype=torch.float64, device=device)
    for radix in radices:
        steps = torch.arange(radix, device=device)
        spare = max(16, triton.next_power_of_2(radix)) - radix
        turns = (turns[:, None] + steps) / radix
        angles = 2 * math.pi * turns[:, None] * steps[:, None]
        cos, sin = (F.pad(f(angles), (0, spare, 0, spare)) for f in (torch.cos, torch.sin))
        matrix = torch.stack([cos, sin], 3).flatten(2)
        if levels:  # only the first level's input is real
            matrix = torch.stack([matrix, torch.stack([-sin, cos], 3).flatten(2)], 2).flatten(1, 2)
        high = matrix.half()
        levels.append(Level(radix, len(turns), high, (matrix - high).half() if is_split else None))
        turns = turns.flatten()
    return tuple(levels)


def make_plan(x: Tensor) -> Plan:
    time, is_split = x.shape[1], x.dtype == torch.float32
    is_roomy = shared_bytes(x.device) >= _ROOMY
    first, lanes, stages = (FIRST, LANES, STAGES) if is_roomy else (FIRST // 2, LANES // 2, 2)
    later = [LAST]
    while time > math.prod(later) * first:
        later.insert(0, MIDDLE)
    radices = triton.cdiv(time, math.prod(later)), *later
    lanes = min(lanes, max(16, triton.next_power_of_2(x.shape[2])))
    dtype = torch.float32 if is_split else torch.float16
    return Plan(math.prod(radices), _levels(radices, is_split, x.device), dtype, lanes, stages)


@triton.jit
def load_matrix(high: tl.tensor, low: tl.tensor, at: tl.tensor) -> tuple[tl.tensor, ...]:
    if low is None:
        return (tl.load(high + at),)
    else:  # noqa: RET505
        return tl.load(high + at), tl.load(low + at)


@triton.jit
def times(x: tl.tensor, matrix: tl.tuple) -> tl.tensor:
    high = x.to(tl.float16)
    if len(matrix) == 1:
        product = tl.dot(high, matrix[0])
    else:
        small = tl.dot((x - high.to(tl.float32)).to(tl.float16), matrix[0])
        product = tl.dot(high, matrix[0], tl.dot(high, matrix[1], small))
    return product


@triton.jit(do_not_specialize=["time", "first_tile", "tiles", "radix", "blocks", "width", "span"])
def _level(
    source: tl.tensor, target: tl.tensor, high: tl.tensor, low: tl.tensor, norms: tl.tensor,
    starts: tl.tensor, ends: tl.tensor, lengths: tl.tensor, filler: float, time: int, channels: int,
    first_tile: int, tiles: int, radix: int, blocks: int, width: int, span: int,
    INPUTS: tl.constexpr, OUTPUTS: tl.constexpr, PIECE: tl.constexpr, ROWS: tl.constexpr,
    LANES: tl.constexpr, INVERSE: tl.constexpr, STAGES: tl.constexpr,
) -> None:  # fmt: skip
    """One level, either way. With `norms` it is the first, and has a real signal on one side.

    A block is `radix` by `width` steps. A program keeps a piece of the block's matrix for a `span`
    of those columns. The rows of its products are a few columns' lanes.
    """
    program, spans = tl.program_id(0), tl.cdiv(width, span)
    inputs = tl.arange(0, INPUTS)
    outputs = program % (OUTPUTS // PIECE) * PIECE + tl.arange(0, PIECE)
    program = program // (OUTPUTS // PIECE)
    tile, first = program % tiles, program // tiles % spans * span
    block = program // tiles // spans % blocks
    row = (program // tiles // spans // blocks).to(tl.int64)
    if INVERSE:
        entries = outputs[None, :] * INPUTS + inputs[:, None]
    else:
        entries = inputs[:, None] * OUTPUTS + outputs[None, :]
    matrix = load_matrix(high, low, block * INPUTS * OUTPUTS + entries)

    columns, lanes = tl.arange(0, ROWS)[:, None] // LANES, tl.arange(0, ROWS)[:, None] % LANES
    inputs, outputs = inputs[None, :], outputs[None, :]
    spectrum = ((row * tiles + tile) * blocks + block) * radix * width * 2 * LANES
    gain = 1 / tl.sqrt_rn(tl.cast(radix, tl.float32))
    if norms is not None:
        channel = (first_tile + tile) * LANES + tl.arange(0, ROWS) % LANES
        line = row * channels + channel
        is_lane = channel < channels
        start = 0
        end = time
        length = time
        norm = tl.load(norms + line, is_lane, 0.0)[:, None]
        if starts is not None:
            start = tl.load(starts + line, is_lane, 0)[:, None]
        if ends is not None:
            end = tl.load(ends + line, is_lane, 0)[:, None]
        signal, is_lane = row * time * channels + channel[:, None], is_lane[:, None]
        if lengths is not None:
            length = tl.load(lengths + row).to(tl.int32)

    for offset in tl.range(
        first, tl.minimum(first + span, width), ROWS // LANES, num_stages=STAGES
    ):
        column = offset + columns
        if norms is not None and not INVERSE:
            t = inputs * width + column
            x = tl.load(source + signal + t * channels, (t < time) & is_lane, 0.0).to(tl.float32)
            x = tl.where((t >= start) & (t < end), x * (PEAK / tl.maximum(norm, TINY)), 0.0)
        else:
            at = ((inputs // 2 * width + column) * 2 + inputs % 2) * LANES + lanes
            x = tl.load(source + spectrum + at, inputs // 2 < radix, 0.0)
        y = times(x, matrix)
        if norms is not None and INVERSE:
            t = outputs * width + column
            y = tl.where(t < end, y * (gain / PEAK * norm), tl.where(t < length, filler, 0.0))
            tl.store(target + signal + t * channels, y, (t < time) & is_lane)
        else:
            at = ((outputs // 2 * width + column) * 2 + outputs % 2) * LANES + lanes
            tl.store(target + spectrum + at, y * gain, outputs // 2 < radix)


def _apply(
    source: Tensor, target: Tensor, plan: Plan, level: Level, tiles: range, inverse: bool,
    lines: Lines | None = None, lengths: Tensor | None = None, filler: float = 0.0,
) -> Tensor:  # fmt: skip
    inputs, outputs = level.high.shape[1:][:: -1 if inverse else 1]
    piece = min(outputs, MATRIX_BYTES // (inputs * plan.dtype.itemsize))
    width = plan.size // (level.blocks * level.radix)
    programs, span = len(source) * len(tiles) * level.blocks * outputs // piece, width
    while span * plan.lanes > ROWS and programs < (PROGRAMS if span > 8 else PROGRAMS // 8):
        programs, span = 2 * programs, span // 2
    launch(
        *(_level, programs, source, target, level.high, level.low),
        *(lines[1:] if lines else [None] * 3),
        *(lengths, filler, *(lines.signal.shape[1:] if lines else (0, 0))),
        *(tiles.start, len(tiles), level.radix, level.blocks, width, span),
        INPUTS=inputs,
        OUTPUTS=outputs,
        PIECE=piece,
        ROWS=ROWS,
        LANES=plan.lanes,
        INVERSE=inverse,
        STAGES=min(plan.stages, 1 + (1 << 16) // (ROWS * inputs * source.element_size())),
        num_warps=ROWS // 16,
    )
    return target


def analyse(lines: Lines, plan: Plan, tiles: range) -> Spectrum:
    shape = len(lines.signal), len(tiles), plan.size, 2, plan.lanes
    values = lines.signal.new_empty(shape, dtype=plan.dtype)
    _apply(lines.signal, values, plan, plan.levels[0], tiles, False, lines)
    for level in plan.levels[1:-1]:
        values = _apply(values, torch.empty_like(values), plan, level, tiles, False)
    return Spectrum(values, lines.norms, tiles)


def synthesise(
    spectrum: Spectrum, plan: Plan, signal: Tensor, ends: Tensor | None = None,
    lengths: Tensor | None = None, filler: float = 0.0,
) -> None:  # fmt: skip
    """Undo `analyse`, into `signal`. A line is `filler` from its end, and zero in its padding."""
    values, norms, tiles = spectrum
    for level in plan.levels[-2:0:-1]:
        values = _apply(values, torch.empty_like(values), plan, level, tiles, True)
    lines = Lines(signal, norms, None, ends)
    _apply(values, signal, plan, plan.levels[0], tiles, True, lines, lengths, filler)
