"""Parse a stretch of text with Polars, if it is nothing but regular rows."""

import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from spirula.data.selection import Block
from spirula.data.tables.cells import COMMENT, SUMMARY, Kind
from spirula.data.tables.frames import pl
from spirula.data.tables.layout import Layout

MANY_COLUMNS = 128
_NOT_DATA = f"^(?:{COMMENT}|{SUMMARY})"
_SPACE, _TAB, _RETURN = b" \t\r"


def read_regular(
    text: str, layout: Layout, numbers: Sequence[int], texts: Sequence[int]
) -> tuple[Block, list[Any]] | None:
    """Return what reading cell by cell would, or None if a row may need that."""
    kinds, has_quotes = layout.columns.kinds, '"' in text
    if (layout.separator == " " and (has_quotes or "\t" in text)) or (has_quotes and ' "' in text):
        return None
    is_wide = len(numbers) >= MANY_COLUMNS and layout.labelled and not has_quotes
    if is_wide and (found := _read_wide(text, layout, numbers, texts)):
        return found
    # The first cell shows a note or an empty row, the last a short row, and any more a long one.
    lead = next((place for place, kind in enumerate(kinds) if kind is not Kind.EMPTY), 0)
    last = layout.fewest_cells - 1 if layout.fewest_cells else lead
    surplus = range(layout.named_width, layout.width + 1)
    plain = (n for n in (lead, last) if kinds[n] is Kind.NUMBER and n not in texts)
    numeric = {*numbers, *plain, *surplus}
    frame = _parse(text, layout, numeric, {*range(lead + 1), last, *texts} - numeric, has_quotes)
    if frame is None or any(frame[_name(place)].count() for place in surplus):
        return None
    if has_quotes and len(frame) != text.count("\n") + (text[-1] != "\n"):
        return None
    if not _is_filled(frame[_name(lead)]):
        return None
    if last != lead and not _is_filled(frame[_name(last)]):
        separators = layout.width - 1 if layout.separator != " " and not has_quotes else -1
        if text.count(layout.separator) != len(frame) * separators:
            return None
    for place in set(range(lead + 1)) - numeric:
        words = r"|^\s*[^\d\s]" * (kinds[place] is Kind.TIME)
        if frame[_name(place)].str.contains(_NOT_DATA + words).any():
            return None
    values = _to_array(frame, numbers)
    if np.isinf(values).any():
        return None
    columns = (frame[_name(place)] for place in texts)
    return values, [column.fill_null("") if column.has_nulls() else column for column in columns]


def _parse(
    text: str, layout: Layout, numeric: set[int], textual: set[int], has_quotes: bool
) -> pl.DataFrame | None:
    """Polars reads plain numbers itself. Others are read as text, and tidied first."""
    (content, separator), has_commas = _encode(text, layout.separator), layout.mark == ","
    places, used = range(layout.width + 1), sorted(numeric | textual)

    def read(as_numbers: set[int]) -> pl.DataFrame:
        return pl.read_csv(
            content,
            has_header=False,
            separator=separator,
            schema={_name(n): pl.Float64 if n in as_numbers else pl.String for n in places},
            columns=list(map(_name, used)) if len(used) < len(places) else None,
            quote_char='"' if has_quotes else None,
            decimal_comma=has_commas,
            missing_columns="insert",
            truncate_ragged_lines=True,
        )

    def tidy(place: int) -> pl.Expr:
        cells = pl.col(_name(place)).str.strip_chars()
        if unit := "".join(layout.columns.units[place : place + 1]):
            cells = cells.str.replace(rf"(\d)\s?{pl.escape_regex(unit)}$", "${1}")
        marks = {",": ".", ".": ","} if has_commas else {}
        cells = cells.str.replace_many({"\N{MINUS SIGN}": "-", **marks})
        return cells.replace("", None).cast(pl.Float64)

    if not (has_commas and "." in text):  # Polars would take a point for a decimal comma
        with suppress(pl.exceptions.PolarsError):
            return read(numeric)
    with suppress(pl.exceptions.PolarsError):
        return read(set()).with_columns(map(tidy, numeric))
    return None


def _read_wide(
    text: str, layout: Layout, numbers: Sequence[int], texts: Sequence[int]
) -> tuple[Block, list[Any]] | None:
    """Each column has a cost, so parse a long run of them as one, with a cell on each line."""
    start, stop, has_commas = numbers[0], numbers[-1] + 1, layout.mark == ","
    content, separator = _encode(text, layout.separator)
    mark = separator.encode()
    parts = stop - start == len(numbers) and _cut_out(content, mark, start, layout.width - stop)
    if not parts:
        return None
    runs, outer = parts
    leads = map(bytes.decode, {cells[0] for cells in outer} if start else ())
    if any(not lead.strip() or re.match(_NOT_DATA, lead) for lead in leads):
        return None
    # No cell may be infinite, so infinity marks the end of each row. Counting cells takes longer.
    content = (mark + b"inf" + mark).join([*runs, b""])
    if has_commas and b"." in content:
        return None
    try:
        column = pl.read_csv(
            content,
            has_header=False,
            separator="\0",
            eol_char=separator,
            quote_char=None,
            schema={_name(0): pl.Float64},
            decimal_comma=has_commas,
        ).to_series()
    except pl.exceptions.PolarsError:
        return None
    if len(column) != len(runs) * (len(numbers) + 1):
        return None
    values = column.to_numpy(writable=True).reshape(len(runs), -1)[:, :-1]
    if np.isinf(values).any():
        return None
    places = [place - len(numbers) * (place >= stop) for place in texts]
    return values, [[row[n].decode() for row in outer] for n in places]


def _cut_out(
    content: bytes, mark: bytes, before: int, after: int
) -> tuple[list[memoryview], list[list[bytes]]] | None:
    """Each line less its first `before` and last `after` cells, uncopied; and those cells."""
    view, runs, outer, start = memoryview(content), [], [], 0
    while start < len(content):
        following = content.find(b"\n", start) + 1 or len(content) + 1
        end, cells = following - 1 - (content[following - 2] == _RETURN), []
        for _ in range(before):
            if (cut := content.find(mark, start, end)) < 0:
                return None
            cells.append(content[start:cut])
            start = cut + 1
        for _ in range(after):
            if (cut := content.rfind(mark, start, end)) < 0:
                return None
            cells.insert(before, content[cut + 1 : end])
            end = cut
        runs.append(view[start:end])
        outer.append(cells)
        start = following
    return runs, outer


def _encode(text: str, separator: str) -> tuple[bytes, str]:
    """The text as Polars reads it, and its separator then."""
    content = (text if "\n" in text else text.replace("\r", "\n")).encode()
    if separator != " ":
        return content, separator
    codes = np.frombuffer(content, np.uint8)
    is_space, follows_cell = codes[1:] == _SPACE, codes[:-1] > _SPACE
    if text[0] != " " and not (is_space > follows_cell).any():  # one space between cells
        return content, separator
    # The first space after each cell becomes a tab. Polars passes over those before a number.
    codes = codes.copy()
    codes[1:] -= (is_space & follows_cell).view(np.uint8) * np.uint8(_SPACE - _TAB)
    return codes.tobytes(), "\t"


def _is_filled(column: pl.Series) -> bool:
    if column.has_nulls():
        return False
    is_text = column.dtype == pl.String and str(column.min()) < "!"  # a cell may be only spaces
    return not (is_text and (column.str.strip_chars() == "").any())


def _to_array(frame: pl.DataFrame, places: Sequence[int]) -> Block:
    columns = (frame.get_column(_name(place)) for place in places)
    chosen = pl.DataFrame([column.alias(str(n)) for n, column in enumerate(columns)])
    return chosen.to_numpy(writable=True)


def _name(place: int) -> str:
    return f"column_{place}"
