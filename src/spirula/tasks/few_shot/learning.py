"""Training SNAIL from random weights to adapt to a task, on episodes of many tasks."""

import itertools
import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from spirula.layers.base import device_of
from spirula.models import FewShotClassifier, FewShotRegressor
from spirula.models.in_context import InContextModel
from spirula.models.plain_fits import (
    BARRED,
    blend_weights,
    global_logistic,
    likeliest_weights,
    ridge_from_products,
)
from spirula.tasks.few_shot.episodes import Episodes
from spirula.tasks.few_shot.options import FitFewShot
from spirula.tasks.few_shot.pools import Batch, Pool
from spirula.tasks.few_shot.scores import SPREADS_FOR_90
from spirula.training import processes
from spirula.training.optimizers import make_optimizer, rise_and_fall
from spirula.training.runner import Metric, Step

QUERIES, _QUERIES_A_CLASS = 12, 3
STEP_ROWS, _STEP_CELLS = 768, 6144  # through the SNAIL of rows, and through that of columns
_MOST_STEPS, _FEWEST_STEPS, _PASSES = 4000, 200, 300
_CHECKED_ROWS = 16_000  # in the episodes that validate, and in those that tune a plain fit
MANY_TASKS, _FEW_CLASSES = 1000, 3
_MIXED_TASKS, _LOGISTIC_VALUES = 2000, 1 << 20  # the most that those fits read
_GAIN, _SLOPES, _OFFSET, _SHIFT = 0.5, 1.5, 1.0, 2.5  # the largest spreads of those changes
_USUAL, _PLAIN = 0.7, 0.4  # the shares of steps with the model's shots, and of unchanged tasks
_CPU = torch.device("cpu")


@dataclass(frozen=True)
class Source:
    """`renew`, where tasks are endless, draws so many new ones. `training` is then a sample.

    If an embedding was trained on the training classes, only others can show what suits new ones.
    `unseen_classes` then counts the real classes of that kind from which `held_out` is made.
    """

    training: Pool
    held_out: Pool
    renew: Callable[[np.random.Generator, int], Pool] | None = None
    unseen_classes: int | None = None


def own_generator(step: Step) -> np.random.Generator:
    """Each process draws its own episodes."""
    return step.random.spawn(processes.index())[-1] if processes.index() else step.random


def in_two_stages(done: float, share: float) -> float:
    """A schedule for the first `share` of a run, and the same again for the rest."""
    return rise_and_fall(done / share if done < share else (done - share) / (1 - share))


class _Learning(ABC):
    model: InContextModel
    validations, metric = 12, Metric("validation_loss", better="lower")

    def __init__(self, model: InContextModel, source: Source, options: FitFewShot) -> None:
        self.model, self.source, self.options = model, source, options
        training, self.has_classes = source.training, source.training.targets is None
        self.fingerprint = f"{zlib.crc32(training.counts.data, _checksum(training)):08x}"
        self.queries = _QUERIES_A_CLASS if self.has_classes else QUERIES
        self.rows = (options.shots + self.queries) * (options.ways if self.has_classes else 1)
        self.step_rows = STEP_ROWS
        if isinstance(model, FewShotClassifier):
            self.step_rows = min(STEP_ROWS, _STEP_CELLS // model.columns)
        self.episodes = max(2, self.step_rows // self.rows)
        steps = _FEWEST_STEPS + _PASSES * len(training.vectors) // STEP_ROWS
        self.default_steps = _MOST_STEPS if source.renew else min(_MOST_STEPS, steps)
        self.checks = list(self._fixed_batches(source.held_out))

    def _fixed_batches(self, pool: Pool) -> Iterator[Batch]:
        """Episodes of the model's shots and, of classes, of one shot too."""
        random, shots = np.random.default_rng(0), self.options.shots
        settings = sorted({1, shots}) if self.has_classes else [shots]
        count = max(16, _CHECKED_ROWS // (self.rows * len(settings)))
        for size in settings:
            drawn = pool.draw(random, count, size, self.queries, self.options.ways)
            yield from pool.batches(drawn, _CPU)

    def _checks(self) -> Iterator[Batch]:
        device = device_of(self.model)
        return (Batch(*(part.to(device) for part in batch)) for batch in self.checks)

    def optimizer(self) -> torch.optim.Optimizer:
        options = self.options
        return make_optimizer(self.model, "soap", options.learning_rate, options.weight_decay)

    def schedule(self, done: float) -> float:
        return rise_and_fall(done)

    def losses(self, step: Step) -> Iterator[Tensor]:
        yield processes.mean(self.loss(own_generator(step)))

    def _batch(self, random: np.random.Generator) -> Batch:
        renew = self.source.renew
        pool = renew(random, self.episodes) if renew else self.source.training
        return pool.gather(self._draw(random, pool), device_of(self.model))

    def _draw(self, random: np.random.Generator, pool: Pool) -> Episodes:
        """Most steps have the model's shots. The others prepare it for fewer, and for more."""
        shots, ways, is_usual = self.options.shots, self.options.ways, random.random() < _USUAL
        if self.has_classes and not is_usual:
            shots, ways = int(random.integers(1, shots + 1)), int(random.integers(2, ways + 1))
        elif not is_usual:
            shots = int(random.integers(min(2 * shots + 1, pool.counts.max())))
        drawn = pool.draw(random, self.episodes, shots, self.queries, ways)
        if self.has_classes and not is_usual:  # classes may have unequal counts
            kept = int(random.integers(ways * shots // 2, ways * shots)) + 1
            drawn = drawn._replace(support=drawn.support[:, :kept], labels=drawn.labels[:, :kept])
        return drawn

    @abstractmethod
    def loss(self, random: np.random.Generator) -> Tensor: ...

    @abstractmethod
    def validate(self) -> dict[str, float]:
        """Set the model's trust from the held-out tasks, and score it on them."""


def _checksum(pool: Pool) -> int:
    """Of the targets, and of the vectors roughly, since their last digits vary by machine."""
    rough = np.ascontiguousarray(pool.vectors[:, 0].numpy() > 0.123)
    return zlib.crc32(b"" if pool.targets is None else pool.targets.data, zlib.crc32(rough.data))


class LearningNumbers(_Learning):
    model: FewShotRegressor

    def __init__(self, model: FewShotRegressor, source: Source, options: FitFewShot) -> None:
        super().__init__(model, source, options)
        model.fit_line(source.training.vectors, torch.as_tensor(source.training.targets))
        self._tune_ridge()
        self._fit_mixed_model()
        # How much each input's level differs between tasks. In all, each has a variance of 1.
        within = _deviations(Pool(source.training.vectors, source.training.counts)).square().sum(0)
        within /= len(source.training.vectors) - len(source.training.counts)
        self.drift = (source.training.vectors.var(0) - within).clamp(min=0).sqrt()
        self.varied = 0 if source.renew else max(0, 1 - len(source.training.counts) / MANY_TASKS)

    def _in_residuals(self, batch: Batch) -> Batch:
        examples, targets, queries, answers = batch
        residuals = self.model.residuals
        return Batch(examples, residuals(examples, targets), queries, residuals(queries, answers))

    def _tune_ridge(self) -> None:
        batches = map(self._in_residuals, self._fixed_batches(self.source.training))
        parts = (
            (x.double() @ x.double().mT, y, queries.double() @ x.double().mT, answers)
            for x, y, queries, answers in batches
        )
        gram, targets, cross, answers = map(torch.cat, zip(*parts, strict=True))

        def error(penalties: Tensor) -> float:
            return float((ridge_from_products(gram, targets, cross, penalties) - answers).norm())

        slopes = [1e-6, 1e-4, 1e-3, *np.logspace(-2, 3, 16), 1e6]
        grid = torch.tensor([*itertools.product(slopes, [1e-6, 0.03, 0.3, 1, 3, 30, 1e6])])
        self.model.penalties.copy_(min(grid, key=error))

    def _fit_mixed_model(self) -> None:
        model, pool = self.model, self.source.training
        if model.mixed is not None:
            residuals = model.residuals(pool.vectors, torch.as_tensor(pool.targets))
            every, counts = 1 + len(pool.counts) // _MIXED_TASKS, pool.counts.tolist()
            model.mixed.fit(pool.vectors.split(counts)[::every], residuals.split(counts)[::every])

    def loss(self, random: np.random.Generator) -> Tensor:
        members = range(self.model.members)
        return torch.stack([self._member_loss(n, self._batch(random)) for n in members]).mean()

    def _member_loss(self, member: int, batch: Batch) -> Tensor:
        examples, targets, queries, answers = self._in_residuals(batch)
        if self.varied:
            count = examples.shape[1]
            x, y = self._vary(torch.cat([examples, queries], 1), torch.cat([targets, answers], 1))
            examples, queries, targets, answers = (
                x[:, :count], x[:, count:], y[:, :count], y[:, count:]
            )  # fmt: skip
        mean, log_spread = self.model.read_by(member, examples, targets, queries)
        errors = (mean - answers).square()
        likelihood = log_spread + errors.detach() * (-2 * log_spread).exp() / 2
        # The root keeps the means' gradient above the spreads' as the errors shrink.
        loss = (errors.mean() + 1e-12).sqrt() + 0.02 * likelihood.mean()
        # With fewer examples the errors are mostly noise, so they count for less.
        return loss if examples.shape[1] >= self.options.shots else loss / 5

    def _vary(self, x: Tensor, residuals: Tensor) -> tuple[Tensor, Tensor]:
        """Few tasks would be memorised, so each gets another gain, slopes and levels."""
        model, chance = self.model, torch.rand(len(x), 1, 1).to(x)
        size = ((chance - _PLAIN) / (1 - _PLAIN)).clamp(min=0) * self.varied

        def noise(*shape: int) -> Tensor:
            return torch.randn(len(x), *shape).to(x) * size

        gain = (noise(1, model.outputs) * _GAIN).exp()
        line = (model.line / model.residual_scaling.spread).to(x)
        slopes = noise(*line.shape) * _SLOPES / (model.features + 4) ** 0.5 + line * (gain - 1)
        residuals = residuals * gain + x @ slopes + noise(1, model.outputs) * _OFFSET
        return x + noise(1, model.features) * self.drift.to(x) * _SHIFT, residuals

    def validate(self) -> dict[str, float]:
        model, parts = self.model, []
        for *given, answers in map(self._in_residuals, self._checks()):
            found = answers, model.plain_fit(*given), *model.read(*given)
            parts.append(torch.stack(found).flatten(1, 2))
        answers, plain, mean, log_spread = torch.cat(parts, dim=1)
        gain, lack = mean - plain, answers - plain
        model.trust.copy_(((gain * lack).sum() / (gain.square().sum() + 1e-20)).clamp(0, 1))
        errors = lack - model.trust * gain
        ratios = errors.abs() / log_spread.exp()
        # As in conformal prediction, few held-out tasks call for a higher quantile.
        share = min(0.93, 0.9 * (1 + 1 / len(self.source.held_out.counts)))
        model.widening.copy_(ratios.float().quantile(share, dim=0) / SPREADS_FOR_90)
        named = {"rmse": errors, "snail_rmse": answers - mean, "plain_rmse": lack}
        units = model.residual_scaling.spread
        figures = {name: float((e * units).square().mean().sqrt()) for name, e in named.items()}
        # Where the plain fit suffices, all weights tie, but SNAIL still gives the spreads.
        loss = figures["rmse"] + figures["snail_rmse"] / 100
        return {"validation_loss": loss, **figures, "trust": float(model.trust)}


class LearningLabels(_Learning):
    model: FewShotClassifier

    def __init__(self, model: FewShotClassifier, source: Source, options: FitFewShot) -> None:
        super().__init__(model, source, options)
        self.default_steps = (self.default_steps + 1) // 2  # a step costs more
        model.fit_basis(source.training.vectors)
        # Fits would flatter themselves on their own groups, so others give them their weights.
        first, rest = source.training.halves()
        self.evidence = 1.0  # how far to move from logistic regression, to what those groups favour
        if (count := source.unseen_classes) is not None:
            first, rest = source.training, source.held_out
            self.evidence = count / (count + _FEW_CLASSES)
        self._fit_plain(first)
        self._weigh_plain(rest)
        if first is not source.training:
            self._fit_plain(source.training)

    def _fit_plain(self, pool: Pool) -> None:
        self.model.blend.fit_axes(_deviations(pool))
        if self.model.labels:
            every = (
                1
                + len(pool.vectors) * max(self.model.features, self.model.ways) // _LOGISTIC_VALUES
            )
            x, y = pool.vectors[::every], torch.as_tensor(pool.targets)[::every]
            self.model.line.copy_(global_logistic(x, y, self.model.ways))

    def _weigh_plain(self, pool: Pool) -> None:
        model, parts, device = self.model, [], device_of(self.model)
        for batch in self._fixed_batches(pool):
            examples, labels, queries, answers = (part.to(device) for part in batch)
            one_hot = F.one_hot(labels, model.ways).to(examples)
            barred = model.barred(one_hot).expand(-1, answers.shape[1], -1)
            kept = ~barred.gather(2, answers[..., None])[..., 0]
            found = model.blend.terms(examples, one_hot, queries), barred, answers
            parts.append([x[kept].cpu() for x in (*found, model.global_logits(queries))])
        terms, barred, answers, shared = map(torch.cat, zip(*parts, strict=True))
        weights = blend_weights(terms, barred, answers, self.evidence)
        model.blend.weights.copy_(weights)
        if model.labels:
            both = torch.stack([terms @ weights.to(terms), shared], dim=2)
            model.shares.copy_(likeliest_weights(both, barred, answers))

    def loss(self, random: np.random.Generator) -> Tensor:
        examples, labels, queries, answers = self._batch(random)
        if not self.model.labels and not self.has_classes:  # a label's place means nothing
            places = torch.rand(len(labels), self.model.ways).argsort(1).to(labels.device)
            labels, answers = places.gather(1, labels), places.gather(1, answers)
        flips: Tensor | float = 1
        if self.has_classes:  # with columns flipped at random, there is no class to memorise
            flips = torch.randn(len(labels), 1, self.model.columns).sign().to(examples)
        return _label_loss(self.model.logits(examples, labels, queries, flips)[1], answers)

    def validate(self) -> dict[str, float]:
        parts = [(*self.model.logits(*batch[:3]), batch.answers) for batch in self._checks()]
        plain, learned, answers = (
            torch.cat([part.flatten(0, 1) for part in column])[None]
            for column in zip(*parts, strict=True)
        )
        shares = np.linspace(0, self.evidence, 9).tolist()
        losses = {
            share: float(_label_loss(plain.lerp(learned, share), answers)) for share in shares
        }
        trust = min(losses, key=losses.__getitem__)
        self.model.trust.fill_(trust)
        found = {"validation_error": plain.lerp(learned, trust), "plain_error": plain}
        errors = {k: float((x.argmax(2) != answers).float().mean()) for k, x in found.items()}
        return {"validation_loss": losses[trust], **errors, "trust": trust}


def _label_loss(logits: Tensor, answers: Tensor) -> Tensor:
    """The cross-entropy, over the queries whose label is not barred."""
    losses = F.cross_entropy(logits.flatten(0, 1), answers.flatten(), reduction="none")
    is_open = logits.gather(2, answers[..., None]).flatten() > BARRED / 2
    return (losses * is_open).sum() / is_open.sum().clamp(min=1)


def _deviations(pool: Pool) -> Tensor:
    """Each vector, less the mean of those with its label in its group."""
    groups = np.arange(len(pool.counts)).repeat(pool.counts)
    if pool.targets is not None:
        groups = np.unique(groups * (pool.targets.max() + 1) + pool.targets, return_inverse=True)[1]
    index = torch.from_numpy(groups)
    sums = pool.vectors.new_zeros(groups.max() + 1, pool.vectors.shape[1])
    return (
        pool.vectors - (sums.index_add(0, index, pool.vectors) / index.bincount()[:, None])[index]
    )
