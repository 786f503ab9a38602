"""Rows of text, or raw samples, on a pipe. Whatever has arrived is answered at once."""

import math
import sys
from collections.abc import Iterator, Sequence
from io import BufferedIOBase
from pathlib import Path
from typing import Literal, cast

import numpy as np

from spirula.data.header import NUMBER, find_header
from spirula.data.selection import Block, check_finite
from spirula.errors import SpirulaError

Raw = Literal["f32le", "s16le"]

_FORMATS = {"f32le": ("<f4", 1), "s16le": ("<i2", 32768)}  # type and full scale
_READ_BYTES, _LONGEST_LINE = 1 << 16, 1 << 20
_NAME = Path("the pipe")


def read_raw(pipe: BufferedIOBase, channels: int, raw: Raw) -> Iterator[Block]:
    (dtype, scale), waiting, count = _FORMATS[raw], b"", 0
    frame = np.dtype(dtype).itemsize * channels
    while arrived := pipe.read1(_READ_BYTES):
        waiting += arrived
        whole = len(waiting) - len(waiting) % frame
        block = np.frombuffer(waiting[:whole], dtype).astype(np.float64).reshape(-1, channels)
        check_finite(_NAME, "the samples", block, count)
        waiting, count = waiting[whole:], count + len(block)
        yield block / scale
    if waiting:
        raise SpirulaError(
            f"The pipe ended inside sample {count}, after {len(waiting)} of {frame} bytes."
        )


def read_lines(
    pipe: BufferedIOBase, channels: int, names: Sequence[str], needs_header: bool
) -> Iterator[Block]:
    """Each line has one number for each channel, unless a first line names more columns."""
    chosen, width, count, is_first, has_gap = list(range(channels)), channels, 0, True, False
    for lines in _arriving_lines(pipe):
        rows: list[list[float]] = []
        for line in lines:
            if not line.strip():
                has_gap = width == 1 and not is_first  # as in a file, if a number follows
                continue
            cells = _cells(line)
            if is_first and names and (needs_header or not any(map(_is_number, cells))):
                header = find_header(_NAME, [line], names)
                chosen, width = header.chosen, header.named_width
            elif not has_gap and len(cells) == width and all(_is_number(cells[i]) for i in chosen):
                rows.append([float(cells[index]) for index in chosen])
            else:
                yield np.array(rows).reshape(-1, len(chosen))
                found = "empty" if has_gap else repr(line.strip()[:60])
                raise SpirulaError(
                    f"Data row {count + len(rows)} of the pipe is {found}. It must have {width} "
                    "cells, with a finite number and a decimal point for each input."
                )
            is_first = False
        count += len(rows)
        yield np.array(rows).reshape(-1, len(chosen))


def _arriving_lines(pipe: BufferedIOBase) -> Iterator[list[str]]:
    waiting = b""
    while arrived := pipe.read1(_READ_BYTES):
        whole, end, waiting = (waiting + arrived).rpartition(b"\n")
        if len(waiting) > _LONGEST_LINE:
            raise SpirulaError("The pipe has a line of over 1 MiB. For raw samples, pass --raw.")
        yield (whole + end).decode("utf-8-sig", "replace").splitlines()
    yield waiting.decode("utf-8-sig", "replace").splitlines()


def _cells(line: str) -> list[str]:
    separator = next((mark for mark in ";\t," if mark in line), None)
    return [
        cell.strip(' "') for cell in line.strip(" ").removesuffix(separator or "").split(separator)
    ]


def _is_number(cell: str) -> bool:
    return bool(NUMBER.fullmatch(cell)) and "," not in cell and math.isfinite(float(cell))


def standard(name: Literal["stdin", "stdout"]) -> BufferedIOBase:
    return cast(BufferedIOBase, getattr(getattr(sys, name), "buffer", None))
