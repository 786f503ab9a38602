"""The transform modulo x^n - i as a few matrix products, and the tables for them.

Splitting x^n - c into r factors x^(n/r) - c_k takes the r blocks of a polynomial to r sums of them,
weighted by powers of c_k. With channels innermost, a block is contiguous memory, so each split is
one product of a small constant matrix with the data as it lies. No twiddle pass and no transpose.
"""

import functools
import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from spirula.ops.gpu.launch import INTERPRETED, launch

_WIDEN = tl.constexpr(INTERPRETED)  # the interpreter cannot multiply bfloat16
_MIDDLE, _COLUMNS = 32, 64


class Level(NamedTuple):
    radix: int
    blocks: int  # how many polynomials it splits
    forward: Tensor  # (blocks, 2, side, side): real and imaginary parts, padded to whole tiles
    inverse: Tensor  # their conjugate transposes; every split is unitary


class Plan(NamedTuple):
    size: int
    levels: tuple[Level, ...]
    dtype: torch.dtype  # of values between levels
    precision: str


@functools.lru_cache(16)
def _plan(
    radices: tuple[int, ...], dtype: torch.dtype, precision: str, device: torch.device
) -> Plan:
    levels, turns = [], torch.full((1,), 0.25, dtype=torch.float64, device=device)
    for radix in radices:
        steps, spare = torch.arange(radix, device=device), -radix % _tile(radix)
        turns = (turns[:, None] + steps) / radix
        angles = 2 * math.pi * turns[..., None] * steps
        real, imaginary = (
            F.pad(f(angles) * radix**-0.5, (0, spare, 0, spare)) for f in (torch.cos, torch.sin)
        )
        tables = (
            torch.stack(parts, 1).to(dtype).contiguous()
            for parts in ((real, imaginary), (real.mT, -imaginary.mT))
        )
        levels.append(Level(radix, len(turns), *tables))
        turns = turns.flatten()
    return Plan(math.prod(radices), tuple(levels), dtype, precision)


def make_plans(time: int, dtype: torch.dtype, device: torch.device) -> tuple[Plan, Plan]:
    """For signals of this type, and for their taps, which stay in float32."""
    is_narrow = dtype == torch.bfloat16  # spectra would overflow float16, so it takes TF32
    radices = [16 if time <= 256 else 64 if is_narrow and time > 1024 else 32]
    while time > math.prod(radices) * (256 if is_narrow else 128):
        radices.insert(0, _MIDDLE)
    whole = (-(-time // math.prod(radices)), *radices)
    # One TF32 product is good to 1e-3. Three, on high and low parts, are as good as float32.
    precision = "tf32x3" if dtype == torch.float32 else "tf32"
    taps = _plan(whole, torch.float32, precision, device)
    return _plan(whole, dtype, precision, device) if is_narrow else taps, taps


def _tile(radix: int) -> int:
    return min(64, max(16, triton.next_power_of_2(radix)))


@triton.jit
def dot(a: tl.tensor, b: tl.tensor, total: tl.tensor, PRECISION: tl.constexpr) -> tl.tensor:
    b = b.to(a.dtype)
    if _WIDEN:
        a, b = a.to(tl.float32), b.to(tl.float32)
    return tl.dot(a, b, total, input_precision=PRECISION)


@triton.jit
def _split(
    source: tl.tensor, target: tl.tensor, matrices: tl.tensor, lengths: tl.tensor,
    faults: tl.tensor, time: int, channels: int, radix: int, blocks: int, width: int,
    SIDE: tl.constexpr, ROWS: tl.constexpr, DEPTH: tl.constexpr, COLUMNS: tl.constexpr,
    FROM_REAL: tl.constexpr, TO_REAL: tl.constexpr, FINDS_FAULTS: tl.constexpr,
    BOTH_WAYS: tl.constexpr, FILLER: tl.constexpr, PRECISION: tl.constexpr,
) -> None:  # fmt: skip
    """One level, either way. Spectra are (batch, 2, blocks, radix, width).

    `faults` (batch, channels) is each line's first step that is not finite. Steps that it reaches
    are read as zeros and written as FILLER.
    """
    program, tiles = tl.program_id(0), tl.cdiv(width, COLUMNS)
    rows = program % (SIDE // ROWS) * ROWS + tl.arange(0, ROWS)
    program = program // (SIDE // ROWS)
    columns = program % tiles * COLUMNS + tl.arange(0, COLUMNS)
    block, row = program // tiles % blocks, (program // tiles // blocks).to(tl.int64)
    plane, is_inside = blocks * radix * width, (columns < width)[None, :]
    spectrum, signal = 2 * row * plane + block * radix * width, row * time * channels
    end = time * channels  # places in a signal are counted flat
    if lengths is not None:
        end = tl.load(lengths + row).to(tl.int32) * channels
    sound = tl.full((COLUMNS,), 2**31 - 1, tl.int32)
    if faults is not None:
        faults += row * channels + columns % channels
        if not FINDS_FAULTS:
            first = tl.load(faults)
            sound = tl.where(first < sound, 0, sound) if BOTH_WAYS else first

    real, imaginary = tl.zeros((ROWS, COLUMNS), tl.float32), tl.zeros((ROWS, COLUMNS), tl.float32)
    for start in range(0, SIDE, DEPTH):
        inner = start + tl.arange(0, DEPTH)
        entries = matrices + (2 * block * SIDE + rows[:, None]) * SIDE + inner[None, :]
        cosines, sines = tl.load(entries), tl.load(entries + SIDE * SIDE)
        at, is_there = (
            inner[:, None] * width + columns[None, :],
            (inner < radix)[:, None] & is_inside,
        )
        if FROM_REAL:
            x = tl.load(source + signal + at, is_there & (at < end), 0.0)
            if FINDS_FAULTS:
                is_finite = tl.abs(x.to(tl.float32)) < float("inf")
                sound = tl.minimum(sound, tl.min(tl.where(is_finite, 2**31 - 1, at), 0))
                x = tl.where(is_finite, x, 0.0)
            elif faults is not None:
                x = tl.where(at < sound[None, :], x, 0.0)
        else:
            x = tl.load(source + spectrum + at, is_there, 0.0)
            y = tl.load(source + spectrum + plane + at, is_there, 0.0)
            real = dot(sines, -y.to(tl.float32), real, PRECISION)
            if not TO_REAL:
                imaginary = dot(cosines, y, imaginary, PRECISION)
        real = dot(cosines, x, real, PRECISION)
        if not TO_REAL:
            imaginary = dot(sines, x, imaginary, PRECISION)
    if FINDS_FAULTS:
        tl.atomic_min(faults, sound, sound < 2**31 - 1)

    at, is_there = rows[:, None] * width + columns[None, :], (rows < radix)[:, None] & is_inside
    if TO_REAL:
        real = tl.where(at < end, tl.where(at < sound[None, :], real, FILLER), 0.0)
        tl.store(target + signal + at, real, is_there & (at < time * channels))
    else:
        tl.store(target + spectrum + at, real, is_there)
        tl.store(target + spectrum + plane + at, imaginary, is_there)


class Edge(NamedTuple):
    """How a real signal meets the first level."""

    signal: Tensor
    lengths: Tensor | None
    faults: Tensor
    both_ways: bool
    finds_faults: bool = False
    filler: float = 0.0


def _apply(
    source: Tensor,
    target: Tensor,
    plan: Plan,
    level: Level,
    inverse: bool,
    edge: Edge | None = None,
) -> Tensor:
    batch, channels, side = len(source), source.shape[-1], level.forward.shape[-1]
    width, rows = plan.size // (level.blocks * level.radix) * channels, _tile(level.radix)
    launch(
        *(_split, batch * level.blocks * triton.cdiv(width, _COLUMNS) * (side // rows)),
        *(source, target, level.inverse if inverse else level.forward),
        *((edge.lengths, edge.faults, edge.signal.shape[1]) if edge else (None, None, 0)),
        *(channels, level.radix, level.blocks, width),
        SIDE=side,
        ROWS=rows,
        DEPTH=min(rows, 64 // source.new_empty(0, dtype=plan.dtype).element_size()),
        COLUMNS=_COLUMNS,
        FROM_REAL=bool(edge) and not inverse,
        TO_REAL=bool(edge) and inverse,
        FINDS_FAULTS=bool(edge and edge.finds_faults),
        BOTH_WAYS=bool(edge and edge.both_ways),
        FILLER=edge.filler if edge else 0.0,
        PRECISION=plan.precision,
        num_stages=2,
    )
    return target


def through(
    spectrum: Tensor, plan: Plan, levels: tuple[Level, ...], inverse: bool = False
) -> Tensor:
    """(batch, 2, size, channels), split by these levels or joined by them."""
    for level in levels[:: -1 if inverse else 1]:
        spectrum = _apply(spectrum, torch.empty_like(spectrum), plan, level, inverse)
    return spectrum


def analyse(edge: Edge, plan: Plan) -> Tensor:
    """The signal, split by all levels but the last."""
    x = edge.signal
    spectrum = x.new_empty((len(x), 2, plan.size, x.shape[2]), dtype=plan.dtype)
    return through(_apply(x, spectrum, plan, plan.levels[0], False, edge), plan, plan.levels[1:-1])


def synthesise(spectrum: Tensor, edge: Edge, plan: Plan) -> None:
    """Undo `analyse`, into the edge's signal."""
    spectrum = through(spectrum, plan, plan.levels[1:-1], inverse=True)
    _apply(spectrum, edge.signal, plan, plan.levels[0], True, edge)
