"""Writes that either finish or leave what was there."""

import os
import re
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from spirula.errors import SpirulaError


def check_free(path: Path, overwrite: bool) -> None:
    if path.is_dir():
        raise SpirulaError(f"{path} is a folder. Name a file to write.")
    if path.exists() and not overwrite:
        raise SpirulaError(
            f"{path} already exists. Choose another name, or pass --overwrite (overwrite=True)."
        )


@contextmanager
def atomic_path(path: Path, overwrite: bool = False) -> Iterator[Path]:
    """Yield a temporary path with the same suffix, and move it to `path` if all goes well."""
    check_free(path, overwrite)
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f".{path.stem}.{secrets.token_hex(4)}{path.suffix}")
    try:
        yield temporary
        with temporary.open("rb+") as file:
            os.fsync(file.fileno())
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


def is_unfinished(path: Path) -> bool:
    """Whether this is what `atomic_path` leaves if the process is killed."""
    return re.fullmatch(r"\..+\.[0-9a-f]{8}\.(json|jsonl|safetensors)", path.name) is not None


@contextmanager
def system_errors(verb: str, path: object) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise SpirulaError(f"Cannot {verb} {path}: {error.strerror or error}.") from error
