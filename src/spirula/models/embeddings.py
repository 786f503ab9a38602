"""The SNAIL paper's two image embeddings. Each takes (batch, channels, size, size) in 0 to 1."""

import itertools

import torch
from torch import Tensor, nn

from spirula import ops
from spirula.errors import check_count


class ConvEmbedding(nn.Module):
    """For small images: four times a 3 x 3 convolution, max-pool, batch norm and ReLU."""

    def __init__(self, channels: int, size: int = 28, features: int = 64, width: int = 64) -> None:
        super().__init__()
        self.channels, self.size = check_count("channels", channels), check_count("size", size)
        self.features, self.width = check_count("features", features), check_count("width", width)
        self.first = nn.Conv2d(channels, width, 3, padding=1, bias=False).weight
        # Pooling first leaves the norm and the ReLU a quarter of the work.
        layers: list[nn.Module] = [nn.BatchNorm2d(width), nn.ReLU(inplace=True)]
        for _ in range(3):
            layers += [nn.Conv2d(width, width, 3, padding=1, bias=False)]
            layers += [
                nn.MaxPool2d(2, ceil_mode=True),
                nn.BatchNorm2d(width),
                nn.ReLU(inplace=True),
            ]
        side = -(-size // 16)
        self.layers = nn.Sequential(*layers, nn.Flatten(), nn.Linear(width * side**2, features))

    def forward(self, images: Tensor) -> Tensor:
        vectors: Tensor = self.layers(ops.pooled_convolution(_centred(images), self.first))
        return vectors


class ResNetEmbedding(nn.Module):
    """For 84 x 84 photos: residual blocks of 64, 96, 128 and 256, then 2,048 and 384 features."""

    def __init__(self, channels: int, features: int = 384, dropout: float = 0.1) -> None:
        super().__init__()
        self.channels, self.features = check_count("channels", channels), features
        self.dropout, widths = dropout, (channels, 64, 96, 128, 256)
        layers: list[nn.Module] = []
        for inputs, outputs in itertools.pairwise(widths):
            layers += [
                _Residual(inputs, outputs),
                nn.MaxPool2d(2, ceil_mode=True),
                nn.Dropout(dropout),
            ]
        self.layers = nn.Sequential(
            *layers,
            *(nn.Conv2d(256, 2048, 1), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.ReLU()),
            *(nn.Dropout(dropout), nn.Linear(2048, features)),
        )

    def forward(self, images: Tensor) -> Tensor:
        vectors: Tensor = self.layers(_centred(images))
        return vectors


class _Residual(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        layers: list[nn.Module] = []
        for width in (inputs, outputs, outputs):
            layers += [nn.Conv2d(width, outputs, 3, padding=1, bias=False), nn.BatchNorm2d(outputs)]
            layers += [nn.LeakyReLU(0.1)]
        self.layers, self.shortcut = nn.Sequential(*layers), nn.Conv2d(inputs, outputs, 1)

    def forward(self, x: Tensor) -> Tensor:
        return torch.add(self.layers(x), self.shortcut(x))


def _centred(images: Tensor) -> Tensor:
    """Zero padding should look like the image's background. Channels last is oneDNN's layout."""
    centred = images - images.mean((2, 3), keepdim=True)
    return torch.empty_like(centred, memory_format=torch.channels_last).copy_(centred)


class PixelEmbedding(nn.Module):
    """An agent's eyes: two strided convolutions and a linear layer, with no batch statistics."""

    def __init__(self, channels: int, rows: int, columns: int, features: int = 64) -> None:
        super().__init__()
        self.channels, self.rows, self.columns, self.features = channels, rows, columns, features
        self.network = nn.Sequential(
            *(nn.Conv2d(channels, 16, 5, stride=2, padding=2), nn.ReLU()),
            *(nn.Conv2d(16, 16, 5, stride=2, padding=2), nn.ReLU(), nn.Flatten()),
            *(nn.Linear(16 * -(-rows // 4) * -(-columns // 4), features), nn.ReLU()),
        )

    def forward(self, images: Tensor) -> Tensor:
        vectors: Tensor = self.network(images)
        return vectors
