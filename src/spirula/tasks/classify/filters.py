"""Draws a bank's filters, curves and thresholds to suit the data. No label is read."""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.special import expit
from torch import Tensor

from spirula.models import BankClassifier
from spirula.ops.reference import bank
from spirula.ops.reference.bank import KERNELS, TAPS


class View(NamedTuple):
    """What a channel makes of its input before it looks for patterns in it."""

    # Detail is what a smoother would remove, and a band is what a resonator passes.
    reads: Literal["shape", "level", "slope", "detail", "band"]
    linear: float = 1.0
    rectified: float = 0.0
    compression: float = 0.0  # in units of the mean magnitude
    sees_offset: bool = False  # otherwise its kernels sum to zero, so that a drift does not count


VIEWS = (
    View("shape"),
    View("slope"),
    View("level", compression=10),
    View("slope", compression=10),
    View("slope", 0, 1, compression=10),
    View("detail", 0, 1, compression=10),
    View("detail", 1, 1),
    View("level", sees_offset=True),
    View("band", 0, 1, compression=10),
)
_SHARES = 2, 2, 2, 1, 2, 1, 2, 2, 2  # of the channels, for each view
SCALES = 8  # groups of neighbouring delays
_LONGEST_DELAY = 1024  # steps between taps, beyond which float32 cannot hold a pole
_SMOOTHING = 0.4  # the low-pass filter's time constant, in delays
_TAILS, _SOFTNESS = 2.5, 0.6  # of a threshold's place and half its span, as logits of quantiles
_SEQUENCES, _STEPS, _POINTS = 48, 1 << 16, 2048  # that the thresholds are read from
_MIXED_SHARE, _MOST_MIXED = 0.3, 8  # of the channels, and the inputs of one


class Kinds(NamedTuple):
    """Each channel's kind, by which the head groups its features."""

    view: NDArray[np.int64]
    scale: NDArray[np.int64]
    source: NDArray[np.int64]  # the input that it reads, or one past the last for a mixture


@torch.no_grad()
def draw_filters(
    model: BankClassifier, sequences: Sequence[NDArray[Any]], random: np.random.Generator
) -> Kinds:
    """Fill in all of a model but its scaling and its head."""
    width, layer = model.width, model.bank
    length = np.median([len(x) for x in sequences]) / model.frame
    view, scale = _spread_views(width, random)
    delay = np.clip(length / TAPS, 1, _LONGEST_DELAY) ** scale
    reads, linear, rectified, compression, sees_offset = (
        np.array(x)[view] for x in zip(*VIEWS, strict=True)
    )
    source = _draw_inputs(model, random)
    _set_sections(model, reads, delay, random)

    sample = _sample(model, sequences, random)
    is_level = torch.from_numpy(reads == "level")
    centres = _quantiles(_points(sample, random).sort(0).values, random.uniform(0.1, 0.9, width))
    model.embed.bias.sub_(centres * is_level)
    sample = [x - centres * is_level for x in sample]
    unbent = [layer.band_pass(x[None] - x[0])[0] + x[0] * is_level for x in sample]
    size = _nonzero(torch.cat([x.abs().mean(0, keepdim=True) for x in unbent]).mean(0))
    signs = np.where(rectified > 0, random.choice([-1, 1], width), 1)
    layer.curve.copy_(torch.tensor(np.stack([is_level, signs * linear, rectified, compression])))
    layer.curve[1:] /= size

    def line_of(x: Tensor) -> Tensor:
        line = bank.taps(x[None], x[0], layer.curve, lambda i, x: layer.sections[i](x))
        steps = random.integers(len(x), size=_POINTS // len(sample))
        return torch.stack([tap[0, steps] for tap in line])

    line = torch.cat([line_of(x) for x in sample], dim=1).unbind()
    kernels = torch.from_numpy(random.normal(size=(KERNELS, TAPS, width))).float()
    kernels -= kernels.mean(1, keepdim=True) * torch.from_numpy(~sees_offset)
    kernels /= kernels.norm(dim=1, keepdim=True)
    responses = torch.stack(bank.responses(line, kernels))
    size = _nonzero(responses.square().mean((0, 1)).sqrt())
    layer.kernels.copy_(kernels / size)
    for ramps, y in zip(layer.ramps, responses / size, strict=True):
        ramps.copy_(_draw_ramps(y, random))
    return Kinds(view, (scale * SCALES).astype(np.int64), source)


def _spread_views(width: int, random: np.random.Generator) -> tuple[NDArray[Any], NDArray[Any]]:
    """Each channel's view, and its scale from 0 to 1.

    Each view covers all scales evenly, and its neighbouring scales take opposite directions.
    """
    views = np.repeat(np.arange(len(VIEWS)), np.multiply(_SHARES, width // sum(_SHARES)))
    ranks = np.arange(width) - views.searchsorted(views)
    scales = (ranks + random.random(width)) / np.bincount(views)[views]
    order = np.argsort((ranks + views) % 2, kind="stable")
    return views[order], scales[order]


def _draw_inputs(model: BankClassifier, random: np.random.Generator) -> NDArray[np.int64]:
    """Most channels read one input, and the others a mixture. Returns `Kinds.source`."""
    width, inputs = model.embed.weight.shape
    source = random.permutation(np.resize(random.permutation(inputs), width))
    weight = np.zeros((width, inputs))
    weight[np.arange(width), source] = 1
    # With more inputs than channels, only mixtures can reach them all.
    is_mixed = random.random(width) < max(_MIXED_SHARE, 1 - width / inputs) * (inputs > 1)
    for channel in is_mixed.nonzero()[0]:
        count = random.integers(1, min(inputs, max(_MOST_MIXED, 4 * inputs // width)))
        weight[channel, random.choice(inputs, count, replace=False)] += random.normal(size=count)
    model.embed.weight.copy_(torch.from_numpy(weight))
    model.embed.bias.zero_()
    return np.where(is_mixed, inputs, source)


def _set_sections(
    model: BankClassifier, reads: NDArray[Any], delay: NDArray[Any], random: np.random.Generator
) -> None:
    ones, zeros = np.ones_like(delay), np.zeros_like(delay)
    a1 = np.where(reads == "detail", -np.exp(-1 / (delay * random.uniform(0.5, 4, len(delay)))), 0)
    a2, count = zeros.copy(), (is_band := reads == "band").sum()
    # Resonators lie closer together at low frequencies, and each just reaches its neighbours.
    place = 0.1 + 0.9 * (random.permutation(count) + random.random(count)) / count
    radius = np.exp(-1.5 * np.pi * place / max(count, 4))
    a1[is_band], a2[is_band] = -2 * radius * np.cos(np.pi * place**2), radius**2
    low, through = np.exp(-1 / (_SMOOTHING * delay)), (delay - 1) / (delay + 1)
    terms = (
        (ones, -ones * np.isin(reads, ["slope", "detail", "band"]), zeros, a1, a2),
        (1 - low, zeros, -low),
        (-through, ones, -through),
    )
    for section, own in zip(model.bank.sections, terms, strict=True):
        rounded = torch.from_numpy(np.stack(own, axis=1)).float()  # the kernels compute in it
        section.b.copy_(rounded[:, : section.order + 1])
        section.a.copy_(rounded[:, section.order + 1 :])


def _sample(
    model: BankClassifier, sequences: Sequence[NDArray[Any]], random: np.random.Generator
) -> list[Tensor]:
    """What the bank reads of a few sequences, or of stretches of them, as (time, width)."""
    longest, sample, steps = 8 * _LONGEST_DELAY * model.frame, [], 0
    for row in random.permutation(len(sequences))[:_SEQUENCES]:
        start = random.integers(max(1, len(sequences[row]) - longest))
        x = torch.tensor(sequences[row][None, start : start + longest], dtype=torch.float64)
        sample.append(model.embed(model._steps(x, None)[0])[0])
        if (steps := steps + len(sample[-1])) > _STEPS:
            break
    return sample


def _points(sample: list[Tensor], random: np.random.Generator) -> Tensor:
    return torch.cat([x[random.integers(len(x), size=_POINTS // len(sample))] for x in sample])


def _quantiles(ordered: Tensor, shares: NDArray[Any]) -> Tensor:
    """Each channel of sorted values (points, width), at its own share."""
    return ordered[(shares * (len(ordered) - 1)).astype(np.int64), np.arange(len(shares))]


def _nonzero(size: Tensor) -> Tensor:
    """A channel that never moved in training keeps the scale of its input."""
    return size.where(size > 1e-12, 1.0)


def _draw_ramps(y: Tensor, random: np.random.Generator) -> Tensor:
    """The slope and offset (2, width) of a soft threshold on responses (points, width)."""
    ordered, place = torch.from_numpy(np.sort(y.numpy(), axis=0)), random.uniform(-1, 1, y.shape[1])
    low, high = (
        _quantiles(ordered, expit(_TAILS * place + side * _SOFTNESS)) + side * 1e-3
        for side in (-1, 1)
    )
    return torch.stack([torch.ones_like(low), -low]) / (high - low)
