"""Training an RTF embedding on classes of sounds or time series."""

import dataclasses
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from spirula.data.classes import Classes
from spirula.data.in_memory import Source, as_source
from spirula.data.sequences import Example, hold, read_examples
from spirula.layers.base import device_of
from spirula.models.sequence_embedding import SequenceEmbedding
from spirula.tasks.classify.use import axis_order
from spirula.tasks.few_shot.matcher import MatcherTask
from spirula.tasks.few_shot.options import FitFewShot
from spirula.tasks.few_shot.reading import group_sequences, split_classes

_MOST_STEPS, _SPECTRA_A_SECOND = 2048, 80
_BATCH, _FEWEST_UPDATES, _MOST_UPDATES = 128, 400, 4000
_WARP, _SLIP, _GAIN, _NOISE, _COLOUR = 0.25, 0.03, 0.1, 0.05, 0.3  # spreads, at a distortion of 1


class SequenceTask(MatcherTask):
    validations = 5

    def __init__(self, options: FitFewShot, embedding: SequenceEmbedding | None) -> None:
        axes = axis_order(options.channels_first, options.channels_last)
        examples = hold(read_examples(options.data, held=True, channels_first=axes))
        is_new, suited = embedding is None, embedding or _suited_to(examples)

        def read(path: Source, split: Path | None, _: Classes | None) -> Classes:
            is_data = path == as_source(options.data)
            found = examples if is_data else read_examples(path, held=True, channels_first=axes)
            return group_sequences(suited, path, found, split, options.shots + 1)

        training, held_out = split_classes(options, read)
        if is_new:
            suited.scaling.fit(torch.from_numpy(training.examples).flatten(0, 1).double())
        self.spread, self.is_sound = suited.scaling.spread.float(), bool(suited.sample_rate)
        self.centre = suited.scaling.mean.float()
        # The stack's kernels are faster in float32 than plain products are in bfloat16.
        exact = "float32" if options.precision == "auto" else options.precision
        super().__init__(dataclasses.replace(options, precision=exact), suited, training, held_out)
        self.batch = _BATCH
        self.default_steps = min(_MOST_UPDATES, _FEWEST_UPDATES + len(self.examples) // 3)

    def _draw(
        self, random: np.random.Generator, classes: int, size: int
    ) -> tuple[Tensor, tuple[int, ...]]:
        """Few classes teach little, so most are new: a piece of one, and then a piece of another.

        A sequence that is reversed, or a time series upside down, is of another class too.
        """
        counts, forms = self.training.counts, 2 if self.is_sound else 4
        sources = random.integers(len(counts), size=(classes, 2))
        lengths, poses = (
            random.uniform(0.4, 0.8, (classes, 2)),
            random.integers(forms, size=(classes, 2)),
        )
        whole = random.choice(len(counts) * forms, min(classes // 2, len(counts) * forms), False)
        poses[: len(whole), 0], sources[: len(whole), 0] = np.divmod(whole, len(counts))
        lengths[: len(whole)] = 1, 0
        starts = random.random((classes, 2)) * (1 - lengths)
        picks = random.integers(counts[sources, None], size=(classes, 2, size))
        picks = (
            (picks + (counts.cumsum() - counts)[sources, None]).transpose(0, 2, 1).reshape(-1, 2)
        )
        start, length, pose = (
            torch.from_numpy(x.repeat(size, 0)) for x in (starts, lengths, poses)
        )

        steps = self.examples.shape[1]
        along = self._warped_times(len(picks), steps) * length.sum(1, keepdim=True)
        piece = (along > length[:, :1]).long()
        time = start.gather(1, piece) + along - piece * length[:, :1]
        pose, rows = pose.gather(1, piece), torch.from_numpy(picks).gather(1, piece)
        place = torch.where(pose % 2 == 1, 1 - time, time).clamp(0, 1).float() * (steps - 1)
        before, after = (self.examples[rows, at.long()] for at in (place.floor(), place.ceil()))
        x = (before.lerp(after, place.frac()[..., None]) - self.centre) / self.spread
        x = self._roughen(x * (1 - pose // 2 * 2)[..., None]) * self.spread + self.centre
        return x.to(device_of(self.model)), (classes, size)

    def _warped_times(self, count: int, steps: int) -> Tensor:
        """(count, steps), each rising from about 0 to about 1 at a pace that wanders."""
        strength = self.options.distortion
        times = (_smooth_noise(count, 5, steps) * _WARP * strength).exp().cumsum(1)
        times = (times - times[:, :1]) / (times[:, -1:] - times[:, :1] + 1e-9)
        return (times + _smooth_noise(count, 2, steps) * _SLIP * strength).clamp(0, 1)

    def _roughen(self, x: Tensor) -> Tensor:
        strength, (count, steps, channels) = self.options.distortion, x.shape
        if self.is_sound:  # another voice and microphone: bands move, and change their levels
            bands = torch.arange(channels) + _smooth_noise(count, 2, channels) * 0.7 * strength
            distances = bands.clamp(0, channels - 1)[:, None] - torch.arange(channels)[:, None]
            x = x @ (1 - distances.abs()).clamp(min=0)
            x = x + _smooth_noise(count, 5, channels)[:, None] * _COLOUR * strength
        gain = (_smooth_noise(count, 4, steps) * _GAIN * strength).exp()
        return x * gain[..., None] + torch.randn_like(x) * _NOISE * strength


def _smooth_noise(count: int, knots: int, size: int) -> Tensor:
    return F.interpolate(torch.randn(1, count, knots), size, mode="linear", align_corners=True)[0]


def _suited_to(examples: list[Example]) -> SequenceEmbedding:
    rates = [example.sample_rate for example in examples if example.sample_rate]
    lengths = [len(example.parts[0]) / (example.sample_rate or 1) for example in examples]
    steps = np.median(lengths)
    steps = np.clip(steps * _SPECTRA_A_SECOND, 32, 256) if rates else np.clip(steps, 8, _MOST_STEPS)
    return SequenceEmbedding(examples[0].parts[0].shape[1], int(steps), min(rates, default=None))
