"""The options of `fit classify`, which are also its flags."""

from dataclasses import dataclass, fields
from pathlib import Path
from typing import Literal, Self, get_args

from tyro.conf import Positional

from spirula.errors import (
    check_between,
    check_choice,
    check_count,
    check_number,
    check_probability,
)
from spirula.training.options import Data, Settings, StackTraining

Method = Literal["auto", "bank", "stack"]
Benchmark = Literal[
    "listops", "text", "retrieval", "image", "pathfinder", "path-x", "speech-commands"
]

# The RTF paper's settings for each benchmark.
_PAPER = {
    **{"blocks": 6, "frame": 1, "norm": "batch", "init": "zeros", "crop": 0.0, "gain": 0.0},
    **{"optimizer": "adamw", "warmup": 0.1, "smoothing": 0.0},
}
_COLUMNS = (
    *("width", "state_size", "num_a", "prenorm", "dropout", "batch_size", "epochs"),
    *("learning_rate", "weight_decay", "filter_learning_rate", "filter_weight_decay"),
)
_ROWS = {
    "listops": (256, 4, 1, False, 0.0, 32, 40, 0.002, 0.07, 0.002, 0.07),
    "text": (256, 4, 1, True, 0.1, 16, 32, 0.005, 0.05, 0.001, 0.0),
    "retrieval": (256, 4, 1, True, 0.0, 64, 20, 0.002, 0.0, 1e-5, 0.0),
    "image": (512, 64, 1, False, 0.1, 50, 200, 0.006, 0.05, 0.005, 0.05),
    "pathfinder": (256, 64, None, True, 0.1, 64, 200, 0.002, 0.05, 0.002, 0.05),
    "path-x": (256, 2048, None, True, 0.1, 16, 50, 0.001, 0.025, 0.001, 0.0),
    "speech-commands": (128, 64, 2, True, 0.0, 16, 40, 0.01, 0.05, 0.001, 0.0),
}
PRESETS: dict[str | None, Settings] = {
    name: {**_PAPER, **dict(zip(_COLUMNS, row, strict=True))} for name, row in _ROWS.items()
}
PRESETS["speech-commands"]["warmup"] = 0.005  # 1,000 steps of the 40 epochs
PRESETS[None] = {  # the rest depends on the data
    **{"blocks": 4, "norm": "batch", "prenorm": True, "dropout": 0.0, "smoothing": 0.1},
    **{"optimizer": "soap", "learning_rate": 0.01, "warmup": 0.05},
    **{"weight_decay": 0.05, "filter_weight_decay": 0.05},
}


_FOR_BOTH_METHODS = {
    *("data", "method", "causal", "validation", "frame", "channels_first", "channels_last"),
    *("out", "seed", "device", "resume", "track", "quiet"),
}


@dataclass
class FitClassify(StackTraining):
    """Learn to label whole sequences or recordings."""

    everyday = "causal", "method", "validation"

    data: Positional[Data]
    """The labelled sequences: a table, a .ts or .npz file, or a folder or zip of audio with a
    sub-folder for each class."""
    causal: bool = False
    """Read only the past, so that the model can give a running answer on a stream."""
    validation: float | Path | None = None
    """Validate on this share of the examples, or on this other data. By default, a stack holds out
    5% of 1,000 or more examples to pick its best weights, and a bank holds out none."""
    preset: Benchmark | None = None
    """Use the RTF paper's settings for this benchmark. The data is then the benchmark's folder."""
    frame: int | None = None
    """The number of samples that the model reads as one step. By default it is 1 for a causal
    model, and otherwise it follows from the length and kind of the sequences."""
    num_a: int | None = None
    """The number of distinct denominators in a layer. By default each channel has its own."""
    norm: Literal["batch", "layer"] | None = None
    """The kind of normalisation in each block."""
    prenorm: bool | None = None
    """Whether each block normalises before its filters. Otherwise it normalises its sum."""
    init: Literal["zeros", "xavier", "montel", "long"] | None = None
    """How the filters are initialised. With long, they start as zeros, except that a quarter of
    them get a long memory."""
    crop: float | None = None
    """Cut up to this share off the ends of each training sequence, at random."""
    gain: float | None = None
    """Make each training sequence up to this many decibels louder or softer, at random. The
    default is 12 for audio, and otherwise 0."""
    smoothing: float | None = None
    """The label smoothing, which is the share of each label that is spread over all classes."""
    warmup: float | None = None
    """The share of the training in which the learning rate rises."""
    filter_learning_rate: float | None = None
    """A separate learning rate for the filters."""
    filter_weight_decay: float | None = None
    """A separate weight decay for the filters."""
    channels_first: bool = False
    """Read a 3-D array as (examples, channels, time), as in aeon and sktime."""
    channels_last: bool = False
    """Read a 3-D array as (examples, time, channels), even with more channels than steps."""
    method: Method = "auto"
    """A bank is many fixed filters under a ridge classifier, and fits in seconds. A stack is RTF
    blocks that are trained by gradient descent. With auto, a stack is taken from 3,000 sequences
    or 400 audio recordings, and if you set an option of its training or size, such as steps."""

    def stack_options(self) -> list[str]:
        """Return the names of the options that are set, and that only a stack can follow."""
        return [
            field.name
            for field in fields(self)
            if field.name not in _FOR_BOTH_METHODS
            and getattr(self, field.name) != field.default
            and (field.name, self.method) != ("width", "bank")
        ]

    def with_preset(self) -> Self:
        return self.filled_from(PRESETS, self.preset)

    def check(self) -> None:
        super().check()
        check_choice("method", self.method, get_args(Method))
        for name in ("crop", "smoothing", "warmup"):
            check_probability(name, getattr(self, name) or 0)
        if isinstance(self.validation, int | float):
            check_between("validation", self.validation, 0, 0.5)
        check_count("frame", 1 if self.frame is None else self.frame)
        check_between("gain", self.gain or 0, 0, 60)
        check_between("filter_weight_decay", self.filter_weight_decay, 0, 9)
        if self.filter_learning_rate is not None:
            check_number("filter_learning_rate", self.filter_learning_rate, 0)
