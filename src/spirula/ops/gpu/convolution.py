"""The long convolution on tensor cores, as a product modulo x^n - i like the CPU's.

The outer levels of the transform are passes through memory. The last level, the product with the
taps and its inverse are one kernel, which holds its taps in registers for the whole batch.
"""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from spirula.errors import SpirulaError
from spirula.ops.gpu.launch import dense, launch
from spirula.ops.gpu.transform import Edge, Plan, analyse, dot, make_plans, synthesise, through

WORK_BYTES = 1 << 28  # of one spectrum; a larger batch goes in parts
_SOUND = 2**31 - 1  # the fault of a line that has none


@triton.jit
def _times(
    a: tl.tensor, b: tl.tensor, x: tl.tensor, y: tl.tensor, PRECISION: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The matrix a + ib times x + iy."""
    zero = tl.zeros(x.shape, tl.float32)
    real = dot(b, -y.to(tl.float32), dot(a, x, zero, PRECISION), PRECISION)
    return real, dot(a, y, dot(b, x, zero, PRECISION), PRECISION)


@triton.jit
def _multiply(
    spectrum: tl.tensor, other: tl.tensor, response: tl.tensor, dresponse: tl.tensor,
    forward: tl.tensor, inverse: tl.tensor, batch: int, channels: int, plane: int,
    RADIX: tl.constexpr, LANES: tl.constexpr, PRECISION: tl.constexpr,
) -> None:  # fmt: skip
    """Filter `spectrum` in place. Given the input's, `other`, go backward into `dresponse`."""
    tiles, steps = tl.cdiv(channels, LANES), tl.arange(0, RADIX)
    block, lanes = tl.program_id(0) // tiles, tl.program_id(0) % tiles * LANES + tl.arange(0, LANES)
    entries = (2 * block * RADIX + steps[:, None]) * RADIX + steps[None, :]
    a, b = tl.load(forward + entries), tl.load(forward + entries + RADIX * RADIX)
    c, d = tl.load(inverse + entries), tl.load(inverse + entries + RADIX * RADIX)
    at, is_there = (
        (block * RADIX + steps[:, None]) * channels + lanes[None, :],
        (lanes < channels)[None, :],
    )
    gain, phase = (
        tl.load(response + at, is_there, 0.0),
        tl.load(response + plane + at, is_there, 0.0),
    )
    if other is not None:
        phase = -phase
        dgain, dphase = (
            tl.load(dresponse + at, is_there, 0.0),
            tl.load(dresponse + plane + at, is_there, 0.0),
        )
    for _ in range(batch):
        x, y = tl.load(spectrum + at, is_there, 0.0), tl.load(spectrum + plane + at, is_there, 0.0)
        x, y = _times(a, b, x, y, PRECISION)
        if other is not None:
            u, v = tl.load(other + at, is_there, 0.0), tl.load(other + plane + at, is_there, 0.0)
            u, v = _times(a, b, u, v, PRECISION)
            dgain, dphase = dgain + x * u + y * v, dphase + y * u - x * v
            other = other + plane + plane
        x, y = _times(c, d, x * gain - y * phase, x * phase + y * gain, PRECISION)
        tl.store(spectrum + at, x, is_there)
        tl.store(spectrum + plane + at, y, is_there)
        spectrum = spectrum + plane + plane
    if other is not None:
        tl.store(dresponse + at, dgain, is_there)
        tl.store(dresponse + plane + at, dphase, is_there)


def _filter(
    spectrum: Tensor, response: Tensor, plan: Plan, other: Tensor | None = None,
    dresponse: Tensor | None = None,
) -> Tensor:  # fmt: skip
    last, channels = plan.levels[-1], spectrum.shape[3]
    lanes = 64 // plan.dtype.itemsize
    launch(
        *(_multiply, last.blocks * triton.cdiv(channels, lanes)),
        *(spectrum, other, response, dresponse, last.forward, last.inverse),
        *(len(spectrum), channels, plan.size * channels),
        RADIX=last.radix,
        LANES=lanes,
        PRECISION=plan.precision,
        num_warps=8 if last.radix > 16 else 4,
        num_stages=2,
    )
    return spectrum


def _response(taps: Tensor, plan: Plan) -> Tensor:
    """As 1/x = -i x^(n-1), backward taps ride in the imaginary part, reversed."""
    if (plan.size + 2 * plan.size // plan.levels[0].radix * 32) * taps.shape[1] > _SOUND:
        raise SpirulaError('A row this large is past the Triton kernels. Use backend("torch").')
    parts = F.pad(taps.mT * plan.size**0.5, (0, 0, 0, plan.size - taps.shape[2]))
    behind = -parts[1].flip(0) if len(taps) == 2 else torch.zeros_like(parts[0])
    return through(torch.stack([parts[0], behind])[None].contiguous(), plan, plan.levels)


def _parts(
    x: Tensor, lengths: Tensor | None, plan: Plan, both_ways: bool
) -> Iterator[tuple[slice, Edge]]:
    size = max(1, WORK_BYTES // (2 * plan.size * x.shape[2] * plan.dtype.itemsize))
    x, lengths = x.contiguous(), dense(lengths)
    faults = x.new_full((len(x), x.shape[2]), _SOUND, dtype=torch.int32)
    for rows in (slice(first, first + size) for first in range(0, len(x), size)):
        yield (
            rows,
            Edge(x[rows], None if lengths is None else lengths[rows], faults[rows], both_ways),
        )


def forward(x: Tensor, taps: Tensor, lengths: Tensor | None, reset: Tensor | None) -> Tensor:
    plan, exact = make_plans(x.shape[1], x.dtype, x.device)
    y, response = x.new_empty(x.shape), _response(taps, exact)
    for rows, edge in _parts(x, lengths, plan, len(taps) == 2):
        spectrum = _filter(analyse(edge._replace(finds_faults=True), plan), response, plan)
        synthesise(spectrum, edge._replace(signal=y[rows], filler=torch.nan), plan)
    return y


def backward(
    dy: Tensor, x: Tensor, taps: Tensor, lengths: Tensor | None, reset: Tensor | None
) -> tuple[Tensor, Tensor]:
    plan, exact = make_plans(time := x.shape[1], x.dtype, x.device)
    dx, response = x.new_empty(x.shape), _response(taps, exact)
    dy, dresponse = dy.contiguous(), torch.zeros_like(response)
    for rows, edge in _parts(x, lengths, plan, len(taps) == 2):
        other = analyse(edge._replace(finds_faults=True), plan)
        spectrum = _filter(
            analyse(edge._replace(signal=dy[rows]), plan), response, plan, other, dresponse
        )
        del other
        synthesise(spectrum, edge._replace(signal=dx[rows]), plan)
    ahead, behind = through(dresponse, exact, exact.levels, inverse=True)[0] * plan.size**0.5
    dtaps = torch.stack([ahead[:time].T, -behind.flip(0)[:time].T][: len(taps)])
    return dx, dtaps.contiguous()
