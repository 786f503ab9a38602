"""Records in named arrays: MATLAB and NumPy files, and memory. MATLAB's are loaded whole."""

import itertools
import re
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from spirula.data.memory import check_memory
from spirula.data.npz import Npz, open_npz
from spirula.data.records.record import (
    NO_TIME,
    RATES,
    STEPS,
    Chunk,
    Record,
    Stacked,
    Time,
    stated_step,
)
from spirula.data.records.sources import NamedArrays, is_dates, is_time
from spirula.data.selection import Block, Rows, check_finite, find_column, loose
from spirula.data.tables import names
from spirula.errors import SpirulaError

_BLOCK_ROWS = 1 << 16
_TIMES = ("t", "time", "Time", "tout")  # in a MATLAB file
_SHORTEST_RUN = 16  # an array with more runs than steps needs this many steps


class _Series(NamedTuple):
    name: str
    channels: list[str]
    runs: int
    length: int  # of each run
    blocks: Iterator[Block]  # of the runs, end to end


@contextmanager
def open_arrays(
    source: Path | NamedArrays,
    columns: Sequence[str],
    rows: Rows,
    *,
    gaps: bool,
    time: str | None,
    stacked: Stacked | None,
    max_bytes: int,
) -> Iterator[Record]:
    """Open the named arrays, to read them side by side. See `open_record` for the arguments."""
    with ExitStack() as stack:
        arrays: Mapping[str, Any]
        if isinstance(source, NamedArrays):
            arrays = source.arrays
        elif source.suffix.lower() == ".mat":
            arrays = _load_matlab(source, [*columns, time] if time and time != NO_TIME else columns)
        else:
            npz = stack.enter_context(open_npz(source))
            arrays = dict.fromkeys(npz.names, npz)
        chosen = [_find(source, list(arrays), column) for column in columns]
        if isinstance(source, Path) and sum(_size(x, arrays[x]) for x in dict(chosen)) > max_bytes:
            raise SpirulaError(
                f"The chosen arrays in {source} are too large to hold in memory (the limit is "
                f"{max_bytes / 2**30:g} GiB); split them, or save them as a table."
            )
        shapes = {name: _outline(source, name, arrays[name]).shape for name, _ in chosen}
        is_named = any(channel is not None for _, channel in chosen)
        are_runs = stacked == "runs" or (not stacked and not is_named and _are_runs(source, shapes))
        series = [_series(source, x, arrays[x], channel, are_runs) for x, channel in chosen]
        _check_lengths(source, series)
        rows.check_length(source, series[0].length)
        clock = None if time == NO_TIME else _find_time(source, arrays, series, time)
        chunks = _chunks(source, series, rows, gaps, clock and clock[0])
        record = Record(source, [one.channels for one in series], chunks, clock and clock[1])
        if not clock and time != NO_TIME:
            record.step = _find_step(arrays, series[0].name)
        yield record


def _chunks(
    source: object, series: Sequence[_Series], rows: Rows, gaps: bool, time: _Series | None
) -> Iterator[Chunk]:
    runs, length = series[0].runs, series[0].length
    starts = range(0, (runs - 1) * length + (rows.stop or length), _BLOCK_ROWS)
    stamps = time.blocks if time else itertools.repeat(None)
    for start, times, *blocks in zip(starts, stamps, *(x.blocks for x in series), strict=False):
        stop = start + len(blocks[0])
        for run in range(start // length, (stop - 1) // length + 1):
            first = max(start, run * length + rows.start)
            part = slice(first - start, max(0, run * length + (rows.stop or length) - start))
            parts = [block[part] for block in blocks]
            for one, values in zip(series, parts, strict=True):
                label = f"run {run} of {one.name!r}" if runs > 1 else repr(one.name)
                check_finite(source, label, values, first - run * length, gaps)
            yield Chunk(
                np.concatenate(parts, axis=1, dtype=np.float64),
                None if times is None else times[part].astype(np.float64),
                starts_run=first == run * length + rows.start,
            )


def _find(source: object, present: Sequence[str], name: str) -> tuple[str, int | None]:
    """The array of this name, or else the array and the channel that a name like "u_0" gives."""
    known, numbered = set(map(loose, present)), re.fullmatch(r"(.+)_(\d{1,9})", name.strip())
    if loose(name) not in known and numbered and loose(numbered[1]) in known:
        return present[find_column(source, present, numbered[1])], int(numbered[2])
    return present[find_column(source, present, name)], None


def _are_runs(source: object, shapes: Mapping[str, tuple[int, ...]]) -> bool:
    """Whether the 2-D arrays hold a run in each row. If they may or may not, they are refused."""
    if any(len(shape) == 3 and shape[0] > 1 for shape in shapes.values()):
        return True
    name, shape = next(iter(shapes.items()))
    if len(shape) == 2 and shape[0] < shape[1] and len(set(shapes.values())) == 1 < len(shapes):
        raise SpirulaError(
            f"{name!r} in {source} has {shape[0]} rows of {shape[1]:,} steps, which could be "
            "runs or channels. Say which, with --stacked runs or --stacked channels."
        )
    return False


def _check_lengths(source: object, series: Sequence[_Series]) -> None:
    if len({(one.runs, one.length) for one in series}) > 1:
        has_runs = any(one.runs > 1 for one in series)
        lengths = ", ".join(
            f"{one.name!r} has {f'{one.runs} runs of ' * has_runs}{one.length} rows"
            for one in series
        )
        raise SpirulaError(f"The arrays in {source} differ in length: {lengths}.")


def _find_time(
    source: object, arrays: Mapping[str, Any], series: Sequence[_Series], name: str | None
) -> tuple[_Series, Time] | None:
    """The named times, or else any that stand beside the first chosen array under a time's name."""
    struct, dot, _ = series[0].name.rpartition(".")
    runs, length = series[0].runs, series[0].length
    if name:
        candidates = [_find(source, list(arrays), name)]
    else:
        free = [x for x in arrays if all(one.name != x for one in series)]
        beside = [x for x in free if x.startswith(struct + dot)]
        named = [x for x in beside if is_time(x.removeprefix(struct + dot), arrays[x])]
        candidates = [(x, None) for x in named]
    for found, channel in candidates:
        value, unit = arrays[found], names.seconds_in(found)
        if is_dates(value):
            value, unit = (value - np.fmin.reduce(value, axis=None)) / np.timedelta64(1, "s"), 1
        try:
            time = _series(source, found, value, channel, are_runs=runs > 1)
        except SpirulaError:
            if name:
                raise
            continue
        if time.runs == 1 and runs > 1:  # every run has these times
            shared = np.concatenate(list(time.blocks))
            time = _series(source, found, np.broadcast_to(shared, (runs, *shared.shape)), 0, True)
        if (time.runs, time.length, len(time.channels)) == (runs, length, 1):
            seconds = time._replace(blocks=(block * float(unit or 1) for block in time.blocks))
            return seconds, Time(found, unit is not None, 1 if name or unit else 0.2)
    if name:
        raise SpirulaError(f"{name!r} in {source} does not hold one time for each row.")
    return None


def _find_step(arrays: Mapping[str, Any], beside: str) -> float | None:
    """What a single number such as `fs` or `Ts` says."""
    struct, dot, _ = beside.rpartition(".")
    for word in STEPS + RATES:
        value = arrays.get(name := struct + dot + word)
        if isinstance(value, Npz):
            value = value.whole(name) if value.size(name) < 1024 else None
        if np.size(value) == 1 and np.asarray(value).dtype.kind in "iuf":  # type: ignore[arg-type]
            return stated_step(word, np.asarray(value).item())
    return None


def _series(
    source: object, name: str, stored: object, channel: int | None, are_runs: bool
) -> _Series:
    """`stored` is the array, or the .npz file that holds it."""
    array, is_turned = _time_in_the_middle(source, name, _outline(source, name, stored), are_runs)
    runs, length, count = array.shape
    if isinstance(stored, Npz) and not is_turned:
        blocks = stored.blocks(name, (runs * length, count), _BLOCK_ROWS)
    else:  # the steps of a run lie apart
        if isinstance(stored, Npz):
            whole = _outline(source, name, stored.whole(name))
            array = _time_in_the_middle(source, name, whole, are_runs)[0]
        flat = array.reshape(-1, count)
        blocks = (flat[first : first + _BLOCK_ROWS] for first in range(0, len(flat), _BLOCK_ROWS))
    channels = [name] if count == 1 else [f"{name}_{index}" for index in range(count)]
    if channel is None:
        return _Series(name, channels, runs, length, blocks)
    if channel >= count:
        raise SpirulaError(f"{name!r} in {source} has the channels {name}_0 to {name}_{count - 1}.")
    blocks = (block[:, channel, None] for block in blocks)
    return _Series(channels[channel], [channels[channel]], runs, length, blocks)


def _size(name: str, stored: object) -> int:
    return stored.size(name) if isinstance(stored, Npz) else 8 * getattr(stored, "size", 0)


def _outline(source: object, name: str, value: object) -> NDArray[Any]:
    """A series of numbers with 1 to 3 axes. One in an .npz file gives zeros of its shape."""
    where = f"{name!r} in {source}"
    if isinstance(value, Npz):
        shape, dtype = value.layout(name)
        value = np.broadcast_to(np.zeros((), dtype), shape)
    value = np.asarray(value) if isinstance(value, int | float | complex) else value
    if not isinstance(value, np.ndarray) or value.dtype.kind not in "biufc":
        raise SpirulaError(f"{where} is not a plain array of numbers.")
    if value.dtype.kind == "c":
        raise SpirulaError(f"{where} is complex; save its real and imaginary parts separately.")
    if value.size == 0:
        raise SpirulaError(f"{where} is empty.")
    if value.size == 1:
        if isinstance(source, Path) or not value.ndim:
            raise SpirulaError(f"{where} is a single number, not a series.")
        return value.reshape(1)
    if value.squeeze().ndim == 1 or (value.ndim > 2 and value.shape[0] == 1):
        value = value.squeeze()
    if value.ndim > 3:
        raise SpirulaError(f"{where} has shape {value.shape}, not (runs, time, channels).")
    return value


def _time_in_the_middle(
    source: object, name: str, array: NDArray[Any], are_runs: bool
) -> tuple[NDArray[Any], bool]:
    """Shape an array as (runs, time, channels), and say whether that changed its values' order."""
    where = f"{name!r} in {source} has shape {array.shape}"
    if array.ndim == 1:
        return array[None, :, None], False
    if array.ndim == 3:
        runs, length, channels = array.shape
        if length < channels or length < min(runs, _SHORTEST_RUN):
            raise SpirulaError(
                f"{where}. A 3-D array is (runs, time, channels), and this one would have only "
                f"{length} steps in a run. Put its axes in that order."
            )
        return array, False
    if array.shape[0] == array.shape[1]:
        raise SpirulaError(
            f"{where}, so its time axis is unclear; save it as (runs, time, channels), or each "
            "channel as a vector."
        )
    is_tall = array.shape[0] > array.shape[1]
    if are_runs:
        return (array.T if is_tall else array)[:, :, None], is_tall
    return (array if is_tall else array.T)[None], not is_tall


def _load_matlab(path: Path, columns: Sequence[str]) -> dict[str, Any]:
    """Load the variables that the columns name exactly, or all if they name none that way."""
    from pymatreader import read_mat

    def load(names: list[str] | None) -> dict[str, Any]:
        try:
            with warnings.catch_warnings(action="ignore"):  # it warns of objects, such as dates
                return dict(read_mat(path, variable_names=names))
        except Exception as error:  # on a damaged file, the libraries raise almost any type
            raise SpirulaError(f"{path} is damaged or is not a .mat file.") from error

    check_memory(path, path.stat().st_size, "save the arrays to read in a file of their own")
    roots = [{name.partition(".")[0], re.sub(r"_\d+$", "", name)} for name in columns]
    variables = load([*set().union(*roots), *_TIMES, *STEPS, *RATES])
    if not all(root & variables.keys() for root in roots):
        variables = load(None)
    # SciPy adds entries of its own, and calls every object "None".
    return _fields({k: v for k, v in variables.items() if not re.match(r"__|#|None$", k)})


def _fields(struct: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Name each field of a struct as MATLAB does."""
    fields: dict[str, Any] = {}
    for name, value in struct.items():
        is_struct = isinstance(value, Mapping)
        fields |= _fields(value, f"{prefix}{name}.") if is_struct else {prefix + name: value}
    return fields
