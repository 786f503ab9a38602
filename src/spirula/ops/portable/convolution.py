"""The long convolution on `torch.fft`: one transform for both directions, and only x is saved."""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from spirula.ops.precision import working_dtype

WORK_VALUES = 1 << 26  # in one padded signal; a larger batch goes in parts


def _fast_size(least: int) -> int:
    return min(odd << (-(-least // odd) - 1).bit_length() for odd in (2, 6, 10, 14, 18, 30))


def _response(taps: Tensor, size: int) -> Tensor:
    padded = F.pad(taps, (0, size - taps.shape[2]))
    spectrum: Tensor = torch.fft.rfft(
        padded[0] if len(taps) == 1 else padded[0] + padded[1].flip(1)
    )
    return spectrum


def _lines(x: Tensor, size: int) -> Tensor:
    """(batch, channels, size): transposed, widened and padded in one copy."""
    lines = x.new_empty((len(x), x.shape[2], size), dtype=working_dtype(x.dtype))
    lines[..., : x.shape[1]], lines[..., x.shape[1] :] = x.mT, 0
    return lines


def _parts(
    x: Tensor, lengths: Tensor | None, size: int, both_ways: bool
) -> Iterator[tuple[slice, Tensor, Tensor, Tensor | None]]:
    """Rows, their spectrum, the outputs that a non-finite input reaches, and the padding."""
    time, count = x.shape[1], max(1, WORK_VALUES // (size * x.shape[2]))
    steps = torch.arange(time, device=x.device)
    for rows in (slice(first, first + count) for first in range(0, len(x), count)):
        padding = None if lengths is None else steps >= lengths[rows, None, None]
        lines = _lines(x[rows], size)
        real = _cleared(lines[..., :time], padding)
        is_bad, first = (real * 0).isnan().max(2, keepdim=True)  # the first of equal maxima
        real.nan_to_num_(0, 0, 0)
        spoiled = is_bad if both_ways else steps >= first.masked_fill(~is_bad, time)
        yield rows, torch.fft.rfft(lines), spoiled, padding


def _cleared(lines: Tensor, mask: Tensor | None) -> Tensor:
    return lines if mask is None else lines.masked_fill_(mask, 0)


def forward(x: Tensor, taps: Tensor, lengths: Tensor | None, reset: Tensor | None) -> Tensor:
    y, size = x.new_empty(x.shape), _fast_size(2 * x.shape[1])
    response = _response(taps, size) / size
    for rows, spectrum, spoiled, padding in _parts(x, lengths, size, len(taps) == 2):
        lines = torch.fft.irfft(spectrum.mul_(response), norm="forward")[..., : x.shape[1]]
        y[rows] = _cleared(lines.masked_fill_(spoiled, torch.nan), padding).mT
    return y


def backward(
    dy: Tensor, x: Tensor, taps: Tensor, lengths: Tensor | None, reset: Tensor | None
) -> tuple[Tensor, Tensor]:
    dx, time, size = x.new_empty(x.shape), x.shape[1], _fast_size(2 * x.shape[1])
    response = _response(taps, size).conj_physical() / size
    total = torch.zeros_like(response)
    for rows, spectrum, spoiled, padding in _parts(x, lengths, size, len(taps) == 2):
        lines, unused = _lines(dy[rows], size), spoiled if padding is None else spoiled | padding
        _cleared(lines[..., :time], unused)
        gradient = torch.fft.rfft(lines)
        total += spectrum.conj_physical_().mul_(gradient).sum(0)
        lines = torch.fft.irfft(gradient.mul_(response), norm="forward")[..., :time]
        dx[rows] = _cleared(lines, padding).mT
    dtaps = torch.fft.irfft(total)
    return dx, torch.stack([dtaps[:, :time], dtaps[:, -time:].flip(1)][: len(taps)])
