"""An RTF stack that turns a sound or a time series into one vector."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from spirula.errors import SpirulaError, check_count
from spirula.layers import RTF
from spirula.models.block import MOST_BLOCKS, Block
from spirula.models.inputs import Scaling

_MOST_FRAMES, _SEGMENTS = 64, 8
_BANDS, _HIGHEST_HERTZ, _WINDOW_SECONDS, _HOP_SECONDS = 32, 8000, 0.025, 0.01
_SILENCE, _FLOOR = 10**-3.5, 1e-6  # as shares of a sound's highest power


class SequenceEmbedding(nn.Module):
    """An RTF stack that turns each sound or time series into one vector.

    Its input is what `prepare` makes of sequences, (batch, *shape), and its output has the shape
    (batch, 8 * width): the stack's outputs, averaged over eight overlapping parts of the time.

    Args:
        channels: The number of channels of a time series. A sound's are mixed into one.
        steps: Every example is stretched or squeezed to this length.
        sample_rate: For sounds, their rate in hertz. Their steps are log-mel spectra.
        width: The number of channels in each block.
        blocks: The number of residual blocks.
    """

    def __init__(
        self, channels: int, steps: int, sample_rate: int | None = None, *, width: int = 48,
        blocks: int = 3,
    ) -> None:  # fmt: skip
        super().__init__()
        self.channels, self.steps = check_count("channels", channels), check_count("steps", steps)
        self.sample_rate, self.width, self.features = sample_rate, width, _SEGMENTS * width
        self.blocks = check_count("blocks", blocks, most=MOST_BLOCKS)
        self.frame = -(-steps // _MOST_FRAMES)  # neighbouring steps that enter side by side
        frames, inputs = -(-steps // self.frame), _BANDS if sample_rate else channels
        self.shape, self.scaling = (frames * self.frame, inputs), Scaling(inputs)
        filters = (RTF(width, 4, max(16, frames), bidirectional=True) for _ in range(blocks))
        self.stack = nn.Sequential(
            nn.Linear(self.frame * inputs, width, bias=False),
            *(Block(rtf, norm="batch") for rtf in filters),
        )

    def forward(self, examples: Tensor) -> Tensor:
        x = self.scaling(examples).to(next(self.stack.parameters()).dtype)
        x = x.reshape(len(x), -1, self.frame * self.shape[1])
        y = Block.run_fused(list(self.stack), x, None)
        y = self.stack(x) if y is None else y
        # Overlapping triangles keep the order of events, and forgive their exact times.
        places = torch.linspace(0, _SEGMENTS - 1, y.shape[1]) - torch.arange(_SEGMENTS)[:, None]
        weights = F.normalize((1.5 - places.abs()).clamp(min=0), p=1, dim=1).to(y)
        return (weights @ y).flatten(1)

    def prepare(self, values: Tensor, where: str, sample_rate: int | None = None) -> Tensor:
        """One sequence (time, channels) in the model's `shape`. `where` names it in an error.

        A sound without a `sample_rate` is taken to have the model's.
        """
        if self.sample_rate:
            rate, top = sample_rate or self.sample_rate, min(self.sample_rate / 2, _HIGHEST_HERTZ)
            if rate < 2 * top:
                raise SpirulaError(
                    f"{where} is at {rate} Hz, and this model needs at least {2 * top:g} Hz."
                )
            values = _log_mel(values.float().mean(1), rate, top)
        elif sample_rate:
            raise SpirulaError(f"{where} is a sound, and this model takes time series.")
        elif values.shape[1] != self.channels:
            raise SpirulaError(
                f"{where} has {values.shape[1]} channels, and this model takes {self.channels}."
            )
        image, size = values.double().T[None, :, None], (1, self.shape[0])
        return F.interpolate(image, size, mode="bilinear", antialias=True)[0, :, 0].T.float()


def _log_mel(sound: Tensor, rate: int, top: float) -> Tensor:
    """(frames, bands), at one loudness and without the silence at either end."""
    size, hop = (max(2, round(rate * seconds)) for seconds in (_WINDOW_SECONDS, _HOP_SECONDS))
    frames = F.pad(sound - sound.mean(), (size // 2, size)).unfold(0, size, hop)
    power = torch.fft.rfft(frames * torch.hann_window(size), 2 * size).abs().square()
    mels = torch.log1p(torch.fft.rfftfreq(2 * size, 1 / rate) / 700)
    places = mels / torch.tensor(top / 700).log1p() * (_BANDS + 1)
    bands = power @ (1 - (places[:, None] - torch.arange(1, _BANDS + 1)).abs()).clamp(min=0)
    level = bands.sum(1)
    loud = torch.nonzero(level >= level.max() * _SILENCE)[:, 0]
    spectra: Tensor = bands[loud[0] : loud[-1] + 1] / (level.max() + 1e-30)
    return (spectra + _FLOOR).log()
