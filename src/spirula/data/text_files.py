"""Text files, and spreadsheets read as if they had been saved as text."""

from pathlib import Path
from typing import TextIO

from spirula.files import system_errors


def open_text(path: Path) -> TextIO:
    """A byte that is not UTF-8 matters only in a name or number that is used, and fails there."""
    with system_errors("read", path):
        return path.open(encoding="utf-8-sig", errors="replace")
