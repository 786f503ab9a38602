"""One sequence to classify, as every reader gives it."""

import gc
import itertools
import re
import unicodedata
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from spirula.errors import SpirulaError


class Example(NamedTuple):
    name: str | int  # in a table of predictions
    place: str  # in a message, with # for its `line` if it has one
    parts: tuple[NDArray[Any], ...]  # (time, channels) or ids (time,); two of them for a pair
    label: str | None
    sample_rate: int | None = None
    line: int | None = None

    @property
    def where(self) -> str:
        """Where it is, for a message. Formatting this is as slow as parsing, so it is lazy."""
        return self.place if self.line is None else self.place.replace("#", str(self.line), 1)


Alike = list[Example]  # some of one shape, which all have a label or all lack one


def make_examples(fields: Iterable[tuple[object, ...]]) -> list[Example]:
    """Make many examples quickly, without `Example._make` and with garbage collection paused.

    They form no cycles, and one search through torch's objects takes longer than a large table.
    """
    was_collecting = gc.isenabled()
    gc.disable()
    try:
        return list(map(tuple.__new__, itertools.repeat(Example), fields))
    finally:
        if was_collecting:
            gc.enable()


def is_channels_first(where: object, shape: tuple[int, ...], channels: int | None) -> bool:
    """Whether a 3-D array is (examples, channels, time). An unclear shape is refused."""
    if shape[1] != shape[2] and channels in shape[1:]:
        return shape[1] == channels
    if shape[1] < shape[2]:
        raise SpirulaError(
            f"The shape of {where} is {shape}, which would be more channels than steps. Pass "
            "--channels-first (channels_first=True) if it is (examples, channels, time), as in "
            "aeon and sktime, or --channels-last if it is (examples, time, channels)."
        )
    return False


def without_padding(values: NDArray[Any], where: str) -> NDArray[Any]:
    """Drop the final steps of (time, channels) that are all NaN. The rest must be finite."""
    if values.dtype.kind == "f" and not (finite := np.isfinite(values)).all():
        real = np.flatnonzero(~np.isnan(values).all(1))
        values = values[: real[-1] + 1 if len(real) else 0]
        if len(gaps := np.flatnonzero(~finite[: len(values)].all(1))):
            raise SpirulaError(f"{where} has a gap (NaN) or infinity at step {gaps[0]}.")
    if not values.size:
        raise SpirulaError(f"{where} has no values, only gaps.")
    return values


def clean_label(label: object) -> str:
    """Return a label as text, so that 1, 1.0 and 1.0000000e+00 are one class."""
    text = (
        label.decode(errors="backslashreplace") if isinstance(label, bytes) else str(label)
    ).strip()
    text = unicodedata.normalize("NFC", text)  # macOS writes an accent as a second character
    if re.fullmatch(r"[+-]?\d+[.,]\d+([eE][+-]?\d\d?)?", text):
        number = float(text.replace(",", "."))
        return str(int(number)) if number.is_integer() else str(number)
    return text
