"""The jobs: each one's settings, batches, loss and figures. Every command calls one of these."""

from typing import TYPE_CHECKING

from spirula.lazy import lazy_names
from spirula.tasks.options import FitClassify, FitFewShot, FitPolicy, FitSignal, FitText

if TYPE_CHECKING:
    from spirula.tasks.classify import evaluate_classifier, run_classifier
    from spirula.tasks.classify_fit import fit_classifier
    from spirula.tasks.few_shot import evaluate_fewshot, run_fewshot
    from spirula.tasks.few_shot_fit import fit_fewshot
    from spirula.tasks.inspection import inspect_model
    from spirula.tasks.policy import evaluate_policy
    from spirula.tasks.policy_fit import fit_policy
    from spirula.tasks.signal import evaluate_signal, run_signal
    from spirula.tasks.signal_fit import fit_signal
    from spirula.tasks.text import evaluate_text, generate
    from spirula.tasks.text_fit import fit_text

__all__ = [
    "FitClassify",
    "FitFewShot",
    "FitPolicy",
    "FitSignal",
    "FitText",
    "evaluate_classifier",
    "evaluate_fewshot",
    "evaluate_policy",
    "evaluate_signal",
    "evaluate_text",
    "fit_classifier",
    "fit_fewshot",
    "fit_policy",
    "fit_signal",
    "fit_text",
    "generate",
    "inspect_model",
    "run_classifier",
    "run_fewshot",
    "run_signal",
]


# The lightest first, so that commands start quickly.
__getattr__ = lazy_names(
    __name__,
    "text",
    "signal",
    "few_shot",
    "classify",
    "signal_fit",
    "text_fit",
    "classify_fit",
    "policy_fit",
    "policy",
    "few_shot_fit",
    "inspection",
)
