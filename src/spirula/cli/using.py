"""The commands that take a saved model. A flag for another kind of model is refused."""

import itertools
import json
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, Literal

from tyro.conf import Positional

from spirula.cli import summaries
from spirula.errors import SpirulaError
from spirula.files import atomic_path

_FLAGS_OF = {
    "SignalModel": ("input", "target", "rows", "warmup", "raw"),
    "Classifier": ("raw",),
    "LanguageModel": ("prompt", "tokens", "temperature", "top_k", "seed"),
    "FewShotModel": ("shots", "ways", "episodes", "split", "seed", "support"),
    "Policy": ("pulls", "arms", "episodes", "horizon", "trials", "seed", "sample"),
}
_EVALUATIONS = {
    "SignalModel": ("evaluate_signal", summaries.signal),
    "Classifier": ("evaluate_classifier", summaries.classifier),
    "LanguageModel": ("evaluate_text", summaries.text),
    "FewShotModel": ("evaluate_fewshot", summaries.few_shot),
    "Policy": ("evaluate_policy", summaries.policy),
}
_RUNS = {"SignalModel": "run_signal", "Classifier": "run_classifier", "FewShotModel": "run_fewshot"}
_PIPE = Path("-")


@dataclass
class _OnModel:
    model: Positional[Path]
    """The model's folder."""

    def open(self) -> tuple[Any, dict[str, Any]]:
        """The model, and the flags given for its kind. A flag for another kind is refused."""
        from spirula.models import load

        model = load(self.model)
        special = {name for names in _FLAGS_OF.values() for name in names}
        given = {
            field.name: value
            for field in fields(self)
            if field.name in special and (value := getattr(self, field.name)) != field.default
        }
        for name in given.keys() - _FLAGS_OF.get(type(model).__name__, ()):
            flag, kind = name.replace("_", "-"), type(model).__name__
            raise SpirulaError(f"--{flag} does not apply to {self.model}, a {kind}.")
        return model, given


@dataclass(kw_only=True)
class _Selection:
    input: tuple[str, ...] = ()
    """Signal: the input's columns, if they have other names here."""
    rows: str | None = None
    """Signal: use only rows A:B, counted from 0 below the header, without B."""


@dataclass(kw_only=True)
class _Targets(_Selection):
    target: tuple[str, ...] = ()
    """Signal: the target's columns, if they have other names here, or its audio file."""
    split: Path | None = None
    """Few-shot: a list of the classes to use, one a line."""
    json: bool = False
    """Print the figures as JSON."""


@dataclass
class Eval(_Targets, _OnModel):
    """Score a model on data."""

    data: Positional[str]
    """Data of the kind that it was fitted on, or an environment."""
    warmup: int | None = None
    """Signal: this many outputs set the initial state, and are not scored. By default 50."""
    shots: int | None = None
    """Few-shot: examples of each class. By default 1."""
    ways: int | None = None
    """Few-shot: classes in an episode. By default, the most that the model takes."""
    episodes: int | None = None
    """Few-shot: by default 10,000. Policy: in a trial; by default as in training."""
    seed: int | None = None
    """Few-shot and policy: of the episodes."""
    trials: int | None = None
    """Policy: by default 10,000, or 100 on Gymnasium."""
    pulls: int | None = None
    """Policy: by default as in training."""
    arms: int | None = None
    """Policy: as in training."""
    horizon: int | None = None
    """Policy: by default as in training."""
    sample: bool = False
    """Policy: draw actions, in place of taking the likeliest."""
    out: Path | None = None
    """Policy: a new picture of the regret. By default, MODEL-regret.png, or the next free name."""
    overwrite: bool = False
    """Replace the plot if it exists."""

    def execute(self) -> None:
        from spirula import tasks

        model, flags = self.open()
        if (kind := type(model).__name__) not in _EVALUATIONS:
            raise SpirulaError(f"{self.model} is a {kind}, not a model made by a fit.")
        if kind == "Policy":
            flags |= {"plot": self.out or self._free_name(), "overwrite": self.overwrite}
        elif self.out:
            raise SpirulaError(f"--out does not apply to {self.model}, a {kind}.")
        name, summarise = _EVALUATIONS[kind]
        result = getattr(tasks, name)(model, self.data, **flags)
        print(json.dumps(result) if self.json else summarise(result))

    def _free_name(self) -> Path:
        endings = itertools.chain([""], (f"-{number}" for number in itertools.count(2)))
        names = (Path(f"{self.model.resolve().name}-regret{ending}.png") for ending in endings)
        return next(name for name in names if self.overwrite or not name.exists())


@dataclass
class Run(_Selection, _OnModel):
    """Stream inputs through a model, in constant memory, or sample text from it."""

    data: Positional[Path | None] = None
    """The inputs, or - for a pipe. For a few-shot model, an image or a folder or zip of them."""
    out: Path | None = None
    """A new .csv, .tsv, .wav or .flac file, or - for a pipe: the default for pipes and text."""
    raw: Literal["f32le", "s16le"] | None = None
    """Pipes carry interleaved samples in this format, not rows of text."""
    support: Path | None = None
    """Few-shot: a folder or zip with a sub-folder of examples for each class."""
    prompt: str | None = None
    """Text: what to go on from."""
    tokens: int | None = None
    """Text: how many to draw. By default 500."""
    temperature: float | None = None
    """Text: 0 takes the likeliest token, and 1 draws as the model believes. By default 0.8."""
    top_k: int | None = None
    """Text: draw only among this many likeliest tokens."""
    seed: int | None = None
    """Text: of the draws."""
    overwrite: bool = False
    """Replace the output file if it exists."""

    def execute(self) -> None:
        from spirula import tasks

        (model, flags), out = self.open(), self.out or _PIPE
        if (kind := type(model).__name__) == "LanguageModel":
            self._write_text(model, flags, out)
            return
        if kind not in _RUNS:
            runner = "Agent" if kind == "Policy" else "Stream"
            raise SpirulaError(f"{self.model} is a {kind}. In Python, spirula.{runner} runs it.")
        if self.data is None:
            raise SpirulaError("Name the inputs after the model.")
        if self.out is None and self.data != _PIPE:
            raise SpirulaError("Name a file to write with --out.")
        if kind == "FewShotModel" and self.support is None:
            raise SpirulaError("A few-shot model needs examples of its classes: pass --support.")
        count = getattr(tasks, _RUNS[kind])(
            model, self.data, out, overwrite=self.overwrite, **flags
        )
        if out != _PIPE:
            print(f"Wrote {count} rows to {out}")

    def _write_text(self, model: Any, flags: dict[str, Any], out: Path) -> None:
        from spirula import tasks

        if self.prompt is None or self.data is not None:
            raise SpirulaError("A language model takes no input file. Pass --prompt TEXT.")
        pieces = itertools.chain([self.prompt], tasks.generate(model, **flags), ["\n"])
        if out == _PIPE:
            for piece in pieces:
                print(piece, end="", flush=True)
            return
        with atomic_path(out, self.overwrite) as path, path.open("w", encoding="utf-8") as file:
            file.writelines(pieces)


@dataclass
class Inspect(_Targets, _OnModel):
    """Print a model's size, memory and stability, and draw what it has learned."""

    data: Positional[Path | None] = None
    """Data to show the model at work on."""
    out: Path | None = None
    """A new .png, .svg or .pdf file. By default, the model's name with .png."""
    overwrite: bool = False
    """Replace the picture if it exists."""

    def execute(self) -> None:
        from spirula import tasks

        out, flags = self.out or Path(f"{self.model.resolve().name}.png"), self.open()[1]
        facts = tasks.inspect_model(
            self.model, out, data=self.data, overwrite=self.overwrite, **flags
        )
        shown = {
            **facts,
            "receptive_field": facts["receptive_field"] or "unbounded",
            "picture": out,
        }
        lines = (
            f"{name.replace('_', ' '):<17} {value}"
            for name, value in shown.items()
            if value is not None
        )
        print(json.dumps(facts) if self.json else "\n".join(lines))


@dataclass
class Export(_OnModel):
    """Write a model's stream as ONNX, with its state as inputs and outputs."""

    out: Path
    """A new .onnx file."""
    block: int = 1
    """Steps in each call."""
    overwrite: bool = False
    """Replace the file if it exists."""

    def execute(self) -> None:
        from spirula import export_onnx

        export_onnx(self.model, self.out, block=self.block, overwrite=self.overwrite)
        print(f"Wrote {self.out}")
