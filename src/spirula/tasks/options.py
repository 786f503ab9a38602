"""Each job's settings, which are also its flags. This file does not import torch."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal, Self, get_args

from tyro.conf import Positional

from spirula.errors import check_between, check_choice, check_count, check_number
from spirula.training.options import Precision, Training


@dataclass
class FitSignal(Training):
    """Learn a system's outputs from its inputs."""

    data: Positional[Path]
    """A CSV, TSV, .mat or .npz file, or the input's WAV or FLAC file."""
    input: tuple[str, ...] = ()
    """The input's columns or arrays. Leave out for audio."""
    target: tuple[str, ...] = ()
    """The target's columns or arrays, or its audio file."""
    rows: str = ":"
    """Use only rows A:B, counted from 0 below the header, without B."""
    validation: float = 0.1
    """The share of those rows, at their end, that picks the best weights."""
    width: int = 16
    """Channels in each block."""
    blocks: int = 6
    """Residual blocks."""
    state_size: int | None = None
    """The order of each filter. By default 16, or less for a record under 6,400 rows."""
    members: int | None = None
    """Networks to train in turn and average. By default up to 8, as the budget allows."""
    window: int = 512
    """Rows in a training example. Its first 3/8 must outlast the system's memory."""
    batch_size: int = 8
    """Windows in a step."""
    learning_rate: float = 0.015
    """The highest rate, reached after the warm-up."""
    ceiling: float = 6.0
    """How sharp a resonance may become, up to 12."""

    def check(self) -> None:
        super().check()
        order = 16 if self.state_size is None else check_count("state_size", self.state_size)
        check_count("window", self.window, 2 * order)
        check_between("batch_size", check_count("batch_size", self.batch_size), 1, 65536)
        check_count("members", 1 if self.members is None else self.members)
        check_number("learning_rate", self.learning_rate, 0)
        check_number("validation", self.validation, 0, 0.5)


PRESETS: dict[str, dict[str, Any]] = {
    "drawings": {"embedding": "conv", "image_size": 28, "turns": True},
    "mini-imagenet": {
        "embedding": "resnet",
        "image_size": 84,
        "turns": False,
        "stack": "paper",
    },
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
    """The embedding's."""
    snail_learning_rate: float = 0.0002
    """SNAIL's highest rate."""
    precision: Precision = "auto"
    """Of the embedding in training. auto is bfloat16 where the processor has it."""

    def with_preset(self) -> Self:
        check_choice("preset", self.preset, PRESETS)
        unset = {k: v for k, v in PRESETS[self.preset].items() if getattr(self, k) is None}
        return replace(self, **unset)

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
