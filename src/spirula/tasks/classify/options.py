"""The options of `fit classify`, which are also its flags."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal, Self

from tyro.conf import Positional

from spirula.errors import (
    check_between,
    check_count,
    check_number,
    check_probability,
)
from spirula.training.options import Data, Settings, StackTraining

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


@dataclass
class FitClassify(StackTraining):
    """Learn to label whole sequences or recordings."""

    data: Positional[Data]
    """A table, a .ts or .npz file, or a folder or zip of audio with a sub-folder a class."""
    causal: bool = False
    """Read only the past, so that the model gives a running answer on a stream."""
    validation: float | Path | None = None
    """A share of the examples, or other data, that picks the best weights. By default 5%, or none
    of fewer than 1,000 examples; the last weights are then kept."""
    preset: Benchmark | None = None
    """One of the RTF paper's settings. The data is then that benchmark's folder."""
    frame: int | None = None
    """Samples that make one step. By default 1 if causal; otherwise 2 ms of audio, or the
    power of two that leaves 256 to 511 steps."""
    num_a: int | None = None
    """Distinct denominators in a layer. By default, one for each channel."""
    norm: Literal["batch", "layer"] | None = None
    """The blocks' norm."""
    prenorm: bool | None = None
    """Whether it comes before the filters, or after the sum."""
    init: Literal["zeros", "xavier", "montel", "long"] | None = None
    """How the filters start. long is zeros, with a quarter of them given a long memory."""
    crop: float | None = None
    """Up to this share of each training sequence is cut off its ends at random."""
    gain: float | None = None
    """Training sequences are made up to this many decibels louder or softer. By default 12 for
    audio, and otherwise 0."""
    smoothing: float | None = None
    """The share of each label that is spread over all classes."""
    warmup: float | None = None
    """The share of the run in which the rate rises."""
    filter_learning_rate: float | None = None
    """The filters' own rate."""
    filter_weight_decay: float | None = None
    """The filters' own decay."""
    channels_first: bool = False
    """An .npz file's x is (examples, channels, time), as in aeon and sktime."""
    channels_last: bool = False
    """It is (examples, time, channels), even with more channels than steps."""

    def with_preset(self) -> Self:
        return self.filled_from(PRESETS, self.preset)

    def check(self) -> None:
        super().check()
        for name in ("crop", "smoothing", "warmup"):
            check_probability(name, getattr(self, name) or 0)
        if isinstance(self.validation, int | float):
            check_between("validation", self.validation, 0, 0.5)
        check_count("frame", 1 if self.frame is None else self.frame)
        check_between("gain", self.gain or 0, 0, 60)
        check_between("filter_weight_decay", self.filter_weight_decay, 0, 9)
        if self.filter_learning_rate is not None:
            check_number("filter_learning_rate", self.filter_learning_rate, 0)
