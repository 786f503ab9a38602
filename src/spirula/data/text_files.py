"""Text files, and spreadsheets read as if they had been saved as text."""

import csv
import tempfile
import warnings
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any, TextIO, cast
from zipfile import ZipFile

from spirula.data.tree import check_unpacked_size
from spirula.errors import SpirulaError
from spirula.files import system_errors

MAX_SHEET_BYTES = 2**30


def open_text(path: Path) -> TextIO:
    """A byte that is not UTF-8 matters only in a name or number that is used, and fails there."""
    with system_errors("read", path):
        if path.suffix.lower() != ".xlsx":
            return path.open(encoding="utf-8-sig", errors="replace")
        with path.open("rb") as file, ExitStack() as on_failure:
            text = on_failure.enter_context(tempfile.TemporaryFile("w+", encoding="utf-8"))
            _copy_sheet(path, file, text)
            on_failure.pop_all()
    text.seek(0)
    return cast(TextIO, text)


def _copy_sheet(path: Path, file: Any, text: Any) -> None:
    import openpyxl

    try:
        check_unpacked_size(path, ZipFile(file), MAX_SHEET_BYTES)
        with (
            warnings.catch_warnings(action="ignore"),  # they are of styles
            closing(openpyxl.load_workbook(file, read_only=True, data_only=True)) as book,
        ):
            sheets = [sheet for sheet in book.worksheets if _has_values(sheet)]
            if len(sheets) != 1:
                names = ", ".join(repr(sheet.title) for sheet in sheets)
                problem = f"has the sheets {names}; save the one to read by itself"
                raise SpirulaError(f"{path} {problem if sheets else 'is empty'}.")
            writer = csv.writer(text, delimiter="\t", lineterminator="\n")
            for row in sheets[0].values:
                writer.writerow(row if any(cell is not None for cell in row) else [])
    except SpirulaError:
        raise
    except Exception as error:  # on a damaged file, the libraries raise almost any type
        raise SpirulaError(f"{path} is damaged or is not an .xlsx file.") from error


def _has_values(sheet: Any) -> bool:
    sheet.reset_dimensions()  # some programs declare too few rows, and the rest would be lost
    cells = (cell for row in sheet.values for cell in row)
    return sheet.sheet_state == "visible" and any(cell is not None for cell in cells)
