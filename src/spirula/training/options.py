"""The options that every `fit` takes. This file does not import torch, so `--help` is quick."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from pathlib import Path
from types import NoneType, UnionType
from typing import TYPE_CHECKING, Any, ClassVar, Literal, Self, Union, get_args, get_origin

from spirula.errors import (
    SpirulaError,
    check_between,
    check_choice,
    check_count,
    check_names,
    check_number,
    check_probability,
)

Precision = Literal["auto", "float32", "bfloat16"]
Optimizer = Literal["soap", "adamw"]
Constraint = Literal["stable", "montel", "none"]
Settings = dict[str, Any]

if TYPE_CHECKING:  # a path on the command line, and in Python also data in memory
    Data = Any
else:
    Data = Path


@dataclass(kw_only=True)
class Training:
    """The options of every fit. Each field's docstring is the help of its flag."""

    # `--help` lists these first. A subclass names only those of its own options that join them.
    everyday: ClassVar[tuple[str, ...]] = (
        *("out", "steps", "minutes", "seed", "device", "resume", "quiet"),
    )

    out: Path | None = None
    """Save the model, its metrics and a checkpoint in this new folder."""
    steps: int | None = None
    """Train for this many steps. The default depends on the data."""
    minutes: float | None = None
    """Train for this many minutes instead."""
    seed: int = 0
    """Seed the random numbers. With the same steps and threads, a seed gives the same model."""
    device: str = "auto"
    """Train on this device: cpu, cuda, cuda:1 and so on, or auto for CUDA if it is available."""
    resume: bool = False
    """Continue from the last checkpoint in the output folder, or start if there is none."""
    track: tuple[str, ...] = ()
    """Also log the metrics to these Accelerate trackers, such as tensorboard or wandb."""
    quiet: bool = False
    """Do not show progress."""

    def __post_init__(self) -> None:
        if not isinstance(self.out, str | os.PathLike | None):
            raise SpirulaError(f"out must be the path of a folder, not {self.out!r}.")
        self.out = None if self.out is None else Path(self.out)
        self.track = (self.track,) if isinstance(self.track, str) else self.track
        for field in fields(self):
            value = getattr(self, field.name)
            if _is_single(field.type) and (isinstance(value, list | dict) or _has_axes(value)):
                raise SpirulaError(f"{field.name} takes one value, not a {type(value).__name__}.")
            if field.type in (str, str | None) and not isinstance(value, str | slice | None):
                if not isinstance(value, os.PathLike | int) and field.name != "device":
                    raise SpirulaError(
                        f"{field.name} takes a string, not a {type(value).__name__}."
                    )
                setattr(self, field.name, str(value))

    @classmethod
    def of(cls, data: Any, **options: Any) -> Self:
        """The options of a call such as `fit_text(data, steps=9)` or `fit_text(FitText(data))`."""
        check_names(cls.__name__, options, [field.name for field in fields(cls)])
        if not isinstance(data, Training):
            return cls(data, **options)  # type: ignore[call-arg]
        if not isinstance(data, cls):
            raise SpirulaError(f"This fit takes {cls.__name__}, not {type(data).__name__}.")
        return replace(data, **options)

    def filled_from(self, presets: Mapping[Any, Settings], name: str | None) -> Self:
        """Return a copy in which the named preset fills in the options that are None."""
        if name not in presets:
            check_choice("preset", name, [key for key in presets if key])
        unset = {key: value for key, value in presets[name].items() if getattr(self, key) is None}
        if self.steps or self.minutes:
            unset.pop("epochs", None)
        return replace(self, **unset)

    def check(self) -> None:
        check_count("seed", self.seed, 0, most=10**18)
        if self.out is None and (self.resume or self.track):
            option = "resume" if self.resume else "track"
            raise SpirulaError(f"{option} needs a folder to work in. Name one with out.")
        if self.steps is not None and self.minutes is not None:
            raise SpirulaError("Give steps or minutes, not both.")
        if self.steps is not None:
            check_count("steps", self.steps)
        if self.minutes is not None:
            check_number("minutes", self.minutes, 0)


def _is_single(kind: Any) -> bool:
    """Whether a field of this type holds one number, word or truth value."""
    if get_origin(kind) in (Union, UnionType):
        return all(map(_is_single, get_args(kind)))
    return kind in (bool, int, float, str, NoneType) or get_origin(kind) is Literal


def _has_axes(value: object) -> bool:
    return bool(getattr(value, "shape", ()))


@dataclass(kw_only=True)
class StackTraining(Training):
    """Options that the classifier and the language model share. None leaves one to the fit."""

    epochs: float | None = None
    """Train for this many passes over the data, in the place of steps or minutes."""
    width: int | None = None
    """The number of channels in each block."""
    blocks: int | None = None
    """The number of residual blocks."""
    state_size: int | None = None
    """The order of each filter."""
    constraint: Constraint = "stable"
    """How the filters are kept stable. With none, as in the RTF paper, a model may not stream."""
    dropout: float | None = None
    """The dropout probability."""
    batch_size: int | None = None
    """The number of sequences in a step, over all processes."""
    optimizer: Optimizer | None = None
    """The optimiser. On small models, SOAP needs far fewer steps than AdamW."""
    learning_rate: float | None = None
    """The peak learning rate, which is reached after the warm-up."""
    weight_decay: float | None = None
    """The weight decay of the weight matrices."""
    precision: Precision = "auto"
    """The precision of matrix products in training. With auto, it is bfloat16 for wide models
    on hardware that supports it."""

    def check(self) -> None:
        super().check()
        if self.epochs is not None and (self.steps or self.minutes):
            raise SpirulaError("Give only one of steps, minutes and epochs.")
        check_number("epochs", 1 if self.epochs is None else self.epochs, 0)
        for name in ("width", "blocks", "state_size", "batch_size"):
            if (value := getattr(self, name)) is not None:
                check_count(name, value)
        check_probability("dropout", self.dropout)
        check_choice("optimizer", self.optimizer, get_args(Optimizer))
        check_choice("precision", self.precision, get_args(Precision))
        check_number("learning_rate", self.learning_rate, 0)
        check_between("weight_decay", self.weight_decay, 0, 9)
