"""The jobs: each one's settings, batches, loss and figures. Every command calls one of these."""

from typing import TYPE_CHECKING

from spirula.lazy import lazy_names

if TYPE_CHECKING:
    from spirula.tasks.classify.fit import fit_classifier
    from spirula.tasks.classify.use import evaluate_classifier, run_classifier
    from spirula.tasks.few_shot.fit import fit_fewshot
    from spirula.tasks.few_shot.use import evaluate_fewshot, run_fewshot
    from spirula.tasks.inspection import inspect_model
    from spirula.tasks.options import FitClassify, FitFewShot, FitPolicy, FitSignal, FitText
    from spirula.tasks.policy.fit import fit_policy
    from spirula.tasks.policy.use import evaluate_policy
    from spirula.tasks.signal.fit import fit_signal
    from spirula.tasks.signal.use import evaluate_signal, run_signal
    from spirula.tasks.text.fit import fit_text
    from spirula.tasks.text.use import evaluate_text, generate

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
_JOBS = "text", "signal", "few_shot", "classify", "policy"
__getattr__ = lazy_names(
    __name__,
    "options",
    *(f"{job}.{file}" for file in ("use", "fit") for job in _JOBS),
    "inspection",
)
