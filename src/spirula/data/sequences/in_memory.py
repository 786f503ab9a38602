"""Sequences and their labels in memory."""

import itertools
from collections.abc import Generator, Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from spirula.data.in_memory import (
    Audio,
    InMemory,
    columns_of,
    is_frame,
    to_array,
    to_cells,
    to_numbers,
    to_samples,
)
from spirula.data.report import counted, listed
from spirula.data.sequences.example import (
    Alike,
    Example,
    clean_label,
    is_channels_first,
    make_examples,
    without_padding,
)
from spirula.data.sequences.rows import describing_columns
from spirula.data.tables import names
from spirula.errors import SpirulaError


class Unpacked(NamedTuple):
    """Examples in memory, with their parts told apart."""

    x: Any  # an array with a row for each example, or a list of examples that differ in shape
    labels: list[str | None] | None
    lengths: NDArray[Any] | None = None
    sample_rate: int | None = None
    note: str = ""  # on the columns that were left out


def unpack(source: InMemory, labelled: bool = False) -> Unpacked:
    """Split `x`, `(x, y)` or a dict of "x", "y" and "lengths" into examples and labels.

    `x` may be `Audio`, or a data frame with an example in each row. `y` may then name its column
    of labels, which is otherwise found by its name or by its holding text.
    """
    x, y, lengths, rate, note = source.value, None, None, None, ""
    if isinstance(x, Mapping) and "x" in x:
        x, y, lengths = x["x"], x.get("y"), x.get("lengths")
    elif isinstance(x, tuple) and len(x) == 2 and (labelled or not _are_two_examples(*x)):
        x, y = x
    if isinstance(x, Audio):
        x, rate = x.samples, x.rate
    if is_frame(x):
        x, y, note = _from_frame(source, columns_of(x), y)
    elif isinstance(y, str):
        raise SpirulaError(f"The labels are given as the column {y!r}, but {source} has none.")
    first: Any = x[0] if isinstance(x, list | tuple) and x else None
    is_list = len(getattr(first, "shape", ())) or hasattr(first, "mode")  # a PIL image has a mode
    array = x if is_list else to_array(x)
    if not isinstance(array, np.ndarray) or (array.dtype == object and array.ndim == 1):
        array = list(array)
    else:
        array = (to_samples if rate else to_numbers)(array if array.ndim else x, source)
    labels = None
    if y is not None:
        cells = to_cells(y, f"the labels of {source}")
        if len(cells) != len(array):
            raise SpirulaError(
                f"There are {counted(len(array), 'example')} in {source}, but "
                f"{counted(len(cells), 'label')}."
            )
        texts = {cell: clean_label(cell) or None for cell in set(cells) - {None}}
        labels = list(map(texts.get, cells))
    if lengths is not None:
        lengths = to_numbers(lengths, f"the lengths of {source}")
        if lengths.shape != (len(array),) or lengths.dtype.kind not in "iu":
            raise SpirulaError(f"The lengths of {source} must be one integer for each example.")
    return Unpacked(array, labels, lengths, rate, note)


def read_in_memory(
    source: InMemory, labelled: bool, channels_first: bool | None, channels: int | None
) -> Generator[Alike, None, str]:
    """Yield the sequences, and return a note on how they were read."""
    x, labels, lengths, rate, note = unpack(source, labelled)
    if labels is None and labelled:
        raise SpirulaError(f"There are no labels for {source}. Pass the pair (x, labels).")
    place = f"Example # of {source}"
    if isinstance(x, np.ndarray):
        if x.ndim not in (2, 3) and x.size:
            raise SpirulaError(
                f"The shape of {source} is {x.shape}, but sequences must be (examples, time) or "
                "(examples, time, channels). For one sequence, pass [x]."
            )
        if x.ndim == 3 and channels_first is None:
            channels_first = is_channels_first(source, x.shape, channels)
        x = x[..., None] if x.ndim < 3 else x.swapaxes(1, 2) if channels_first else x
        is_labelled_alike = labels is None or None not in labels
        if x.size and lengths is None and is_labelled_alike and np.isfinite(x).all():
            count, same = itertools.count, itertools.repeat
            fields = count(), same(place), zip(x), labels or same(None), same(rate), count()
            yield make_examples(zip(*fields, strict=False))
            return note
    else:
        convert = to_samples if rate else to_numbers
        x = [convert(row, f"example {n} of {source}") for n, row in enumerate(x)]
        x = _time_first(source, x, channels_first, channels)
    for index, row in enumerate(x):
        where = place.replace("#", str(index), 1)
        if lengths is not None and not 0 < lengths[index] <= len(row):
            raise SpirulaError(f"{where} has length {lengths[index]}, not 1 to {len(row)}.")
        values = without_padding(row[: None if lengths is None else lengths[index]], where)
        yield [Example(index, where, (values,), labels[index] if labels else None, rate)]
    return note


def _are_two_examples(first: Any, second: Any) -> bool:
    one, other = to_array(first), to_array(second)
    are_arrays = isinstance(one, np.ndarray) and isinstance(other, np.ndarray)
    return are_arrays and one.ndim == other.ndim > 0 and one.shape[1:] == other.shape[1:]


def _time_first(
    source: InMemory, rows: list[NDArray[Any]], channels_first: bool | None, channels: int | None
) -> list[NDArray[Any]]:
    """Give each sequence the shape (time, channels). The axis whose size varies is time."""
    for index, row in enumerate(rows):
        if row.ndim > 2:
            raise SpirulaError(
                f"Example {index} of {source} has shape {row.shape}, not (time,) or "
                "(time, channels)."
            )
    shapes = {row.shape for row in rows if row.ndim == 2}
    if channels_first is None and len(shapes) == 1:
        channels_first = is_channels_first(source, (len(rows), *min(shapes)), channels)
    elif channels_first is None:
        firsts = {first for first, _ in shapes}
        channels_first = len(firsts) == 1 and max(firsts) < min(last for _, last in shapes)
    return [x[:, None] if x.ndim == 1 else x.T if channels_first else x for x in rows]


def _from_frame(source: InMemory, columns: dict[str, Any], y: Any) -> tuple[Any, Any, str]:
    """The sequences in a frame's rows, their labels, and a note of any other columns."""
    if isinstance(y, str):
        if y not in columns:
            raise SpirulaError(f"There is no column {y!r} in {source}.")
        y = columns.pop(y)
    elif named := [name for name, x in columns.items() if names.is_label(name) and _is_flat(x)]:
        if len(named) > 1:
            raise SpirulaError(f"In {source}, {listed(named)} may each hold the labels.")
        found = columns.pop(named[0])  # left among the samples, it would give the answer away
        y = found if y is None else y
    header = list(columns)
    nested = [name for name in header if not _is_flat(columns[name])]
    others = [header[place] for place in sorted(describing_columns(header, 0))]
    words = [x for x in header if x not in nested and columns[x].dtype.kind not in "biuf"]
    if y is None and len(free := [x for x in words if not names.is_identifier(x)]) == 1:
        y, others = columns.pop(free[0]), [name for name in others if name != free[0]]
    samples = nested or [name for name in columns if name not in others]
    if not samples:
        raise SpirulaError(f"There are no columns of samples in {source}.")
    left = [name for name in columns if name not in samples] if len(samples) < len(columns) else []
    note = f", without {listed(left)}" if left else ""
    if not nested:
        return np.stack([to_numbers(columns[x], f"{x!r} in {source}") for x in samples], 1), y, note
    try:  # each cell holds one channel of a sequence
        return [np.stack(row, 1) for row in zip(*map(columns.get, nested), strict=True)], y, note
    except (TypeError, ValueError) as error:
        raise SpirulaError(f"The channels of an example in {source} differ in length.") from error


def _is_flat(column: Any) -> bool:
    """Whether each cell is one value, and not a sequence."""
    is_column = isinstance(column, np.ndarray) and column.ndim == 1
    return is_column and not (len(column) and np.ndim(column[0]))
