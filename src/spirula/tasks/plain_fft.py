"""The yardstick for speed: an unconstrained RTF layer as one would write it on `torch.fft`."""

import torch
import torch.nn.functional as F
from scipy.fft import next_fast_len
from torch import Tensor, nn
from torch.fft import irfft, rfft


class PlainFFT(nn.Module):
    """All in the input's precision, with time innermost and a transform size that FFTs like."""

    def __init__(self, channels: int, order: int, length: int, bidirectional: bool = False) -> None:
        super().__init__()
        filters = (1 + bidirectional) * channels
        self.a = nn.Parameter(torch.zeros(filters, order))
        self.b = nn.Parameter(torch.zeros(filters, order))
        self.h0 = nn.Parameter(torch.randn(filters))
        self.size = 2 * next_fast_len(length, real=True)
        self.period, self.bidirectional = length + length % 2, bidirectional

    def forward(self, x: Tensor) -> Tensor:
        _, time, channels = x.shape
        size = self.size
        a, b = F.pad(self.a, (1, 0), value=1.0), F.pad(self.b, (1, 0))
        taps = irfft(rfft(b, self.period) / rfft(a, self.period) + self.h0[:, None])[:, :time]
        if self.bidirectional:
            ahead = F.pad(taps[channels:].flip(1), (size - 2 * time, 0))
            taps = torch.cat([taps[:channels], ahead], dim=1)
        y: Tensor = irfft(rfft(x.mT, size) * rfft(taps, size), size)
        return y[..., :time].mT
