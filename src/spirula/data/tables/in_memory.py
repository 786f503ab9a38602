"""A data frame or a dict of columns, read as a table."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from spirula.data.in_memory import InMemory, columns_of, is_frame, to_cells, to_numbers
from spirula.data.tables.cells import Kind
from spirula.data.tables.table import Columns, Stretch
from spirula.errors import SpirulaError


class FrameTable:
    """A column of shape (rows, n), as a dict may hold, counts as the columns NAME_0, NAME_1..."""

    line_name = "row"

    def __init__(self, source: InMemory) -> None:
        self.path: Any = source
        if not is_frame(source.value):
            raise SpirulaError(
                f"Expected a data frame or a dict of columns as {source}, but got "
                f"a {type(source.value).__name__}."
            )
        found: dict[str, Any] = {}
        for name, values in columns_of(source.value).items():
            if not isinstance(values, np.ndarray) or values.ndim not in (1, 2):
                raise SpirulaError(f"{name!r} in {source} is not a column of values.")
            several = {f"{name}_{n}": x for n, x in enumerate(values.T)} if values.ndim > 1 else {}
            found |= several or {name: values}
        lengths = {len(values): name for name, values in found.items()}
        if len(lengths) > 1:
            sizes = ", ".join(f"{name!r} has {length} rows" for length, name in lengths.items())
            raise SpirulaError(f"The columns of {source} differ in length: {sizes}.")
        self._values, self._count = list(found.values()), max(lengths, default=0)
        self.columns = Columns([list(found)], list(map(_kind, self._values)), [""] * len(found))

    def describe(self) -> str:
        return ""

    def read(self, numbers: Sequence[int], texts: Sequence[int] = ()) -> Iterator[Stretch]:
        names = [f"{name!r} in {self.path}" for name in self.columns.names]
        values = np.empty((self._count, len(numbers)))
        for column, place in zip(values.T, numbers, strict=True):
            column[:] = to_numbers(self._values[place], names[place])
        cells = (to_cells(self._values[place], names[place]) for place in texts)
        words = [["" if cell is None else str(cell) for cell in column] for column in cells]
        yield Stretch(values, words, np.arange(self._count))


def _kind(values: Any) -> Kind:
    kind = values.dtype.kind
    return Kind.NUMBER if kind in "biuf" else Kind.TIME if kind in "mM" else Kind.TEXT
