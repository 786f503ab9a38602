"""The signal job's record, and its flags for the commands on a saved model."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

from tyro.conf import Positional

from spirula.tasks.jobs import Command, Eval, Figures, Inspect, Job, Run
from spirula.tasks.signal.options import FitSignal
from spirula.tasks.signal.verdict import tabulate


@dataclass(kw_only=True)
class _Reading:
    everyday: ClassVar[tuple[str, ...]] = "input", "target", "rows"

    input: tuple[str, ...] = ()
    """The names of the input columns, if they differ from those in the fit."""
    target: tuple[str, ...] = ()
    """The names of the output columns, if they differ. For audio, give the output's files."""
    rows: str | None = None
    """Use only rows A:B of each file. They count from 0 below the header, and B is excluded."""
    time: str | None = None
    """The name of the time column, or none to ignore it. Usual names are recognised by default."""
    missing: tuple[float | str, ...] = ()
    """Numbers or words that mark a missing value, besides those found in the fit."""
    delay: int | None = None
    """The number of rows by which the output lags the input. The default is the fit's."""
    stacked: Literal["runs", "channels"] | None = None
    """Whether the shorter axis of a 2-D array holds runs or channels."""


@dataclass(kw_only=True)
class EvalSignal(_Reading, Eval):
    more_data: Positional[tuple[str, ...]] = ()
    """More files or folders, each with further runs."""
    warmup: int | None = None
    """Estimate each run's initial state from this many outputs, which are not scored. The
    default is 50."""

    def call(self, evaluate: Callable[..., Figures], model: Any) -> Figures:
        flags = self.own_flags()
        self._is_audio = bool(model.sample_rate)
        return evaluate(model, [self.data, *flags.pop("more_data")], **flags)

    def summarise(self, figures: Figures) -> str:
        return tabulate(figures, self._is_audio)


@dataclass(kw_only=True)
class RunSignal(_Reading, Run):
    warmup: int | None = None
    """Estimate each run's initial state from this many outputs. By default, it starts at rest."""
    raw: Literal["f32le", "s16le"] | None = None
    """Pipes carry interleaved samples in this format, not rows of text."""


@dataclass(kw_only=True)
class InspectSignal(_Reading, Inspect):
    warmup: int | None = None
    """Estimate each run's initial state from this many outputs. The default is 50."""


JOB = Job(
    name="signal",
    model="SignalModel",
    fit=Command(FitSignal, "fit.fit_signal"),
    eval=Command(EvalSignal, "use.evaluate_signal"),
    run=Command(RunSignal, "use.run_signal"),
    predict="use.predict_signal",
    inspect=Command(InspectSignal, "show.show_predictions"),
)
