"""Each job's settings, which are also its flags. This file does not import torch."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal, Self, TypeVar, get_args

from tyro.conf import Positional

from spirula.errors import (
    SpirulaError,
    check_between,
    check_chance,
    check_choice,
    check_count,
    check_number,
)
from spirula.tasks import presets
from spirula.training.options import Optimizer, Precision, Training

Options = TypeVar("Options", bound=Training)
Constraint = Literal["stable", "montel", "none"]
Benchmark = Literal[
    "listops", "text", "retrieval", "image", "pathfinder", "path-x", "speech-commands"
]


def _filled(options: Options, table: Mapping[Any, presets.Settings], name: str | None) -> Options:
    if name not in table:
        check_choice("preset", name, [key for key in table if key])
    unset = {key: value for key, value in table[name].items() if getattr(options, key) is None}
    if options.steps or options.minutes:
        unset.pop("epochs", None)
    return replace(options, **unset)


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


@dataclass
class FitFewShot(Training):
    """Learn to tell new classes apart from a few examples of each."""

    data: Positional[Path]
    """A folder or zip with a sub-folder of images for each class, or an .npz of vectors."""
    ways: int = 5
    """The most classes that the model will tell apart."""
    shots: int = 5
    """The most examples of a class that it trains with."""
    split: Path | None = None
    """A list of the classes to train on, one a line."""
    validation: Path | None = None
    """A .txt list or other data: the classes that pick the best weights. By default, an eighth."""
    preset: Literal["drawings", "mini-imagenet"] = "drawings"
    """Fills in the next four."""
    embedding: str | None = None
    """conv, resnet, or the folder of a few-shot model whose embedding to start from."""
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
    """How much training images are warped at random."""
    learning_rate: float = 0.008
    """The embedding's highest rate."""
    weight_decay: float = 0.05
    """The embedding's."""
    snail_learning_rate: float = 0.0002
    """SNAIL's highest rate."""
    precision: Precision = "auto"
    """Of the embedding in training. auto is bfloat16 where the processor has it."""

    def with_preset(self) -> Self:
        return _filled(self, presets.FEW_SHOT, self.preset)

    def check(self) -> None:
        super().check()
        check_count("ways", self.ways, 2)
        check_count("shots", self.shots)
        check_count("image_size", self.image_size, 4)
        check_choice("precision", self.precision, get_args(Precision))
        for name in ("learning_rate", "snail_learning_rate"):
            check_number(name, getattr(self, name), 0)
        for name, most in (
            ("embedding_share", 1),
            ("distortion", 3),
            ("weight_decay", 9),
        ):
            check_between(name, getattr(self, name), 0, most)


@dataclass(kw_only=True)
class _Stack(Training):
    """What the classifier and the language model share. None is the preset's or a fitting value."""

    epochs: float | None = None
    """Train for this many passes over the data instead."""
    width: int | None = None
    """Channels in each block."""
    blocks: int | None = None
    """Residual blocks."""
    state_size: int | None = None
    """The order of each filter."""
    constraint: Constraint = "stable"
    """How the filters are kept stable. none is the paper's, and may not stream."""
    dropout: float | None = None
    """The chance that training drops a value."""
    batch_size: int | None = None
    """Sequences in a step, shared among all processes."""
    optimizer: Optimizer | None = None
    """soap needs far fewer steps on small models."""
    learning_rate: float | None = None
    """The highest rate, reached after the warm-up."""
    weight_decay: float | None = None
    """Of the matrices."""
    precision: Precision = "auto"
    """Of products in training. auto is bfloat16 for wide models, where the processor has it."""

    def check(self) -> None:
        super().check()
        if self.epochs is not None and (self.steps or self.minutes):
            raise SpirulaError("Give only one of steps, minutes and epochs.")
        check_number("epochs", 1 if self.epochs is None else self.epochs, 0)
        for name in ("width", "blocks", "state_size", "batch_size"):
            if (value := getattr(self, name)) is not None:
                check_count(name, value)
        check_chance("dropout", self.dropout)
        check_choice("optimizer", self.optimizer, get_args(Optimizer))
        check_choice("precision", self.precision, get_args(Precision))
        check_number("learning_rate", self.learning_rate, 0)
        check_between("weight_decay", self.weight_decay, 0, 9)


@dataclass
class FitClassify(_Stack):
    """Learn to label whole sequences or recordings."""

    data: Positional[Path]
    """A .ts, .tsv or .npz file, or a folder or zip of audio with a sub-folder for each class."""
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

    def with_preset(self) -> Self:
        return _filled(self, presets.CLASSIFY, self.preset)

    def check(self) -> None:
        super().check()
        for name in ("crop", "smoothing", "warmup"):
            check_chance(name, getattr(self, name) or 0)
        if isinstance(self.validation, int | float):
            check_between("validation", self.validation, 0, 0.5)
        check_count("frame", 1 if self.frame is None else self.frame)
        check_between("gain", self.gain or 0, 0, 60)
        check_between("filter_weight_decay", self.filter_weight_decay, 0, 9)
        if self.filter_learning_rate is not None:
            check_number("filter_learning_rate", self.filter_learning_rate, 0)


@dataclass
class FitText(_Stack):
    """Learn to predict and write text."""

    data: Positional[Path]
    """Any file, read as bytes, or an .npy file of token ids."""
    validation: float | Path = 0.1
    """A share at the end of the data, or another file, that picks the best weights."""
    preset: Literal["wikitext-103"] | None = None
    """The RTF paper's model. The data is then the folder with wiki.train.raw and wiki.valid.raw."""
    tokenizer: str | None = None
    """Read text by this tokenizer.json, or this model's on Hugging Face, and not as bytes."""
    vocabulary: int | None = None
    """How many token ids there are. By default, up to the largest in the data."""
    context: int | None = None
    """Tokens in a training sequence."""

    def with_preset(self) -> Self:
        return _filled(self, presets.TEXT, self.preset)

    def check(self) -> None:
        super().check()
        check_count("context", self.context, (self.state_size or 0) + 1)
        if isinstance(self.validation, int | float):
            check_number("validation", self.validation, 0, 0.5)
        if self.vocabulary is not None:
            check_count("vocabulary", self.vocabulary, 2, most=2**24)


@dataclass
class FitPolicy(Training):
    """Learn to act, and to adapt to a new task within a trial."""

    environment: Positional[str]
    """bandit, mdp, or a Gymnasium id. Write module:id if a module registers it."""
    pulls: int | None = None
    """bandit: steps in a trial. By default 100."""
    arms: int | None = None
    """bandit: by default 5."""
    episodes: int | None = None
    """Episodes of one task in a trial. By default 10 for mdp, and 1 for Gymnasium."""
    horizon: int | None = None
    """Gymnasium: the most steps in a trial. By default its time limit, or 1,000 an episode."""
    stack: str | None = None
    """The actor's blocks, such as "linear(32) tc(32) tc(32) attention(32, 32)"."""
    critic_stack: str | None = None
    """The critic's. On Gymnasium, the default is the actor's at half the sizes."""
    temporal: Literal["tc", "rtf"] = "rtf"
    """What the stacks' tc() blocks are made of."""
    state_size: int | None = None
    """The order of their RTF filters."""
    window: int | None = None
    """How many steps attention sees. By default, the whole trial."""
    blind_critic: bool = False
    """bandit and mdp: do not show the critic the hidden task. The actor never sees it."""
    trials: int | None = None
    """Trials played in each step of training, shared among all processes."""
    passes: int | None = None
    """Times that each trial is learned from."""
    minibatches: int = 4
    """Updates in a pass."""
    optimizer: Optimizer = "soap"
    """soap needs far fewer trials."""
    learning_rate: float | None = None
    """The highest rate, reached after the warm-up."""
    discount: float | None = None
    """By default 1 for bandit and mdp, and 0.99 for Gymnasium."""
    gae_lambda: float | None = None
    """Lower trusts the critic more, and the rewards that followed less."""
    clip: float = 0.2
    """How far PPO lets an action's probability move, relatively."""
    entropy: float | None = None
    """The bonus for staying undecided. It falls to zero over the run."""

    def with_preset(self) -> Self:
        return _filled(
            self, presets.POLICY, self.environment if self.environment in presets.POLICY else None
        )

    def check(self) -> None:
        super().check()
        check_count("passes", self.passes)
        check_count("minibatches", self.minibatches, most=self.trials or 16)
        check_count("trials", 2 if self.trials is None else self.trials, 2)
        check_choice("optimizer", self.optimizer, get_args(Optimizer))
        for name in ("learning_rate", "clip"):
            check_number(name, getattr(self, name), 0)
        for name in ("discount", "gae_lambda", "entropy"):
            check_between(name, getattr(self, name), 0, 1)
