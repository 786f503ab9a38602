"""Training a stack of RTF blocks by gradient descent."""

import dataclasses
import math
import zlib
from collections.abc import Iterator
from functools import lru_cache
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from spirula.data.sequences import Example
from spirula.layers.base import device_of
from spirula.models import Classifier
from spirula.models.folder import open_as
from spirula.tasks.classify.options import FitClassify
from spirula.tasks.classify.reading import split
from spirula.tasks.classify.sizing import MANY, build, is_small_set, with_defaults
from spirula.tasks.classify.use import check_example, collate, score
from spirula.tasks.stacks import products_in
from spirula.training import processes
from spirula.training.optimizers import cosine, make_optimizer
from spirula.training.runner import Metric, Step, seeded, train

_BY_PLACE: dict[str, Any] = {"init": "long", "crop": 0.0}
_TRIAL_STEPS, _STEPS_A_MINUTE, _CLEARLY_LOWER = 400, 4000, 0.7
_BATCHES_SORTED = 4  # lengths are sorted within this many batches, to save on padding


def fit_stack(training: list[Example], held_out: list[Example], options: FitClassify) -> Classifier:
    """Train, and return the best weights, which are also saved in any `options.out`."""
    with seeded(options.seed):
        task = ClassifyTask(training, held_out, options)
    is_open = options.init is None and options.crop is None and options.constraint == "stable"
    if is_open and is_small_set(training) and _needs_places(task, options):
        with seeded(options.seed):
            task = ClassifyTask(training, held_out, dataclasses.replace(options, **_BY_PLACE))
    return open_as(Classifier, train(task, options))


def _needs_places(task: "ClassifyTask", options: FitClassify) -> bool:
    """Whether the class lies in where things happen, and not in shapes that may be anywhere.

    Few examples cannot teach a model both, so each gets a short trial on a part of them.
    """
    training, held_out = split(task.training, 0.3, options.seed)
    budget = options.steps or (options.minutes or 0) * _STEPS_A_MINUTE or task.default_steps
    steps, losses = min(_TRIAL_STEPS, int(budget) // 6), []
    if not held_out or steps < 20:
        return False
    for recipe in ({}, _BY_PLACE):
        with seeded(options.seed):
            quiet: dict[str, Any] = {"out": None, "quiet": True, "track": (), "resume": False}
            brief = dataclasses.replace(
                options, steps=steps, minutes=None, epochs=None, **quiet, **recipe
            )
            trial = ClassifyTask(training, [], brief)
            trial.validations = 1
            train(trial, brief)
        losses.append(score(trial.model.eval(), held_out)[1])
    return losses[1] < _CLEARLY_LOWER * losses[0]


class ClassifyTask:
    metric = Metric("validation_error", better="lower")

    def __init__(self, training: list[Example], held_out: list[Example], options: Any) -> None:
        self.lengths = np.array([max(map(len, example.parts)) for example in training])
        options = with_defaults(options, training, self.lengths)
        self.training, self.held_out, self.options = training, held_out, options
        self.batch_size = min(len(training), options.batch_size)
        self.model = build(training, self.lengths, self.batch_size, options)
        for example in training + held_out:
            check_example(self.model, example, training[0].where)
        places = {label: place for place, label in enumerate(self.model.labels)}
        self.answers = torch.tensor([places[str(example.label)] for example in training])
        self.batches_an_epoch = len(training) // self.batch_size
        # Few examples need many passes, and many examples need few.
        steps = max(min(2500, 25 * len(training)), 70 * len(training) ** 0.45)
        self.default_steps = math.ceil(
            options.epochs * self.batches_an_epoch if options.epochs else steps
        )
        self.validations = 16
        checksum = zlib.crc32(self.answers.numpy().data)
        for part in (part for example in training for part in example.parts):
            checksum = zlib.crc32(np.ascontiguousarray(part).data, checksum)
        self.fingerprint = f"{checksum:08x}"
        self._batches = lru_cache(1)(self._shuffle)

    def optimizer(self) -> torch.optim.Optimizer:
        options = self.options
        return make_optimizer(
            *(self.model, options.optimizer, options.learning_rate, options.weight_decay),
            filter_rate=options.filter_learning_rate,
            filter_decay=options.filter_weight_decay,
        )

    def schedule(self, done: float) -> float:
        return cosine(done, self.options.warmup)

    def losses(self, step: Step) -> Iterator[Tensor]:
        epoch, place = divmod(step.number, self.batches_an_epoch)
        rows = self._batches(epoch)[place]
        # A batch is cut by one share, so that lengths stay equal. A quarter of batches stay whole.
        kept = 1 - self.options.crop * max(0, step.random.uniform(-1 / 3, 1))
        draws = processes.own_batch(step.random.random((len(rows), 2)))
        rows = processes.own_batch(rows)
        parts = [
            self._vary(part, kept, *drawn)
            for row, drawn in zip(rows, draws, strict=True)
            for part in self.training[row].parts
        ]
        with products_in(self.options.precision, self.model):
            logits = self.model.logits(*collate(self.model, parts))
        answers, smoothing = (
            self.answers[rows].to(logits.device, non_blocking=True),
            self.options.smoothing,
        )
        losses = F.cross_entropy(
            logits.float(), answers, reduction="none", label_smoothing=smoothing
        )
        yield processes.mean(losses)

    def _shuffle(self, epoch: int) -> NDArray[np.int64]:
        """(batches, batch_size): each example at most once."""
        random, size = np.random.default_rng([self.options.seed, epoch, 1]), self.batch_size
        order = random.permutation(len(self.training))[: self.batches_an_epoch * size]
        pools = np.arange(len(order)) // (_BATCHES_SORTED * size)
        if len(self.training) >= MANY:  # or the same batches would keep recurring
            order = order[np.lexsort((self.lengths[order], pools))]
        return random.permutation(order.reshape(-1, size))

    def _vary(self, part: NDArray[Any], kept: float, place: float, loudness: float) -> NDArray[Any]:
        length = math.ceil(len(part) * kept)
        # Frames stay aligned, as channels may be interleaved. Audio gains from any shift.
        unit = 1 if self.model.sample_rate else self.model.frame
        part = part[int(place * (len(part) - length + 1)) // unit * unit :][:length]
        is_scaled = self.options.gain and not self.model.tokens
        return (
            part * np.float32(10 ** (self.options.gain * (2 * loudness - 1) / 20))
            if is_scaled
            else part
        )

    def validate(self) -> dict[str, float]:
        if not self.held_out:
            return {}
        confusion, loss = score(self.model, processes.own(self.held_out))
        sums = torch.tensor(
            [confusion.trace(), loss, confusion.sum()], device=device_of(self.model)
        )
        right, loss, count = processes.total(sums).tolist()
        return {"validation_error": 1 - right / count, "validation_loss": loss / count}
