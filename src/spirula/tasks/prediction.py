"""One function for the predictions of any fitted model."""

import inspect
from typing import Any

from torch import nn

from spirula.errors import SpirulaError, check_names
from spirula.models.folder import Location, open_as
from spirula.tasks.jobs import job_of


def predict(model: nn.Module | Location, data: Any, **options: Any) -> Any:
    """Return a fitted model's predictions for data in memory or in a file.

    Args:
        model: What a fit returned, or the folder that it wrote.
        data: Inputs in any form that the model's fit takes, without targets or labels.
        options: Those of the function that does the work for this kind of model, such as
            `spirula.tasks.predict_signal`, `predict_classifier` or `predict_text`.

    Returns:
        For a signal model, its outputs at each step. For a classifier, the label of each sequence
        or, with `probabilities=True`, an array (examples, classes). For a language model, the
        text that follows the prompt.

    Example:
        >>> import numpy as np
        >>> from spirula.tasks import fit_signal, predict
        >>> u = np.random.default_rng(0).normal(size=2000)
        >>> y = np.convolve(u, [0.5, 0.3, 0.2])[:2000]
        >>> model = fit_signal(u, y, steps=10, quiet=True)
        >>> np.allclose(predict(model, u)[2:], y[2:], atol=0.01)
        True
    """
    model = open_as(nn.Module, model)
    job = job_of(model)
    if job is None or job.predict is None:
        advice = job.run if job and isinstance(job.run, str) else "Call the model on a tensor."
        raise SpirulaError(f"predict does not take a {type(model).__name__}. {advice}")
    function = job.load(job.predict)
    parameters = inspect.signature(function).parameters
    if all(one.kind is not one.VAR_KEYWORD for one in parameters.values()):
        check_names(f"predict, for a {type(model).__name__},", options, list(parameters)[2:])
    return function(model, data, **options)
