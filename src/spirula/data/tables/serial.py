"""Logs of a serial monitor, whose lines may look like `12:00:01.123 -> u:1,y:2`."""

import re
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from spirula.data.tables.cells import UNIT
from spirula.data.text_files import split_lines

_STAMP = re.compile(r"\d\d?:\d\d:\d\d(?:\.\d+)? -?> ?")
PAIR = re.compile(
    r"([^\W\d][^,;|\t\n:=\"]{0,40}?) *[:=][ \t]*"
    rf"([^\s,;|:=\"]*(?: {UNIT}(?! *[:=]))?)(?:[\s,;|]+|$)"
)


class SerialLog(NamedTuple):
    names: tuple[str, ...]  # the names of the values, if the rows have them
    start: int  # the lines above the first row with those names

    def as_table(self, text: str) -> str:
        """The same lines as plain rows. A stamp is dropped: it tells only when a line arrived."""
        lines = map(_unstamped, split_lines(text))
        return "".join(map(self._as_row, lines) if self.names else lines)

    def _as_row(self, line: str) -> str:
        """A garbled row becomes gaps, and a line of words stays as it is."""
        values = _values_by_name(line)
        is_row = any(name in values for name in self.names)
        if is_row or re.match(r"\s*[-+.]?\d", line) or self._is_named_in(line):
            return ",".join([values.get(name) or "?" for name in self.names]) + "\n"
        return line

    def _is_named_in(self, line: str) -> bool:
        return line[0] not in "#%/" and any(name in self.names for name, _ in PAIR.findall(line))


def find_serial_log(lines: Sequence[str]) -> SerialLog | None:
    """Rows name their values if most of the last lines with digits do so alike."""
    sample = [line for line in lines[-100:] if re.search(r"\d", line)][-24:]
    found = Counter(tuple(_values_by_name(_unstamped(line))) for line in sample)
    for names, count in found.items():
        if names and 2 * count > len(sample):
            rows = (_values_by_name(_unstamped(line)).keys() for line in lines)
            return SerialLog(names, next(n for n, row in enumerate(rows) if row >= set(names)))
    return SerialLog((), 0) if any(map(_STAMP.match, sample)) else None


def _unstamped(line: str) -> str:
    return line[stamp.end() :] if (stamp := _STAMP.match(line)) else line


def _values_by_name(line: str) -> dict[str, str]:
    """Parse a line of distinct names and their values. Any other line gives nothing."""
    parts = PAIR.split(line) if PAIR.match(line := line.strip()) else []
    values = dict(zip(parts[1::3], parts[2::3], strict=True))
    return {} if any(parts[::3]) or len(values) < len(parts) // 3 else values
