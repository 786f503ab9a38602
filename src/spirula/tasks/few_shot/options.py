"""The options of `fit fewshot`, which are also its flags."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal, Self, get_args

from tyro.conf import Positional

from spirula.errors import (
    check_between,
    check_choice,
    check_count,
    check_number,
)
from spirula.training.options import Precision, Settings, Training

PRESETS: dict[str, Settings] = {
    "drawings": {"embedding": "conv", "image_size": 28, "turns": True},
    "mini-imagenet": {"embedding": "resnet", "image_size": 84, "turns": False, "stack": "paper"},
}


@dataclass
class FitFewShot(Training):
    """Learn to tell new classes apart from a few examples of each."""

    data: Positional[Path]
    """A folder or zip with a sub-folder of images for each class, or an .npz of vectors."""
    ways: int = 5
    """The most classes that the model will tell apart."""
    shots: int = 5
    """The most examples of a class that it trains with."""
    split: Path | None = None
    """A list of the classes to train on, one a line."""
    validation: Path | None = None
    """A .txt list or other data: the classes that pick the best weights. By default, an eighth."""
    preset: Literal["drawings", "mini-imagenet"] = "drawings"
    """Fills in the next four."""
    embedding: str | None = None
    """conv, resnet, or the folder of a few-shot model whose embedding to start from."""
    image_size: int | None = None
    """Images are resized to this square."""
    turns: bool | None = None
    """Train on turned and mirrored images, as classes of their own."""
    stack: str | None = None
    """SNAIL's blocks, such as "attention(64, 32) tc(128) attention(256, 128)", or "paper"."""
    temporal: Literal["tc", "rtf"] = "tc"
    """What the stack's tc() blocks are made of."""
    window: int | None = None
    """How many examples attention sees. Export needs a bound; by default there is none."""
    embedding_share: float = 0.9
    """The first part of the run trains the embedding, and the rest trains SNAIL."""
    distortion: float = 1.0
    """How much training images are warped at random."""
    learning_rate: float = 0.008
    """The embedding's highest rate."""
    weight_decay: float = 0.05
    """Weight decay for the embedding."""
    snail_learning_rate: float = 0.0002
    """SNAIL's highest rate."""
    precision: Precision = "auto"
    """The embedding's type in training. auto is bfloat16 where that is native."""

    def with_preset(self) -> Self:
        return self.filled_from(PRESETS, self.preset)

    def check(self) -> None:
        super().check()
        check_count("ways", self.ways, 2)
        check_count("shots", self.shots)
        check_count("image_size", self.image_size, 4)
        check_choice("precision", self.precision, get_args(Precision))
        for name in ("learning_rate", "snail_learning_rate"):
            check_number(name, getattr(self, name), 0)
        for name, most in (
            ("embedding_share", 1),
            ("distortion", 3),
            ("weight_decay", 9),
        ):
            check_between(name, getattr(self, name), 0, most)
