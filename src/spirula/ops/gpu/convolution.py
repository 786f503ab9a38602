"""The long convolution on tensor cores, as a product modulo x^n - i like the CPU's.

The outer levels of the transform are passes through memory. The last level, the product with the
taps and its inverse are one kernel, which holds its taps in registers for a group of batch rows.
"""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from spirula.ops.gpu import repair
from spirula.ops.gpu.launch import dense, launch
from spirula.ops.gpu.lines import Lines, measure, measure_finite, per_line
from spirula.ops.gpu.transform import (
    PEAK,
    TINY,
    Plan,
    Spectrum,
    analyse,
    load_matrix,
    make_plan,
    synthesise,
    times,
)

WORK_BYTES = 1 << 28  # of one spectrum; more channels go in parts
_PROGRAMS = 1024  # enough to fill a large GPU
_FEWEST_ROWS = 8  # in a group, as each group reads the taps and writes their gradient


@triton.jit
def _split(values: tl.tensor, matrix: tl.tuple) -> tuple[tl.tensor, tl.tensor]:
    """The real and imaginary parts of the last level's outputs."""
    y = times(tl.load(values), matrix)
    real, imaginary = tl.split(tl.reshape(y, (y.shape[0], y.shape[1] // 2, 2)))
    return real, imaginary


@triton.jit
def _join(values: tl.tensor, real: tl.tensor, imaginary: tl.tensor, matrix: tl.tuple) -> None:
    GAIN: tl.constexpr = real.shape[1] ** -0.5
    tl.store(values, times(tl.interleave(real, imaginary), matrix) * GAIN)


@triton.jit(do_not_specialize=["rows", "group", "first_tile", "tiles", "blocks"])
def _multiply(
    values: tl.tensor, norms: tl.tensor, taps: tl.tensor, taps_norms: tl.tensor, high: tl.tensor,
    low: tl.tensor, new_norms: tl.tensor, energies: tl.tensor, other: tl.tensor,
    other_norms: tl.tensor, dtaps: tl.tensor, dtaps_norms: tl.tensor, rows: int, group: int,
    channels: int, first_tile: int, tiles: int, blocks: int, RADIX: tl.constexpr,
    LANES: tl.constexpr, DIRECTIONS: tl.constexpr, STAGES: tl.constexpr,
) -> None:  # fmt: skip
    """Filter `values` in place. Given the input's spectrum, `other`, go backward into `dtaps`.

    The response of backward taps is the conjugate of what they would give forward.
    """
    program, terms, lanes = tl.program_id(0), tl.arange(0, 2 * RADIX), tl.arange(0, LANES)
    tile, block = program % tiles, program // tiles % blocks
    turn = (program // tiles // blocks).to(tl.int64)
    channel = (first_tile + tile) * LANES + lanes
    is_lane, root = channel < channels, tl.sqrt_rn(tl.cast(blocks * RADIX, tl.float32))
    entries = (block * 2 * RADIX + terms[:, None]) * 2 * RADIX + terms[None, :]
    matrix, inverse = load_matrix(high, low, entries), load_matrix(high, low, tl.trans(entries))
    at = ((tile * blocks + block) * 2 * RADIX + terms[None, :]) * LANES + lanes[:, None]
    stride = tl.cast(tiles * blocks, tl.int64) * (2 * RADIX * LANES)

    gain, phase = _split(taps + at, matrix)
    size = tl.load(taps_norms + channel, is_lane, 0.0)
    if DIRECTIONS == 2:
        u, v = _split(taps + stride + at, matrix)
        behind = tl.load(taps_norms + channels + channel, is_lane, 0.0)
        size += behind
        share = (behind / tl.maximum(size, TINY))[:, None]
        gain, phase = gain * (1 - share) + u * share, phase * (1 - share) - v * share
    gain = gain * (1 / (PEAK * RADIX))
    phase = phase * ((1 if other is None else -1) / (PEAK * RADIX))

    dgain, dphase = tl.zeros((LANES, RADIX), tl.float32), tl.zeros((LANES, RADIX), tl.float32)
    bound = tl.zeros((LANES,), tl.float32)
    for row in tl.range(turn * group, tl.minimum(turn * group + group, rows), num_stages=STAGES):
        norm = tl.load(norms + row * channels + channel, is_lane, 0.0)
        tl.store(new_norms + row * channels + channel, norm * size * root, is_lane & (block == 0))
        x, y = _split(values + row * stride + at, matrix)
        if other is not None:
            weight = norm * tl.load(other_norms + row * channels + channel, is_lane, 0.0)
            u, v = _split(other + row * stride + at, matrix)
            bound, weight = bound + weight, weight[:, None] * (1 / (PEAK * RADIX))
            dgain, dphase = dgain + (x * u + y * v) * weight, dphase + (y * u - x * v) * weight
        x, y = x * gain - y * phase, x * phase + y * gain
        if energies is not None:
            energy = tl.sum(x * x + y * y, 1) * (1 / (PEAK * PEAK))
            tl.store(energies + (row * blocks + block) * channels + channel, energy, is_lane)
        _join(values + row * stride + at, x, y, inverse)

    if other is not None:
        scale = 1 / tl.maximum(bound, TINY)[:, None]
        for direction in tl.static_range(DIRECTIONS):
            place = turn * DIRECTIONS + direction
            tl.store(dtaps_norms + place * channels + channel, bound * root, is_lane & (block == 0))
            _join(
                dtaps + place * stride + at,
                dgain * scale,
                dphase * scale * (1 - 2 * direction),
                inverse,
            )


def _filter(
    spectrum: Spectrum, taps: Spectrum, plan: Plan, group: int, new_norms: Tensor,
    energies: Tensor | None = None, other: Spectrum | None = None, dtaps: Spectrum | None = None,
) -> Spectrum:  # fmt: skip
    last, (rows, channels), tiles = plan.levels[-1], spectrum.norms.shape, spectrum.tiles
    launch(
        *(_multiply, triton.cdiv(rows, group) * last.blocks * len(tiles)),
        *(*spectrum[:2], *taps[:2], last.high, last.low, new_norms, energies),
        *((*other[:2], *dtaps[:2]) if other and dtaps else [None] * 4),
        *(rows, group, channels, tiles.start, len(tiles), last.blocks),
        RADIX=last.radix,
        LANES=plan.lanes,
        DIRECTIONS=len(taps.values),
        STAGES=plan.stages,
    )
    return spectrum._replace(norms=new_norms)


def _tiles_at_once(x: Tensor, plan: Plan) -> int:
    most = WORK_BYTES // (len(x) * plan.size * 2 * plan.lanes * plan.dtype.itemsize)
    return min(max(1, most), triton.cdiv(x.shape[2], plan.lanes))


def _parts(x: Tensor, plan: Plan) -> Iterator[range]:
    tiles, size = range(triton.cdiv(x.shape[2], plan.lanes)), _tiles_at_once(x, plan)
    return (tiles[first : first + size] for first in tiles[::size])


def _rows_in_a_group(x: Tensor, plan: Plan) -> int:
    groups = triton.cdiv(_PROGRAMS, _tiles_at_once(x, plan) * plan.levels[-1].blocks)
    return int(max(_FEWEST_ROWS, triton.cdiv(len(x), groups)))


def _as_lines(taps: Tensor) -> Lines:
    """The taps as a signal with a row for each direction, and step j at lag j."""
    if len(taps) == 2:
        taps = torch.stack([taps[0], F.pad(taps[1], (1, -1))])
    return Lines(taps.mT.contiguous(), torch.linalg.vector_norm(taps, dim=2).float())


def forward(
    x: Tensor, taps: Tensor, lengths: Tensor | None, reset: Tensor | None
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Beside y, it returns each line's norm, the steps that were repaired, and its end."""
    plan, is_causal, lengths = make_plan(x), len(taps) == 1, dense(lengths)
    lines, filters = measure_finite(x.contiguous(), lengths, not is_causal), _as_lines(taps)
    y, norms, group = x.new_empty(x.shape), per_line(x), _rows_in_a_group(x, plan)
    energies = norms.new_empty(len(x), plan.levels[-1].blocks, x.shape[2])
    for tiles in _parts(x, plan):
        spectra = analyse(lines, plan, tiles), analyse(filters, plan, tiles)
        spectrum = _filter(*spectra, plan, group, norms, energies)
        synthesise(spectrum, plan, y, lines.ends, lengths, torch.nan)
        del spectra, spectrum
    assert lines.ends is not None
    if not is_causal:
        return y, lines.norms, torch.zeros_like(lines.ends), lines.ends
    blurred = repair.blurred_steps(Lines(y, norms, None, lines.ends), energies, plan.size)
    repair.convolve(y, lines.signal, filters.signal, blurred, lines.ends)
    return y, lines.norms, blurred, lines.ends


def backward(
    dy: Tensor, norms: Tensor, blurred: Tensor, ends: Tensor, x: Tensor, taps: Tensor,
    lengths: Tensor | None, reset: Tensor | None,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    plan, lines = make_plan(x), Lines(x.contiguous(), norms, None, ends)
    gradient, filters = measure(dy.contiguous(), blurred, ends), _as_lines(taps)
    dx, dx_norms, group = x.new_empty(x.shape), per_line(x), _rows_in_a_group(x, plan)
    shares = norms.new_empty(triton.cdiv(len(x), group) * len(taps), *x.shape[1:])
    share_norms = per_line(shares)
    for tiles in _parts(x, plan):
        spectrum, response, other = (
            analyse(part, plan, tiles) for part in (gradient, filters, lines)
        )
        share = Spectrum(
            other.values.new_empty(len(shares), *other.values.shape[1:]), share_norms, tiles
        )
        spectrum = _filter(spectrum, response, plan, group, dx_norms, None, other, share)
        del other, response
        synthesise(spectrum, plan, dx, ends)
        synthesise(share, plan, shares)
        del spectrum, share
    if len(taps) == 1:
        repair.add_correlation(dx, gradient.signal, filters.signal, blurred, ends, 1)
        repair.add_correlation(shares, gradient.signal, lines.signal, blurred, ends, group)
    dtaps = shares if len(x) <= group else shares.unflatten(0, (-1, len(taps))).sum(0)
    if len(taps) == 2:
        dtaps = torch.stack([dtaps[0], F.pad(dtaps[1], (0, 0, -1, 1))])
    return dx, taps.new_empty(taps.shape).copy_(dtaps.mT)
