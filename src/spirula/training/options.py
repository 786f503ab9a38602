"""The options that every `fit` takes. This file does not import torch, so `--help` is quick."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from spirula.errors import SpirulaError, check_count, check_number

Precision = Literal["auto", "float32", "bfloat16"]
Optimizer = Literal["soap", "adamw"]


@dataclass(kw_only=True)
class Training:
    out: Path
    """The folder to write the model to."""
    steps: int | None = None
    """Train for this many steps."""
    minutes: float | None = None
    """Train for this long instead."""
    seed: int = 0
    """With the same steps and threads, the same seed gives the same model."""
    device: str = "auto"
    """auto, cpu, cuda, cuda:1, ..."""
    resume: bool = False
    """Go on from the last checkpoint in the output folder, if the run got that far."""
    track: tuple[str, ...] = ()
    """Also send the figures to these trackers of Accelerate's, such as tensorboard or wandb."""
    quiet: bool = False
    """Show no progress."""

    def __post_init__(self) -> None:
        self.out = Path(self.out)

    def check(self) -> None:
        check_count("seed", self.seed, 0, most=10**18)
        if self.steps is not None and self.minutes is not None:
            raise SpirulaError("Give steps or minutes, not both.")
        if self.steps is not None:
            check_count("steps", self.steps)
        if self.minutes is not None:
            check_number("minutes", self.minutes, 0)
