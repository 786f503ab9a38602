"""Fitting a `LanguageModel` to text."""

import math
import zlib
from collections.abc import Iterator
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from spirula.data.tokens import Ids, find_tokenizer, holds_ids, read_tokens, text_source
from spirula.errors import SpirulaError
from spirula.layers.base import device_of
from spirula.models import LanguageModel
from spirula.models.folder import open_as
from spirula.tasks.stacks import check_step_size, products_in
from spirula.tasks.text.options import FitText
from spirula.tasks.text.use import score, token_losses
from spirula.training import processes
from spirula.training.optimizers import make_optimizer, rise_and_fall
from spirula.training.runner import Metric, Step, fitting, seeded, train

_EPOCHS, _FEWEST_STEPS, _MOST_STEPS = 8, 100, 5000
_MOST_VALIDATED = 1 << 18  # validate on this many tokens, spread evenly over the held-out text


def fit_text(data: Any, **settings: Any) -> LanguageModel:
    """Train a language model.

    Args:
        data: Text, as a string, bytes or a list of lines; token ids, as an array, a tensor or a
            list; or the path of a text file or of an .npy file of ids. A string is taken for a path
            unless it has a line break or more than 255 characters. It may also be a `FitText`.
        settings: Any fields of `FitText`, such as `steps`, `context` or `out`. Nothing is written
            unless `out` names a folder.

    Returns:
        The model with the lowest validation loss, on the CPU and in evaluation mode.

    Example:
        >>> from spirula.tasks import fit_text, predict
        >>> sizes = {"width": 16, "blocks": 1, "context": 32}
        >>> model = fit_text("tick tock\\n" * 200, **sizes, steps=80, quiet=True)
        >>> predict(model, "tick tock\\ntick", tokens=5, temperature=0)
        ' tock'
    """
    options: Any = FitText.of(data, **settings).with_preset()
    with fitting(options):
        training, held_out, tokenizer, vocabulary = read_text(options)
        task = TextTask(_build(options, tokenizer, vocabulary), training, held_out, options)
        return open_as(LanguageModel, train(task, options))


def _build(options: Any, tokenizer: str, vocabulary: int) -> LanguageModel:
    width, layers = options.width, options.width * options.blocks
    weights = width * vocabulary + layers * (12 * width + 2 * options.state_size)
    values = options.batch_size * options.context * (20 * layers + 3 * vocabulary)
    check_step_size(weights, values, options.device)
    names = "width", "blocks", "state_size", "context", "dropout", "constraint"
    sizes = {name: getattr(options, name) for name in names}
    with seeded(options.seed):
        return LanguageModel(vocabulary, tokenizer=tokenizer, **sizes)


def read_text(options: Any) -> tuple[Ids, Ids, str, int]:
    """The ids to train and to validate on, what they stand for, and how many there can be."""
    data, validation, vocabulary = text_source(options.data), options.validation, options.vocabulary
    if options.preset:
        data, validation = (_wikitext(Path(str(data)), part) for part in ("train", "valid"))
    if holds_ids(data) and not options.tokenizer:
        tokenizer = "ids"
    elif vocabulary is not None:
        raise SpirulaError("vocabulary applies only to token ids. For text, the tokenizer sets it.")
    else:
        tokenizer, vocabulary = (
            find_tokenizer(options.tokenizer) if options.tokenizer else ("bytes", 256)
        )
    training = read_tokens(data, tokenizer, vocabulary)
    if isinstance(validation, Real):
        cut = int(len(training) * (1 - float(validation)))
        training, held_out = training[:cut], training[cut:]
    else:
        other = text_source(validation, "the validation data")
        held_out = read_tokens(other, tokenizer, vocabulary)
    if len(training) <= options.context or len(held_out) < 2:
        raise SpirulaError(
            f"{data} gives {len(training)} tokens to train on and {len(held_out)} to validate, too "
            f"few for a context of {options.context}."
        )
    vocabulary = vocabulary or max(2, int(training.max()) + 1, int(held_out.max()) + 1)
    return training, held_out, tokenizer, vocabulary


def _wikitext(folder: Path, part: str) -> Path:
    for suffix in ("raw", "tokens"):
        if (path := folder / f"wiki.{part}.{suffix}").is_file():
            return path
    raise SpirulaError(
        f"{folder} has no wiki.{part}.raw. Name the folder that the data unpacks to."
    )


class TextTask:
    metric = Metric("validation_loss", better="lower")

    def __init__(self, model: nn.Module, training: Ids, held_out: Ids, options: Any) -> None:
        self.model, self.training, self.held_out, self.options = model, training, held_out, options
        epoch = len(training) / (options.batch_size * options.context)
        usual = np.clip(_EPOCHS * epoch, _FEWEST_STEPS, _MOST_STEPS)
        self.default_steps = math.ceil(options.epochs * epoch if options.epochs else usual)
        self.validations = 10
        sample = np.ascontiguousarray(training[:: 1 + len(training) // (1 << 24)])
        self.fingerprint = f"{len(training)}-{zlib.crc32(sample.data):08x}"

    def optimizer(self) -> torch.optim.Optimizer:
        options = self.options
        return make_optimizer(
            self.model, options.optimizer, options.learning_rate, options.weight_decay
        )

    def schedule(self, done: float) -> float:
        return rise_and_fall(done)

    def losses(self, step: Step) -> Iterator[Tensor]:
        options = self.options
        starts = step.random.integers(len(self.training) - options.context, size=options.batch_size)
        with products_in(options.precision, self.model):
            losses = token_losses(self.model, self.training, processes.own_batch(starts))
        yield processes.mean(losses)

    def validate(self) -> dict[str, float]:
        stride = self.options.context * math.ceil(len(self.held_out) / _MOST_VALIDATED)
        starts = processes.own(range(0, len(self.held_out) - 1, stride))
        sums = score(self.model, self.held_out, starts).float().to(device_of(self.model))
        loss, count = processes.total(sums).tolist()
        return {"validation_loss": loss / count}
