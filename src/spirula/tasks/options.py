"""Each job's settings, which are also its flags. This file does not import torch."""

from dataclasses import dataclass
from pathlib import Path

from tyro.conf import Positional

from spirula.errors import SpirulaError, check_count
from spirula.training.options import Training, check_positive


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
    state_size: int = 16
    """The order of each filter."""
    window: int = 512
    """Rows in a training example. Its first 3/8 must outlast the system's memory."""
    batch_size: int = 8
    """Windows in a step."""
    learning_rate: float = 0.01
    """The highest rate, reached after the warm-up."""
    ceiling: float = 6.0
    """How sharp a resonance may become, up to 12."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.data = Path(self.data)
        check_count("window", self.window, 2 * check_count("state_size", self.state_size))
        check_count("batch_size", self.batch_size)
        check_positive("learning_rate", self.learning_rate)
        if not 0 < self.validation <= 0.5:
            raise SpirulaError(
                f"validation must be above 0 and at most 0.5, not {self.validation}."
            )
