"""What the models share that learn, from many tasks, how to adapt to a new one."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from spirula.errors import SpirulaError, check_count
from spirula.models.few_shot import EpisodeModel
from spirula.models.inputs import Scaling
from spirula.models.set_snail import SetSNAIL
from spirula.models.table_encoder import TableEncoder

MOST_EXAMPLES = 1000  # of one task, since the plain fits cost the cube of their number


class InContextModel(EpisodeModel):
    """A model that mixes SNAIL's answer with a plain fit's. SNAIL's share is its `trust`."""

    snail: SetSNAIL
    trust: Tensor

    def __init__(
        self, features: int, shots: int, stack: str, embedding: nn.Module | None,
        example_shape: Sequence[int], seed: int,
    ) -> None:  # fmt: skip
        super().__init__()
        self.features, self.shots = check_count("features", features), check_count("shots", shots)
        self.stack, self.embedding, self.seed = stack, embedding, seed
        self.example_shape = tuple(example_shape) or (features,)
        self.scaling = Scaling(features)
        self.register_buffer("trust", torch.ones(()))  # from 0 to 1; held-out tasks set it

    @property
    def has_tasks(self) -> bool:
        """Whether it was fitted on tasks of rows, and not on classes."""
        return True

    @property
    def table(self) -> TableEncoder | None:
        """The columns of the table that it was fitted on, if there was one."""
        return self.embedding if isinstance(self.embedding, TableEncoder) else None

    def embed(self, examples: Tensor) -> Tensor:
        vectors: Tensor = self.scaling(self.describe(examples))
        return vectors.to(self.trust.dtype)

    def describe(self, examples: Tensor) -> Tensor:
        """The vectors (count, features) before their scaling.

        :meta private:
        """
        self._check_shape(examples)
        if self.embedding is None:
            return examples.to(self.trust.device)
        # A table's numbers stay in float64, where a small change survives on a large offset.
        vectors: Tensor = self.embedding.eval()(
            examples if self.table else self._as_floats(examples)
        )
        return vectors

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


def check_examples(count: int, where: str) -> None:
    if count > MOST_EXAMPLES:
        raise SpirulaError(f"{where} has {count:,} examples, and the limit is {MOST_EXAMPLES:,}.")


def as_steps(examples: Tensor, targets: Tensor, queries: Tensor) -> tuple[Tensor, Tensor]:
    """Each step's vector, and its targets and a 1 if it is an example.

    An empty step comes first. Attention then has something to read without examples, and can tell
    few matches from many.
    """
    known = F.pad(F.pad(targets, (0, 1), value=1), (0, 0, 1, queries.shape[1]))
    return F.pad(torch.cat([examples, queries], dim=1), (0, 0, 1, 0)), known
