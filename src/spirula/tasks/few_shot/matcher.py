"""Training an embedding alone, and then a SNAIL on it that starts by matching examples."""

import zlib
from collections.abc import Iterator

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from spirula.data.classes import Classes
from spirula.errors import SpirulaError
from spirula.layers.base import device_of
from spirula.models import ConvEmbedding, FewShotModel, ResNetEmbedding
from spirula.models.few_shot import POSES
from spirula.models.snail import FEW_SHOT
from spirula.tasks.few_shot.episodes import (
    Indices,
    contrastive_loss,
    distort,
    draw_episodes,
    pick_examples,
)
from spirula.tasks.few_shot.learning import in_two_stages, own_generator
from spirula.tasks.few_shot.options import FitFewShot
from spirula.tasks.few_shot.reading import embed_all
from spirula.tasks.few_shot.scores import score_episodes
from spirula.tasks.stacks import build_snail
from spirula.training import processes
from spirula.training.devices import mixed_precision
from spirula.training.runner import Metric, Step, seeded
from spirula.training.soap import SOAP

_BATCH_PIXELS, _POOL_BATCHES = 384 * 28 * 28, 32
_SHARPNESS = 16.0  # of cosines, in the embedding's own loss
_EPISODES, _QUERIES = 12, 3  # in a step, and for each class
_MOST_STEPS, _EPOCHS = 20_000, 400


class MatcherTask:
    validations, metric = 20, Metric("validation_error", better="lower")

    def __init__(
        self, options: FitFewShot, embedding: nn.Module | None, training: Classes, held_out: Classes
    ) -> None:
        self.options, self.training, self.held_out = options, training, held_out
        self.examples = torch.from_numpy(self.training.examples)
        self.fingerprint = f"{zlib.crc32(np.ascontiguousarray(self.training.examples).data):08x}"
        self.poses = POSES if self.examples.dim() == 4 and options.turns else 1
        self.pool: Tensor | None = None
        self.held_vectors: Tensor | None = None
        self.batch = max(16, min(384, _BATCH_PIXELS // self.examples[0, 0].numel()))
        self.model = _build(options, embedding, self.examples[:2])
        is_trainable = any(weight.requires_grad for weight in self.model.embedding.parameters())
        self.share = options.embedding_share * is_trainable
        passes = _EPOCHS * len(self.examples) // self.batch
        self.default_steps = min(_MOST_STEPS if self.share else 3000, 500 + passes)

    def optimizer(self) -> torch.optim.Optimizer:
        rate, decay = self.options.learning_rate, self.options.weight_decay
        groups = [
            {"params": self.model.embedding.parameters(), "weight_decay": decay},
            {"params": self.model.snail.parameters(), "lr": self.options.snail_learning_rate},
        ]
        return SOAP(groups, rate)

    def schedule(self, done: float) -> float:
        return in_two_stages(done, self.share)

    def losses(self, step: Step) -> Iterator[Tensor]:
        yield processes.mean(self._loss(own_generator(step), step.done))

    def _loss(self, random: np.random.Generator, done: float) -> Tensor:
        if done < self.share:
            examples, _ = self._draw(random, self.batch // 2, 2)
            with mixed_precision(examples.device, self.options.precision):
                vectors = self.model.embedding(examples)
            return contrastive_loss(vectors, _SHARPNESS)
        if self.pool is None:
            self.pool = self._embed_pool()
        return self._episode_loss(random, self.pool)

    def _draw(
        self, random: np.random.Generator, classes: int, size: int
    ) -> tuple[Tensor, tuple[int, ...]]:
        """Examples of up to so many classes, in a row, and their (classes, size).

        An image in another pose is of another class.
        """
        counts, choices = self.training.counts, len(self.training.counts) * self.poses
        poses, chosen = np.divmod(random.choice(choices, min(classes, choices), False), len(counts))
        picks = pick_examples(random, counts, chosen, min(size, counts[chosen].min()))
        examples = self.examples[picks.ravel()].to(device_of(self.model), non_blocking=True)
        if examples.dim() == 4:
            each = torch.from_numpy(poses.repeat(picks.shape[1]))
            examples = distort(examples / 255, each, self.options.distortion)
        return examples, picks.shape

    @torch.no_grad()
    def _embed_pool(self) -> Tensor:
        """(classes, size, features). The embedding is now fixed, so one pool serves throughout."""
        size = 2 * (self.options.shots + _QUERIES)
        classes = max(self.options.ways, _POOL_BATCHES * self.batch // size)
        with seeded(self.options.seed):  # a resumed run makes the same pool
            examples, shape = self._draw(np.random.default_rng(self.options.seed), classes, size)
        self.model.embedding.eval()
        described = torch.cat([self.model.describe(part) for part in examples.split(self.batch)])
        self.model.fit_reduction(described.unflatten(0, shape))
        return self.model.reduce(described).view(*shape, -1)

    def _episode_loss(self, random: np.random.Generator, pool: Tensor) -> Tensor:
        classes, size, features = pool.shape
        most = self.options.ways
        ways = most if random.random() < 0.7 else int(random.integers(2, most + 1))
        shots = 1 if random.random() < 0.4 else int(random.integers(1, self.options.shots + 1))
        counts: Indices = np.full(classes, size)
        drawn = draw_episodes(random, counts, _EPISODES, ways, shots, min(_QUERIES, size - shots))
        support, labels, queries, answers = (torch.from_numpy(x).to(pool.device) for x in drawn)

        # Shuffled and flipped features keep every distance, and leave no class to memorise.
        signs = torch.randn(features).sign().to(pool)
        order = torch.randperm(features)
        support, queries = (
            pool.flatten(0, 1)[picks][..., order] * signs for picks in (support, queries)
        )
        # Some episodes stop early, so that classes have unequal counts.
        lengths = torch.randint(ways * shots // 2, 3 * ways * shots, (_EPISODES,)).clamp(
            1, ways * shots
        )
        read = (torch.arange(ways * shots) < lengths[:, None]).to(pool.device)
        known = (F.one_hot(labels, most) * read[..., None]).any(1)

        state = self.model.remember(support, labels, lengths=lengths)
        logits = self.model.answer(queries, state).masked_fill(~known[:, None], -1e4)
        answers = answers.masked_fill(~known.gather(1, answers), -100)
        return F.cross_entropy(logits.flatten(0, 1), answers.flatten())

    def validate(self) -> dict[str, float]:
        vectors, counts = self.held_vectors, self.held_out.counts
        if vectors is None:
            vectors = embed_all(self.model, self.held_out.examples)
            self.held_vectors = None if self.pool is None else vectors
        ways = min(self.options.ways, len(counts))
        errors = {
            shots: 1
            - score_episodes(
                self.model, vectors, counts, 20_000 // (ways * shots), ways, shots
            ).mean()
            for shots in sorted({1, self.options.shots})
        }
        named = {f"{shots}-shot_error": float(error) for shots, error in errors.items()}
        return {"validation_error": float(np.mean(list(errors.values()))), **named}


def _build(options: FitFewShot, embedding: nn.Module | None, sample: Tensor) -> FewShotModel:
    channels, size = sample.shape[1], sample.shape[-1]
    if embedding is None and sample.dim() == 2:
        embedding = nn.Identity()
    elif embedding is None:
        is_small = options.embedding == "conv"
        embedding = ConvEmbedding(channels, size) if is_small else ResNetEmbedding(channels)
    with torch.no_grad():
        vectors = embedding.cpu().eval()(sample.float())
    if vectors.dim() != 2:
        raise SpirulaError(
            f"The embedding must return (batch, features), not {tuple(vectors.shape)}."
        )
    posed = vectors.shape[1] if sample.dim() == 4 and options.turns else 0
    ways, features = options.ways, posed * 3 // 2 or vectors.shape[1]
    attention = f"attention({features + 16}, {max(32, ways)})"
    stack = options.stack or f"{attention} tc(16) {attention} tc(16) {attention}"
    sizes = features + ways, ways, ways * options.shots + 1, FEW_SHOT if stack == "paper" else stack
    steps = _EPISODES * ways * (options.shots + _QUERIES)
    snail = build_snail(
        options.device, steps, *sizes, temporal=options.temporal, window=options.window
    )
    model = FewShotModel(embedding, snail, sample.shape[1:], posed)
    model.start_as_matcher()
    return model
