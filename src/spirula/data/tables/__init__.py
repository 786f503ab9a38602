"""The one reader of tables, for records, sequences and pipes.

`cells` tells what one cell is, and `layout` decides from a table's first lines how it is laid out.
`text` then reads its rows: through Polars (`regular`) where they are regular, and otherwise cell
by cell, which defines the result. `serial` turns a serial monitor's lines into rows, and `parquet`
gives the same `Stretch`es of rows.
"""

from collections.abc import Iterator
from contextlib import closing, contextmanager

from spirula.data.in_memory import InMemory, Source
from spirula.data.tables.in_memory import FrameTable
from spirula.data.tables.table import Columns, Stretch, Table, first_refusal
from spirula.data.tables.text import TextTable
from spirula.data.text_files import read_text

__all__ = ["SUFFIXES", "Columns", "Stretch", "Table", "TextTable", "first_refusal", "open_table"]

_TEXT = (".csv", ".tsv", ".txt", ".dat", ".log", ".lvm", ".tab", ".asc", ".prn")
SUFFIXES = (*_TEXT, ".xlsx", ".parquet")


@contextmanager
def open_table(path: Source, *, labelled: bool = False) -> Iterator[Table]:
    """Open any table. If `labelled`, each row is a sequence, and may start with text."""
    if isinstance(path, InMemory):
        yield FrameTable(path)
    elif path.suffix.lower() == ".parquet":
        from spirula.data.tables.parquet import ParquetTable

        yield ParquetTable(path)
    else:
        with closing(read_text(path)) as texts:
            yield TextTable.open(path, texts, labelled)
