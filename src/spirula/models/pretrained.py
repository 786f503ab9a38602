"""An image backbone from Hugging Face, as a fixed embedding."""

import re
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from spirula.errors import SpirulaError, require


class Backbone(NamedTuple):
    network: Any
    revision: str | None
    size: int  # of the square images that it was trained on
    mean: Tensor  # this and the next are (3, 1, 1)
    spread: Tensor


class PretrainedEmbedding(nn.Module):
    """The pooled features of images (batch, 3, size, size), whose values are from 0 to 1.

    It holds no weights, so a saved model has only their name. They are fetched on first use.

    Args:
        name: on Hugging Face, such as "facebook/dinov2-small", or a folder with such a model.
        revision: its commit, so that a later upload cannot change the features.
    """

    def __init__(self, name: str, revision: str | None = None) -> None:
        super().__init__()
        self.name, self.revision = name, revision

    @torch.no_grad()
    def forward(self, images: Tensor) -> Tensor:
        backbone = open_backbone(self.name, self.revision)
        pixels = (images.float() - backbone.mean.to(images.device)) / backbone.spread.to(
            images.device
        )
        try:
            outputs = backbone.network.to(images.device)(pixel_values=pixels)
        except (ValueError, RuntimeError) as error:
            raise SpirulaError(f"{self.name} cannot embed these images: {error}") from error
        features: Tensor = outputs.get("pooler_output")
        if features is None:  # a vision Transformer's class token, or the mean of a feature map
            last = outputs.last_hidden_state
            features = last[:, 0] if last.dim() == 3 else last.mean((2, 3))
        return features.flatten(1).to(images.dtype)


def is_backbone(name: str) -> bool:
    """Whether this is a name such as Hugging Face's have, or a folder with one of its models."""
    if Path(name).exists():
        return any(Path(name).glob("model.safetensors*"))
    return re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name) is not None


@lru_cache(2)
def open_backbone(name: str, revision: str | None) -> Backbone:
    """Only safetensors are read, and none of the repository's code is run."""
    transformers = require("transformers", "pretrained")
    given = {"revision": revision, "trust_remote_code": False}
    try:
        config = transformers.utils.cached_file(name, "config.json", revision=revision)
        # By default, Transformers needs another package, with which it downloads and runs kernels.
        safely = {"use_safetensors": True, "use_kernels": False}
        network, loading = transformers.AutoModel.from_pretrained(
            name, **given, **safely, dtype=torch.float32, output_loading_info=True
        )
        if not (images := getattr(network.config, "pretrained_cfg", None)):
            images = transformers.ImageProcessingMixin.get_image_processor_dict(name, **given)[0]
    except (OSError, ValueError, ImportError) as error:
        raise SpirulaError(
            f"{name} is no folder of a few-shot model, and cannot be opened as an image model from "
            f"Hugging Face: {' '.join(str(error).split())}"
        ) from error
    # The weights of a classifier may have no pooler, which would then be left random.
    if any(key.startswith("pooler") for key in loading["missing_keys"]):
        network.pooler = None
    size = images.get("input_size") or images.get("crop_size") or images.get("size") or 224
    if not isinstance(size, int):
        size = next(iter(size.values())) if isinstance(size, dict) else size[-1]
    mean, spread = (
        torch.tensor(images.get(key) or images.get(f"image_{key}") or default).view(-1, 1, 1)
        for key, default in (("mean", 0.0), ("std", 1.0))
    )
    # The hub's cache keeps a file in a folder named after its commit.
    found = None if Path(name).exists() else Path(config).parent.name
    return Backbone(getattr(network, "vision_model", network).eval(), found, size, mean, spread)
