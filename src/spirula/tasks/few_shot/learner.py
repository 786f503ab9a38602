"""A few-shot model that is taught new classes by example, without gradients."""

import os
from collections.abc import Hashable, Iterable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from spirula.errors import SpirulaError
from spirula.models import FewShotModel
from spirula.models.folder import Location, open_as


class Learner:
    """An example is an image's path, a Pillow image, or an array of the model's `example_shape`."""

    def __init__(self, model: nn.Module | Location) -> None:
        self.model = open_as(FewShotModel, model).eval()
        self.forget()

    def forget(self) -> None:
        """Drop every example and label."""
        self.labels: list[Hashable] = []
        self._state = self.model.snail.init_state(1)

    @torch.no_grad()
    def learn(self, example: Any, label: Hashable) -> None:
        labels = self.labels if label in self.labels else [*self.labels, label]
        if len(labels) > self.model.ways:
            raise SpirulaError(
                f"This model tells {self.model.ways} classes apart, and {label!r} would be one "
                "more. Fit one with more ways."
            )
        vectors = self._embed([example])
        index = torch.tensor([[labels.index(label)]], device=vectors.device)
        self._state, self.labels = self.model.remember(vectors, index, self._state), labels

    def predict(self, example: Any) -> dict[Hashable, float]:
        """The probability of each label. It changes nothing."""
        return dict(zip(self.labels, self.probabilities([example])[0].tolist(), strict=True))

    @torch.no_grad()
    def probabilities(self, examples: Iterable[Any]) -> Tensor:
        """(examples, labels), in the order of `labels`. No example affects another's answer."""
        if not self.labels:
            raise SpirulaError("The learner has seen no example yet. Call learn first.")
        logits = self.model.answer(self._embed(examples), self._state)
        return logits[0, :, : len(self.labels)].softmax(1).cpu()

    def _embed(self, examples: Iterable[Any]) -> Tensor:
        tensors = [self._as_tensor(example) for example in examples]
        if not tensors:
            raise SpirulaError("There is no example to classify.")
        return self.model.embed(torch.stack(tensors))[None]

    def _as_tensor(self, example: Any) -> Tensor:
        shape = self.model.example_shape
        if len(shape) == 3 and not isinstance(example, Tensor | np.ndarray | list):
            from spirula.data.images import prepare_image

            image = Path(example) if isinstance(example, str | os.PathLike) else example
            example = prepare_image(image, size=shape[1], channels=shape[0])
        elif isinstance(example, str | os.PathLike):
            raise SpirulaError(f"This model takes vectors of {shape[0]} numbers, not a file.")
        tensor = (
            example if isinstance(example, Tensor) else torch.tensor(np.ascontiguousarray(example))
        )
        if tensor.shape != shape or not tensor.isfinite().all():
            raise SpirulaError(
                f"An example must be finite and of shape {shape}, not {tuple(tensor.shape)}."
            )
        if len(shape) == 3 and not tensor.is_floating_point():
            return tensor / 255
        return tensor.float()
