"""The signal job's record, and its flags for the commands on a saved model."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

from tyro.conf import Positional

from spirula.tasks.jobs import Command, Eval, Figures, Inspect, Job, Run
from spirula.tasks.signal.options import FitSignal
from spirula.tasks.signal.verdict import tabulate


@dataclass(kw_only=True)
class _Reading:
    input: tuple[str, ...] = ()
    """The input's columns, if they have other names here."""
    target: tuple[str, ...] = ()
    """The target's columns, if they have other names here, or its audio files or their folder."""
    rows: str | None = None
    """Use only rows A:B of each file, counted from 0 below the header, without B."""
    time: str | None = None
    """The time column, if it is not found by its name. none ignores it."""
    missing: tuple[float | str, ...] = ()
    """Numbers or words that mark a gap, besides those that the fit met."""
    delay: int | None = None
    """The rows by which the target is late or, if negative, early. By default, as in the fit."""
    stacked: Literal["runs", "channels"] | None = None
    """What lies along the shorter axis of 2-D arrays."""


@dataclass(kw_only=True)
class EvalSignal(_Reading, Eval):
    more_data: Positional[tuple[str, ...]] = ()
    """More files or folders of runs."""
    warmup: int | None = None
    """This many outputs of each run set its initial state, and are not scored. By default 50."""

    def call(self, evaluate: Callable[..., Figures], model: Any) -> Figures:
        flags = self.own_flags()
        return evaluate(model, [self.data, *flags.pop("more_data")], **flags)

    def summarise(self, figures: Figures) -> str:
        return tabulate(figures)


@dataclass(kw_only=True)
class RunSignal(_Reading, Run):
    warmup: int | None = None
    """Start each run from this many of its measured outputs, and not from rest."""
    raw: Literal["f32le", "s16le"] | None = None
    """Pipes carry interleaved samples in this format, not rows of text."""


@dataclass(kw_only=True)
class InspectSignal(_Reading, Inspect):
    warmup: int | None = None
    """This many outputs of each run set its initial state. By default 50."""


JOB = Job(
    name="signal",
    model="SignalModel",
    fit=Command(FitSignal, "fit.fit_signal"),
    eval=Command(EvalSignal, "use.evaluate_signal"),
    run=Command(RunSignal, "use.run_signal"),
    predict="use.predict_signal",
    inspect=Command(InspectSignal, "show.show_predictions"),
)
