"""A few-shot model that is taught a new task by example, without gradients."""

import os
from collections.abc import Hashable, Iterable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from spirula.errors import SpirulaError
from spirula.models import FewShotClassifier, FewShotModel, FewShotRegressor, load
from spirula.models.few_shot_classifier import MOST_LABELS
from spirula.models.folder import Location
from spirula.models.in_context import check_examples
from spirula.models.sequence_embedding import SequenceEmbedding
from spirula.models.table_encoder import TableEncoder


class Estimate(NamedTuple):
    """A predicted number. The truth is within 1.645 spreads of the mean nine times in ten.

    Args:
        mean: The prediction, in the data's units.
        spread: The standard deviation of its error.
    """

    mean: Any
    spread: Any


def open_model(model: nn.Module | Location) -> Any:
    """A few-shot model of any kind in evaluation mode, given itself or its folder."""
    found = model if isinstance(model, nn.Module) else load(model)
    if not isinstance(found, FewShotModel | FewShotClassifier | FewShotRegressor):
        raise SpirulaError(f"This needs a few-shot model, not a {type(found).__name__}.")
    return found.eval()


def most_labels(model: FewShotModel | FewShotClassifier) -> int:
    """Beyond its SNAIL's ways, a `FewShotClassifier` has its plain classifiers."""
    return model.ways if isinstance(model, FewShotModel) else max(model.ways, MOST_LABELS)


class Learner:
    """Adapts a few-shot model to one new task from its examples, and then predicts for that task.

    An example is an array of the model's `example_shape`. For a model of images, it may also be a
    path or a Pillow image, and for a model of a table, a mapping from the columns' names. A sound
    or a time series is a file's path, or an array (time,) or (time, channels) of any length.

    Args:
        model: What `fit_fewshot` returned, or its folder.

    Attributes:
        labels: The labels that it can predict, in the order of `probabilities`.

    Example:
        >>> import numpy as np
        >>> from spirula import Learner
        >>> from spirula.tasks import fit_fewshot
        >>> random, classes = np.random.default_rng(0), np.arange(100) // 5
        >>> centres = random.normal(size=(22, 16))
        >>> vectors = centres[classes] + random.normal(size=(100, 16)) / 4
        >>> learner = Learner(fit_fewshot(vectors, classes, shots=1, steps=1, quiet=True))
        >>> learner.learn(centres[20], "cat")
        >>> learner.learn(centres[21], "dog")
        >>> learner.predict(centres[21])["dog"] > 0.5
        True
    """

    def __init__(self, model: nn.Module | Location) -> None:
        self.model = open_model(model)
        self.forget()

    def forget(self) -> None:
        """Drop every example, and so start a new task."""
        self.labels: list[Hashable] = list(getattr(self.model, "labels", ()))
        self._examples: list[tuple[Tensor, Tensor]] = []
        # A matcher's SNAIL is causal, so its state sums up the examples.
        is_causal = isinstance(self.model, FewShotModel)
        self._state = self.model.snail.init_state(1) if is_causal else None

    @torch.no_grad()
    def learn(self, example: Any, label: Any) -> None:
        """Add one example to the task. No weights change.

        Args:
            example: The example, in any form that the class describes.
            label: Its label, which may be any hashable value. For a model of numbers, its target,
                or a list of its targets.
        """
        if isinstance(self.model, FewShotRegressor):
            labels, target = [], _as_numbers(label, (self.model.outputs,), "A target")
        else:
            labels = self._with(label)
            target = torch.tensor(labels.index(label))
        vectors = self._embed([example])
        target = target.to(vectors.device)[None, None]
        if self._state is None:
            check_examples(len(self._examples) + 1, "With this one, the learner")
            self._examples.append((vectors, target))
        else:
            self._state = self.model.remember(vectors, target, self._state)
        self.labels = labels

    def _with(self, label: Hashable) -> list[Hashable]:
        """The labels, with this one among them."""
        if label in self.labels:
            return self.labels
        if shared := list(map(str, getattr(self.model, "labels", ()))):
            from spirula.data.sequences.example import clean_label  # `Learner` loads no reader

            if (name := clean_label(label)) in shared:  # it takes the spelling that was given
                place = shared.index(name)
                return [*self.labels[:place], label, *self.labels[place + 1 :]]
        if len(self.labels) == (most := most_labels(self.model)):
            remedy = " Fit one with more ways." * isinstance(self.model, FewShotModel)
            raise SpirulaError(
                f"This model tells {most} classes apart, and {label!r} would be one more.{remedy}"
            )
        return [*self.labels, label]

    def predict(self, example: Any) -> Any:
        """Predict for one query. This changes nothing that the learner knows.

        Args:
            example: The query, in any form that `learn` takes.

        Returns:
            A dict of each label's probability. For a model of numbers, an `Estimate` whose mean and
            spread are floats or, for several targets, lists of floats.
        """
        if isinstance(self.model, FewShotRegressor):
            return Estimate(*(part[0].squeeze(0).tolist() for part in self.estimates([example])))
        return dict(zip(self.labels, self.probabilities([example])[0].tolist(), strict=True))

    def probabilities(self, examples: Iterable[Any]) -> Tensor:
        """Predict the labels of many queries at once. No query affects another.

        Args:
            examples: The queries, each in any form that `learn` takes.

        Returns:
            Probabilities of shape (examples, labels), in the order of `labels`.
        """
        if isinstance(self.model, FewShotRegressor):
            raise SpirulaError("This model predicts numbers. Call estimates.")
        if not self.labels:
            raise SpirulaError("The learner has seen no example yet. Call learn first.")
        return self._answer(examples)[:, : len(self.labels)].softmax(1)

    def estimates(self, examples: Iterable[Any]) -> Estimate:
        """Predict the numbers of many queries at once. No query affects another.

        Args:
            examples: The queries, each in any form that `learn` takes.

        Returns:
            The means and the spreads in the data's units, each of shape (examples, targets).
        """
        if not isinstance(self.model, FewShotRegressor):
            raise SpirulaError("This model predicts labels. Call probabilities.")
        return Estimate(*self._answer(examples).chunk(2, dim=1))

    @torch.no_grad()
    def _answer(self, examples: Iterable[Any]) -> Tensor:
        queries = self._embed(examples)
        if self._state is not None:
            answers: Tensor = self.model.answer(queries, self._state)
        elif self._examples:
            known = (torch.cat(part, dim=1) for part in zip(*self._examples, strict=True))
            answers = self.model.predict(*known, queries)
        else:
            shape = (1, 0) if self.labels else (1, 0, self.model.outputs)
            none = queries.new_zeros(shape, dtype=torch.int64)
            answers = self.model.predict(queries[:, :0], none, queries)
        return answers[0].cpu()

    def _embed(self, examples: Iterable[Any]) -> Tensor:
        from spirula.tasks.few_shot.reading import embed_all

        tensors = [self._as_tensor(example) for example in examples]
        if not tensors:
            raise SpirulaError("There is no example to answer.")
        return embed_all(self.model, torch.stack(tensors))[None]

    def _as_tensor(self, example: Any) -> Tensor:
        """In the model's shape."""
        from spirula.tasks.few_shot.reading import sequence_embedding_of

        shape = self.model.example_shape
        if table := getattr(self.model, "table", None):
            return _as_row(table, example)
        if embedding := sequence_embedding_of(self.model):
            return _as_sequence(embedding, example)
        if len(shape) == 3 and not isinstance(example, Tensor | np.ndarray | list):
            from spirula.data.images import prepare_image

            image = Path(example) if isinstance(example, str | os.PathLike) else example
            example = prepare_image(image, size=shape[1], channels=shape[0])
        elif isinstance(example, str | os.PathLike):
            raise SpirulaError(f"This model takes vectors of {shape[0]} numbers, not a file.")
        tensor = _as_numbers(example, shape, "An example")
        if len(shape) < 3:
            return tensor
        is_float = torch.as_tensor(example[0][0][0]).is_floating_point()
        return tensor.float() if is_float else tensor.float() / 255


def _as_row(table: TableEncoder, example: Any) -> Tensor:
    """A row by its columns' names, or in their order, with each category as its index."""
    from spirula.data.in_memory import to_cells
    from spirula.data.task_tables import as_category

    if hasattr(example, "keys"):
        for name in (name for name in table.inputs if name not in example):
            raise SpirulaError(f"The example lacks the column {name!r}.")
        example = [example[name] for name in table.inputs]
    cells = to_cells(example if np.ndim(example) else [example], "an example")
    if len(cells) != len(table.inputs):
        raise SpirulaError(f"An example must have {len(table.inputs)} values, not {len(cells)}.")
    row = []
    for place, (name, known) in enumerate(zip(table.inputs, table.categories, strict=True)):
        if known:
            row.append(known.index(text) if (text := as_category(cells[place])) in known else -1.0)
        elif cells[place] is not None and cells[place] != table.missing:
            row.append(float(_as_numbers(cells[place], (1,), f"The example's {name!r}")))
        elif place in table.optional:
            row.append(np.nan)
        else:
            raise SpirulaError(f"The example has a gap in {name!r}, which the model needs.")
    return torch.tensor(row, dtype=torch.float64)


def _as_sequence(embedding: SequenceEmbedding, example: Any) -> Tensor:
    if isinstance(example, str | os.PathLike):
        from spirula.data.sequences import read_examples
        from spirula.tasks.few_shot.reading import prepare

        first, *rest = read_examples(Path(example), labelled=False, channels=embedding.channels)
        if rest:
            raise SpirulaError(f"{example} holds {1 + len(rest)} sequences, and an example is one.")
        return torch.from_numpy(prepare(embedding, first))
    shape = np.shape(example)
    if len(shape) not in (1, 2) or not all(shape):
        raise SpirulaError(f"A sequence must be (time,) or (time, channels), not {tuple(shape)}.")
    return embedding.prepare(_as_numbers(example, shape, "A sequence").view(shape[0], -1), "It")


def _as_numbers(values: Any, shape: tuple[int, ...], what: str) -> Tensor:
    """In float64, where a small change survives on a large offset."""
    try:
        array = values if isinstance(values, Tensor) else np.array(values, np.float64)
    except (TypeError, ValueError):
        raise SpirulaError(f"{what} must be numbers of shape {shape}, not {values!r}.") from None
    tensor = torch.atleast_1d(torch.as_tensor(array).double())
    if tensor.shape != shape or not tensor.isfinite().all():
        raise SpirulaError(
            f"{what} must be finite and of shape {shape}, not {tuple(tensor.shape)}."
        )
    return tensor  # type: ignore[no-any-return]
