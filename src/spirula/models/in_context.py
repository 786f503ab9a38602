"""Models that learn, from many tasks, how to adapt to a new one: for numbers, and for labels."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from spirula.errors import SpirulaError, check_count
from spirula.models.few_shot import EpisodeModel
from spirula.models.inputs import Scaling
from spirula.models.plain_fits import PlainBlend, ridge_regression
from spirula.models.snail import SetSNAIL

Label = int | str

MOST_EXAMPLES = 1000  # of one task, since the plain fits cost the cube of their number
_LEAST_VARIANCE = 0.3  # of an episode's targets, as a share of the global line's squared error
_MOST_COLUMNS, _MAIN_AXES = 64, 16  # wider vectors reach SNAIL as their main components
_TAG = 4  # learned channels that tell one column from another
_CELLS = 1 << 14  # through the column stack at a time, which keeps them in the cache


class InContextModel(EpisodeModel):
    """What the two models share. Each mixes SNAIL's answer with a plain fit's, by its `trust`.

    Args:
        features: the size of an example's vector.
        shots: the examples that it was mostly trained with.
        stack: SNAIL's blocks.
        seed: of its starting weights.
        task, inputs, targets, missing: the names of the table's columns that it was fitted on, and
            the number that marked a gap there, so that other tables are read alike.
    """

    snail: SetSNAIL
    trust: Tensor

    def __init__(
        self, features: int, shots: int, stack: str, seed: int, task: str | None,
        inputs: Sequence[str], targets: Sequence[str], missing: float | None,
    ) -> None:  # fmt: skip
        super().__init__()
        self.features, self.shots = check_count("features", features), check_count("shots", shots)
        self.stack, self.seed, self.task, self.missing = stack, seed, task, missing
        self.inputs, self.targets = list(inputs), list(targets)
        self.example_shape = (features,)
        self.scaling = Scaling(features)
        self.register_buffer("trust", torch.ones(()))  # from 0 to 1; held-out tasks set it

    @property
    def has_tasks(self) -> bool:
        """Whether it was fitted on tasks of rows, and not on classes."""
        return True

    def embed(self, examples: Tensor) -> Tensor:
        vectors: Tensor = self.scaling(self.describe(examples).to(self.trust.device))
        return vectors.to(self.trust.dtype)

    def describe(self, examples: Tensor) -> Tensor:
        """The vectors before their scaling."""
        self.check_shape(examples)
        return examples

    def restart(self) -> None:
        device = self.trust.device
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(self.seed)
            self.cpu()._reset_parameters()
        self.to(device)

    def _reset_parameters(self) -> None:
        for snail in (part for part in self.modules() if isinstance(part, SetSNAIL)):
            snail.reset_parameters()
        self.trust.fill_(1)


class FewShotRegressor(InContextModel):
    """Predicts numbers and their spreads.

    SNAIL reads what one global line leaves unexplained, centred and scaled by the episode's
    examples, so it learns the shape of a task apart from its level and size.

    Args:
        outputs: how many numbers each row has to predict.
        members: how many SNAILs are averaged. `InContextModel` has the other arguments.
    """

    line: Tensor
    penalties: Tensor
    widening: Tensor

    def __init__(
        self, features: int, outputs: int, shots: int, stack: str, *, members: int = 1,
        seed: int = 0, task: str | None = None, inputs: Sequence[str] = (),
        targets: Sequence[str] = (), missing: float | None = None,
    ) -> None:  # fmt: skip
        super().__init__(features, shots, stack, seed, task, inputs, targets, missing)
        self.outputs = check_count("outputs", outputs)
        channels = features * (2 + outputs) + 3 * outputs + 2
        self.members = check_count("members", members, most=16)
        self.snail, *others = (SetSNAIL(channels, 2 * outputs, stack) for _ in range(members))
        self.others, self.residual_scaling = nn.ModuleList(others), Scaling(outputs)
        self.register_buffer("line", torch.zeros(features, outputs))
        self.register_buffer("penalties", torch.ones(2))  # the ridge's, on slopes and the offset
        self.register_buffer("widening", torch.ones(outputs))  # of spreads, from held-out tasks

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

    def restore(self, vectors: Tensor, residuals: Tensor) -> Tensor:
        """The targets that have these `residuals`."""
        return self.residual_scaling.undo(residuals) + vectors.double() @ self.line.double()

    def predict(self, examples: Tensor, targets: Tensor, queries: Tensor) -> Tensor:
        """(episodes, queries, 2 * outputs), in the data's units: the means, then their spreads."""
        given = examples, self.residuals(examples, targets), queries
        mean, log_spread = self.read(*given)
        mean = ridge_regression(*given, self.penalties).lerp(mean, self.trust)
        spread = log_spread.exp() * self.widening * self.residual_scaling.spread
        return torch.cat([self.restore(queries, mean), spread], dim=2)

    def read(self, examples: Tensor, residuals: Tensor, queries: Tensor) -> tuple[Tensor, Tensor]:
        """The members' residuals, and the logarithms of spreads: (episodes, queries, outputs)."""
        found = (self.read_by(n, examples, residuals, queries) for n in range(self.members))
        means, log_spreads = map(torch.stack, zip(*found, strict=True))
        variance = (2 * log_spreads).exp().mean(0) + (means - means.mean(0)).square().mean(0)
        return means.mean(0), variance.log() / 2

    def read_by(
        self, member: int, examples: Tensor, residuals: Tensor, queries: Tensor
    ) -> tuple[Tensor, Tensor]:
        """`read`, by one SNAIL."""
        snail: Any = [self.snail, *self.others][member]
        count = examples.shape[1]
        share = 1 / max(1, count)
        level = residuals.sum(1, keepdim=True) * share
        size = ((residuals - level).square().sum(1, keepdim=True) * share + _LEAST_VARIANCE).sqrt()
        x, known = _as_steps(examples, (residuals - level) / size, queries)
        centred = x - examples.sum(1, keepdim=True) * share
        products = (centred[..., None] * known[:, :, None, :-1]).flatten(2)
        scarcity = (1 + min(count, 2 * self.shots)) ** -0.5
        episode = F.pad(torch.cat([level / size, size.log()], dim=2), (0, 1), value=scarcity)
        tokens = torch.cat([x, centred, products, known, episode.expand(-1, x.shape[1], -1)], dim=2)
        mean, log_spread = snail.read(tokens, 1 + count).chunk(2, dim=2)
        return level + size * mean, log_spread.clamp(-9, 5) + size.log()


class FewShotClassifier(InContextModel):
    """Predicts labels. Its SNAIL reads each column by itself, so what it learns holds for all.

    Args:
        ways: the most labels in a task.
        row_stack: the blocks of a second SNAIL, which reads whole rows, if there is one.
        labels: the labels' names, if all tasks share them. Otherwise a task's labels are known only
            from its examples.
        embedding, example_shape: a fixed module that turns examples of this shape into vectors.
            `InContextModel` has the other arguments.
    """

    basis: Tensor

    def __init__(
        self, features: int, ways: int, shots: int, stack: str, *, row_stack: str | None = None,
        labels: Sequence[Label] = (), embedding: nn.Module | None = None,
        example_shape: Sequence[int] = (), seed: int = 0, task: str | None = None,
        inputs: Sequence[str] = (), targets: Sequence[str] = (), missing: float | None = None,
    ) -> None:  # fmt: skip
        super().__init__(features, shots, stack, seed, task, inputs, targets, missing)
        self.ways, self.labels = check_count("ways", ways, 2), list(labels)
        self.row_stack, self.embedding = row_stack, embedding
        self.example_shape = tuple(example_shape) or (features,)
        self.columns = features if features <= _MOST_COLUMNS else _MAIN_AXES
        self.snail = SetSNAIL(3 + 3 * ways + _TAG, ways, stack)
        self.row_snail = SetSNAIL(features + ways + 1, ways, row_stack) if row_stack else None
        self.tags = nn.Parameter(torch.zeros(self.columns, _TAG))
        self.blend, self.discount = PlainBlend(features), nn.Parameter(torch.zeros(()))
        self.register_buffer("basis", torch.zeros(features, self.columns))

    @property
    def has_tasks(self) -> bool:
        return self.row_snail is not None

    def describe(self, examples: Tensor) -> Tensor:
        examples = super().describe(examples)
        if self.embedding is None:
            return examples
        vectors: Tensor = self.embedding.eval()(self.as_floats(examples))
        return vectors

    def fit_basis(self, vectors: Tensor) -> None:
        """Choose SNAIL's columns for `vectors` (rows, features), each with a spread of 1."""
        axes = torch.eye(self.features)
        if self.columns < self.features:
            axes = torch.linalg.eigh(vectors.T @ vectors)[1][:, -self.columns :]
        self.basis.copy_(axes / (vectors @ axes).std(0).clamp(min=1e-3))

    def predict(self, examples: Tensor, targets: Tensor, queries: Tensor) -> Tensor:
        """Logits (episodes, queries, ways), for `targets` (episodes, count) from 0 to ways - 1."""
        plain, learned = self.logits(examples, targets, queries)
        return plain.lerp(learned, self.trust)

    def logits(
        self, examples: Tensor, targets: Tensor, queries: Tensor, flips: Tensor | float = 1
    ) -> tuple[Tensor, Tensor]:
        """The blend's logits, and those that SNAIL makes of them. Columns are times `flips`."""
        one_hot = F.one_hot(targets, self.ways).to(examples)
        plain = queries.new_zeros(*queries.shape[:2], self.ways)
        if examples.shape[1]:
            plain = self.blend(examples, one_hot, queries)
        (x, known), count = _as_steps(examples, one_hot, queries), 1 + examples.shape[1]
        size = len(x) if self.training else 1 + _CELLS // (x.shape[1] * self.columns)
        parts = zip((x @ self.basis * flips).split(size), known.split(size), strict=True)
        learned = torch.cat([self._read_columns(*part, count) for part in parts])
        learned = learned + plain * (-self.discount).exp()
        if self.row_snail is not None:
            learned = learned + self.row_snail.read(torch.cat([x, known], dim=2), count)
        barred = self.barred(one_hot)
        return plain.masked_fill(barred, -1e4), learned.masked_fill(barred, -1e4)

    def barred(self, one_hot: Tensor) -> Tensor:
        """(episodes, 1, ways): the labels that cannot be an answer, given those of the examples."""
        return (one_hot.sum(1, keepdim=True) == 0) & (not self.labels)

    def _read_columns(self, x: Tensor, known: Tensor, count: int) -> Tensor:
        cells, known = x.mT[..., None], known[:, None]  # (episodes, columns, rows, channels)
        one_hot, squares = known[..., :-1], cells.square()
        counts = one_hot.sum(2, keepdim=True)
        mean, power = (part.mT @ one_hot / counts.clamp(min=1) for part in (cells, squares))
        # From each cell to each label's examples, the mean squared distance.
        distance = (squares - 2 * cells * mean + power).clamp(min=0)
        nearness = (distance + 0.01).log() * (counts > 0) / -2
        shape = *cells.shape[:3], -1
        parts = [cells, squares / 2, known.expand(shape), cells * one_hot, nearness]
        tokens = torch.cat([*parts, self.tags[:, None].expand(shape)], dim=3)
        evidence: Tensor = self.snail.read(tokens.flatten(0, 1), count).unflatten(0, shape[:2])
        return evidence.sum(1) / float(self.columns**0.5)

    def _reset_parameters(self) -> None:
        super()._reset_parameters()
        nn.init.zeros_(self.tags)
        nn.init.zeros_(self.discount)


def check_examples(count: int, where: str) -> None:
    if count > MOST_EXAMPLES:
        raise SpirulaError(f"{where} has {count:,} examples, and the limit is {MOST_EXAMPLES:,}.")


def _as_steps(examples: Tensor, targets: Tensor, queries: Tensor) -> tuple[Tensor, Tensor]:
    """Each step's vector, and its targets and a 1 if it is an example.

    An empty step comes first. Attention then has something to read without examples, and can tell
    few matches from many.
    """
    known = F.pad(F.pad(targets, (0, 1), value=1), (0, 0, 1, queries.shape[1]))
    return F.pad(torch.cat([examples, queries], dim=1), (0, 0, 1, 0)), known
