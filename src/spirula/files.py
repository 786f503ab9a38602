"""Writes that either finish or leave what was there."""

import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from spirula.errors import SpirulaError


@contextmanager
def atomic_path(path: Path, overwrite: bool = False) -> Iterator[Path]:
    """Yield a temporary path with the same suffix, and move it to `path` if all goes well."""
    if path.is_dir():
        raise SpirulaError(f"{path} is a folder. Name a file to write.")
    if path.exists() and not overwrite:
        raise SpirulaError(
            f"{path} already exists. Choose another name, or pass --overwrite (overwrite=True)."
        )
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f".{path.stem}.{secrets.token_hex(4)}{path.suffix}")
    try:
        yield temporary
        with temporary.open("rb+") as file:
            os.fsync(file.fileno())
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


@contextmanager
def system_errors(verb: str, path: object) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise SpirulaError(f"Cannot {verb} {path}: {error.strerror or error}.") from error
