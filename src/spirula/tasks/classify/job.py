"""The classifier's record, and its flags for the commands on a saved model."""

from dataclasses import dataclass
from typing import Literal

from spirula.tasks.classify.options import FitClassify
from spirula.tasks.jobs import Command, Eval, Figures, Job, Run

_WIDEST_MATRIX = 40


@dataclass(kw_only=True)
class _Axes:
    channels_first: bool = False
    """Read a 3-D array as (examples, channels, time). By default, the model's channels tell."""
    channels_last: bool = False
    """Read a 3-D array as (examples, time, channels)."""


@dataclass(kw_only=True)
class EvalClassify(_Axes, Eval):
    def summarise(self, figures: Figures) -> str:
        title = "Accuracy {accuracy:.2%} on {examples} examples".format(**figures)
        if len(labels := figures["labels"]) > _WIDEST_MATRIX:
            return f"{title}. --json has the confusion matrix."
        rows = [["true \\ predicted", *labels]]
        rows += [
            [label, *map(str, row)] for label, row in zip(labels, figures["confusion"], strict=True)
        ]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        return "\n".join([title, "", *("  ".join(map(str.rjust, row, widths)) for row in rows)])


@dataclass(kw_only=True)
class RunClassify(_Axes, Run):
    raw: Literal["f32le", "s16le"] | None = None
    """Read and write pipes as interleaved samples in this format, not as rows of text."""


JOB = Job(
    name="classify",
    model="Classifier",
    fit=Command(FitClassify, "fit.fit_classifier"),
    eval=Command(EvalClassify, "use.evaluate_classifier"),
    run=Command(RunClassify, "use.run_classifier"),
    predict="use.predict_classifier",
)
