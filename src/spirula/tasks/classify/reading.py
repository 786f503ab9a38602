"""Reading labelled sequences, checking their labels, and holding some out."""

import unicodedata
from collections import Counter
from numbers import Real
from pathlib import Path

import numpy as np

from spirula.data.in_memory import as_source
from spirula.data.sequences import Example, hold, read_examples
from spirula.data.sequences.benchmarks import read_benchmark
from spirula.data.tables.cells import to_number
from spirula.errors import SpirulaError
from spirula.tasks.classify.options import FitClassify
from spirula.tasks.classify.use import axis_order


def read_training(options: FitClassify) -> list[Example]:
    """All the examples, if their labels are classes."""
    data = as_source(options.data)
    axes = axis_order(options.channels_first, options.channels_last)
    if options.preset:
        training = hold(read_benchmark(options.preset, Path(str(data)), "train"))
    else:
        training = hold(read_examples(data, held=True, channels_first=axes))
    counts = Counter(str(example.label) for example in training)
    if len(counts) < 2:
        raise SpirulaError(
            f"{data} has a single class, {min(counts)!r}, and a classifier needs two."
        )
    if _are_quantities(counts):
        raise SpirulaError(
            f"{data} has {len(counts)} different numbers as the labels of {len(training)} "
            "examples, so they look like quantities, not classes. In a table, the label is the "
            "first column, or the one named 'label'."
        )
    if twins := _spelt_twice(counts):
        raise SpirulaError(
            f"{data} has the labels {twins[0]!r} and {twins[1]!r}. Spell them alike if they are "
            "one class, and otherwise rename one."
        )
    if len(training) >= 20 and len(counts) > 0.8 * len(training):
        raise SpirulaError(
            f"{data} has {len(counts)} labels for {len(training)} examples, so they are not "
            "classes. In a table, the label is the first column, or the one named 'label'."
        )
    return training


def hold_out(
    training: list[Example], options: FitClassify, usual: float
) -> tuple[list[Example], list[Example]]:
    """The examples to fit and those to validate on, which are the `usual` share by default."""
    share, axes = options.validation, axis_order(options.channels_first, options.channels_last)
    if not isinstance(share, Real | None):
        other = as_source(share, "the validation data")
        return training, hold(read_examples(other, held=True, channels_first=axes))
    if share is None and options.preset:
        return training, hold(read_benchmark(options.preset, Path(options.data), "validation"))
    return split(training, usual if share is None else float(share), options.seed)


def _spelt_twice(counts: Counter[str]) -> tuple[str, str] | None:
    """Two labels that are one word, but for capitals or a full stop. Codes such as Aa are not."""
    for label in counts:
        word = unicodedata.normalize("NFKC", label).rstrip(".")
        if len(word) >= 3 and word.isalpha():
            forms = {word.lower(), word.upper(), word.title()}
            if word in forms and (others := (forms - {label}) & counts.keys()):
                return min(others), label
    return None


def _are_quantities(counts: Counter[str]) -> bool:
    """Whether the labels are many numbers that do not count off classes, most of them rare."""
    try:
        numbers = np.array([to_number(label) for label in counts])
    except ValueError:
        return False
    is_code = not (numbers % 1).any() and np.ptp(numbers) < 2 * len(numbers)
    are_rare = sum(count == 1 for count in counts.values()) > len(counts) / 2
    return len(counts) >= 10 and not is_code and are_rare


def split(training: list[Example], share: float, seed: int) -> tuple[list[Example], list[Example]]:
    """Hold out this share of each class, but never its last example."""
    counts = Counter(str(example.label) for example in training)
    spare = {label: min(count - 1, round(count * share)) for label, count in counts.items()}
    parts: tuple[list[Example], list[Example]] = [], []
    for row in np.random.default_rng(seed).permutation(len(training)):
        spare[label := str(training[row].label)] -= 1
        parts[spare[label] >= 0].append(training[row])
    return parts
