"""MATLAB and NumPy files of named arrays. The chosen arrays are loaded whole."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from spirula.data.selection import Block, Rows, check_finite, find_column
from spirula.errors import SpirulaError


def read_arrays(path: Path, columns: Sequence[str], rows: Rows, max_bytes: int) -> Block:
    """Return the named arrays side by side, as (time, channels)."""
    load = _load_matlab if path.suffix.lower() == ".mat" else _load_numpy
    with path.open("rb") as file:
        try:
            loaded = load(path, file, columns, max_bytes)
        except SpirulaError:
            raise
        except Exception as error:  # on a damaged file, both libraries raise almost any type
            raise SpirulaError(f"{path} is damaged or is not a {path.suffix} file.") from error
    series = [(name, _time_first(path, name, value)) for name, value in loaded]
    if len({len(array) for _, array in series}) > 1:
        lengths = ", ".join(f"{name!r} has {len(array)} rows" for name, array in series)
        raise SpirulaError(f"The arrays in {path} differ in length: {lengths}.")
    rows.check_length(path, len(series[0][1]))
    parts = [(name, array[rows.within(0)]) for name, array in series]
    for name, part in parts:
        check_finite(path, repr(name), part, rows.start)
    return np.concatenate([part for _, part in parts], axis=1, dtype=np.float64)


def _load_matlab(
    path: Path, file: Any, columns: Sequence[str], max_bytes: int
) -> list[tuple[str, Any]]:
    from scipy.io import matlab

    if matlab.matfile_version(file)[0] == 2:
        raise SpirulaError(f"{path} is a MATLAB v7.3 file; save it again with save(name, '-v7').")
    sizes = {name: 8 * math.prod(shape) for name, shape, _ in matlab.whosmat(file)}
    names = _choose(path, sizes, columns, max_bytes)
    arrays = matlab.loadmat(file, variable_names=names)
    return [(name, arrays[name]) for name in names]


def _load_numpy(
    path: Path, file: BinaryIO, columns: Sequence[str], max_bytes: int
) -> list[tuple[str, Any]]:
    with np.load(file, allow_pickle=False) as arrays:
        sizes = {
            member.filename.removesuffix(".npy"): member.file_size
            for member in arrays.zip.infolist()
        }
        loaded = []
        for name in _choose(path, sizes, columns, max_bytes):
            try:
                loaded.append((name, arrays[name]))
            except ValueError as error:
                raise SpirulaError(
                    f"{name!r} in {path} is damaged or holds Python objects, which are never read."
                ) from error
        return loaded


def _choose(
    path: Path, sizes: Mapping[str, int], columns: Sequence[str], max_bytes: int
) -> list[str]:
    present = list(sizes)
    names = [present[find_column(path, present, column)] for column in columns]
    if sum(sizes[name] for name in names) > max_bytes:
        raise SpirulaError(
            f"The chosen arrays in {path} are too large to hold in memory (the limit is "
            f"{max_bytes / 2**30:g} GiB); split them, or save them as a table."
        )
    return names


def _time_first(path: Path, name: str, value: object) -> Block:
    """Shape one array as (time, channels), taking its longer axis as time."""
    where = f"{name!r} in {path}"
    if not isinstance(value, np.ndarray) or value.dtype.kind not in "biufc":
        raise SpirulaError(f"{where} is not a plain array of numbers.")
    if value.dtype.kind == "c":
        raise SpirulaError(f"{where} is complex; save its real and imaginary parts separately.")
    if value.size == 0:
        raise SpirulaError(f"{where} is empty.")
    array = value.squeeze()
    if array.ndim == 0:
        raise SpirulaError(f"{where} is a single number, not a series.")
    if array.ndim == 1:
        return array[:, None]
    if array.ndim > 2 or array.shape[0] == array.shape[1]:
        raise SpirulaError(
            f"{where} has shape {value.shape}, so its time axis is unclear; "
            "save each channel as a vector."
        )
    return array if array.shape[0] > array.shape[1] else array.T
