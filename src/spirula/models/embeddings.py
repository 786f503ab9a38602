"""The SNAIL paper's two image embeddings. Each takes (batch, channels, size, size) in 0 to 1."""

import itertools

import torch
from torch import Tensor, nn

from spirula import ops
from spirula.errors import check_count


class ConvEmbedding(nn.Module):
    """An embedding for small images: four times a 3 x 3 convolution, max-pool, batch norm and ReLU.

    Args:
        channels: The number of colour channels.
        size: The side of the square images, in pixels.
        features: The size of the output.
        width: The number of channels in each convolution.
    """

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
        """Embed a batch of images.

        Args:
            images: Values from 0 to 1, of shape (batch, channels, rows, columns).

        Returns:
            Vectors of shape (batch, features).
        """
        vectors: Tensor = self.layers(ops.pooled_convolution(_centred(images), self.first))
        return vectors


class ResNetEmbedding(nn.Module):
    """An embedding for 84 x 84 photos: residual blocks of 64, 96, 128 and 256 channels.

    Args:
        channels: The number of colour channels.
        features: The size of the output, which is a projection of 2,048 pooled channels.
        dropout: The probability that training drops a value after each block.
    """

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
        """Embed a batch of images.

        Args:
            images: Values from 0 to 1, of shape (batch, channels, rows, columns).

        Returns:
            Vectors of shape (batch, features).
        """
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
    """An embedding for an agent's images: two strided convolutions and a linear layer.

    It has no batch norm, so it acts in training as it does in a rollout.

    Args:
        channels: The number of colour channels, or of stacked frames.
        rows: The height of the images, in pixels.
        columns: The width of the images, in pixels.
        features: The size of the output.
    """

    def __init__(self, channels: int, rows: int, columns: int, features: int = 64) -> None:
        super().__init__()
        self.channels, self.rows, self.columns, self.features = channels, rows, columns, features
        self.network = nn.Sequential(
            *(nn.Conv2d(channels, 16, 5, stride=2, padding=2), nn.ReLU()),
            *(nn.Conv2d(16, 16, 5, stride=2, padding=2), nn.ReLU(), nn.Flatten()),
            *(nn.Linear(16 * -(-rows // 4) * -(-columns // 4), features), nn.ReLU()),
        )

    def forward(self, images: Tensor) -> Tensor:
        """Embed a batch of images.

        Args:
            images: Values from 0 to 1, of shape (batch, channels, rows, columns).

        Returns:
            Vectors of shape (batch, features).
        """
        vectors: Tensor = self.network(images)
        return vectors
