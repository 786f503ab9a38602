"""Each command's flags, and the public function that it calls. Torch loads only to execute."""

import json
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Annotated, Any, Literal

from tyro.conf import Positional, subcommand

from spirula.errors import SpirulaError
from spirula.tasks.options import FitFewShot, FitSignal

_FLAGS_OF = {
    "SignalModel": ("input", "target", "rows", "warmup", "raw"),
    "FewShotModel": ("shots", "ways", "episodes", "split", "seed", "support"),
}


@dataclass
class Demo:
    """Fit and stream a simulated resonator, in about a minute."""

    out: Path | None = None
    """A new folder for the results. By default, spirula-demo-1, -2 and so on."""
    steps: int = 2500
    """Train for this many steps."""

    def execute(self) -> None:
        from spirula.tasks.demo import TIMED_SHAPE, demo

        print("Fitting a nonlinear resonator.", flush=True)
        result = demo(self.out, self.steps)
        print(
            f"Error in free run     {result.rmse:.2g} RMS, on a signal of {result.signal_rms:.2g}\n"
            f"Stream and parallel   differ by {result.stream_gap:.1e}, relative\n"
            f"Forward and backward  {result.seconds * 1e3:.1f} ms for a layer on {TIMED_SHAPE}, "
            f"{result.plain_seconds / result.seconds:.1f}x as fast as plain torch.fft\n"
            f"Plot                  {result.plot}"
        )


@dataclass
class Fit:
    """Train a model and save it to a folder."""

    job: Annotated[FitSignal, subcommand("signal")] | Annotated[FitFewShot, subcommand("fewshot")]

    def execute(self) -> None:
        from spirula import tasks

        if isinstance(self.job, FitSignal):
            tasks.fit_signal(self.job)
        else:
            tasks.fit_fewshot(self.job)
        if not self.job.quiet:
            print(f"Saved the model with the best validation error to {self.job.out}")


@dataclass
class _OnModel:
    model: Positional[Path]
    """The model's folder."""

    def open(self) -> tuple[Any, dict[str, Any]]:
        """The model, and the flags given for its kind. A flag for another kind is refused."""
        from spirula.models import load

        model = load(self.model)
        special = {name for names in _FLAGS_OF.values() for name in names}
        values = {field.name: getattr(self, field.name) for field in fields(self)}
        given = {
            name: value
            for name, value in values.items()
            if name in special and value not in (None, ())
        }
        for name in given.keys() - _FLAGS_OF.get(type(model).__name__, ()):
            raise SpirulaError(
                f"--{name} does not apply to {self.model}, a {type(model).__name__}."
            )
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

    data: Positional[Path]
    """Data of the kind that it was fitted on."""
    warmup: int | None = None
    """Signal: this many outputs set the initial state, and are not scored. By default 50."""
    shots: int | None = None
    """Few-shot: examples of each class. By default 1."""
    ways: int | None = None
    """Few-shot: classes in an episode. By default, the most that the model takes."""
    episodes: int | None = None
    """Few-shot: by default 10,000."""
    seed: int | None = None
    """Few-shot: of the episodes."""

    def execute(self) -> None:
        from spirula import FewShotModel, tasks

        model, flags = self.open()
        if isinstance(model, FewShotModel):
            result = tasks.evaluate_fewshot(model, self.data, **flags)
            line = "{ways}-way {shots}-shot accuracy {accuracy:.2%} +- {interval:.2%}"
            text = line.format(**result)
        else:
            result = tasks.evaluate_signal(model, self.data, **flags)
            errors = result["by_target"].items()
            text = "\n".join(
                f"{name}: RMSE {rmse:.4g} over {result['rows']} rows" for name, rmse in errors
            )
        print(json.dumps(result) if self.json else text)


@dataclass
class Run(_Selection, _OnModel):
    """Stream inputs through a model, in constant memory."""

    data: Positional[Path]
    """The inputs, or - for a pipe. For a few-shot model, an image or a folder or zip of them."""
    out: Path | None = None
    """A new .csv, .tsv, .wav or .flac file, or - for a pipe, which is the default for a pipe."""
    raw: Literal["f32le", "s16le"] | None = None
    """Signal: pipes carry interleaved samples in this format, not rows of text."""
    support: Path | None = None
    """Few-shot: a folder or zip with a sub-folder of examples for each class."""
    overwrite: bool = False
    """Replace the output file if it exists."""

    def execute(self) -> None:
        from spirula import FewShotModel, tasks

        if self.out is None and str(self.data) != "-":
            raise SpirulaError("Name a file to write with --out.")
        (model, flags), out = self.open(), self.out or Path("-")
        if isinstance(model, FewShotModel) and self.support is None:
            raise SpirulaError("A few-shot model needs examples of its classes: pass --support.")
        run = tasks.run_fewshot if isinstance(model, FewShotModel) else tasks.run_signal
        count = run(model, self.data, out, overwrite=self.overwrite, **flags)
        if str(out) != "-":
            print(f"Wrote {count} rows to {out}")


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


Command = Demo | Fit | Eval | Run | Inspect | Export
