"""Parquet files, read a stretch of rows at a time."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from spirula.data.tables.cells import Kind
from spirula.data.tables.frames import pl
from spirula.data.tables.table import Columns, Stretch
from spirula.errors import SpirulaError

_STRETCH_CELLS = 2**20


class ParquetTable:
    line_name = "row"

    def __init__(self, path: Path) -> None:
        self.path = path
        with self._damage():
            self._frame = pl.scan_parquet(path.absolute(), glob=False, hive_partitioning=False)
            self._types = self._frame.collect_schema().dtypes()
            names = self._frame.collect_schema().names()
        units = ["s" if dtype == pl.Duration else "" for dtype in self._types]
        self.columns = Columns([names], list(map(_kind, self._types)), units)

    def describe(self) -> str:
        return ""

    def read(self, numbers: Sequence[int], texts: Sequence[int] = ()) -> Iterator[Stretch]:
        for place in numbers:
            if self.columns.kinds[place] is not Kind.NUMBER:
                name, dtype = self.columns.names[place], self._types[place]
                raise SpirulaError(f"{name!r} in {self.path} holds {dtype}, not numbers.")
        chosen = [*map(self._as_number, numbers), *(pl.nth(n).cast(pl.String) for n in texts)]
        frame = self._frame.select(column.alias(str(n)) for n, column in enumerate(chosen))
        first, count = 0, 1 + _STRETCH_CELLS // max(1, len(chosen))
        while True:
            with self._damage():
                part = frame.slice(first, count).collect()
            if part.is_empty():
                return
            values = part[:, : len(numbers)].to_numpy(writable=True)
            words = [column.fill_null("") for column in part.get_columns()[len(numbers) :]]
            yield Stretch(values, words, np.arange(first, first + len(part)) + 1)
            first += len(part)

    def _as_number(self, place: int) -> pl.Expr:
        if self._types[place] == pl.Duration:
            return pl.nth(place).dt.total_nanoseconds() / 1e9
        return pl.nth(place).cast(pl.Float64)

    @contextmanager
    def _damage(self) -> Iterator[None]:
        try:
            yield
        except (pl.exceptions.PolarsError, pl.exceptions.PanicException, OSError) as error:
            raise SpirulaError(f"{self.path} is damaged or is not a Parquet file.") from error


def _kind(dtype: pl.DataType) -> Kind:
    if dtype.is_numeric() or dtype in (pl.Boolean, pl.Duration):
        return Kind.NUMBER
    return Kind.TIME if dtype.is_temporal() else Kind.TEXT
