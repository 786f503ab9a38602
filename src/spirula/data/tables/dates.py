"""Dates and times of day, as seconds."""

import itertools
import re
from collections.abc import Sequence
from datetime import datetime
from typing import Any

import numpy as np

from spirula.data.selection import Block
from spirula.data.tables.cells import CLOCK, DATE
from spirula.data.tables.frames import pl

_PARTS = re.compile(rf"(?P<date>{DATE})(?:(?P<gap>T|,? +|_)(?P<clock>{CLOCK}))?|(?P<alone>{CLOCK})")


def to_seconds(columns: Sequence[Any], dotted_clock: bool = False) -> tuple[Block, float | None]:
    """Parse a column of text. A second column may give the date or the clock that it lacks.

    `dotted_clock` says that 18.00.00 in the last column is a time of day, and no date.

    Returns:
        Seconds of shape (rows, 2), with the day first and with the month first, NaN where a cell
        is no such time; and the period after which a clock without a date starts again.
    """
    parts = [pl.Series(column, dtype=pl.String).str.strip_chars() for column in columns]
    if dotted_clock:
        parts[-1] = parts[-1].str.replace(r"^(\d\d?)\.(\d\d)\.(\d\d)$", "$1:$2:$3")
    for text in [*(a + " " + b for a, b in itertools.permutations(parts, 2)), parts[0]]:
        matches = filter(None, map(_PARTS.fullmatch, text.head(100)))
        if match := max(matches, key=lambda match: bool(match["clock"]), default=None):
            break
    else:
        return np.full((len(text), 2), np.nan), None
    clock, period = match["clock"] or match["alone"] or "", None
    if "," in clock:
        text = text.str.replace(r"(:\d\d),", "$1.")
    if match["alone"]:
        # A spreadsheet shows a time with a fraction as minutes and seconds.
        is_short = re.fullmatch(r"\d+:\d\d[.,]\d+", clock) is not None
        text, period = "2000-01-01 " + "0:" * is_short + text, 3600 if is_short else 86400
        formats = ["%Y-%m-%d " + _clock_format("0:" * is_short + clock)]
    else:
        ending = match["gap"] + _clock_format(clock) if clock else ""
        if clock and not text.str.contains(":", literal=True).all():  # midnight has been left out
            midnight = datetime(2000, 1, 1).strftime(re.sub(r"%\.f|%#z", "", ending))
            text = text.str.replace(r"^[^:]+$", "${0}" + midnight)
        formats = [date + ending for date in _date_formats(match["date"])]
    if text.str.len_bytes().n_unique() == 1:  # Polars is much faster on fields of a fixed width
        digits = len("".join(re.findall(r":\d\d[.,](\d+)", clock)))
        fraction = {0: "", 3: ".%3f", 6: ".%6f", 9: ".%9f"}.get(digits, "%.f")
        formats = [form.replace("%.f", fraction) for form in formats]
    readings = [
        text.str.to_datetime(form, time_unit="us", strict=False, cache=False).cast(pl.Int64)
        for form in formats
    ]
    return np.stack([readings[0].to_numpy(), readings[-1].to_numpy()], 1) / 1e6, period


def _date_formats(date: str) -> list[str]:
    fields = re.split(r"\W+", date)
    year = "%Y" if len(fields[2]) == 4 else "%y"
    if len(fields[0]) == 4 and fields[0].isdigit():
        orders = [("%Y", "%m", "%d")]
    elif fields[0].isalpha() or fields[1].isalpha():
        orders = [("%B", "%d", year) if fields[0].isalpha() else ("%d", "%B", year)]
    else:
        orders = [("%d", "%m", year), ("%m", "%d", year)]
    first, second = re.findall(r"\W+", date)
    return [f"{a}{first}{b}{second}{c}" for a, b, c in orders]


def _clock_format(clock: str) -> str:
    time, noon, zone = re.findall(r"([\d:.,]+)( ?[AaPp][Mm])?(.*)", clock)[0]
    form = ("%I" if noon else "%H") + (":%M:%S%.f" if time.count(":") == 2 else ":%M")
    offset = zone if "UTC" in zone or not zone else " " * zone.startswith(" ") + "%#z"
    return str(form + re.sub(r"\w+", "%p", noon) + offset)
