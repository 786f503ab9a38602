"""Decide a text table's layout, once, from its first lines and all of its columns."""

import csv
import math
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from itertools import chain, zip_longest
from typing import NamedTuple

import numpy as np

from spirula.data.selection import loose
from spirula.data.tables import cells as cell
from spirula.data.tables import names
from spirula.data.tables.cells import VALUES, Kind, kind_of, kinds_of
from spirula.data.tables.serial import SerialLog, find_serial_log
from spirula.data.tables.table import Columns

_SEPARATORS = "\t;|, "  # a table of one column counts as separated by tabs
_SAMPLED_CELLS = 200
_SPOILT_NUMBER = re.compile(r"(?<![\w.])\d+[.,]\d+\W*$")


@dataclass(frozen=True)
class Layout:
    separator: str
    columns: Columns
    start: int  # the lines above the data
    fewest_cells: int  # the number that a row must have
    named_width: int  # the columns, less those that only trailing separators make
    mark: str | None  # the decimal mark, if a number has shown it
    grouped: frozenset[int]  # the columns that separate thousands
    has_comments: bool  # false if every row starts as a comment does
    labelled: bool  # a row may start with any text
    serial: SerialLog | None = None  # what turns its lines into rows, if it is such a log

    @cached_property
    def starts_with_time(self) -> bool:
        kind, name = self.columns.kinds[0], self.columns.names[0]
        return not self.labelled and (kind is Kind.TIME or (kind in VALUES and names.is_time(name)))

    @property
    def width(self) -> int:
        return len(self.columns.kinds)


class _Row(NamedTuple):
    start: int  # the lines above it
    line: str
    cells: list[str]


def find_layout(lines: Sequence[str], labelled: bool = False) -> Layout | None:
    """Return the layout of the table that starts with these lines, or None if none has values."""
    if labelled or not (serial := find_serial_log(lines)):
        return _best_layout(lines, labelled)
    rows = list(map(serial.as_table, lines[serial.start :]))
    if not serial.names:
        layout = _best_layout(rows, labelled)
        return layout and replace(layout, serial=serial)
    layout = _lay_out([",".join(serial.names), *rows], ",", labelled)
    return layout and replace(layout, serial=serial, start=serial.start)


def _best_layout(lines: Sequence[str], labelled: bool) -> Layout | None:
    found = (_lay_out(lines, separator, labelled) for separator in _likely_separators(lines))
    # Only a header tells whether 1,5 is one number or two.
    return max(
        filter(None, found),
        key=lambda layout: (_header_fits(layout), layout.width > 1),
        default=None,
    )


def split_cells(lines: Iterable[str], separator: str, strict: bool = False) -> Iterator[list[str]]:
    """Outer spaces are dropped, as they would make empty cells in a table aligned with spaces."""
    trimmed = (line.strip(" \n") + "\n" for line in lines)
    return csv.reader(trimmed, delimiter=separator, skipinitialspace=True, strict=strict)


def is_note(cells: Sequence[str], kinds: Sequence[Kind], labelled: bool) -> bool:
    """Whether a row starts with words where the data has values, as settings and footers do."""
    for text, kind in zip(cells, kinds, strict=False):
        if text := text.strip():
            has_words = kind_of(text) is Kind.TEXT and not re.match(r"\W?\d", text)
            return has_words and kind in VALUES and not (labelled and len(cells) > 1)
    return False


def find_mark(cells: Iterable[str], separator: str) -> str | None:
    """The decimal mark that most numbers prove, or else the only one that they could have."""
    marked = [text for text in cells if "." in text or "," in text]
    if "," not in "".join(marked):
        return "." if Kind.NUMBER in map(kind_of, marked) else None
    if certain := Counter(filter(None, map(cell.certain_mark, marked))):
        return "," if certain[","] > certain["."] else "."
    numbers = "".join(text for text in marked if kind_of(text) is Kind.NUMBER)
    if "." in numbers:
        return "."
    return "," if numbers and separator == ";" else None


def _likely_separators(lines: Sequence[str]) -> list[str]:
    """Each of the last lines votes for the separators that leave the least of it as text."""
    votes = dict.fromkeys(_SEPARATORS, 0.0)
    sample = [line[:120].strip() for line in lines[-100:] if re.search(r"\d", line)][-24:]
    present = [mark for mark in _SEPARATORS if mark == "\t" or any(mark in x for x in sample)]
    if 2 * sum("\t" in line for line in sample) > len(sample) and " " in present:
        present.remove(" ")  # spaces beside tabs only align them
    for line in sample:
        shares = {separator: _share_of_values(line, separator) for separator in present}
        best = max(shares.values())
        for separator in present:
            votes[separator] += best * (shares[separator] == best)
    ranked = sorted(present, key=lambda separator: -votes[separator])
    return [mark for mark in ranked if votes[mark] > 0.6 * votes[ranked[0]]]


def _share_of_values(line: str, separator: str) -> float:
    cells = next(split_cells([line], separator))
    kinds = kinds_of(cells)
    text = "".join(x for x, kind in zip(cells, kinds, strict=True) if kind is Kind.TEXT)
    has_values = any(kind in VALUES for kind in kinds)
    return 1 - len(text.replace(" ", "")) / len(line) if has_values else 0


def _header_fits(layout: Layout) -> bool:
    columns = layout.columns
    return bool(columns.headings) and all(
        name or kind is Kind.EMPTY for name, kind in zip(columns.names, columns.kinds, strict=True)
    )


def _lay_out(lines: Sequence[str], separator: str, labelled: bool) -> Layout | None:
    rows = list(_rows(lines, separator))
    plain = [row for row in rows if not cell.is_comment(row.cells[0])]
    has_comments = any(map(_has_values, plain)) or not all(
        re.match(r"#\w", row.line) for row in rows if _has_values(row)
    )
    body = plain if has_comments else rows
    kinds = _find_kinds(body)
    first = _find_start(body, kinds, labelled)
    if first is None:
        return None
    above = [row for row in rows if row.start < body[first].start]
    headings = _find_headings(above, kinds, separator, labelled)
    if headings and not labelled and names.is_marker(headings[0][0]):
        # Words in such a column do not make a row a setting or a footer.
        worded = [Kind.TEXT, *kinds[1:]]
        top = next((n for n, row in enumerate(body) if row.cells == headings[0]), first)
        below = [n for n in range(top + 1, len(body)) if _is_data(body[n].cells, worded, False)]
        if any(is_note(body[n].cells, kinds, False) for n in below if n < below[-1] - 8):
            kinds, first = worded, below[0]
    data, start, cells = body[first:], body[first].start, body[first].cells
    if headings and len(headings[0]) == len(cells) - 1 and _has_row_name(data[0]):
        headings = [["", *row] for row in headings]
    if headings and separator == " " and kinds[:2] == [Kind.TIME] * 2:  # the two may share a name
        headings = [row[:1] * (len(row) == len(cells) - 1) + row for row in headings]
    width = max(len(headings[0]) if headings else len(cells), len(cells) * labelled)
    headings = [(row + [""] * width)[:width] for row in headings]
    kinds = (kinds + [Kind.EMPTY] * width)[:width]
    count = max(2, _SAMPLED_CELLS // width)
    sample = [row.cells for row in data[:: 1 + len(data) // count]]
    by_column = enumerate(zip(kinds, zip_longest(*sample, fillvalue=""), strict=False))
    numbers = {place: column for place, (kind, column) in by_column if kind is Kind.NUMBER}
    is_named = headings and not labelled
    named = (
        [n + 1 for row in (headings[0], cells[:width]) for n, x in enumerate(row) if x]
        if is_named
        else [width]
    )
    # Where spaces separate the cells, a short row does not show which of them it lacks.
    fewest = len(cells) - (not cells[-1].strip()) if labelled else width * (separator == " ")
    every_number = list(chain.from_iterable(numbers.values()))
    mark = find_mark(every_number, separator)
    # Only a column with more than plain numbers can have a unit or thousands.
    rest = {} if cell.plain_numbers(every_number, mark) else numbers
    rest = {n: column for n, column in rest.items() if not cell.plain_numbers(column, mark)}
    return Layout(
        separator,
        Columns(headings, kinds, [_find_unit(rest[n]) if n in rest else "" for n in range(width)]),
        start,
        fewest,
        max(named),
        mark if headings or width > 1 else ".",  # without a header, 1,5 may be two columns
        frozenset(place for place, column in rest.items() if _is_grouped(column)),
        has_comments,
        labelled,
    )


def _rows(lines: Sequence[str], separator: str) -> Iterator[_Row]:
    """The rows that are not empty."""
    reader, start = split_cells(lines, separator), 0
    for cells in reader:
        if any(map(str.strip, cells)):
            yield _Row(start, lines[start].strip(), cells)
        start = reader.line_num  # type: ignore[attr-defined]


def _has_row_name(row: _Row) -> bool:
    """R's `write.table` starts each row with its number in quotes, and gives that no heading."""
    return re.match(r'"\d+"\W[^"]', row.line) is not None


def _has_values(row: _Row) -> bool:
    return any(kind_of(text) in VALUES for text in row.cells)


def _find_unit(column: Sequence[str]) -> str:
    units = (cell.unit_of(text) for text in column if not text[-1:].isdigit())
    return next(filter(None, units), "")


def _is_grouped(column: Sequence[str]) -> bool:
    twice_marked = (text for text in column if text.count(".") + text.count(",") > 1)
    return any(map(cell.groups_thousands, twice_marked))


def _find_kinds(rows: Sequence[_Row]) -> list[Kind]:
    """Judge each column by the last rows, which are past any settings."""
    valued = [row.cells for row in rows[-40:] if _has_values(row)]
    valued = [cells for cells in valued if not re.match(cell.SUMMARY, cells[0])] or valued
    width = max(map(len, valued), default=1)
    sample = valued[len(valued) // 2 :][-max(3, _SAMPLED_CELLS // width) :]
    seen = zip_longest([None] * width, *map(kinds_of, sample))
    return list(map(_usual_kind, seen))


@lru_cache(256)
def _usual_kind(seen: tuple[Kind | None, ...]) -> Kind:
    value = max(VALUES, key=seen.count)
    if seen.count(value) > seen.count(Kind.TEXT) / 3:
        return value
    return next((kind for kind in (Kind.TEXT, Kind.GAP) if kind in seen), Kind.EMPTY)


def _find_start(rows: Sequence[_Row], kinds: Sequence[Kind], labelled: bool) -> int | None:
    """The index of the first data row."""
    first = None
    for index, row in enumerate(rows):
        if first is None:
            if _is_data(row.cells, kinds, labelled) and not _is_numbered_header(
                row.cells, [later.cells for later in rows[index + 1 : index + 31]], labelled
            ):
                first = index
        elif not _has_values(row) and _heads_the_real_table(rows, first, index, kinds):
            first = None
    return first if first is None or labelled else first + _count_settings(rows[first:], kinds)


def _count_settings(rows: Sequence[_Row], kinds: Sequence[Kind]) -> int:
    """The rows that start unlike all the rest, if an empty line then sets them apart."""

    def shape(row: _Row) -> object:
        text = row.cells[0]
        return re.sub(r"\d+", "0", text) if kinds[0] is Kind.TEXT else kind_of(text)

    usual = set(map(shape, rows[-10:]))
    count = next((index for index, row in enumerate(rows) if shape(row) in usual), 0)
    is_apart = count and rows[count].start > rows[count - 1].start + 1
    return count if is_apart and len(usual) == 1 else 0


def _is_data(cells: Sequence[str], kinds: Sequence[Kind], labelled: bool) -> bool:
    values = gaps = words = 0
    for text, found, kind in zip(cells, kinds_of(cells), kinds, strict=False):
        if found is kind:
            values += kind in VALUES
        elif kind in VALUES:
            # A dash may stand for no unit, and "error" may be a name.
            gaps += found is Kind.GAP and not re.match(r"(?i) *(-+ *$|err|over)", text)
            words += found in (Kind.TEXT, Kind.TIME)
    if kinds[0] in VALUES and kind_of(cells[0]) is Kind.TEXT:
        if _SPOILT_NUMBER.search(cells[0]) and not labelled:  # to be refused, and not dropped
            return values == sum(kind in VALUES for kind in kinds[1:]) > 0
        if not (labelled and values):
            return False
        words -= 1
    return (values >= max(words, 1) or gaps > words == 0) and not is_note(cells, kinds, labelled)


def _is_numbered_header(cells: list[str], later: list[list[str]], labelled: bool) -> bool:
    """Whether a row of numbers names its columns, by their positions or by wavelengths, say."""
    plain = [text.strip() for text in cells]
    steps = _steps(cells)
    is_counting = len(steps) > 0 and list(filter(None, plain)) in (
        list(map(str, range(start, start + len(steps) + 1))) for start in {0, int(labelled)}
    )
    if is_counting and (len(steps) > 1 + labelled or not plain[0]) and later:
        return not any(np.array_equal(_steps(row)[1:], steps[1:]) for row in later[:3]) and (
            len(steps) > 7 or not plain[0] or any("." in "".join(row) for row in later)
        )
    if not labelled:
        return False
    words = {
        place: text
        for place, (text, kind) in enumerate(zip(plain, kinds_of(plain), strict=True))
        if kind is Kind.TEXT and not any(row[place : place + 1] == [text] for row in later)
    }
    if not words and plain[0]:
        return False
    is_ordered = bool((steps > 0).all() or (steps < 0).all())
    if any(names.is_label(word) or names.is_identifier(word) for word in words.values()):
        return is_ordered or names.is_label(plain[0]) & (loose(plain[0]) not in ("y", "target"))
    has_numbers_below = bool(later) and all(kind_of(row[0]) is Kind.NUMBER for row in later)
    is_telling = len(steps) >= 7 or len(later) >= 10 or (0 in words and has_numbers_below)
    if not is_ordered or len(steps) < 2 or not is_telling:
        return False
    others = list(map(_steps, later[:8]))
    if _is_even(steps) and 4 * sum(map(_is_even, others)) < len(others):
        return True
    return len(steps) >= 7 and not any((row > 0).all() or (row < 0).all() for row in others)


def _steps(cells: Sequence[str]) -> np.ndarray:
    """The differences between a row's first numbers."""
    if plain := cell.plain_numbers(cells[:40]):
        return np.diff([number for number in plain if not math.isnan(number)])
    numbers = []
    for text in cells[:40]:
        if kind_of(text) is Kind.NUMBER:
            with suppress(ValueError):
                mark = find_mark([text], ";")
                numbers.append(cell.to_number(text, mark, cell.unit_of(text)))
    return np.diff(numbers)


def _is_even(steps: np.ndarray) -> bool:
    return len(steps) > 1 and bool(np.ptp(steps) < 0.02 * abs(steps[0]))


def _heads_the_real_table(
    rows: Sequence[_Row], first: int, index: int, kinds: Sequence[Kind]
) -> bool:
    """Whether a row of words is the header, and the numbers above it only settings."""
    words = [loose(text) for text in rows[index].cells if text.strip()]
    is_header = (
        len(set(words)) == len(words) > 1
        and _spans(rows[index].cells, kinds)
        and any(map(_has_values, rows[index + 1 :]))
    )
    if not is_header:
        return False
    whole = sum(
        all(
            kind not in VALUES or kind_of(text) is kind
            for text, kind in zip(row.cells + [""] * len(kinds), kinds, strict=False)
        )
        for row in rows[first:index]
    )
    is_repeated = any(set(words) & set(map(loose, row.cells)) for row in rows[:first])
    return whole == 0 or (whole < min(30, len(rows) - index - 1) and not is_repeated)


def _spans(cells: Sequence[str], kinds: Sequence[Kind]) -> bool:
    """Whether a row has something above most of the columns."""
    filled = [place for place, kind in enumerate(kinds) if kind is not Kind.EMPTY]
    named = [place for place in filled if place < len(cells) and cells[place].strip()]
    return 2 * len(named) > len(filled) or (named == filled[1:] != [] and not cells[0])


def _find_headings(
    above: Sequence[_Row], kinds: Sequence[Kind], separator: str, labelled: bool
) -> list[list[str]]:
    """The header among the rows above the data, and then the rows of words beside it."""
    rows = [(row, _as_names(row, separator, len(kinds))) for row in above]
    rows = [
        (row, cells)
        for row, cells in rows
        if _spans(cells, kinds) or (labelled and any(map(names.is_label, cells)))
    ]
    if not rows:
        return []
    ranks = [(*_rank(cells), not cell.is_comment(row.line)) for row, cells in rows]
    best = max(range(len(rows)), key=lambda index: (ranks[index], index))
    below = (cells for _, cells in rows[best + 1 :] if Kind.NUMBER not in map(kind_of, cells))
    # A row of units in any language looks like a header, so the row just above may name columns.
    row, cells = rows[best - 1]
    is_close = row.start + 1 == rows[best][0].start and not ranks[best][0]
    has_names = is_close and all(ranks[best - 1][1:]) and " " not in cells[0]
    as_written = [text.strip() for text in rows[best][0].cells]  # a name may start as %RH does
    is_marked = as_written != rows[best][1] and as_written[1:] == rows[best][1][1:]
    return [rows[best][1], *below, *[cells] * has_names, *[as_written] * is_marked]


def _rank(cells: Sequence[str]) -> tuple[bool, bool, bool, bool]:
    """How much a row looks like a header, rather than like units, settings or a title."""
    filled = list(filter(None, cells))
    are_names = 2 * sum(bool(cell.UNIT_NAME.fullmatch(text)) for text in filled) < len(filled)
    is_distinct = len(set(filled)) == len(filled)
    are_words = all(kind_of(text) not in VALUES for text in filled)
    has_role = names.is_time(filled[0]) or names.lists_channels(filled[0])
    are_whole = all(kind_of(text) not in VALUES or text.isdigit() for text in filled)
    has_role = (has_role and are_whole) or any(
        map(names.is_label, {*filled[:4], filled[-1]} - {"y"})
    )
    return are_names and has_role, are_names and are_words, is_distinct, are_words


def _as_names(row: _Row, separator: str, width: int) -> list[str]:
    """Drop the comment mark that `numpy.savetxt` puts first, and keep names with spaces whole."""
    line, cells = row.line, row.cells
    if cell.is_comment(line) and not (cells[0] in "#%" and len(cells) == width):
        line = line.lstrip("#%/ ")
        cells = next(split_cells([line], separator))
    if separator == " " and len(cells) > width:
        for gap in (r" {2,}", r" +(?![ (\[])"):
            if len(wider := re.split(gap, line)) == width:
                return wider
    return [text.strip() for text in cells]
