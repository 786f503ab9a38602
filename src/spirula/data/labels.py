"""Predicted labels, as an array or as a table that is written in constant memory."""

import csv
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from spirula.data.sequences.example import clean_label
from spirula.data.writers import SEPARATORS, as_text
from spirula.errors import SpirulaError
from spirula.files import atomic_path, system_errors


def typed_labels(labels: Sequence[str]) -> NDArray[Any]:
    """A model's labels as booleans or numbers, if all are written so, and otherwise as text."""
    if set(labels) <= {"False", "True"}:
        return np.array([label == "True" for label in labels])
    for kind in (int, float):
        with suppress(ValueError, OverflowError):
            numbers = np.array(list(map(kind, labels)), kind)
            if list(map(clean_label, numbers.tolist())) == list(labels):
                return numbers
    return np.array(labels)


def write_predictions(
    path: Path,
    labels: Sequence[str],
    batches: Iterable[tuple[list[str], NDArray[Any]]],
    *,
    overwrite: bool = False,
    source: Path | None = None,
) -> int:
    """Write a row for each query: its name, its likeliest label and every label's probability.

    A batch is the queries' names and their (queries, labels) probabilities. Returns the row count.
    """
    labels = [as_text(label) for label in labels]

    def rows() -> Iterator[list[str]]:
        for names, probabilities in batches:
            if probabilities.shape != (shape := (len(names), len(labels))):
                raise SpirulaError(f"{path} takes a batch of {shape}, not {probabilities.shape}.")
            for name, row in zip(names, probabilities, strict=True):
                if not np.isfinite(row).all():
                    raise SpirulaError(f"The probabilities for query {name} are not finite.")
                yield [as_text(name), labels[row.argmax()], *map("{:.7g}".format, row)]

    return write_rows(path, ["query", "label", *labels], rows(), overwrite=overwrite, source=source)


def write_rows(
    path: Path,
    header: Sequence[str],
    rows: Iterable[Sequence[str]],
    *,
    overwrite: bool = False,
    source: Path | None = None,
) -> int:
    """Write the cells to a .csv or .tsv file, whole or not at all. Returns the row count."""
    separator = SEPARATORS.get(path.suffix.lower())
    if separator is None:
        raise SpirulaError(f"Cannot write {path}: its name must end in .csv or .tsv.")
    count = 0
    with (
        system_errors("write", path),
        atomic_path(path, overwrite, sources=[source] if source else []) as temporary,
        # A file's name need not be valid text.
        temporary.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file,
    ):
        writer = csv.writer(file, delimiter=separator, lineterminator="\n")
        writer.writerow(header)
        for row in rows:
            writer.writerow(row)
            count += 1
    return count
