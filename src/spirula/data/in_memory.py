"""Data that a program holds: NumPy arrays, tensors, lists, and pandas or Polars frames."""

import os
from collections.abc import Hashable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from spirula.errors import SpirulaError, check_count


@dataclass(frozen=True, eq=False)
class Audio:
    """Samples in memory that are to be treated as an audio file would be.

    `Audio(*soundfile.read(path))` makes one from a file.

    Args:
        samples: One recording of shape (time,) or (time, channels), or a list of recordings.
            Floats have a full scale of 1, and integers that of their type.
        rate: The sample rate in hertz.
    """

    samples: Any
    rate: int

    def __post_init__(self) -> None:
        rate: Any = self.rate
        whole = int(rate) if isinstance(rate, float) and rate.is_integer() else rate
        object.__setattr__(self, "rate", check_count("The sample rate", whole, most=2**31))


@dataclass(frozen=True, eq=False)
class InMemory:
    """Data that is not in a file. It prints as its `name`, as a file prints as its path."""

    name: str
    value: Any

    def __str__(self) -> str:
        return self.name

    def __eq__(self, other: object) -> bool:
        return isinstance(other, InMemory) and self.value is other.value


Source = Path | InMemory


def as_source(data: object, name: str = "the data") -> Source:
    """Return the path that `data` names, or else the data with a name for messages."""
    if isinstance(data, InMemory):
        return data
    if data is None:
        raise SpirulaError(f"Expected a path or arrays as {name}, but got None.")
    return Path(data) if isinstance(data, str | os.PathLike) else InMemory(name, data)


def is_path(data: object) -> bool:
    return isinstance(data, str | os.PathLike)


def is_frame(data: object) -> bool:
    """Whether this has named columns: a data frame, a dict or a structured array."""
    if isinstance(data, np.ndarray):
        return bool(data.dtype.names)
    return isinstance(data, Mapping) or hasattr(data, "columns")


def columns_of(frame: Any) -> dict[str, Any]:
    """The columns of anything that `is_frame` accepts, each through `to_array`."""
    if isinstance(frame, np.ndarray):
        return {name: frame[name] for name in frame.dtype.names or ()}
    if hasattr(frame, "collect"):
        raise SpirulaError("This frame is lazy. Call its collect() method, and pass the result.")
    names = list(frame if isinstance(frame, Mapping) else frame.columns)
    if len(set(texts := list(map(str, names)))) < len(names):
        raise SpirulaError(f"The data has several columns named {max(texts, key=texts.count)!r}.")
    return {str(name): to_array(frame[name]) for name in names}


def to_array(values: Any) -> Any:
    """Convert to NumPy, with NaN for a missing number. Anything else is returned as it is."""
    if isinstance(values, np.ma.MaskedArray):
        return np.ma.filled(values.astype(np.float64), np.nan)
    if hasattr(values, "detach"):
        values = values.detach().cpu()
        values = values.float() if str(values.dtype) == "torch.bfloat16" else values
    elif getattr(getattr(values, "dtype", None), "tz", None):
        values = values.values  # in UTC
    with suppress(TypeError, ValueError, RuntimeError):
        values = np.asarray(values)
        if values.dtype == object and not isinstance(next(values.flat, None), str):
            values = values.astype(np.float64)
    return values


def to_numbers(values: Any, where: object) -> NDArray[Any]:
    """Convert to an array of real numbers, or raise an error that says what `where` is instead."""
    array = to_array(values)
    if isinstance(array, np.ndarray) and array.dtype.kind in "biuf" and array.ndim:
        return array
    if not isinstance(array, np.ndarray):
        found = "its rows differ in length, or are not plain numbers"
    elif not array.ndim:
        found = f"it is a single {type(values).__name__}"
    else:
        kinds = {"c": "complex numbers", "U": "text", "S": "text", "M": "dates", "m": "durations"}
        found = f"it holds {kinds.get(array.dtype.kind, 'text or other objects')}"
    raise SpirulaError(f"Expected an array of real numbers as {where}, but {found}.")


def to_samples(values: Any, where: object) -> NDArray[Any]:
    """Convert audio to floats with a full scale of 1."""
    array = to_numbers(values, where)
    if array.dtype.kind not in "iu":
        return array
    if array.dtype.itemsize > 4:
        raise SpirulaError(
            f"The full scale of {where} is unknown, as it holds 64-bit integers. Pass floats from "
            "-1 to 1, or integers of the recording's own type."
        )
    half = 2.0 ** (8 * array.dtype.itemsize - 1)
    return np.asarray(array / half - (array.dtype.kind == "u"))


def to_cells(values: Any, where: object) -> list[Any]:
    """Convert one column, such as the labels, to a list with None for each missing value."""
    try:
        array = to_array(values) if hasattr(values, "detach") else np.asarray(values, object)
    except ValueError as error:
        raise SpirulaError(f"Expected one value for each example as {where}.") from error
    if array.ndim == 2 and array.shape[1] == 1:
        array = array[:, 0]
    if array.ndim != 1 or (array.size and not _is_value(array[0])):
        raise SpirulaError(
            f"Expected one value for each example as {where}, but got "
            f"{f'shape {array.shape}' if array.ndim else f'a {type(values).__name__}'}."
        )
    cells = (cell.item() if hasattr(cell, "detach") else cell for cell in array.tolist())
    return [None if _is_missing(cell) else cell for cell in cells]


def _is_value(cell: object) -> bool:
    return isinstance(cell, Hashable) and not np.ndim(cell)  # type: ignore[arg-type]


def _is_missing(cell: object) -> bool:
    """NaN differs from itself, and the result of comparing pandas's NA is NA."""
    is_same = cell == cell
    return not (isinstance(is_same, bool | np.bool_) and is_same)
