"""Each command's flags, and the public function that it calls. Torch loads only to execute."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from tyro.conf import Positional, Suppress, subcommand

from spirula.tasks.options import FitSignal


@dataclass
class Demo:
    """Fit and stream a simulated resonator, in about a minute."""

    out: Path | None = None
    """A new folder for the results. By default, spirula-demo-1, -2 and so on."""
    steps: int = 2500
    """Train for this many steps."""

    def execute(self) -> None:
        from spirula.tasks.demo import TIMED_SHAPE, demo

        print("Fitting a nonlinear resonator. The first run also compiles the kernels.", flush=True)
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

    job: Annotated[FitSignal, subcommand("signal")] | Annotated[None, Suppress]

    def execute(self) -> None:
        from spirula.tasks.signal import fit_signal

        assert self.job is not None  # it is only there to make a lone job a subcommand
        fit_signal(self.job)
        if not self.job.quiet:
            print(f"Saved the model with the best validation error to {self.job.out}")


@dataclass
class Eval:
    """Score a model on data."""

    model: Positional[Path]
    """The model's folder."""
    data: Positional[Path]
    """A file like the one it was fitted on."""
    input: tuple[str, ...] = ()
    """The input's columns, if they have other names here."""
    target: tuple[str, ...] = ()
    """The target's columns, if they have other names here, or its audio file."""
    rows: str = ":"
    """Use only rows A:B, counted from 0 below the header, without B."""
    warmup: int = 50
    """This many outputs set the initial state, and are not scored."""
    json: bool = False
    """Print the figures as JSON."""

    def execute(self) -> None:
        from spirula.tasks.signal import evaluate_signal

        columns = {"input": self.input, "target": self.target}
        result = evaluate_signal(
            self.model, self.data, **columns, rows=self.rows, warmup=self.warmup
        )
        if self.json:
            print(json.dumps(result))
            return
        for name, rmse in result["by_target"].items():
            print(f"{name}: RMSE {rmse:.4g} over {result['rows']} rows")


@dataclass
class Run:
    """Stream a file through a model, in constant memory."""

    model: Positional[Path]
    """The model's folder."""
    data: Positional[Path]
    """The file with the inputs."""
    out: Path
    """A new .csv, .tsv or .wav file for the outputs."""
    input: tuple[str, ...] = ()
    """The input's columns, if they have other names here."""
    rows: str = ":"
    """Use only rows A:B, counted from 0 below the header, without B."""
    overwrite: bool = False
    """Replace the output file if it exists."""

    def execute(self) -> None:
        from spirula.tasks.signal import run_signal

        count = run_signal(
            self.model,
            self.data,
            self.out,
            input=self.input,
            rows=self.rows,
            overwrite=self.overwrite,
        )
        print(f"Wrote {count} rows to {self.out}")


Command = Demo | Fit | Eval | Run
