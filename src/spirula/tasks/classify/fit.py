"""Fitting a classifier to labelled sequences, by the method that suits them."""

from typing import Any

from spirula.errors import SpirulaError
from spirula.models import Classifier
from spirula.models.folder import CONFIG
from spirula.tasks.classify.bank import fit_bank
from spirula.tasks.classify.options import FitClassify
from spirula.tasks.classify.reading import hold_out, read_training
from spirula.tasks.classify.sizing import MANY
from spirula.tasks.classify.stack import fit_stack
from spirula.training.checkpoint import CHECKPOINT, has_checkpoint
from spirula.training.runner import fitting

# A stack overtakes a bank at about so many examples, and far sooner on audio.
_ENOUGH_SEQUENCES, _ENOUGH_RECORDINGS = 3000, 400
_MOST_HELD_OUT = 2000  # examples


def fit_classifier(data: Any, labels: Any = None, **settings: Any) -> Classifier:
    """Fit a model that labels whole sequences.

    Args:
        data: An array of shape (examples, time) or (examples, time, channels), a list of sequences
            of any lengths, or a data frame with a sequence in each row. It may also be the path of
            a file or folder that holds the labels too, or a `FitClassify`.
        labels: The class of each sequence in memory, of shape (examples,).
        **settings: Any fields of `FitClassify`, such as `causal=True` or `out="model"`.

    Returns:
        The model, on the CPU and in evaluation mode. It is a `BankClassifier` if the method was a
        bank. If `out` is set, the model is also saved there.

    Example:
        >>> import numpy as np
        >>> from spirula.tasks import fit_classifier, predict
        >>> tones = np.sin(np.arange(50) * np.array([[0.2], [1.0]] * 5) + np.arange(10)[:, None])
        >>> model = fit_classifier(tones, ["slow", "fast"] * 5, quiet=True)
        >>> predict(model, np.cos(np.arange(50) * np.array([[1.0], [0.2]]))).tolist()
        ['fast', 'slow']
    """
    asked = FitClassify.of(data if labels is None else (data, labels), **settings)
    options, for_stack = asked.with_preset(), asked.stack_options()
    if options.method == "bank" and for_stack:
        raise SpirulaError(
            f"The option {for_stack[0]} applies only to a stack, and the method is a bank. "
            "Leave out one of the two."
        )
    with fitting(options):
        # Only a stack writes checkpoints, so a folder with a model and none may hold a bank.
        out = options.out if options.resume else None
        has_bank = out and (out / CONFIG).exists() and not (out / CHECKPOINT).exists()
        resumes_stack = out and not has_bank and has_checkpoint(out)
        training = read_training(options)
        enough = _ENOUGH_RECORDINGS if training[0].sample_rate else _ENOUGH_SEQUENCES
        is_open = options.method == "auto" and not for_stack and not resumes_stack
        if options.method == "bank" and resumes_stack:
            raise SpirulaError(f"Cannot resume {out} as a bank: it holds a stack's checkpoint.")
        if options.method == "bank" or (is_open and len(training) < enough):
            return fit_bank(*hold_out(training, options, 0), options)
        usual = min(0.05, _MOST_HELD_OUT / len(training)) * (len(training) >= MANY)
        return fit_stack(*hold_out(training, options, usual), options)
