"""A record in a table: its chosen columns, and the column that tells the time."""

import re
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from spirula.data.records.record import NO_TIME, RATES, STEPS, Chunk, Record, Time, stated_step
from spirula.data.selection import Block, Rows, loose
from spirula.data.tables import Columns, Stretch, Table, first_refusal, names
from spirula.data.tables.cells import Kind
from spirula.errors import SpirulaError

CLOCKS = ("time", "zeit", "ora", "hora")


class _Timing(NamedTuple):
    """The columns that tell the time."""

    numbers: list[int]  # one column, or
    texts: list[int]  # a date or a clock, or one and then the other
    unit: float | None  # in seconds
    doubt: float = 1  # as in `Time`


def table_record(
    table: Table,
    columns: Sequence[str],
    rows: Rows,
    gaps: bool,
    gap_words: Collection[str],
    time: str | None,
) -> Record:
    """See `open_record` for the arguments."""
    found, excused = table.columns, {loose(word)[:40] for word in gap_words}
    places = [found.find(table.path, name) for name in columns]
    shown = [
        [found.names[place] if loose(found.names[place]) == loose(name) else name]
        for place, name in zip(places, columns, strict=True)
    ]
    timing = None if time == NO_TIME else _choose_time(table, places, time)
    stated = [] if timing or time == NO_TIME else _find_step(found, places)

    def chunks() -> Iterator[Chunk]:
        nonlocal timing
        first = 0
        numbers, texts = timing[:2] if timing else (stated, [])
        for stretch in table.read(places + numbers, texts):
            part = rows.within(first)
            if excused:  # a fault's cell is NaN already
                stretch.faults[:] = [
                    x for x in stretch.faults if loose(x.found[1:-1]) not in excused
                ]
            if refusal := first_refusal(table, stretch, places, first, part, gaps):
                raise refusal[1]
            if stated and not first:
                record.step = _step(found.names[stated[0]], stretch.numbers[:, -1])
            if timing and record.time and not timing.unit and not first:
                timing = timing._replace(unit=_unit_of_dates(record.time.name, stretch.numbers))
                record.time = record.time._replace(has_unit=timing.unit is not None)
            times, period = _times(found, timing, stretch) if timing else (None, None)
            values = stretch.numbers[part, : len(places)]
            yield Chunk(values, None if times is None else times[part], period)
            first += len(stretch.numbers)
            if rows.stop is not None and first >= rows.stop:
                return
        rows.check_length(table.path, first)

    record = Record(table.path, shown, chunks(), place=table.describe)
    if timing:
        name = " and ".join(found.names[place] for place in timing.numbers + timing.texts)
        record.time = Time(name, timing.unit is not None, timing.doubt)
    return record


def _choose_time(table: Table, chosen: Sequence[int], name: str | None) -> _Timing | None:
    columns = table.columns
    if name is None:
        return _find_time(columns, chosen)
    place = columns.find(table.path, name)
    if columns.kinds[place] is Kind.NUMBER:
        return _Timing([place], [], _unit(columns, place))
    if columns.kinds[place] is not Kind.TIME:
        raise SpirulaError(f"{name!r} in {table.path} holds neither numbers nor dates or times.")
    # A date and a clock often stand side by side, and either name means both.
    beside = [
        n for n, kind in enumerate(columns.kinds) if kind is Kind.TIME and abs(n - place) == 1
    ]
    is_half = beside and {loose(columns.names[n]) for n in (place, beside[0])} & set(CLOCKS)
    return _Timing([], sorted([place, beside[0]]) if is_half else [place], 1.0)


def _find_time(columns: Columns, chosen: Sequence[int]) -> _Timing | None:
    """Prefer numbers under a time's name, since dates are often written with fewer digits."""
    free = [place for place in range(len(columns.kinds)) if place not in chosen]
    for place in (place for place in free if columns.kinds[place] is Kind.NUMBER):
        unit = _unit(columns, place)
        if any(names.is_time(row[place]) for row in columns.headings) or (unit and place == 0):
            is_sure = unit or loose(columns.names[place]) != "t"
            return _Timing([place], [], unit, 1 if is_sure else 0.2)
    times = [place for place in free if columns.kinds[place] is Kind.TIME]
    if times:
        return _Timing([], times[:2], 1.0)
    # Oscilloscopes put the time first, under whatever starts the row of channel names.
    is_scope = columns.names[0] in ("X", "Source") and columns.kinds[0] is Kind.NUMBER
    return _Timing([0], [], None, 0.01) if is_scope and 0 in free else None


def _unit(columns: Columns, place: int) -> float | None:
    words = [columns.units[place], *(row[place] for row in columns.headings[::-1])]
    return next(filter(None, map(names.seconds_in, words)), None)


def _unit_of_dates(name: str, numbers: Block) -> float | None:
    """The unit in which the last column's first number is a date of our era, if there is one."""
    first = np.fmin.reduce(numbers[:, -1], initial=np.inf)
    if re.search("date|stamp", loose(name)) and 25_569 <= first < 73_050:
        return 86400  # a spreadsheet's days since 1900
    return next((unit for unit in (1, 1e-3, 1e-6, 1e-9) if 9e8 < first * unit < 4e9), None)


def _find_step(columns: Columns, chosen: Sequence[int]) -> list[int]:
    """The place of a column, if any, that may state the step or the sample rate."""
    return [
        place
        for place, (name, kind) in enumerate(zip(columns.names, columns.kinds, strict=True))
        if name in STEPS + RATES and kind in (Kind.NUMBER, Kind.EMPTY) and place not in chosen
    ][:1]


def _step(name: str, cells: Block) -> float | None:
    values = np.unique(cells[np.isfinite(cells)])
    return stated_step(name, float(values[0])) if len(values) == 1 else None


def _times(columns: Columns, timing: _Timing, stretch: Stretch) -> tuple[Block, float | None]:
    if timing.numbers:
        return stretch.numbers[:, -1:] * (timing.unit or 1), None
    from spirula.data.tables.dates import to_seconds

    return to_seconds(stretch.texts, loose(columns.names[timing.texts[-1]]) in CLOCKS)
