"""The few-shot job's record, and its flags for the commands on a saved model."""

from dataclasses import dataclass
from pathlib import Path

from spirula.tasks.few_shot.options import FitFewShot
from spirula.tasks.jobs import Command, Eval, Figures, Inspect, Job, Run


@dataclass(kw_only=True)
class _Split:
    split: Path | None = None
    """A list of the classes to use, one a line."""


@dataclass(kw_only=True)
class EvalFewShot(_Split, Eval):
    shots: int | None = None
    """Examples of each class, by default 1; or rows of a task, by default as in the fit."""
    ways: int | None = None
    """Classes in an episode. By default, the most that the model takes."""
    episodes: int | None = None
    """Episodes to score. By default 10,000."""
    seed: int | None = None
    """The same seed gives the same episodes."""

    def summarise(self, figures: Figures) -> str:
        if "rmse" in figures:
            form, line = ".4g", "RMSE {rmse:.4g}, with {coverage:.1%} inside its 90% intervals"
        else:
            form, line = ".2%", "accuracy {accuracy:.2%} +- {interval:.2%}"
        setting = "{ways}-way {shots}-shot " if "ways" in figures else "From {shots} examples: "
        others = (f"{name} {value:{form}}" for name, value in figures["baselines"].items())
        return f"{(setting + line).format(**figures)}\nOn the same episodes: {', '.join(others)}"


@dataclass(kw_only=True)
class RunFewShot(Run):
    support: Path | None = None
    """The labelled examples of the new classes. A table of tasks holds its own."""


@dataclass(kw_only=True)
class InspectFewShot(_Split, Inspect):
    pass


JOB = Job(
    name="fewshot",
    model="EpisodeModel",
    fit=Command(FitFewShot, "fit.fit_fewshot"),
    eval=Command(EvalFewShot, "use.evaluate_fewshot"),
    run=Command(RunFewShot, "use.run_fewshot"),
    inspect=Command(InspectFewShot, "show.show_episode"),
    layer="snail",
)
