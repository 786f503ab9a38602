"""The options of `fit signal`, which are also its flags."""

import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from tyro.conf import Positional

from spirula.errors import (
    check_count,
    check_number,
)
from spirula.training.options import Training

if TYPE_CHECKING:  # Python may also pass one path, or arrays and data frames
    Data = Any
    Target = Any
else:
    Data = tuple[Path, ...]
    Target = tuple[str, ...]


@dataclass
class FitSignal(Training):
    """Learn a dynamic system's outputs from its inputs.

    The network's size and the training settings follow from the data unless you set them.
    """

    everyday = "input", "target", "rows", "time", "missing"

    data: Positional[Data]
    """The records: tables, .mat or .npz files, or audio files of the input; or folders of them."""
    input: tuple[str, ...] = ()
    """The names of the input columns or arrays. Audio needs none."""
    target: Target = ()
    """The names of the output columns or arrays. For audio, give the output's files or folder."""
    rows: str = ":"
    """Use only rows A:B of each file. They count from 0 below the header, and B is excluded."""
    validation: float | None = None
    """The fraction of the rows that is held out to select the best model. The default is 0.1."""
    width: int | None = None
    """The number of channels in each block."""
    blocks: int | None = None
    """The number of residual blocks."""
    state_size: int | None = None
    """The order of each filter."""
    members: int | None = None
    """Train an ensemble of this many networks, and average their outputs."""
    window: int | None = None
    """The number of rows in a training sequence. It should exceed the system's memory."""
    batch_size: int | None = None
    """The number of sequences in a training step."""
    learning_rate: float | None = None
    """The peak learning rate, which is reached after the warm-up."""
    ceiling: float | None = None
    """The filters' stability bound, up to 12. A higher one allows sharper resonances."""
    time: str | None = None
    """The name of the time column, or none to ignore it. Usual names are recognised by default."""
    rate: float | None = None
    """The sample rate in hertz, if the record has no time column. Audio is resampled to it."""
    missing: tuple[float | str, ...] = ()
    """Numbers or words that mark a missing value. Usual ones, such as -999, are recognised."""
    delay: int | None = None
    """The number of rows by which the output lags the input. By default, it is estimated."""
    stacked: Literal["runs", "channels"] | None = None
    """Whether the shorter axis of a 2-D array holds runs or channels."""
    device: str = field(default="cpu", kw_only=True)
    """Train on this device. The default is the CPU, as these models are too small for a GPU."""

    def check(self) -> None:
        super().check()
        if self.rate is not None:
            check_number("rate", self.rate, 0)
        for name in ("width", "blocks", "state_size", "members"):
            if (value := getattr(self, name)) is not None:
                check_count(name, value)
        if self.window is not None:
            check_count("window", self.window, 2 * (self.state_size or 2))
        if self.batch_size is not None:
            check_count("batch_size", self.batch_size, most=65536)
        for name, most in (("learning_rate", math.inf), ("validation", 0.5), ("ceiling", 12)):
            if (value := getattr(self, name)) is not None:
                check_number(name, value, 0, most)
