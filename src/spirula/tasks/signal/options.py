"""The options of `fit signal`, which are also its flags."""

from dataclasses import dataclass
from pathlib import Path

from tyro.conf import Positional

from spirula.errors import (
    check_count,
    check_number,
)
from spirula.training.options import Training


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
        check_count("width", self.width)
        check_count("blocks", self.blocks)
        check_count("batch_size", self.batch_size, most=65536)
        check_count("members", 1 if self.members is None else self.members)
        check_number("learning_rate", self.learning_rate, 0)
        check_number("validation", self.validation, 0, 0.5)
