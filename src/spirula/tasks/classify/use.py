"""Using a classifier on files: scoring it, and writing its labels."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from spirula.data import pipes, writers
from spirula.data.in_memory import Source, as_source
from spirula.data.labels import typed_labels, write_predictions
from spirula.data.memory import check_memory
from spirula.data.sequences import TABLES, Example, read_examples
from spirula.data.sequences.benchmarks import read_benchmark
from spirula.errors import SpirulaError
from spirula.files import PIPE
from spirula.layers.base import device_of
from spirula.models import BankClassifier, Classifier
from spirula.models.folder import Location, open_as
from spirula.stream import Stream

_BATCH_VALUES, _BATCHES_SORTED = 1 << 21, 8


def evaluate_classifier(
    model: nn.Module | Location,
    data: Any,
    *,
    channels_first: bool = False,
    channels_last: bool = False,
) -> dict[str, Any]:
    """Score a classifier on labelled sequences.

    Args:
        model: A `Classifier`, or its folder.
        data: A file or folder as for `fit_classifier`, or a pair of sequences and their labels.
        channels_first: Whether a 3-D array is (examples, channels, time).
        channels_last: Whether it is (examples, time, channels). By default, its shape tells.

    Returns:
        A dictionary of the "accuracy", the mean cross-entropy "loss", the number of "examples",
        the "labels", and the "confusion" matrix, which has a row for each true label.
    """
    model, axes = open_as(Classifier, model).eval(), axis_order(channels_first, channels_last)
    confusion, loss = score(model, _read(model, as_source(data), True, axes))
    count = int(confusion.sum())
    return {
        "accuracy": int(confusion.trace()) / count,
        "loss": loss / count,
        "examples": count,
        "labels": model.labels,
        "confusion": confusion.tolist(),
    }


def predict_classifier(
    model: nn.Module | Location,
    data: Any,
    *,
    probabilities: bool = False,
    channels_first: bool = False,
    channels_last: bool = False,
) -> NDArray[Any]:
    """Label each sequence.

    Args:
        model: A `Classifier`, or its folder.
        data: Sequences in any form that `fit_classifier` takes. They need no labels.
        probabilities: Whether to return the probability of every class instead.
        channels_first: Whether a 3-D array is (examples, channels, time).
        channels_last: Whether it is (examples, time, channels). By default, its shape tells.

    Returns:
        The labels, of shape (examples,), which are numbers if all the model's labels are. Or the
        probabilities, of shape (examples, classes), in the order of `model.labels`.
    """
    model, axes = open_as(Classifier, model).eval(), axis_order(channels_first, channels_last)
    examples = _read(model, as_source(data), False, axes)
    logits = torch.cat([logits for _, logits in predict(model, examples)])
    if probabilities:
        return logits.double().softmax(1).numpy()
    return np.asarray(typed_labels(model.labels)[logits.argmax(1).numpy()])


def run_classifier(
    model: nn.Module | Location,
    data: Any,
    out: Location,
    *,
    raw: pipes.Raw | None = None,
    overwrite: bool = False,
    channels_first: bool = False,
    channels_last: bool = False,
) -> int:
    """Write each sequence's label, and the probability of each class, to a table.

    From "-" to "-", a causal model reads one endless sequence from standard input, and answers
    each step with the probabilities so far.

    Args:
        model: A `Classifier`, or its folder.
        data: Sequences in any form that `fit_classifier` takes, or "-". They need no labels.
        out: A new .csv or .tsv file, or "-".
        raw: The format of the samples in a pipe, "f32le" or "s16le". By default it carries text.
        overwrite: Whether to replace `out` if it exists.
        channels_first: Whether a 3-D array is (examples, channels, time).
        channels_last: Whether it is (examples, time, channels). By default, its shape tells.

    Returns:
        The number of rows written.
    """
    model, is_pipe = (
        open_as(Classifier, model).eval(),
        [isinstance(end, str | Path) and str(end) == "-" for end in (data, out)],
    )
    if all(is_pipe):
        return writers.write_pipe(pipes.standard("stdout"), _running_answers(model, raw), None)
    if any(is_pipe) or raw:
        raise SpirulaError("A classifier runs from a file to a file, or from a pipe to a pipe.")
    source = as_source(data)
    examples = _read(model, source, False, axis_order(channels_first, channels_last))
    answers = (
        ([str(example.name) for example in group], logits.softmax(1).numpy())
        for group, logits in predict(model, examples)
    )
    return write_predictions(
        Path(out),
        model.labels,
        answers,
        overwrite=overwrite,
        source=source if isinstance(source, Path) else None,
    )


def _running_answers(model: Classifier, raw: pipes.Raw | None) -> Iterator[NDArray[Any]]:
    stream, waiting = Stream(model), np.empty((0, model.inputs))
    if model.tokens:
        raise SpirulaError("A pipe carries samples, and this model reads tokens.")
    for block in pipes.read_pipe(PIPE, model.inputs, raw):
        waiting = np.concatenate([waiting, block])
        ready, waiting = np.split(waiting, [len(waiting) // model.frame * model.frame])
        steps = torch.from_numpy(ready).view(
            1, len(ready) // model.frame, model.frame * model.inputs
        )
        yield stream.chunk(steps)[0].softmax(1).float().cpu().numpy()


def axis_order(channels_first: bool, channels_last: bool) -> bool | None:
    """Whether channels come before time, or None if neither flag says."""
    if channels_first and channels_last:
        raise SpirulaError("Pass either --channels-first or --channels-last, not both.")
    return channels_first if channels_first or channels_last else None


def _read(
    model: Classifier, data: Source, labelled: bool, channels_first: bool | None
) -> Iterator[Example]:
    if (
        model.preset
        and isinstance(data, Path)
        and data.is_dir()
        and (labelled or not model.sample_rate)
    ):
        examples = read_benchmark(model.preset, data, "test")
    else:
        examples = read_examples(
            data, labelled=labelled, channels_first=channels_first, channels=model.inputs
        )
    # In a table, a first cell that is no label may be a sample.
    needs_known = labelled or (isinstance(data, Path) and data.suffix.lower() in TABLES)
    for example in examples:
        check_example(model, example, "the model", needs_known)
        yield example


def check_example(
    model: Classifier, example: Example, source: str, needs_known: bool = True
) -> None:
    """`source` names what the example must be like."""
    where, shape = example.where, example.parts[0].shape
    if (len(shape) == 1, len(example.parts) == 2) != (model.tokens, model.pairs):
        raise SpirulaError(
            f"{where} is not of the kind that {source} reads: name the data set's folder."
        )
    if not model.tokens and shape[1] != model.inputs:
        raise SpirulaError(f"{where} has {shape[1]} channels, but {source} has {model.inputs}.")
    if example.sample_rate and model.sample_rate and example.sample_rate != model.sample_rate:
        raise SpirulaError(
            f"{where} is at {example.sample_rate} Hz, but {source} is at {model.sample_rate} Hz. "
            "Resample all to one rate."
        )
    if needs_known and example.label is not None and example.label not in model.labels:
        raise SpirulaError(
            f"{where} has the label {example.label[:40]!r}, which the model was not trained on. "
            f"It knows {', '.join(model.labels[:20])}."
        )


def score(model: Classifier, examples: Iterable[Example]) -> tuple[NDArray[np.int64], float]:
    """The confusion matrix, and the summed loss."""
    places = {label: place for place, label in enumerate(model.labels)}
    confusion, loss = np.zeros((len(places), len(places)), np.int64), 0.0
    for group, logits in predict(model, examples):
        answers = torch.tensor([places[str(example.label)] for example in group])
        np.add.at(confusion, (answers.numpy(), logits.argmax(1).numpy()), 1)
        loss += nn.functional.cross_entropy(logits, answers, reduction="sum").item()
    return confusion, loss


@torch.no_grad()
def predict(
    model: Classifier, examples: Iterable[Example], method: Callable[..., Tensor] | None = None
) -> Iterator[tuple[list[Example], Tensor]]:
    """Runs of examples, in order, and their logits, or what another method of the model gives.

    Like lengths go through the model together.
    """
    budget = 1 + _BATCH_VALUES * model.frame // max(model.width, model.inputs)
    # A bank's features take as much memory as so many steps do.
    least = model.bank.head.in_features // model.width if isinstance(model, BankClassifier) else 1
    for group in _runs(examples, budget * _BATCHES_SORTED, least):
        longest = max(group, key=_size)
        check_memory(
            longest.where, 32 * _size(longest) * _BATCH_VALUES / budget, "cut it, or stream it"
        )
        order = sorted(range(len(group)), key=lambda place: _size(group[place]))
        batches = _runs((group[place] for place in order), budget, least)
        results = [(method or model.logits)(*collate(model, _parts(x))).cpu() for x in batches]
        rows = torch.cat(results)[torch.tensor(order).argsort()].float()
        if len(faults := (~rows.sum(1).isfinite()).nonzero()):
            where = group[int(faults[0])].where
            raise SpirulaError(f"{where} is far beyond the model's range, and it overflows.")
        yield group, rows


def collate(model: Classifier, parts: Sequence[NDArray[Any]]) -> tuple[Tensor, Tensor | None]:
    """A padded batch on the model's device, and its lengths if they differ."""
    lengths = [len(part) for part in parts]
    shape = len(parts), max(lengths), *parts[0].shape[1:]
    x = np.zeros(shape, np.int64 if model.tokens else np.result_type(np.float32, parts[0].dtype))
    for row, part in zip(x, parts, strict=True):
        row[: len(part)] = part
    is_even = min(lengths) == max(lengths)
    return torch.from_numpy(x).to(
        device_of(model), non_blocking=True
    ), None if is_even else torch.tensor(lengths)


def _parts(batch: list[Example]) -> list[NDArray[Any]]:
    return [part for example in batch for part in example.parts]


def _size(example: Example) -> int:
    return len(example.parts) * max(map(len, example.parts))


def _runs(examples: Iterable[Example], budget: int, least: int) -> Iterator[list[Example]]:
    """As many at a time as fit the budget of steps, once padded."""
    run: list[Example] = []
    longest = 0
    for example in examples:
        longest = max(longest, _size(example), least)
        if run and longest * (len(run) + 1) > budget:
            yield run
            run, longest = [], _size(example)
        run.append(example)
    if run:
        yield run
