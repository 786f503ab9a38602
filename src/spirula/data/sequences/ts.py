"""The UEA archive's `.ts` format."""

import itertools
import re
from collections.abc import Generator, Iterator
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from spirula.data.records.clock import differences, is_even
from spirula.data.report import counted
from spirula.data.selection import Block
from spirula.data.sequences.example import Alike, Example, clean_label, without_padding
from spirula.data.tables.cells import Kind, kind_of, plain_numbers, to_number
from spirula.data.text_files import read_lines
from spirula.errors import SpirulaError

_STAMPED = re.compile(r"\(([^()]*),([^(),]*)\)")


def read_ts(path: Path) -> Generator[Alike, None, str]:
    """Yield its sequences, with straight lines across their gaps. Return a note on those."""
    lines = ((number, line.strip()) for number, line in enumerate(read_lines(path), 1))
    tags = _read_tags(path, lines)
    is_labelled, *declared = tags.get("@classlabel", ["true"])
    known = {clean_label(label).lower() for label in declared}
    is_equal, is_stamped = (tags.get(tag) == ["true"] for tag in ("@equallength", "@timestamps"))
    length, bridged = "".join(tags.get("@serieslength", [])) if is_equal else "", 0
    rows = ((number, line) for number, line in lines if line and line[0] not in "#%")
    for index, (number, line) in enumerate(rows):
        where, label = f"Line {number} of {path}", None
        fields = re.split(r"(?<=\))\s*:", line) if is_stamped else line.split(":")
        if is_labelled == "true":
            label = clean_label(fields.pop()) if len(fields) > 1 else ""
            if not label or (known and label.lower() not in known):
                raise SpirulaError(
                    f"{where} ends in the label {label[:40]!r}, which is not in @classLabel."
                )
        if is_stamped:
            cells = _without_stamps(fields, where)
        else:
            cells = [field.rstrip(", ").split(",") for field in fields]
        if len(sizes := sorted(set(map(len, cells)))) > 1:
            raise SpirulaError(f"{where} is ragged: its channels have {sizes} values.")
        length = length or str(sizes[0])
        if is_equal and str(sizes[0]) != length:
            raise SpirulaError(
                f"{where} is ragged: it has {sizes[0]} values, and @equalLength says {length}."
            )
        values = np.stack([_numbers(channel, where) for channel in cells], axis=1)
        bridged += _bridge(values)
        yield [Example(index, where, (without_padding(values, where),), label)]
    return f", bridging {counted(bridged, 'missing value')}" * bool(bridged)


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
    if tags.get("@targetlabel") == ["true"]:
        raise SpirulaError(f"{path} is for regression: it has targets, not classes.")
    return {name: words for name, words in tags.items() if words}


def _without_stamps(fields: list[str], where: str) -> list[list[str]]:
    """The values in each channel's (time, value) pairs, whose times must be even and shared."""
    channels = [_STAMPED.findall(field) for field in fields]
    if any(_STAMPED.sub("", field).strip(", ") for field in fields) or not all(channels):
        raise SpirulaError(f"{where} must hold (time, value) pairs, as @timeStamps is true.")
    stamps = [[stamp.strip() for stamp, _ in channel] for channel in channels]
    if any(other != stamps[0] for other in stamps):
        raise SpirulaError(f"{where} has other time stamps in each channel; resample them alike.")
    if is_date := kind_of(stamps[0][0]) is Kind.TIME:
        from spirula.data.tables.dates import to_seconds

        times, period = to_seconds(stamps[:1])
    else:
        times, period = _numbers(stamps[0], where)[:, None], None
    readings = [differences(reading, period) for reading in times.T]
    if len(times) > 1 and not any(steps.any() and is_even(steps) for steps in readings):
        raise SpirulaError(
            f"{where} has uneven time stamps, with steps from {readings[0].min():.4g} to "
            f"{readings[0].max():.4g}{' s' * is_date}; resample it to even steps."
        )
    return [[value for _, value in channel] for channel in channels]


def _numbers(cells: list[str], where: str) -> NDArray[np.float64]:
    if plain := plain_numbers(cells):
        return np.array(plain)
    values = []
    for cell in cells:
        try:
            values.append(to_number(cell))
        except ValueError:
            raise SpirulaError(f"{where} has {cell[:40]!r}, which is not a number.") from None
    return np.array(values)


def _bridge(values: Block) -> int:
    """Fill the gaps of (time, channels) in place, and count them. Padding at the end stays."""
    is_gap = np.isnan(values)
    if not is_gap.any() or is_gap.all(0).any():
        return 0
    is_gap = is_gap[: np.flatnonzero(~is_gap.all(1))[-1] + 1]
    for channel, gaps in zip(values.T, is_gap.T, strict=True):
        missing, known = np.flatnonzero(gaps), np.flatnonzero(~gaps)
        channel[missing] = np.interp(missing, known, channel[known])
    return int(is_gap.sum())
