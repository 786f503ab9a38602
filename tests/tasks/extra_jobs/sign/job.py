"""A whole job in one folder: tell the sign of each number in a file."""

from dataclasses import dataclass
from pathlib import Path

from tyro.conf import Positional

from spirula.tasks.jobs import Command, Eval, Job, Run
from spirula.training.options import Training


@dataclass
class FitSign(Training):
    """Learn to tell positive numbers from negative ones."""

    data: Positional[Path]
    """A file of numbers."""


@dataclass(kw_only=True)
class EvalSign(Eval):
    margin: float = 0.0
    """Leave out numbers this near to zero."""

    def summarise(self, figures):
        return f"{figures['accuracy']:.0%} of {figures['count']} signs are right"


JOB = Job(
    name="sign",
    model="Linear",
    fit=Command(FitSign, "work.fit_sign"),
    eval=Command(EvalSign, "work.evaluate_sign"),
    run=Command(Run, "work.run_sign"),
)
