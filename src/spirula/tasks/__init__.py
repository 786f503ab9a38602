"""The jobs: each one's settings, batches, loss and figures. Every command calls one of these."""

from importlib import import_module
from typing import TYPE_CHECKING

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


def __getattr__(name: str) -> object:
    """Jobs load on first use, the lightest first, so that commands start quickly."""
    if name in __all__:
        for home in ("signal", "few_shot", "signal_fit", "few_shot_fit", "inspection"):
            if hasattr(module := import_module(f"spirula.tasks.{home}"), name):
                return getattr(module, name)
    raise AttributeError(f"module 'spirula.tasks' has no attribute {name!r}")
