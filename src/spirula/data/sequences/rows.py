"""Tables with one sequence in each row, as in the UCR archive."""

import re
from collections import Counter
from collections.abc import Generator
from pathlib import Path

import numpy as np

from spirula.data.report import listed
from spirula.data.sequences.example import Example, clean_label, without_padding
from spirula.data.tables import Columns, names, open_table
from spirula.data.tables.cells import Kind
from spirula.errors import SpirulaError


def read_rows(path: Path) -> Generator[Example, None, str]:
    """Yield its sequences, of which the short ones end in gaps. Return a note on its layout."""
    with open_table(path, labelled=True) as table:
        label, samples = _find_roles(path, table.columns)
        start, end, index = f"{table.line_name.title()} ", f" of {path}", 0
        for stretch in table.read(samples, [] if label is None else [label]):
            values = stretch.numbers[..., None]
            texts = list(stretch.texts[0]) if stretch.texts else [""] * len(values)
            labels = {text: clean_label(text) or None for text in set(texts)}
            is_whole = np.isfinite(stretch.numbers).all(1)
            faults = {fault.row: fault for fault in reversed(stretch.faults)}
            is_whole[list(faults)] = False
            rows = zip(values, texts, stretch.lines.tolist(), is_whole.tolist(), strict=True)
            for row, (series, text, line, whole) in enumerate(rows):
                where = f"{start}{line}{end}"
                if not whole:
                    if fault := faults.get(row):
                        raise SpirulaError(f"{where} has {fault.found}; {fault.advice}.")
                    if not labels[text] and np.isnan(series).all():
                        continue
                    series = without_padding(series, where)
                yield Example(str(index), where, (series,), labels[text])
                index += 1
        used = {label, *samples}
        others = [name for n, name in enumerate(table.columns.names) if name and n not in used]
        is_noted = others and table.columns.headings
        return table.describe() + (f", without {listed(others)}" if is_noted else "")


def _find_roles(path: Path, columns: Columns) -> tuple[int | None, list[int]]:
    """The label's column, and the samples'. Without a header, the label comes first."""
    kinds = columns.kinds
    first = next((place for place, kind in enumerate(kinds) if kind is not Kind.EMPTY), 0)
    if not columns.headings:
        return first, _some(path, list(range(first + 1, len(kinds))))
    labels = [place for place, name in enumerate(columns.names) if names.is_label(name)]
    if len(labels) > 1:
        raise SpirulaError(f"{path} has {len(labels)} columns that may be the label; keep one.")
    others = _describing(columns.names, first)
    words = [place for place, kind in enumerate(kinds) if kind is Kind.TEXT]
    named = [place for place in words if not names.is_identifier(columns.names[place])]
    label = next(iter(labels or named), None)
    if not labels and named[1:] and label != first:
        raise SpirulaError(f"{path} has several columns of text; name the label's 'label'.")
    # Text among the samples is a fault to be named, and only text beside them is passed over.
    numbers = [n for n, kind in enumerate(kinds) if kind is Kind.NUMBER and n not in others]
    numbers = [place for place in numbers if place != label]
    others |= {n for n in words if not numbers or not numbers[0] < n < numbers[-1]}
    others |= {place for place, kind in enumerate(kinds) if kind is Kind.TIME}
    samples = [n for n in range(first, len(kinds)) if n != label and n not in others]
    return label, _some(path, samples)


def _describing(header: list[str], first: int) -> set[int]:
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


def _some(path: Path, samples: list[int]) -> list[int]:
    if not samples:
        raise SpirulaError(f"{path} has no rows of a label and numbers.")
    return samples
