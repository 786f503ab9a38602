"""Training an RTF embedding on classes of sounds or time series, and then a classifier on it."""

import zlib
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from spirula.data.classes import Classes
from spirula.data.in_memory import Source, as_source
from spirula.data.sequences import Example, hold, read_examples
from spirula.layers.base import device_of
from spirula.models.in_context import check_examples
from spirula.models.sequence_embedding import SequenceEmbedding
from spirula.tasks.classify.use import axis_order
from spirula.tasks.few_shot import learning
from spirula.tasks.few_shot.episodes import Indices, contrastive_loss
from spirula.tasks.few_shot.options import FitFewShot
from spirula.tasks.few_shot.reading import group_sequences, in_batches, split_classes
from spirula.tasks.few_shot.sizing import model_of_classes, scaled_pools
from spirula.tasks.few_shot.synthetic import SyntheticClasses
from spirula.training import processes
from spirula.training.runner import Step, seeded
from spirula.training.soap import SOAP

_MOST_STEPS, _SPECTRA_A_SECOND = 2048, 80
_PAIRS, _FEWEST_UPDATES, _MOST_UPDATES, _HEAD_UPDATES = 64, 2500, 6000, 300
_SHARPNESS = 32.0  # of cosines, in the embedding's loss
_POOL_CLASSES = 256


class SequenceTask:
    validations, metric = 5, learning.LearningLabels.metric

    def __init__(self, options: FitFewShot, embedding: SequenceEmbedding | None) -> None:
        check_examples(options.ways * options.shots, "An episode")
        axes = axis_order(options.channels_first, options.channels_last)
        examples = hold(read_examples(options.data, held=True, channels_first=axes))
        self.options, self.embedding = options, embedding or _suited_to(examples)

        def read(path: Source, split: Path | None, _: Classes | None) -> Classes:
            is_data = path == as_source(options.data)
            found = examples if is_data else read_examples(path, held=True, channels_first=axes)
            return group_sequences(self.embedding, path, found, split, options.shots + 1)

        training, held_out = split_classes(options, read)
        if embedding is None:
            self.embedding.scaling.fit(torch.from_numpy(training.examples).flatten(0, 1).double())
        self.training, self.held_out = (
            SyntheticClasses(classes, self.embedding) for classes in (training, held_out)
        )
        self.model = model_of_classes(
            options, self.embedding.features, self.embedding, self.embedding.shape
        )
        self.unseen_classes = len(set(held_out.names) - set(training.names))
        self.head: learning.LearningLabels | None = None  # once the embedding is fixed
        self.fingerprint = f"{zlib.crc32(np.ascontiguousarray(training.examples).data):08x}"
        updates = min(_MOST_UPDATES, _FEWEST_UPDATES + len(training.examples))
        self.default_steps = updates if options.embedding_share else _HEAD_UPDATES

    def optimizer(self) -> torch.optim.Optimizer:
        own = set(self.embedding.parameters())
        groups = (
            [*self.embedding.parameters()],
            [w for w in self.model.parameters() if w not in own],
        )
        decay = self.options.weight_decay
        return SOAP(
            [{"params": g, "weight_decay": decay} for g in groups], self.options.learning_rate
        )

    def schedule(self, done: float) -> float:
        return learning.in_two_stages(done, self.options.embedding_share)

    def losses(self, step: Step) -> Iterator[Tensor]:
        random = learning.own_generator(step)
        if step.done < self.options.embedding_share:
            pairs = self.training.draw(random, _PAIRS, 2, self.options.distortion).flatten(0, 1)
            vectors = self.embedding(pairs.to(device_of(self.model), non_blocking=True))
            yield processes.mean(contrastive_loss(vectors, _SHARPNESS))
        else:
            self.head = self.head or self._fit_head()
            yield processes.mean(self.head.loss(random))

    def validate(self) -> dict[str, float]:
        return (self.head or self._fit_head()).validate()

    @torch.no_grad()
    def _fit_head(self) -> learning.LearningLabels:
        """Fit the plain classifiers to the embedding as it now is, and prepare SNAIL's episodes."""
        with seeded(self.options.seed):  # a resumed run makes the same pools
            parts = [
                self._embed(self.training, self.options.distortion),
                self._embed(self.held_out, 0),
            ]
        source = learning.Source(
            *scaled_pools(self.model, parts), unseen_classes=self.unseen_classes
        )
        return learning.LearningLabels(self.model, source, self.options)

    def _embed(self, classes: SyntheticClasses, distortion: float) -> tuple[Tensor, Indices]:
        size = min(self.options.shots + 3, int(classes.counts.min()))
        count, random = (
            max(_POOL_CLASSES, self.options.ways),
            np.random.default_rng(self.options.seed),
        )
        examples = classes.draw(random, count, size, distortion).flatten(0, 1)
        batches = in_batches(examples, device_of(self.model))
        return torch.cat([self.model.describe(x).cpu() for x in batches]), np.full(count, size)


def _suited_to(examples: list[Example]) -> SequenceEmbedding:
    rates = [example.sample_rate for example in examples if example.sample_rate]
    lengths = [len(example.parts[0]) / (example.sample_rate or 1) for example in examples]
    steps = np.median(lengths)
    steps = np.clip(steps * _SPECTRA_A_SECOND, 32, 256) if rates else np.clip(steps, 8, _MOST_STEPS)
    return SequenceEmbedding(examples[0].parts[0].shape[1], int(steps), min(rates, default=None))
