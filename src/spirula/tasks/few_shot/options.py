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
    """Learn from many tasks or classes how to adapt to a new one from a few examples."""

    everyday = ("task", "input", "target", "shots", "ways", "missing", "embedding", "validation")

    data: Positional[Data]
    """A table of tasks; a folder or zip with a sub-folder of images or sounds for each class; a
    file of labelled time series; or an .npz file of vectors."""
    ways: int = 5
    """The number of classes in a training episode. A model with a trained image embedding can tell
    no more than this many apart."""
    shots: int = 5
    """The number of examples to adapt from: rows of a task, or examples of each class."""
    split: Path | None = None
    """A file that lists the classes to train on, one on each line."""
    validation: Path | None = None
    """Other data, or a .txt list of classes, on which to choose the best weights. By default, an
    eighth of the tasks or classes is held out."""
    preset: Literal["drawings", "mini-imagenet"] = "drawings"
    """A set of defaults for the embedding, image size, turns and stack of an image model."""
    embedding: str | None = None
    """The network that turns an example into a vector: conv or resnet for images, or the name of a
    pretrained model on Hugging Face; rtf for sequences; or the folder of a few-shot model whose
    embedding to start from."""
    image_size: int | None = None
    """The side, in pixels, of the square that images are resized to."""
    turns: bool | None = None
    """Whether to train on rotated and mirrored images, as classes of their own."""
    stack: str | None = None
    """SNAIL's blocks, such as "attention(64, 32) tc(128) attention(256, 128)" or "paper" for
    images, and "mlp(32) ridge(16, 16) mlp(32)" for tables."""
    temporal: Literal["tc", "rtf"] = "tc"
    """Whether the stack's tc() blocks use temporal convolutions or RTF filters."""
    window: int | None = None
    """The number of recent examples that attention sees. A model exports only with such a limit."""
    embedding_share: float = 0.9
    """The fraction of the run that trains the embedding. The rest trains SNAIL."""
    distortion: float = 1.0
    """The strength of the random augmentation of images and sequences. 0 turns it off."""
    learning_rate: float = 0.008
    """The peak learning rate."""
    weight_decay: float = 0.05
    """The weight decay of the weight matrices."""
    snail_learning_rate: float = 0.0002
    """The peak learning rate of a causal SNAIL, which starts as a nearest-neighbour classifier."""
    precision: Precision = "auto"
    """The floating-point type for training an image embedding. auto is bfloat16 where the hardware
    has it."""
    task: str | None = None
    """The table's column that names each row's task, such as its sensor, patient or day."""
    input: tuple[str, ...] = ()
    """The table's input columns. By default, these are all its other columns of numbers or of at
    most 20 categories."""
    target: tuple[str, ...] = ()
    """The table's columns of numbers to predict, or its one column of labels."""
    target_kind: Literal["numbers", "labels"] | None = None
    """Whether the target holds numbers or labels. By default, text and at most 10 different whole
    numbers are labels."""
    missing: float | None = None
    """A number that marks a missing value in the table, such as -200."""
    channels_first: bool = False
    """Read an .npz file's sequences as (examples, channels, time), as in aeon and sktime."""
    channels_last: bool = False
    """Read an .npz file's sequences as (examples, time, channels), even if they have more channels
    than steps."""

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
