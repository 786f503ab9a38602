"""The arrays in an .npz file, whole or a few rows at a time. Python objects are never read."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any
from zipfile import ZipFile

import numpy as np
from numpy.lib import format as npy
from numpy.typing import NDArray

from spirula.data.memory import check_memory
from spirula.errors import SpirulaError
from spirula.files import system_errors

_BLOCK_VALUES = 1 << 19


class Npz:
    def __init__(self, path: Path, archive: ZipFile) -> None:
        self.path, self._archive = path, archive
        self.names = [name.removesuffix(".npy") for name in archive.namelist()]

    def layout(self, name: str) -> tuple[tuple[int, ...], np.dtype[Any]]:
        with self._open(name) as (_, shape, _, dtype):
            return shape, dtype

    def size(self, name: str) -> int:
        """The array's size in bytes, once unpacked."""
        return self._archive.infolist()[self.names.index(name)].file_size

    def whole(self, name: str) -> NDArray[Any]:
        with self._open(name) as (file, shape, is_fortran, dtype):
            size = math.prod(shape) * dtype.itemsize
            check_memory(f"{name!r} in {self.path}", size, "save less in one file")
            flat = np.frombuffer(bytearray(file.read(size)), dtype)
            return flat.reshape(shape, order="F" if is_fortran else "C")

    def blocks(self, name: str, shape: tuple[int, ...], count: int) -> Iterator[NDArray[Any]]:
        """The array in `shape`, which may add or drop axes of size 1, `count` rows at a time."""
        with self._open(name) as (file, _, is_fortran, dtype):
            size = math.prod(shape[1:]) * dtype.itemsize
            check_memory(f"A row of {name!r} in {self.path}", size, "save shorter rows")
            whole = self.whole(name).reshape(shape) if is_fortran or not size else None
            for first in range(0, shape[0], count):
                if whole is None:
                    rows = min(count, shape[0] - first)
                    yield np.frombuffer(file.read(rows * size), dtype).reshape(rows, *shape[1:])
                else:
                    yield whole[first : first + count]

    def rows(self, name: str) -> Iterator[NDArray[Any]]:
        shape = self.layout(name)[0]
        for block in self.blocks(name, shape, 1 + _BLOCK_VALUES // max(1, math.prod(shape[1:]))):
            yield from block

    @contextmanager
    def _open(self, name: str) -> Iterator[tuple[IO[bytes], tuple[int, ...], bool, np.dtype[Any]]]:
        if name not in self.names:
            raise SpirulaError(f"{self.path} has no array {name!r}, only {self.names}.")
        problem = (
            f"{name!r} in {self.path} is damaged or holds Python objects, which are never read."
        )
        try:
            with self._archive.open(f"{name}.npy") as file:
                is_first = npy.read_magic(file) == (1, 0)
                header = (npy.read_array_header_1_0 if is_first else npy.read_array_header_2_0)(
                    file
                )
                if header[2].hasobject:
                    raise SpirulaError(problem)
                yield file, *header
        except SpirulaError:
            raise
        except Exception as error:  # on a damaged file, both libraries raise almost any type
            raise SpirulaError(problem) from error


@contextmanager
def open_npz(path: Path) -> Iterator[Npz]:
    with system_errors("read", path):
        file = path.open("rb")
    with file:
        try:
            archive = ZipFile(file)
        except Exception as error:
            raise SpirulaError(f"{path} is empty, damaged or not an .npz file.") from error
        yield Npz(path, archive)
