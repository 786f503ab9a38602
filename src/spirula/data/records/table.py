"""A record in a table: its chosen columns, and the column that tells the time."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from spirula.data.records.clock import Clock
from spirula.data.records.record import Record
from spirula.data.selection import Block, Rows, loose
from spirula.data.tables import Columns, Stretch, Table, first_refusal, names
from spirula.data.tables.cells import Kind


class _Time(NamedTuple):
    numbers: list[int]  # one column, or
    texts: list[int]  # a date or a clock, or one and then the other
    unit: float | None  # in seconds
    doubt: float = 1  # as `Clock` takes it


def table_record(table: Table, columns: Sequence[str], rows: Rows, gaps: bool) -> Record:
    places = [table.columns.find(table.path, name) for name in columns]
    found = [table.columns.names[place] for place in places]
    shown = [[a if loose(a) == loose(b) else b] for a, b in zip(found, columns, strict=True)]
    time, clock = _find_time(table.columns, places), None
    if time:
        name = " and ".join(table.columns.names[place] for place in time.numbers + time.texts)
        clock = Clock(table.path, name, time.unit, rows.start, time.doubt)

    def blocks() -> Iterator[Block]:
        first = 0
        read = table.read(places + time.numbers, time.texts) if time else table.read(places)
        for stretch in read:
            part = rows.within(first)
            if refusal := first_refusal(table, stretch, places, first, part, gaps):
                raise refusal[1]
            if time and clock:
                _follow(clock, table.columns, time, stretch, part)
            yield stretch.numbers[part, : len(places)]
            first += len(stretch.numbers)
            if rows.stop is not None and first >= rows.stop:
                return
        rows.check_length(table.path, first)

    return Record(table.path, shown, blocks(), clock, place=table.describe)


def _find_time(columns: Columns, chosen: Sequence[int]) -> _Time | None:
    """Prefer numbers under a time's name, since dates are often written with fewer digits."""
    free = [place for place in range(len(columns.kinds)) if place not in chosen]
    for place in (place for place in free if columns.kinds[place] is Kind.NUMBER):
        words = [row[place] for row in columns.headings]
        units = filter(None, map(names.seconds_in, [columns.units[place], *words[::-1]]))
        unit = next(units, None)
        if any(map(names.is_time, words)) or (unit and place == 0):
            is_sure = unit or loose(columns.names[place]) != "t"
            return _Time([place], [], unit, 1 if is_sure else 0.2)
    times = [place for place in free if columns.kinds[place] is Kind.TIME]
    if times:
        return _Time([], times[:2], 1.0)
    # Oscilloscopes put the time first, under whatever starts the row of channel names.
    is_scope = columns.names[0] in ("X", "Source") and columns.kinds[0] is Kind.NUMBER
    return _Time([0], [], None, 0.01) if is_scope and 0 in free else None


def _follow(clock: Clock, columns: Columns, time: _Time, stretch: Stretch, part: slice) -> None:
    period = None
    if time.numbers:
        times = stretch.numbers[:, -1:]
    else:
        from spirula.data.tables.dates import to_seconds

        is_clock = loose(columns.names[time.texts[-1]]) in ("time", "zeit", "ora", "hora")
        times, period = to_seconds(stretch.texts, is_clock)
    times[stretch.after_comments] = np.nan  # a row that was commented out makes no jump
    clock.add(times[part], period)
