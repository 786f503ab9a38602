"""Text in whatever encoding it was saved, and spreadsheets read as if they were saved as text."""

import codecs
import csv
import io
import itertools
import tempfile
import warnings
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing
from pathlib import Path
from typing import IO, Any
from zipfile import ZipFile

import chardet

from spirula.data.tree import check_unpacked_size
from spirula.errors import SpirulaError
from spirula.files import system_errors

MAX_SHEET_BYTES = 2**30
READ_BYTES = 2**22  # each call of the parser has a fixed cost
# A table has too few words to tell one code page from another, so only one is offered.
_ENCODINGS = ("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-32", "cp1252")


def decode(chunks: Iterator[bytes]) -> Iterator[str]:
    """Decode bytes as they arrive. A stray byte becomes an escape, so that no two words merge."""
    first = next(chunks, b"")
    found = chardet.detect(first, max_bytes=2**20, include_encodings=_ENCODINGS)["encoding"]
    encoding = "utf-8" if found in ("ascii", None) else found
    return codecs.iterdecode(itertools.chain([first], chunks), encoding, "backslashreplace")


def whole_lines(texts: Iterable[str], longest: float = float("inf")) -> Iterator[str]:
    """Regroup text so that each piece ends where a line does. A longer line is refused."""
    waiting: list[str] = []
    ended_in_return = False
    for text in texts:
        if ended_in_return:
            text = text.removeprefix("\n")
        ended_in_return = text.endswith("\r")
        end = text.rfind("\n") + 1
        if end := max(end, text.rfind("\r", end) + 1):
            yield "".join([*waiting, text[:end]])
            waiting = []
        if end < len(text):
            waiting.append(text[end:])
        if sum(map(len, waiting)) > longest:
            raise SpirulaError(
                f"A line is over {longest / 2**20:g} MiB long. For raw samples, pass --raw."
            )
    if rest := "".join(waiting):
        yield rest


def split_lines(text: str) -> Iterator[str]:
    """Split at any system's line end, and end each line with a line feed."""
    return io.StringIO(text, newline=None)


def read_text(path: Path) -> Generator[str, None, None]:
    """Yield a file's text in pieces of whole lines."""
    with system_errors("read", path), path.open("rb") as file:
        if path.suffix.lower() == ".xlsx":
            yield from _read_sheet(path, file)
        else:
            yield from whole_lines(decode(iter(lambda: _read_to_line_end(file), b"")))


def read_lines(path: Path) -> Iterator[str]:
    for text in read_text(path):
        yield from split_lines(text)


def _read_to_line_end(file: IO[bytes]) -> bytes:
    """Read a block up to a line's end, so that the text need not be copied again."""
    if not file.seekable():
        return file.read(READ_BYTES)
    start = file.tell()
    file.seek(start + READ_BYTES)
    size = READ_BYTES + len(file.readline(READ_BYTES // 8))
    file.seek(start)
    return file.read(size)


def _read_sheet(path: Path, file: IO[bytes]) -> Iterator[str]:
    """A sheet stores no empty cells, so its rows are filled up to the width of the longest."""
    with tempfile.TemporaryFile("w+", encoding="utf-8", newline="") as copy:
        width = _copy_sheet(path, file, copy)
        copy.seek(0)
        rows = csv.reader(copy)
        while batch := list(itertools.islice(rows, 1 + READ_BYTES // (16 * width))):
            text = io.StringIO()
            writer = csv.writer(text, delimiter="\t", lineterminator="\n")
            writer.writerows(row and row + [""] * (width - len(row)) for row in batch)
            yield text.getvalue()


def _copy_sheet(path: Path, file: IO[bytes], copy: IO[str]) -> int:
    """Write the sheet that holds the numbers as CSV, and return its width."""
    import openpyxl

    try:
        check_unpacked_size(path, ZipFile(file), MAX_SHEET_BYTES)
        with (
            warnings.catch_warnings(action="ignore"),  # the warnings are about styles
            closing(openpyxl.load_workbook(file, read_only=True, data_only=True)) as book,
        ):
            sheets = [sheet for sheet in book.worksheets if _holds(sheet, int | float)]
            sheets = sheets or [sheet for sheet in book.worksheets if _holds(sheet, str)]
            if len(sheets) != 1:
                names = ", ".join(repr(sheet.title) for sheet in sheets)
                problem = f"has the sheets {names}; save the one to read by itself"
                raise SpirulaError(f"{path} {problem if sheets else 'is empty'}.")
            writer, width = csv.writer(copy), 1
            for row in sheets[0].values:
                writer.writerow(row if any(cell is not None for cell in row) else [])
                width = max(width, len(row))
            return width
    except SpirulaError:
        raise
    except Exception as error:  # on a damaged file, the libraries raise almost any type
        raise SpirulaError(f"{path} is damaged or is not an .xlsx file.") from error


def _holds(sheet: Any, kind: Any) -> bool:
    sheet.reset_dimensions()  # some programs declare too few rows, and the rest would be lost
    cells = (cell for row in sheet.values for cell in row)
    return sheet.sheet_state == "visible" and any(isinstance(cell, kind) for cell in cells)
