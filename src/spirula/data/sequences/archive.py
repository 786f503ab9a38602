"""The UCR and UEA archives' formats: `.ts`, and tables with one sequence in each row."""

import csv
import itertools
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from clevercsv import Detector
from numpy.typing import NDArray

from spirula.data.header import HEAD_LINES, NUMBER, SEPARATORS, split_cells
from spirula.data.sequences.example import Example, clean_label, without_padding
from spirula.data.table import THOUSANDS, TOTAL
from spirula.data.text_files import open_text
from spirula.errors import SpirulaError

_MISSING = ("", "?", "nan", "na", "n/a", "#n/a")
_LABEL_NAMES = ("label", "class", "target", "y")
_OTHER_NAMES = (
    "id",
    "index",
    "name",
    "file",
    "date",
    "time",
    "timestamp",
    "note",
    "notes",
    "comment",
)


def read_ts(path: Path) -> Iterator[Example]:
    with open_text(path) as file:
        lines = ((number, line.strip()) for number, line in enumerate(file, 1))
        tags = _read_tags(path, lines)
        is_labelled, *declared = tags.get("@classlabel", ["true"])
        known = {clean_label(label).lower() for label in declared}
        is_equal = tags.get("@equallength") == ["true"]
        length = "".join(tags.get("@serieslength", [])) if is_equal else ""
        rows = ((number, line) for number, line in lines if line and line[0] not in "#%")
        for index, (number, line) in enumerate(rows):
            where, fields, label = f"Line {number} of {path}", line.split(":"), None
            if is_labelled == "true":
                label = clean_label(fields.pop()) if len(fields) > 1 else ""
                if not label or (known and label.lower() not in known):
                    raise SpirulaError(
                        f"{where} ends in the label {label[:40]!r}, which is not in @classLabel."
                    )
            channels = [_numbers(field.rstrip(", ").split(","), where) for field in fields]
            if len(sizes := sorted({len(channel) for channel in channels})) > 1:
                raise SpirulaError(f"{where} is ragged: its channels have {sizes} values.")
            length = length or str(sizes[0])
            if is_equal and str(sizes[0]) != length:
                raise SpirulaError(
                    f"{where} is ragged: it has {sizes[0]} values, and @equalLength says {length}."
                )
            values = without_padding(np.stack(channels, axis=1), where)
            yield Example(str(index), where, (values,), label)


def _read_tags(path: Path, lines: Iterator[tuple[int, str]]) -> dict[str, list[str]]:
    tags = {}
    for _, line in itertools.islice(lines, 10_000):
        if line.startswith("@"):
            name, *words = line.lower().split()
            tags[name] = words
        if "@data" in tags:
            break
    else:
        raise SpirulaError(f"{path} is empty, or is not a .ts file: it has no @data line.")
    if tags.get("@timestamps") == ["true"]:
        raise SpirulaError(f"{path} has time stamps; resample it to even steps, without them.")
    if tags.get("@targetlabel") == ["true"]:
        raise SpirulaError(f"{path} is for regression: it has targets, not classes.")
    return {name: words for name, words in tags.items() if words}


def read_rows(path: Path) -> Iterator[Example]:
    """The label comes first, unless a header puts it elsewhere. Short rows end in NaN or blanks."""
    with open_text(path) as file:
        separator = _sniff(path, list(itertools.islice(file, HEAD_LINES)))
        file.seek(0)
        rows: Iterator[tuple[int, list[str]]] = (
            row for row in _split(path, file, separator) if any(map(str.strip, row[1]))
        )
        header: list[str] = []
        for number, cells in rows:
            if _is_data(cells) or number > HEAD_LINES:
                break
            header = cells if len(cells) >= len(header) else header
        else:
            raise SpirulaError(f"{path} has no rows of a label and numbers.")
        width, first = len(cells), (number, cells.copy())
        column, skipped = _find_label(path, header if sum(map(bool, header)) > 1 else [], cells)
        rows, totals = itertools.chain([(number, cells)], rows), list[int]()
        for index, (number, cells) in enumerate(rows):
            where = f"Line {number} of {path}"
            is_ragged = (
                len(cells) < width - (not first[1][-1].strip()) or "".join(cells[width:]).strip()
            )
            if is_ragged and path.suffix.lower() != ".xlsx":  # a sheet stores no empty cells
                raise SpirulaError(
                    f"{where} is ragged: it has {len(cells)} cells, and line {first[0]} has "
                    f"{width}. Fill up shorter sequences with NaN."
                )
            label = (
                None if column is None else clean_label("".join(cells[column : column + 1])) or None
            )
            for place in sorted(skipped, reverse=True):
                del cells[place : place + 1]
            series = _numbers(_with_points(cells, separator, where), where)[:, None]
            totals += [index] * bool(TOTAL.fullmatch(label or ""))
            yield Example(str(index), where, (without_padding(series, where),), label)
        if totals == [index]:
            raise SpirulaError(f"{where} is a row of totals; remove it.")


def _sniff(path: Path, head: Sequence[str]) -> str:
    lines = [line for line in head if line.strip()]
    if not lines:
        raise SpirulaError(f"{path} is empty.")
    if any("\0" in line for line in lines):
        raise SpirulaError(f"{path} is not UTF-8 text; save it again in UTF-8.")
    sample = "".join(line.strip(" \n")[:200] + "\n" for line in lines[-8:])
    # With decimal commas, a comma would part the cells as evenly as the separator does.
    likely = [mark for mark in "\t;|" if sample.count(mark) >= sample.count("\n")] or SEPARATORS
    dialect = Detector().detect(sample.replace('"', ""), delimiters=likely)
    return (dialect and dialect.delimiter) or likely[0]


def _split(path: Path, lines: Iterator[str], separator: str) -> Iterator[tuple[int, list[str]]]:
    for number, line in enumerate(lines, 1):
        try:
            is_plain = separator != " " and '"' not in line
            yield (
                number,
                line.strip(" \n").split(separator)
                if is_plain
                else next(split_cells([line], separator)),
            )
        except csv.Error as error:
            raise SpirulaError(f"Line {number} of {path} has a broken quote.") from error


def _is_data(cells: list[str]) -> bool:
    """A header may number its columns, so numbers alone do not settle it."""
    numbers = [cell.strip() for cell in cells if NUMBER.fullmatch(cell)]
    is_counting = numbers in ([str(n + start) for n in range(len(numbers))] for start in (0, 1))
    if is_counting and (len(numbers) == len(cells) > 8 or not cells[0].strip()):
        return False
    is_named = any(cell.strip().lower() in _LABEL_NAMES[:3] for cell in (cells[0], cells[-1]))
    return len(numbers) > (len(cells) > 2) and not (is_named and is_counting)


def _find_label(path: Path, header: list[str], first: list[str]) -> tuple[int | None, set[int]]:
    """The label's column, and all the columns that are not samples."""
    names = [name.strip(" #").lower() for name in header]
    if not names:
        return 0, {0}
    labels = [place for place, name in enumerate(names) if name in _LABEL_NAMES]
    others = {
        place for place, name in enumerate(names) if name in _OTHER_NAMES or not (name or place)
    }
    if not labels and 0 not in others and not NUMBER.fullmatch(first[0]):
        labels = [0]
    if len(labels) > 1:
        raise SpirulaError(f"{path} has {len(labels)} columns that may be the label; keep one.")
    return (labels[0] if labels else None), {*labels, *others}


def _with_points(cells: list[str], separator: str, where: str) -> list[str]:
    if "," not in "".join(cells):
        return cells
    commas = [cell for cell in cells if "," in cell]
    is_unclear = separator != ";" and all(map(THOUSANDS.fullmatch, commas))
    if is_unclear or any("." in cell for cell in cells):
        raise SpirulaError(
            f"{where} has {commas[0][:40]!r}, whose comma is ambiguous; use decimal points and no "
            "thousands separators."
        )
    return [cell.replace(",", ".") for cell in cells]


def _numbers(cells: list[str], where: str) -> NDArray[np.float64]:
    try:
        if "_" not in "".join(cells):  # which Python would pass over
            return np.fromiter(map(float, cells), np.float64, len(cells))
    except ValueError:
        pass
    cells = [re.sub("\N{MINUS SIGN}", "-", cell.strip()) for cell in cells]
    for cell in cells:
        if cell.lower() not in _MISSING and not NUMBER.fullmatch(cell):
            raise SpirulaError(f"{where} has {cell[:40]!r}, which is not a number.")
    return np.array(["nan" if cell.lower() in _MISSING else cell for cell in cells], np.float64)
