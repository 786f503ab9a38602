"""The jobs: each one's settings, batches, loss and figures. Every command calls one of these."""

from typing import TYPE_CHECKING

from spirula.lazy import lazy_names
from spirula.tasks.options import FitFewShot, FitSignal

if TYPE_CHECKING:
    from spirula.tasks.few_shot import evaluate_fewshot, run_fewshot
    from spirula.tasks.few_shot_fit import fit_fewshot
    from spirula.tasks.inspection import inspect_model
    from spirula.tasks.signal import evaluate_signal, run_signal
    from spirula.tasks.signal_fit import fit_signal

__all__ = [
    "FitFewShot",
    "FitSignal",
    "evaluate_fewshot",
    "evaluate_signal",
    "fit_fewshot",
    "fit_signal",
    "inspect_model",
    "run_fewshot",
    "run_signal",
]


# The lightest first, so that commands start quickly.
__getattr__ = lazy_names(__name__, "signal", "few_shot", "signal_fit", "few_shot_fit", "inspection")
