"""Models that learn, from many tasks, how to adapt to a new one: for numbers, and for labels."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from spirula.errors import SpirulaError, check_count
from spirula.models.few_shot import EpisodeModel
from spirula.models.inputs import Scaling
from spirula.models.plain_classifiers import PlainBlend
from spirula.models.snail import SetSNAIL

Label = int | str

_LEAST_VARIANCE = 0.3  # of an episode's targets, as a share of the global line's squared error
_TAG = 4  # learned channels that tell one column from another
_CELLS = 1 << 14  # through the column stack at a time, which keeps them in the cache


class InContextModel(EpisodeModel):
    """What the two models share.

    Args:
        features: the size of an example's vector.
        shots: the examples that it was mostly trained with.
        stack: SNAIL's blocks.
        seed: of its starting weights.
        task, inputs, targets, missing: the names of the table's columns that it was fitted on, and
            the number that marked a gap there, so that other tables are read alike.
    """

    snail: SetSNAIL

    def __init__(
        self, features: int, shots: int, stack: str, seed: int, task: str | None,
        inputs: Sequence[str], targets: Sequence[str], missing: float | None,
    ) -> None:  # fmt: skip
        super().__init__()
        self.features, self.shots = check_count("features", features), check_count("shots", shots)
        self.stack, self.seed, self.task, self.missing = stack, seed, task, missing
        self.inputs, self.targets = list(inputs), list(targets)
        self.example_shape: tuple[int, ...] = (features,)
        self.scaling = Scaling(features)

    def embed(self, examples: Tensor) -> Tensor:
        weight = next(self.snail.parameters())
        vectors: Tensor = self.scaling(examples.to(weight.device))
        return vectors.to(weight.dtype)

    def restart(self) -> None:
        device = next(self.parameters()).device
        self.cpu()
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(self.seed)
            self._reset_parameters()
        self.to(device)

    def _reset_parameters(self) -> None:
        self.snail.reset_parameters()


class FewShotRegressor(InContextModel):
    """Predicts numbers and their spreads.

    SNAIL reads what one global line leaves unexplained, centred and scaled by the episode's
    examples, so it learns the shape of a task apart from its level and size.

    Args:
        outputs: how many numbers each row has to predict. `InContextModel` has the others.
    """

    line: Tensor
    penalties: Tensor
    widening: Tensor
    error: Tensor

    def __init__(
        self, features: int, outputs: int, shots: int, stack: str, *, seed: int = 0,
        task: str | None = None, inputs: Sequence[str] = (), targets: Sequence[str] = (),
        missing: float | None = None,
    ) -> None:  # fmt: skip
        super().__init__(features, shots, stack, seed, task, inputs, targets, missing)
        self.outputs = check_count("outputs", outputs)
        channels = features * (2 + outputs) + 3 * outputs + 2
        self.snail, self.residual_scaling = SetSNAIL(channels, 2 * outputs, stack), Scaling(outputs)
        self.register_buffer("line", torch.zeros(features, outputs))
        self.register_buffer("penalties", torch.ones(2))  # the ridge baseline's: slopes, offset
        self.register_buffer("widening", torch.ones(outputs))  # of spreads, from held-out tasks
        self.register_buffer("error", torch.ones(()))  # on those tasks, as a share of the line's

    def fit_line(self, vectors: Tensor, targets: Tensor) -> None:
        """Fit the global line to `vectors` (rows, features) and `targets` (rows, outputs)."""
        x = vectors.double()
        gram = x.T @ x + 1e-6 * len(x) * torch.eye(self.features)  # columns may repeat
        self.line.copy_(torch.linalg.solve(gram, x.T @ (targets - targets.mean(0))))
        self.residual_scaling.fit(targets - x @ self.line.double())

    def residuals(self, vectors: Tensor, targets: Tensor) -> Tensor:
        """What the global line leaves of the targets, in units of its error."""
        scaled: Tensor = self.residual_scaling(targets - vectors.double() @ self.line.double())
        return scaled.to(vectors.dtype)

    def predict(self, examples: Tensor, targets: Tensor, queries: Tensor) -> Tensor:
        """(episodes, queries, 2 * outputs), in the data's units: the means, then their spreads."""
        mean, log_spread = self.predict_residuals(
            examples, self.residuals(examples, targets), queries
        )
        mean = self.residual_scaling.undo(mean) + queries.double() @ self.line.double()
        return torch.cat([mean, log_spread.exp() * self.widening * self.residual_scaling.spread], 2)

    def predict_residuals(
        self, examples: Tensor, residuals: Tensor, queries: Tensor
    ) -> tuple[Tensor, Tensor]:
        """The means and the logarithms of the spreads, each (episodes, queries, outputs)."""
        count = examples.shape[1]
        share = 1 / max(1, count)
        level = residuals.sum(1, keepdim=True) * share
        size = ((residuals - level).square().sum(1, keepdim=True) * share + _LEAST_VARIANCE).sqrt()
        # An empty row comes first, so that there is something to attend to without examples.
        x = F.pad(torch.cat([examples, queries], dim=1), (0, 0, 1, 0))
        known = F.pad((residuals - level) / size, (0, 1), value=1)
        known = F.pad(known, (0, 0, 1, queries.shape[1]))
        centred = x - examples.sum(1, keepdim=True) * share
        products = (centred[..., None] * known[:, :, None, :-1]).flatten(2)
        scarcity = (1 + min(count, 2 * self.shots)) ** -0.5
        episode = F.pad(torch.cat([level / size, size.log()], dim=2), (0, 1), value=scarcity)
        tokens = torch.cat([x, centred, products, known, episode.expand(-1, x.shape[1], -1)], dim=2)
        mean, log_spread = self.snail.read(tokens, 1 + count).chunk(2, dim=2)
        return level + size * mean, log_spread.clamp(-9, 5) + size.log()


class FewShotClassifier(InContextModel):
    """Predicts labels, as the sum of the logits of up to three parts.

    One SNAIL reads whole rows. Another, the same for every column, reads each column by itself, so
    what it learns on one holds for all. A blend of plain classifiers may give both a start.

    Args:
        ways: the most labels in a task.
        column_stack: the blocks of the SNAIL that reads columns, if there is one.
        plain: whether there is a blend of plain classifiers.
        labels: the labels' names, if each means the same in every task. Without them, a task's
            labels are known only from its examples, and `shots` counts those of each label.
        embedding, example_shape: a fixed module that turns examples of this shape into vectors.
            `InContextModel` has the other arguments.
    """

    trust: Tensor

    def __init__(
        self, features: int, ways: int, shots: int, stack: str, *, column_stack: str | None = None,
        plain: bool = False, labels: Sequence[Label] = (), embedding: nn.Module | None = None,
        example_shape: Sequence[int] = (), seed: int = 0, task: str | None = None,
        inputs: Sequence[str] = (), targets: Sequence[str] = (), missing: float | None = None,
    ) -> None:  # fmt: skip
        super().__init__(features, shots, stack, seed, task, inputs, targets, missing)
        self.ways, self.labels = check_count("ways", ways, 2), list(labels)
        self.column_stack, self.plain, self.embedding = column_stack, plain, embedding
        self.example_shape = tuple(example_shape) or (features,)
        self.snail = SetSNAIL(features + ways + 1, ways, stack)
        self.columns = None
        if column_stack is not None:
            self.columns = SetSNAIL(3 + 2 * ways + _TAG, ways, column_stack)
            self.tags = nn.Parameter(torch.zeros(features, _TAG))
        self.blend = PlainBlend(features) if plain else None
        # Outside training, SNAIL's logits are multiplied by this. Validation sets it.
        self.register_buffer("trust", torch.ones(()))

    def embed(self, examples: Tensor) -> Tensor:
        return super().embed(self.describe(examples))

    def describe(self, examples: Tensor) -> Tensor:
        """The embedding's vectors, before their scaling. Images are bytes, or floats up to 1."""
        if tuple(examples.shape[1:]) != self.example_shape:
            raise SpirulaError(
                f"This model takes examples of shape {self.example_shape}, "
                f"not {tuple(examples.shape[1:])}."
            )
        if self.embedding is None:
            return examples
        weight = next(self.snail.parameters())
        scale = 255 if examples.dtype == torch.uint8 else 1
        vectors: Tensor = self.embedding.eval()(examples.to(weight) / scale)
        return vectors

    def predict(self, examples: Tensor, targets: Tensor, queries: Tensor) -> Tensor:
        """Logits (episodes, queries, ways), for `targets` (episodes, count) from 0 to ways - 1."""
        one_hot = F.one_hot(targets, self.ways).to(examples)
        logits = queries.new_zeros(*queries.shape[:2], self.ways)
        if self.blend is not None and examples.shape[1]:
            logits = logits + self.blend(examples, one_hot, queries)
        if self.training or self.trust:
            logits = logits + self.learned_logits(examples, one_hot, queries)
        if self.labels and self.blend is None:
            return logits
        return logits.masked_fill(one_hot.sum(1, keepdim=True) == 0, -1e4)

    def learned_logits(self, examples: Tensor, one_hot: Tensor, queries: Tensor) -> Tensor:
        """The part of the logits that comes from the two SNAILs."""
        # An empty row comes first, so that attention can tell few matches from many.
        x, count = F.pad(torch.cat([examples, queries], dim=1), (0, 0, 1, 0)), 1 + examples.shape[1]
        known = F.pad(F.pad(one_hot, (0, 1), value=1), (0, 0, 1, queries.shape[1]))
        logits = self.snail.read(torch.cat([x, known], dim=2), count)
        if self.columns is None:
            return logits
        size = len(x) if self.training else 1 + _CELLS // x[0].numel()
        parts = zip(x.split(size), known.split(size), strict=True)
        return logits + torch.cat([self._read_columns(*part, count) for part in parts])

    def _read_columns(self, x: Tensor, known: Tensor, count: int) -> Tensor:
        assert self.columns is not None
        episodes, rows, features = x.shape
        cells, known = x.mT[..., None], known[:, None].expand(-1, features, -1, -1)
        tags = self.tags[:, None].expand(episodes, -1, rows, -1)
        tokens = torch.cat([cells, cells.square() / 2, known, cells * known[..., :-1], tags], dim=3)
        evidence = self.columns.read(tokens.flatten(0, 1), count)
        return evidence.unflatten(0, (episodes, features)).sum(1) * features**-0.5

    def _reset_parameters(self) -> None:
        super()._reset_parameters()
        if self.columns is not None:
            self.columns.reset_parameters()
            nn.init.zeros_(self.tags)
        self.trust.fill_(self.blend is None)
