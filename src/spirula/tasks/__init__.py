"""Fit, score and run models from Python. Each command of `spirula` is a function here.

The `fit_*` functions train a model on data in memory or in files, and take the fields of the
matching `Fit*` class as keywords. `predict` returns a fitted model's predictions, `evaluate_*`
scores it, and `run_*` streams a file or a pipe through it.
"""

from collections.abc import Callable
from functools import partial
from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:  # only editors and type checkers read these, and a job works without them
    from spirula.data.in_memory import Audio as Audio
    from spirula.tasks.classify.fit import fit_classifier as fit_classifier
    from spirula.tasks.classify.options import FitClassify as FitClassify
    from spirula.tasks.classify.use import evaluate_classifier as evaluate_classifier
    from spirula.tasks.classify.use import predict_classifier as predict_classifier
    from spirula.tasks.classify.use import run_classifier as run_classifier
    from spirula.tasks.few_shot.fit import fit_fewshot as fit_fewshot
    from spirula.tasks.few_shot.options import FitFewShot as FitFewShot
    from spirula.tasks.few_shot.use import evaluate_fewshot as evaluate_fewshot
    from spirula.tasks.few_shot.use import predict_fewshot as predict_fewshot
    from spirula.tasks.few_shot.use import run_fewshot as run_fewshot
    from spirula.tasks.inspection import inspect_model as inspect_model
    from spirula.tasks.policy.fit import fit_policy as fit_policy
    from spirula.tasks.policy.options import FitPolicy as FitPolicy
    from spirula.tasks.policy.use import evaluate_policy as evaluate_policy
    from spirula.tasks.prediction import predict as predict
    from spirula.tasks.signal.fit import fit_signal as fit_signal
    from spirula.tasks.signal.options import FitSignal as FitSignal
    from spirula.tasks.signal.use import evaluate_signal as evaluate_signal
    from spirula.tasks.signal.use import predict_signal as predict_signal
    from spirula.tasks.signal.use import run_signal as run_signal
    from spirula.tasks.text.fit import fit_text as fit_text
    from spirula.tasks.text.options import FitText as FitText
    from spirula.tasks.text.use import evaluate_text as evaluate_text
    from spirula.tasks.text.use import generate as generate
    from spirula.tasks.text.use import predict_text as predict_text


def _loaders() -> dict[str, Callable[[], Any]]:
    """Each public name, and what imports it. A program loads only the job that it uses."""
    from spirula.tasks.jobs import Command, find_jobs

    loaders: dict[str, Callable[[], Any]] = {
        "Audio": partial(_load, "data.in_memory", "Audio"),
        "inspect_model": partial(_load, "tasks.inspection", "inspect_model"),
        "predict": partial(_load, "tasks.prediction", "predict"),
    }
    for job in find_jobs().values():
        loaders[job.fit.flags.__name__] = partial(getattr, job.fit, "flags")
        for command in (job.fit, job.eval, job.run):
            if isinstance(command, Command):
                loaders[command.function.rsplit(".", 1)[1]] = partial(job.load, command)
        if job.predict:
            loaders[job.predict.rsplit(".", 1)[1]] = partial(job.load, job.predict)
    return loaders


def _load(home: str, name: str) -> Any:
    return getattr(import_module(f"spirula.{home}"), name)


def __getattr__(name: str) -> Any:
    if name == "__all__":
        return __dir__()
    if name.startswith("_") or name not in (loaders := _loaders()):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return loaders[name]()


def __dir__() -> list[str]:
    return sorted(_loaders())
