"""Many new classes of sounds or time series, made from the few that a user has."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from spirula.data.classes import Classes
from spirula.models.sequence_embedding import SequenceEmbedding
from spirula.tasks.few_shot.episodes import pick_examples

# The spreads of each kind of change, at a distortion of 1.
_WARP, _SLIP, _GAIN, _NOISE, _COLOUR, _BAND_SHIFT = 0.16, 0.02, 0.06, 0.03, 0.2, 0.45
_PATTERN_KNOTS = 8


class SyntheticClasses:
    """Few classes teach an embedding little, and it forgets whatever does not tell them apart.

    So a class is one of the user's, or a piece of one and then a piece of another. Each piece may
    be reversed, and a time series' may be upside down. In training, a class also has a smooth
    random pattern added to all its examples.
    """

    def __init__(self, classes: Classes, embedding: SequenceEmbedding) -> None:
        self.examples, self.counts = torch.from_numpy(classes.examples), classes.counts
        self.centre, self.spread = embedding.scaling.mean.float(), embedding.scaling.spread.float()
        self.is_sound = bool(embedding.sample_rate)

    def draw(
        self, random: np.random.Generator, classes: int, size: int, distortion: float
    ) -> Tensor:
        """(classes, size, steps, channels), in the units of the examples."""
        counts, forms = self.counts, 2 if self.is_sound else 4
        sources = random.integers(len(counts), size=(classes, 2))
        lengths = random.uniform(0.4, 0.8, (classes, 2))
        poses = random.integers(forms, size=(classes, 2))
        whole = random.choice(len(counts) * forms, min(classes // 2, len(counts) * forms), False)
        poses[: len(whole), 0], sources[: len(whole), 0] = np.divmod(whole, len(counts))
        lengths[: len(whole)] = 1, 0
        starts = random.random((classes, 2)) * (1 - lengths)
        picks = pick_examples(random, counts, sources, size).transpose(0, 2, 1).reshape(-1, 2)
        start, length, pose = (
            torch.from_numpy(x.repeat(size, 0)) for x in (starts, lengths, poses)
        )

        steps = self.examples.shape[1]
        along = _warped_times(len(picks), steps, distortion) * length.sum(1, keepdim=True)
        piece = (along > length[:, :1]).long()
        time = start.gather(1, piece) + along - piece * length[:, :1]
        pose, rows = pose.gather(1, piece), torch.from_numpy(picks).gather(1, piece)
        place = torch.where(pose % 2 == 1, 1 - time, time).clamp(0, 1).float() * (steps - 1)
        before, after = (self.examples[rows, at.long()] for at in (place.floor(), place.ceil()))
        x = (before.lerp(after, place.frac()[..., None]) - self.centre) / self.spread
        x = x * (1 - pose // 2 * 2)[..., None]
        if distortion:
            x = self._roughen(x + self._patterns(classes).repeat_interleave(size, 0), distortion)
        return torch.unflatten(x * self.spread + self.centre, 0, (classes, size))

    def _patterns(self, count: int) -> Tensor:
        """(count, steps, channels), smooth in time and, for a sound, across its bands."""
        shape = self.examples.shape[1:]
        knots = torch.randn(count, 1, _PATTERN_KNOTS, _PATTERN_KNOTS if self.is_sound else shape[1])
        knots *= torch.rand(count, 1, 1, 1)
        return F.interpolate(knots, shape, mode="bilinear", align_corners=True)[:, 0]

    def _roughen(self, x: Tensor, strength: float) -> Tensor:
        count, steps, channels = x.shape
        if self.is_sound:  # another voice and microphone: bands move, and change their levels
            shifts = _smooth_noise(count, 2, channels) * _BAND_SHIFT * strength
            bands = (torch.arange(channels) + shifts).clamp(0, channels - 1)
            x = x @ (1 - (bands[:, None] - torch.arange(channels)[:, None]).abs()).clamp(min=0)
            x = x + _smooth_noise(count, 5, channels)[:, None] * _COLOUR * strength
        gain = (_smooth_noise(count, 4, steps) * _GAIN * strength).exp()
        return x * gain[..., None] + torch.randn_like(x) * _NOISE * strength


def _warped_times(count: int, steps: int, strength: float) -> Tensor:
    """(count, steps), each rising from about 0 to about 1 at a pace that wanders."""
    times = (_smooth_noise(count, 5, steps) * _WARP * strength).exp().cumsum(1)
    times = (times - times[:, :1]) / (times[:, -1:] - times[:, :1] + 1e-9)
    return (times + _smooth_noise(count, 2, steps) * _SLIP * strength).clamp(0, 1)


def _smooth_noise(count: int, knots: int, size: int) -> Tensor:
    return F.interpolate(torch.randn(1, count, knots), size, mode="linear", align_corners=True)[0]
