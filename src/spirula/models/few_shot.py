"""An embedding, and a SNAIL that reads labelled examples and then answers queries."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from spirula.errors import SpirulaError, check_count
from spirula.layers import AttentionBlock, State
from spirula.models.snail import SNAIL

POSES = 8  # four quarter turns, mirrored or not
_SHARPNESS = 12.0, 16.0, 9.0  # each attention block starts by scaling cosines by one of these
_CONFIDENCE = 10.0


class EpisodeModel(nn.Module, ABC):
    """A model that adapts to a task from its examples, without gradients."""

    example_shape: tuple[int, ...]

    @abstractmethod
    def embed(self, examples: Tensor) -> Tensor:
        """Turn examples into the vectors that `predict` takes.

        Args:
            examples: A batch of shape (count, *example_shape). Images are bytes, or floats from 0
                to 1.

        Returns:
            Vectors of shape (count, features).
        """

    @abstractmethod
    def predict(self, examples: Tensor, targets: Tensor, queries: Tensor) -> Tensor:
        """Answer the queries of many episodes at once. No query affects another.

        Args:
            examples: Vectors from `embed`, of shape (episodes, count, features).
            targets: Their labels as indices from 0, of shape (episodes, count).
            queries: Vectors from `embed`, of shape (episodes, queries, features).

        Returns:
            Logits of shape (episodes, queries, ways).
        """

    @abstractmethod
    def restart(self) -> None:
        """Put SNAIL's weights back to where its training starts."""

    def _check_shape(self, examples: Tensor) -> None:
        if tuple(examples.shape[1:]) != self.example_shape:
            raise SpirulaError(
                f"This model takes examples of shape {self.example_shape}, "
                f"not {tuple(examples.shape[1:])}."
            )

    def _as_floats(self, examples: Tensor) -> Tensor:
        """On SNAIL's device and in its type. Bytes, as images have, are scaled to end at 1."""
        floats = examples.to(next(self.get_submodule("snail").parameters()))
        return floats / 255 if examples.dtype == torch.uint8 else floats


class FewShotModel(EpisodeModel):
    """An embedding, and a causal SNAIL that reads labelled examples and then classifies queries.

    `fit_fewshot` makes one for images, and a `Learner` is the easy way to use it. SNAIL's input is
    an example's vector and then its label, one-hot, or zeros for a query. The model streams.

    Args:
        embedding: A module from examples `(batch, *example_shape)` to vectors (batch, features).
        snail: A SNAIL with `features + ways` input channels and `ways` output channels.
        example_shape: (channels, size, size) for images, and (features,) for ready-made vectors.
        posed_features: The size of the embedding's output, if it tells an image's eight rotations
            and reflections apart, and otherwise 0. Each image is then embedded in all eight, and
            its vector is their projection on a fitted basis, which averages out errors.

    Example:
        >>> import torch
        >>> from spirula import SNAIL, FewShotModel
        >>> snail = SNAIL(8 + 3, 3, seq_len=4, stack="attention(16, 8)")
        >>> model = FewShotModel(torch.nn.Linear(20, 8), snail, example_shape=(20,))
        >>> examples, queries = model.embed(torch.randn(3, 20)), model.embed(torch.randn(7, 20))
        >>> state = model.remember(examples[None], torch.tensor([[0, 1, 2]]))
        >>> model.answer(queries[None], state).shape
        torch.Size([1, 7, 3])
    """

    basis: Tensor
    centre: Tensor

    def __init__(
        self,
        embedding: nn.Module,
        snail: SNAIL,
        example_shape: Sequence[int],
        posed_features: int = 0,
    ) -> None:
        super().__init__()
        self.embedding, self.snail, self.example_shape = embedding, snail, tuple(example_shape)
        self.ways, self.posed_features = snail.out_channels, posed_features
        self.features = check_count("the embedding's size", snail.in_channels - self.ways)
        self.register_buffer("centre", torch.zeros(POSES * posed_features or self.features))
        if posed_features:
            self.register_buffer(
                "basis", torch.zeros(POSES * posed_features, self.features).fill_diagonal_(1)
            )

    def embed(self, examples: Tensor) -> Tensor:
        self._check_shape(examples)
        return self.reduce(self.describe(self._as_floats(examples)))

    def describe(self, examples: Tensor) -> Tensor:
        """The embedding's unit vectors for float examples, in each pose side by side.

        :meta private:
        """
        poses = [examples]
        if self.posed_features:
            poses = [
                side.rot90(n, (2, 3)) for side in (examples, examples.flip(3)) for n in range(4)
            ]
        return torch.cat([F.normalize(self.embedding(x).to(examples), dim=1) for x in poses], dim=1)

    def reduce(self, described: Tensor) -> Tensor:
        """Vectors with an RMS of 1, from the outputs of `describe`.

        :meta private:
        """
        vectors = described - self.centre
        vectors = vectors @ self.basis if self.posed_features else vectors
        return F.normalize(vectors, dim=-1) * math.sqrt(self.features)

    def fit_reduction(self, described: Tensor) -> None:
        """Fit `reduce` to the outputs of `describe`, (classes, examples, width).

        Without centring, vectors that share a large mean all look alike. The basis keeps their main
        directions, and damps those in which the examples of one class differ.

        :meta private:
        """
        self.centre.copy_(described.mean((0, 1)))
        if self.posed_features:
            flat = described.flatten(0, 1) - self.centre
            main = torch.linalg.eigh(flat.T @ flat)[1][:, -self.features :]
            spread = (described - described.mean(1, keepdim=True)).flatten(0, 1) @ main
            powers, axes = torch.linalg.eigh(spread.T @ spread)
            self.basis.copy_(main @ axes * (powers / (powers.mean() + 1e-12) + 0.1) ** -0.25)

    def tokens(self, vectors: Tensor, labels: Tensor | None = None) -> Tensor:
        """Make SNAIL's input, as a `Stream` of this model takes it.

        Args:
            vectors: Vectors from `embed`, of shape (..., features).
            labels: Their labels as indices from 0, of shape (...). Without them, they are queries.

        Returns:
            Tokens of shape (..., features + ways).
        """
        if labels is None:
            return F.pad(vectors, (0, self.ways))
        return torch.cat([vectors, F.one_hot(labels, self.ways).to(vectors)], dim=-1)

    def remember(
        self,
        vectors: Tensor,
        labels: Tensor,
        state: State | None = None,
        lengths: Tensor | None = None,
    ) -> State:
        """Read labelled examples into SNAIL's state.

        Args:
            vectors: Vectors from `embed`, of shape (episodes, count, features).
            labels: Their labels as indices from 0, of shape (episodes, count).
            state: The state after earlier examples, if there were any.
            lengths: How many of each episode's examples are real, of shape (episodes,).

        Returns:
            The state that `answer` takes.
        """
        state = self.snail.init_state(len(vectors)) if state is None else state
        return self.snail.chunk(self.tokens(vectors, labels), state, lengths)[1]

    def answer(self, vectors: Tensor, state: State) -> Tensor:
        """Classify queries. Each sees only the examples and itself.

        Args:
            vectors: The queries' vectors from `embed`, of shape (episodes, queries, features).
            state: What `remember` returned.

        Returns:
            Logits of shape (episodes, queries, ways).
        """
        return self.snail.branch(self.tokens(vectors), state)

    def predict(self, examples: Tensor, targets: Tensor, queries: Tensor) -> Tensor:
        return self.answer(queries, self.remember(examples, targets))

    def restart(self) -> None:
        old, weight = self.snail, next(self.snail.parameters())
        sizes = old.in_channels, old.out_channels, old.seq_len, old.stack
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            new = SNAIL(*sizes, temporal=old.temporal, window=old.window, state_size=old.state_size)
        self.snail = new.to(weight).train(self.training)
        self.start_as_matcher()

    @torch.no_grad()
    def start_as_matcher(self) -> None:
        """Set SNAIL's weights so that it attends to like examples and reports their labels.

        From random weights, training spends most of its time discovering this.
        """
        *blocks, output = self.snail.network
        if any(isinstance(block, nn.Linear) for block in blocks):
            return  # the examples do not reach the attention blocks as they are
        assert isinstance(output, nn.Linear)
        matchers = [b for b in blocks if isinstance(b, AttentionBlock) and b.v_size >= self.ways]
        matchers = [block for block in matchers if block.heads == 1 and block.k_size > 1]
        output.weight.mul_(0 if matchers else 1)
        output.bias.zero_()
        labels = slice(self.features, self.features + self.ways)
        for block, sharpness in zip(matchers, _SHARPNESS, strict=False):
            keys, size = block.k_size, min(self.features, block.k_size - 1)
            query, key, value = block.project.weight.split([keys, keys, block.v_size])
            gain = sharpness * keys**0.5
            for part in (query, key):
                part.zero_()[:size, :size] = torch.eye(size) * (gain / size) ** 0.5
            # A bonus for having a label keeps a query from attending to itself.
            block.project.bias.zero_()[keys - 1] = key[-1, labels] = (1.5 * gain) ** 0.5
            value[: self.ways].zero_()[:, labels] = torch.eye(self.ways)
            read = slice(block.in_channels, block.in_channels + self.ways)
            output.weight[:, read] = torch.eye(self.ways) * _CONFIDENCE / len(matchers)
