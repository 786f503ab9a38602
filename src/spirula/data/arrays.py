"""MATLAB and NumPy files of named arrays. MATLAB's chosen arrays are loaded whole."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from spirula.data.npz import Npz, open_npz
from spirula.data.selection import Block, Rows, check_finite, find_column
from spirula.errors import SpirulaError

_BLOCK_ROWS = 1 << 16


class _Series(NamedTuple):
    name: str
    length: int
    blocks: Iterator[Block]


def read_arrays(path: Path, columns: Sequence[str], rows: Rows, max_bytes: int) -> Iterator[Block]:
    """Yield the named arrays side by side, as (time, channels)."""
    with ExitStack() as stack:
        if path.suffix.lower() == ".mat":
            series = [_held(path, *pair) for pair in _load_matlab(path, columns, max_bytes)]
        else:
            arrays = stack.enter_context(open_npz(path))
            sizes = {name: arrays.size(name) for name in arrays.names}
            series = [_streamed(arrays, name) for name in _choose(path, sizes, columns, max_bytes)]
        if len({one.length for one in series}) > 1:
            lengths = ", ".join(f"{one.name!r} has {one.length} rows" for one in series)
            raise SpirulaError(f"The arrays in {path} differ in length: {lengths}.")
        rows.check_length(path, series[0].length)
        starts = range(0, rows.stop or series[0].length, _BLOCK_ROWS)
        for first, *blocks in zip(starts, *(one.blocks for one in series), strict=False):
            parts = [block[rows.within(first)] for block in blocks]
            for one, part in zip(series, parts, strict=True):
                check_finite(path, repr(one.name), part, max(first, rows.start))
            yield np.concatenate(parts, axis=1, dtype=np.float64)


def _held(path: Path, name: str, value: object) -> _Series:
    array = _time_first(path, name, value)
    starts = range(0, len(array), _BLOCK_ROWS)
    return _Series(name, len(array), (array[first : first + _BLOCK_ROWS] for first in starts))


def _streamed(arrays: Npz, name: str) -> _Series:
    stored, dtype = arrays.layout(name)
    shape = _time_first(arrays.path, name, np.broadcast_to(np.zeros((), dtype), stored)).shape
    if next(size for size in stored if size > 1) != shape[0]:  # each channel lies apart
        return _held(arrays.path, name, arrays.whole(name))
    return _Series(name, shape[0], arrays.blocks(name, shape, _BLOCK_ROWS))


def _load_matlab(path: Path, columns: Sequence[str], max_bytes: int) -> list[tuple[str, Any]]:
    from scipy.io import matlab

    file: Any
    with path.open("rb") as file:
        try:
            if matlab.matfile_version(file)[0] == 2:
                raise SpirulaError(
                    f"{path} is a MATLAB v7.3 file; save it again with save(name, '-v7')."
                )
            sizes = {name: 8 * math.prod(shape) for name, shape, _ in matlab.whosmat(file)}
            names = _choose(path, sizes, columns, max_bytes)
            arrays = matlab.loadmat(file, variable_names=names)
            return [(name, arrays[name]) for name in names]
        except SpirulaError:
            raise
        except Exception as error:  # on a damaged file, SciPy raises almost any type
            raise SpirulaError(f"{path} is damaged or is not a .mat file.") from error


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
