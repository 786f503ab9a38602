"""How measurements and tokens enter a model."""

import torch
from torch import Tensor, nn

from spirula.errors import SpirulaError
from spirula.layers.fixed import Wide


class Scaling(Wide):
    """Between the data's units and zero mean, unit spread."""

    mean: Tensor
    spread: Tensor

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.in_channels = channels
        # In float64, a small signal survives on a large offset.
        self.register_buffer("mean", torch.zeros(channels, dtype=torch.float64))
        self.register_buffer("spread", torch.ones(channels, dtype=torch.float64))

    def fit(self, data: Tensor) -> None:
        """data is (time, channels). A constant channel keeps its scale."""
        self.mean.copy_(data.mean(0))
        self.spread.copy_(torch.where(data.amax(0) > data.amin(0), data.std(0), 1.0))

    def forward(self, x: Tensor) -> Tensor:
        return (x - self.mean) / self.spread

    def undo(self, x: Tensor) -> Tensor:
        return x * self.spread + self.mean


class Tokens(nn.Embedding):
    """An embedding that takes ids of any whole type, and says what is wrong with others."""

    def forward(self, input: Tensor) -> Tensor:
        if input.is_floating_point() or input.is_complex():
            raise SpirulaError(f"This model reads whole token ids, not {input.dtype}.")
        try:
            return super().forward(input.long())
        except IndexError:
            raise SpirulaError(f"Token ids must be from 0 to {self.num_embeddings - 1}.") from None
