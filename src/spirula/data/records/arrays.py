"""Records in MATLAB and NumPy files of named arrays. MATLAB's arrays are loaded whole."""

import math
import re
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from spirula.data.memory import check_memory
from spirula.data.npz import Npz, open_npz
from spirula.data.records.clock import Clock
from spirula.data.records.record import Record
from spirula.data.selection import Block, Rows, check_finite, find_column, loose
from spirula.errors import SpirulaError

_BLOCK_ROWS = 1 << 16
_TIMES = ("t", "time", "Time", "tout")


class _Series(NamedTuple):
    name: str
    channels: list[str]
    length: int
    is_wide: bool  # it has several channels, each in a row of the array
    blocks: Iterator[Block]


@contextmanager
def open_arrays(
    path: Path, columns: Sequence[str], rows: Rows, gaps: bool, max_bytes: int
) -> Iterator[Record]:
    """Open the named arrays, to read them side by side."""
    with ExitStack() as stack:
        if path.suffix.lower() == ".mat":
            arrays = _load_matlab(path, columns)
            sizes = {name: 8 * getattr(value, "size", 0) for name, value in arrays.items()}
        else:
            npz = stack.enter_context(open_npz(path))
            arrays, sizes = dict.fromkeys(npz.names, npz), {x: npz.size(x) for x in npz.names}
        chosen = [_find(path, list(arrays), column) for column in columns]
        if sum(sizes[name] for name in dict(chosen)) > max_bytes:
            raise SpirulaError(
                f"The chosen arrays in {path} are too large to hold in memory (the limit is "
                f"{max_bytes / 2**30:g} GiB); split them, or save them as a table."
            )
        series = [_series(path, name, arrays[name], channel) for name, channel in chosen]
        if len({one.length for one in series}) > 1:
            lengths = ", ".join(f"{one.name!r} has {one.length} rows" for one in series)
            raise SpirulaError(f"The arrays in {path} differ in length: {lengths}.")
        rows.check_length(path, series[0].length)
        time = _find_time(path, arrays, series)
        clock = Clock(path, time.name, None, rows.start, doubt=0.2) if time else None
        shapes = {(one.is_wide, len(one.channels)) for one in series}
        yield Record(
            path,
            [one.channels for one in series],
            _blocks(path, series, rows, gaps, time, clock),
            clock,
            may_be_runs=len(shapes) == 1 and series[0].is_wide,
        )


def _blocks(
    path: Path,
    series: Sequence[_Series],
    rows: Rows,
    gaps: bool,
    time: _Series | None,
    clock: Clock | None,
) -> Iterator[Block]:
    starts = range(0, rows.stop or series[0].length, _BLOCK_ROWS)
    for first, *blocks in zip(starts, *(one.blocks for one in series), strict=False):
        parts = [block[rows.within(first)] for block in blocks]
        for one, part in zip(series, parts, strict=True):
            check_finite(path, repr(one.name), part, max(first, rows.start), gaps)
        if time and clock:
            clock.add(next(time.blocks)[rows.within(first)].astype(np.float64))
        yield np.concatenate(parts, axis=1, dtype=np.float64)


def _find(path: Path, present: Sequence[str], name: str) -> tuple[str, int | None]:
    """The array of this name, or else the array and the channel that a name like "u_0" gives."""
    known, numbered = set(map(loose, present)), re.fullmatch(r"(.+)_(\d{1,9})", name.strip())
    if loose(name) not in known and numbered and loose(numbered[1]) in known:
        return present[find_column(path, present, numbered[1])], int(numbered[2])
    return present[find_column(path, present, name)], None


def _find_time(path: Path, arrays: Mapping[str, Any], series: Sequence[_Series]) -> _Series | None:
    """A vector of the record's length with a time's name, beside the first chosen array."""
    struct, dot, _ = series[0].name.rpartition(".")
    for name in (struct + dot + name for name in _TIMES):
        if name in arrays and all(one.name != name for one in series):
            try:
                time = _series(path, name, arrays[name], None)
            except SpirulaError:  # it is no series of numbers
                continue
            if (time.length, len(time.channels)) == (series[0].length, 1):
                return time
    return None


def _series(path: Path, name: str, source: object, channel: int | None) -> _Series:
    """`source` is the array, or the .npz file that holds it."""
    stored = source
    if isinstance(source, Npz):
        shape, dtype = source.layout(name)
        stored = np.broadcast_to(np.zeros((), dtype), shape)
    array, is_wide = _time_first(path, name, stored)
    length, count = array.shape
    if isinstance(source, Npz) and not is_wide:
        blocks = source.blocks(name, array.shape, _BLOCK_ROWS)
    else:  # each channel lies apart
        array = _time_first(path, name, source.whole(name))[0] if stored is not source else array
        blocks = (array[first : first + _BLOCK_ROWS] for first in range(0, length, _BLOCK_ROWS))
    channels = [name] if count == 1 else [f"{name}_{index}" for index in range(count)]
    if channel is None:
        return _Series(name, channels, length, is_wide, blocks)
    if channel >= count:
        raise SpirulaError(f"{name!r} in {path} has the channels {name}_0 to {name}_{count - 1}.")
    blocks = (block[:, channel, None] for block in blocks)
    return _Series(channels[channel], [channels[channel]], length, False, blocks)


def _load_matlab(path: Path, columns: Sequence[str]) -> dict[str, Any]:
    """Load the variables that the columns name exactly, or all if they name none that way."""
    from pymatreader import read_mat

    def load(names: list[str] | None) -> dict[str, Any]:
        try:
            with warnings.catch_warnings(action="ignore"):  # they are of objects, such as dates
                return dict(read_mat(path, variable_names=names))
        except Exception as error:  # on a damaged file, the libraries raise almost any type
            raise SpirulaError(f"{path} is damaged or is not a .mat file.") from error

    check_memory(path, path.stat().st_size, "save the arrays to read in a file of their own")
    roots = [{name.partition(".")[0], re.sub(r"_\d+$", "", name)} for name in columns]
    variables = load([*set().union(*roots), *_TIMES])
    if not all(root & variables.keys() for root in roots):
        variables = load(None)
    # SciPy adds entries of its own, and calls every object "None".
    return _fields({k: v for k, v in variables.items() if not re.match(r"__|#|None$", k)})


def _fields(struct: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Name each field of a struct as MATLAB does."""
    fields = {}
    for name, value in struct.items():
        is_struct = isinstance(value, Mapping)
        fields |= _fields(value, f"{prefix}{name}.") if is_struct else {prefix + name: value}
    return fields


def _time_first(path: Path, name: str, value: Any) -> tuple[Block, bool]:
    """Shape one array as (time, channels), with its longer axis as time. Say if it was turned."""
    where = f"{name!r} in {path}"
    value = np.asarray(value) if isinstance(value, int | float | complex) else value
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
        return array[:, None], False
    if value.ndim > 2 and (runs := math.prod(value.shape[:-2])) > 1:
        raise SpirulaError(
            f"{where} has shape {value.shape}, which is {runs} runs of (time, channels). Several "
            "runs cannot be read as one record: save one by itself."
        )
    if array.shape[0] == array.shape[1]:
        raise SpirulaError(
            f"{where} has shape {value.shape}, so its time axis is unclear; "
            "save each channel as a vector."
        )
    return (array, False) if array.shape[0] > array.shape[1] else (array.T, True)
