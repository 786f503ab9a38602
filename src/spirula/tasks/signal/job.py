"""The signal job's record, and its flags for the commands on a saved model."""

from dataclasses import dataclass
from typing import Literal

from spirula.tasks.jobs import Command, Eval, Figures, Inspect, Job, Run
from spirula.tasks.signal.options import FitSignal


@dataclass(kw_only=True)
class _Inputs:
    input: tuple[str, ...] = ()
    """The input's columns, if they have other names here."""
    rows: str | None = None
    """Use only rows A:B, counted from 0 below the header, without B."""


@dataclass(kw_only=True)
class _Pairs(_Inputs):
    target: tuple[str, ...] = ()
    """The target's columns, if they have other names here, or its audio file."""


@dataclass(kw_only=True)
class EvalSignal(_Pairs, Eval):
    warmup: int | None = None
    """This many outputs set the initial state, and are not scored. By default 50."""

    def summarise(self, figures: Figures) -> str:
        errors, rows = figures["by_target"].items(), figures["rows"]
        return "\n".join(f"{name}: RMSE {rmse:.4g} over {rows} rows" for name, rmse in errors)


@dataclass(kw_only=True)
class RunSignal(_Inputs, Run):
    raw: Literal["f32le", "s16le"] | None = None
    """Pipes carry interleaved samples in this format, not rows of text."""


@dataclass(kw_only=True)
class InspectSignal(_Pairs, Inspect):
    pass


JOB = Job(
    name="signal",
    model="SignalModel",
    fit=Command(FitSignal, "fit.fit_signal"),
    eval=Command(EvalSignal, "use.evaluate_signal"),
    run=Command(RunSignal, "use.run_signal"),
    inspect=Command(InspectSignal, "use.show_predictions"),
)
