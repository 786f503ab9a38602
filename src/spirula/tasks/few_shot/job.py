"""The few-shot job's record, and its flags for the commands on a saved model."""

from dataclasses import dataclass
from pathlib import Path

from spirula.tasks.few_shot.options import FitFewShot
from spirula.tasks.jobs import Command, Eval, Figures, Inspect, Job, Run


@dataclass(kw_only=True)
class _Split:
    split: Path | None = None
    """A file that lists the classes to use, one on each line."""


@dataclass(kw_only=True)
class _Axes:
    channels_first: bool = False
    """Read a 3-D array as (examples, channels, time). By default, the model's channels tell."""
    channels_last: bool = False
    """Read a 3-D array as (examples, time, channels)."""


@dataclass(kw_only=True)
class EvalFewShot(_Axes, _Split, Eval):
    shots: int | None = None
    """The number of examples of each class, by default 1; or the number of a task's rows that are
    examples, by default as in the fit."""
    ways: int | None = None
    """The number of classes in an episode. By default, it is as in the fit."""
    episodes: int | None = None
    """The number of episodes to score. The default is 10,000."""
    seed: int | None = None
    """The random seed. The same seed gives the same episodes."""

    def summarise(self, figures: Figures) -> str:
        if "rmse" in figures:
            form, line = ".4g", "RMSE {rmse:.4g}, with {coverage:.1%} inside its 90% intervals"
        else:
            form, line = ".2%", "accuracy {accuracy:.2%} +- {interval:.2%}"
        setting = "{ways}-way {shots}-shot " if "ways" in figures else "From {shots} examples: "
        others = (f"{name} {value:{form}}" for name, value in figures["baselines"].items())
        return f"{(setting + line).format(**figures)}\nOn the same episodes: {', '.join(others)}"


@dataclass(kw_only=True)
class RunFewShot(_Axes, Run):
    support: Path | None = None
    """The labelled examples of the new classes. A table of tasks holds its own examples."""


@dataclass(kw_only=True)
class InspectFewShot(_Split, Inspect):
    pass


JOB = Job(
    name="fewshot",
    model="EpisodeModel",
    fit=Command(FitFewShot, "fit.fit_fewshot"),
    eval=Command(EvalFewShot, "use.evaluate_fewshot"),
    run=Command(RunFewShot, "use.run_fewshot"),
    predict="use.predict_fewshot",
    inspect=Command(InspectFewShot, "show.show_episode"),
    layer="snail",
)
