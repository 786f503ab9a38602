"""Each command's flags, and the public function that it calls. Torch loads only to execute."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from tyro.conf import subcommand

from spirula.cli.using import Eval, Export, Inspect, Run
from spirula.tasks.options import FitClassify, FitFewShot, FitPolicy, FitSignal, FitText

_FITS = {
    FitSignal: "fit_signal",
    FitClassify: "fit_classifier",
    FitText: "fit_text",
    FitFewShot: "fit_fewshot",
    FitPolicy: "fit_policy",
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

    job: (
        Annotated[FitSignal, subcommand("signal")]
        | Annotated[FitClassify, subcommand("classify")]
        | Annotated[FitText, subcommand("text")]
        | Annotated[FitFewShot, subcommand("fewshot")]
        | Annotated[FitPolicy, subcommand("policy")]
    )

    def execute(self) -> None:
        from spirula import tasks

        getattr(tasks, _FITS[type(self.job)])(self.job)
        if not self.job.quiet and os.environ.get("RANK", "0") == "0":
            print(f"Saved the model to {self.job.out}")


Command = Demo | Fit | Eval | Run | Inspect | Export
