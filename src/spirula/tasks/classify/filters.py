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

    reads: Literal["shape", "level", "slope", "detail"]  # detail is what a smoother would remove
    linear: float = 1.0
    rectified: float = 0.0
    compression: float = 0.0  # in units of the mean magnitude


VIEWS = (
    View("shape"),
    View("slope"),
    View("level", compression=10),
    View("slope", compression=10),
    View("slope", 0, 1, compression=10),
    View("detail", 0, 1, compression=10),
    View("detail", 1, 1),
    View("level", compression=100),
)
BANDS = 8  # of scales
_LONGEST_DELAY = 1024  # steps between taps, beyond which float32 cannot hold a pole
_SMOOTHING = 0.4  # the low-pass filter's time constant, in delays
_TAILS, _SOFTNESS = 2.5, 0.6  # of a threshold's place and half its span, as logits of quantiles
_SEQUENCES, _STEPS, _POINTS = 48, 1 << 16, 2048  # that the thresholds are read from
_MOST_MIXED = 8  # inputs of one channel


class Kinds(NamedTuple):
    """Each channel's kind, by which the head groups its features."""

    view: NDArray[np.int64]
    band: NDArray[np.int64]
    source: NDArray[np.int64]  # the input that it mainly reads


@torch.no_grad()
def draw_filters(
    model: BankClassifier, sequences: Sequence[NDArray[Any]], random: np.random.Generator
) -> Kinds:
    """Fill in all of a model but its scaling and its head."""
    width, layer = model.width, model.bank
    length = np.median([len(x) for x in sequences]) / model.frame
    # Each view gets every scale, and neighbouring scales take opposite directions.
    place = np.arange(width).reshape(-1, 2, len(VIEWS)).swapaxes(0, 1).ravel()
    view, rank = place % len(VIEWS), place // len(VIEWS)
    scale = (rank + random.random(width)) / (width // len(VIEWS))
    delay = np.clip(length / TAPS, 1, _LONGEST_DELAY) ** scale
    reads, linear, rectified, compression = (np.array(x)[view] for x in zip(*VIEWS, strict=True))
    source = _draw_inputs(model, random)
    _set_sections(model, reads, delay, random)

    sample = _sample(model, sequences, random)
    is_level = torch.from_numpy(reads == "level")
    centres = _quantiles(_points(sample, random).sort(0).values, random.uniform(0.1, 0.9, width))
    model.embed.bias -= centres * is_level
    sample = [x - centres * is_level for x in sample]
    unbent = [layer.high_pass(x[None] - x[0])[0] + x[0] * is_level for x in sample]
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
    kernels -= kernels.mean(1, keepdim=True)  # so that a slow drift does not count
    kernels /= kernels.norm(dim=1, keepdim=True)
    responses = torch.stack(bank.responses(line, kernels))
    size = _nonzero(responses.square().mean((0, 1)).sqrt())
    layer.kernels.copy_(kernels / size)
    for ramps, y in zip(layer.ramps, responses / size, strict=True):
        ramps.copy_(_draw_ramps(y, random))
    return Kinds(view, (scale * BANDS).astype(np.int64), source)


def _draw_inputs(model: BankClassifier, random: np.random.Generator) -> NDArray[np.int64]:
    """Each channel reads one input, and some add a few others. Returns that one."""
    width, inputs = model.embed.weight.shape
    source = random.permutation(np.resize(random.permutation(inputs), width))
    weight = np.zeros((width, inputs))
    for row, first in zip(weight, source, strict=True):
        others = int(min(inputs, _MOST_MIXED) ** random.random() + 0.5) - 1
        row[random.choice(inputs, others, replace=False)] = random.normal(size=others)
        row[first] = 1
    model.embed.weight.copy_(torch.from_numpy(weight))
    model.embed.bias.zero_()
    return source


def _set_sections(
    model: BankClassifier, reads: NDArray[Any], delay: NDArray[Any], random: np.random.Generator
) -> None:
    span = delay * random.uniform(0.5, 4, len(delay))
    high = np.where(reads == "detail", np.exp(-1 / span), 0)
    low, through = np.exp(-1 / (_SMOOTHING * delay)), (delay - 1) / (delay + 1)
    ones, is_differenced = np.ones_like(delay), np.isin(reads, ["slope", "detail"])
    terms = (
        (ones, -ones * is_differenced, -high),
        (1 - low, 0 * ones, -low),
        (-through, ones, -through),
    )
    for section, own in zip(model.bank.sections, terms, strict=True):
        rounded = torch.from_numpy(np.stack(own, axis=1)).float()  # the kernels compute in it
        section.b.copy_(rounded[:, :2])
        section.a.copy_(rounded[:, 2:])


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
