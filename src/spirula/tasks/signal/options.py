"""The options of `fit signal`, which are also its flags."""

import math
from dataclasses import dataclass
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
    """Learn a system's outputs from its inputs."""

    data: Positional[Data]
    """Tables, .mat or .npz files, or the input's audio files; or folders of them."""
    input: tuple[str, ...] = ()
    """The input's columns or arrays. Leave out for audio."""
    target: Target = ()
    """The target's columns or arrays, or its audio files or their folder."""
    rows: str = ":"
    """Use only rows A:B of each file, counted from 0 below the header, without B."""
    validation: float | None = None
    """The share of those rows that picks the best model, in stretches. By default 0.1."""
    width: int | None = None
    """Channels in each block. This option and those below follow from the data by default."""
    blocks: int | None = None
    """Residual blocks."""
    state_size: int | None = None
    """The order of each filter."""
    members: int | None = None
    """Networks to train in turn and average."""
    window: int | None = None
    """Rows in a training example. It should outlast the system's memory."""
    batch_size: int | None = None
    """Windows in a step."""
    learning_rate: float | None = None
    """The highest rate, reached after the warm-up."""
    ceiling: float | None = None
    """How sharp a resonance may become, up to 12."""
    time: str | None = None
    """The time column, if it is not found by its name. none ignores it."""
    rate: float | None = None
    """The rows in a second, for a record that does not tell them. Audio is resampled to it."""
    missing: tuple[float | str, ...] = ()
    """Numbers or words that mark a gap. By default, plain ones such as -999 are recognised."""
    delay: int | None = None
    """The rows by which the target is late or, if negative, early. By default it is found."""
    stacked: Literal["runs", "channels"] | None = None
    """What lies along the shorter axis of 2-D arrays."""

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
