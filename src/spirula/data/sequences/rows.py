"""Tables with one sequence in each row, as in the UCR archive."""

import itertools
import re
from collections import Counter
from collections.abc import Generator
from pathlib import Path

import numpy as np

from spirula.data.report import listed
from spirula.data.sequences.example import (
    Alike,
    clean_label,
    make_examples,
    without_padding,
)
from spirula.data.tables import Columns, Stretch, Table, names, open_table
from spirula.data.tables.cells import Kind, kind_of
from spirula.errors import SpirulaError


def read_rows(path: Path) -> Generator[Alike, None, str]:
    """Yield its sequences, of which the short ones end in gaps. Return a note on its layout."""
    with open_table(path, labelled=True) as table:
        label, samples = _find_roles(path, table.columns)
        count = 0
        for stretch in table.read(samples, [] if label is None else [label]):
            count = yield from _examples(table, stretch, count)
        used = {label, *samples}
        others = [name for n, name in enumerate(table.columns.names) if name and n not in used]
        is_noted = others and table.columns.headings
        return table.describe() + (f", without {listed(others)}" if is_noted else "")


def _examples(table: Table, stretch: Stretch, count: int) -> Generator[Alike, None, int]:
    """The sequences in a stretch that follows `count` others. Returns the count with these."""
    place, values = f"{table.line_name.title()} # of {table.path}", stretch.numbers[..., None]
    texts = stretch.texts[0] if stretch.texts else [""] * len(values)
    texts = texts if isinstance(texts, list) else texts.to_list()
    labels = {text: clean_label(text) or None for text in set(texts)}
    fields = zip(
        itertools.count(count),
        itertools.repeat(place),
        zip(values),
        map(labels.get, texts),
        itertools.repeat(None),
        stretch.lines.tolist(),
    )
    examples = make_examples(fields)
    is_alike = len(set(map(bool, labels.values()))) == 1
    if is_alike and not stretch.faults and np.isfinite(values).all():
        yield examples
        return count + len(examples)
    faults = {fault.row: fault for fault in reversed(stretch.faults)}
    for row, (example, series) in enumerate(zip(examples, values, strict=True)):
        if fault := faults.get(row):
            raise SpirulaError(f"{example.where} has {fault.found}; {fault.advice}.")
        if example.label or not np.isnan(series).all():
            yield [example._replace(name=count, parts=(without_padding(series, example.where),))]
            count += 1
    return count


def _find_roles(path: Path, columns: Columns) -> tuple[int | None, list[int]]:
    """The label's column, and the samples'. Without a header, the label comes first."""
    kinds = columns.kinds
    first = next((place for place, kind in enumerate(kinds) if kind is not Kind.EMPTY), 0)
    places = range(first, len(kinds))
    if not columns.headings or columns.names == list(map(str, places)):  # as pandas counts them
        label: int | None = first
        others = set[int]()
    else:
        others = describing_columns(columns.names, first)
        label = _find_label(path, columns, first, others)
        if label is not None and label - first < len(kinds) - 1 - label:
            others |= set(range(label))  # the samples follow the label
        # Text among the samples is a fault to be named, and only text beside them is passed over.
        numbers = [n for n in places if kinds[n] is Kind.NUMBER and n != label and n not in others]
        inside = range(numbers[0], numbers[-1]) if numbers else range(0)
        others |= {n for n in places if kinds[n] in (Kind.TEXT, Kind.TIME) and n not in inside}
    if not (samples := [n for n in places if n != label and n not in others]):
        raise SpirulaError(f"{path} has no rows of a label and numbers.")
    return label, samples


def _find_label(path: Path, columns: Columns, first: int, others: set[int]) -> int | None:
    """The column with a label's name, or else one of text, or else one before numbered ones."""
    header = columns.names
    named = [place for place, name in enumerate(header) if names.is_label(name)]
    free = [place for place, name in enumerate(header) if name and not names.is_identifier(name)]
    words = [place for place in free if columns.kinds[place] is Kind.TEXT]
    found = named or (words[:1] if first in words else words)
    if len(found) > 1:
        raise SpirulaError(
            f"{path} has {len(found)} columns that may be the label; name only one 'label'."
        )
    is_before_numbers = set(free) & others == {first} and kind_of(header[-1]) is Kind.NUMBER
    return found[0] if found else first if is_before_numbers else None


def describing_columns(header: list[str], first: int) -> set[int]:
    """The columns whose names say that they hold no samples."""
    shapes = [re.sub(r"[-+]?\d+(?:[.,]\d+)?", "0", name) for name in header]
    counts = Counter(shapes)
    numbered = sum(counts[shape] for shape in counts if "0" in shape and counts[shape] > 1)
    is_series = 2 * numbered > len(list(filter(None, header)))  # as in t1, t2, t3 and so on
    return {
        place
        for place, (name, shape) in enumerate(zip(header, shapes, strict=True))
        if (not name and place == first)
        or (name and is_series and "0" not in shape)
        or (counts[shape] <= 1 + ("Unnamed" in name) and names.is_identifier(name))
    }
