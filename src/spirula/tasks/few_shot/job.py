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
    """Examples of each class. By default 1."""
    ways: int | None = None
    """Classes in an episode. By default, the most that the model takes."""
    episodes: int | None = None
    """Episodes to score. By default 10,000."""
    seed: int | None = None
    """The same seed gives the same episodes."""

    def summarise(self, figures: Figures) -> str:
        return "{ways}-way {shots}-shot accuracy {accuracy:.2%} +- {interval:.2%}".format(**figures)


@dataclass(kw_only=True)
class RunFewShot(Run):
    support: Path
    """A folder or zip with a sub-folder of examples for each class."""


@dataclass(kw_only=True)
class InspectFewShot(_Split, Inspect):
    pass


JOB = Job(
    name="fewshot",
    model="FewShotModel",
    fit=Command(FitFewShot, "fit.fit_fewshot"),
    eval=Command(EvalFewShot, "use.evaluate_fewshot"),
    run=Command(RunFewShot, "use.run_fewshot"),
    inspect=Command(InspectFewShot, "show.show_episode"),
    layer="snail",
)
