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
from spirula.training.options import Data, Precision, Settings, Training

BUILT_IN = "conv", "resnet", "rtf"
PRESETS: dict[str, Settings] = {
    "drawings": {"embedding": "conv", "image_size": 28, "turns": True},
    "mini-imagenet": {"embedding": "resnet", "image_size": 84, "turns": False, "stack": "paper"},
}


@dataclass
class FitFewShot(Training):
    """Learn to adapt to a new task, or to tell new classes apart, from a few examples."""

    data: Positional[Data]
    """A table of tasks; a folder or zip with a sub-folder of images or sounds for each class; time
    series; or an .npz of vectors. In Python, also a function that draws a task."""
    ways: int = 5
    """The most classes that the model will tell apart."""
    shots: int = 5
    """The examples that it trains with: rows of a task, or examples of each class."""
    split: Path | None = None
    """A list of the classes to train on, one a line."""
    validation: Path | None = None
    """A .txt list or other data: what picks the best weights. By default, an eighth is held out."""
    preset: Literal["drawings", "mini-imagenet"] = "drawings"
    """Fills in the next four."""
    embedding: str | None = None
    """conv or resnet for images, or a pretrained model's name on Hugging Face; rtf for sequences;
    or the folder of a few-shot model whose embedding to start from."""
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
    """How much training images and sequences are warped at random."""
    learning_rate: float = 0.008
    """The highest rate: of the embedding where one is trained, and otherwise of SNAIL."""
    weight_decay: float = 0.05
    """Weight decay, for the same part."""
    snail_learning_rate: float = 0.0002
    """SNAIL's highest rate where it starts as a matcher."""
    precision: Precision = "auto"
    """The embedding's type in training. auto is bfloat16 where that is native."""
    task: str | None = None
    """A table's column that names each row's task, such as its sensor, patient or day."""
    input: tuple[str, ...] = ()
    """A table's input columns. By default, all its other columns of numbers."""
    target: tuple[str, ...] = ()
    """A table's columns of numbers to predict, or its one column of labels."""
    target_kind: Literal["numbers", "labels"] | None = None
    """By default, text and at most 10 different whole numbers are labels."""
    missing: float | None = None
    """A number that marks a gap in the table, such as -200."""
    channels_first: bool = False
    """An .npz file's x is (examples, channels, time), as in aeon and sktime."""
    channels_last: bool = False
    """It is (examples, time, channels), even with more channels than steps."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.input, self.target = (
            (names,) if isinstance(names, str) else tuple(names)
            for names in (self.input, self.target)
        )

    def with_preset(self) -> Self:
        return self.filled_from(PRESETS, self.preset)

    def check(self) -> None:
        super().check()
        check_count("ways", self.ways, 2)
        check_count("shots", self.shots)
        if self.image_size is not None:
            check_count("image_size", self.image_size, 4)
        check_choice("precision", self.precision, get_args(Precision))
        check_choice("target_kind", self.target_kind or "numbers", ("numbers", "labels"))
        for name in ("learning_rate", "snail_learning_rate"):
            check_number(name, getattr(self, name), 0)
        for name, most in (
            ("embedding_share", 1),
            ("distortion", 3),
            ("weight_decay", 9),
        ):
            check_between(name, getattr(self, name), 0, most)
