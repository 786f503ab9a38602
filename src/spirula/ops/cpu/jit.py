"""How kernels are compiled and cached."""

import contextlib
import functools
import logging
import re
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
from numba.core import caching, event
from numpy.typing import NDArray

Array = NDArray[Any]
Function = TypeVar("Function", bound=Callable[..., Any])

# Kernels allocate nothing, so they can do without Numba's atomic reference counts.
_OPTIONS = {"nogil": True, "error_model": "numpy", "_nrt": False, "no_cfunc_wrapper": True}
_OPS = Path(__file__).parents[1]
_IMPORT = re.compile(r"^from spirula\.ops\.([\w.]+) import (\w*)", re.MULTILINE)
_NEVER_COMPILED = ("jit.py", "runtime.py", "segments.py")


class _FirstCompilation(event.Listener):  # type: ignore[misc]
    """Says once why the process waits. Kernels that come from the cache raise no event."""

    has_spoken = False

    def on_start(self, compilation: Any) -> None:
        module = compilation.data["dispatcher"].py_func.__module__
        if not self.has_spoken and module.startswith("spirula."):
            self.has_spoken = True
            logging.getLogger("spirula").warning(
                "Spirula is compiling CPU kernels. They are cached, so this happens once."
            )

    def on_end(self, compilation: Any) -> None: ...


event.register("numba:compile", _FirstCompilation())


class _ForgivingCache(caching.FunctionCache):  # type: ignore[misc]
    """Drops its index when a file cannot be read or written, so that the kernel compiles again."""

    def load_overload(self, *key: Any) -> Any:
        return self._attempt(super().load_overload, *key)

    def save_overload(self, *entry: Any) -> None:
        self._attempt(super().save_overload, *entry)

    def _attempt(self, action: Callable[..., Any], *arguments: Any) -> Any:
        try:
            return action(*arguments)
        except Exception:  # unpickling a damaged file can raise anything
            with contextlib.suppress(OSError):
                Path(self._cache_file._index_path).unlink()
            return None


@functools.cache
def _sources(path: Path) -> frozenset[Path]:
    """This file and the files under ops/ that it imports code or constants from."""
    found = {path}
    for module, name in _IMPORT.findall(path.read_text(encoding="utf-8")):
        imported = _OPS.joinpath(*module.split("."))
        imported = (imported / name if imported.is_dir() else imported).with_suffix(".py")
        if imported.is_file() and imported.name not in _NEVER_COMPILED:
            found |= _sources(imported)
    return frozenset(found)


@functools.cache
def _checksum(file: str) -> int:
    sources = b"".join(path.read_bytes() for path in sorted(_sources(Path(file))))
    return zlib.crc32(repr(_OPTIONS).encode() + sources)


def kernel(function: Function) -> Function:
    """Compile an entry point that Python calls, and cache it on disk."""
    # Numba notices edits to the entry point's own file only; the name covers what it calls.
    function.__qualname__ += f"_{_checksum(function.__code__.co_filename):08x}"
    compiled = numba.njit(**_OPTIONS)(function)
    with contextlib.suppress(RuntimeError):  # no folder is writable
        compiled._cache = _ForgivingCache(function)
    return cast(Function, compiled)


def entry_point(compiled: Any, *examples: object) -> Callable[..., None]:
    """A kernel's code for arguments of these types, to be called with no further check of them."""
    return cast(Callable[..., None], compiled.compile(tuple(map(numba.typeof, examples))))


def routine(function: Function) -> Function:
    """Compile a function that only kernels call."""
    return cast(Function, numba.njit(**_OPTIONS, no_cpython_wrapper=True)(function))


def inline(function: Function) -> Function:
    """Compile a function into its callers, so that its vectors stay in registers."""
    options = {"no_cpython_wrapper": True, "forceinline": True}
    return cast(Function, numba.njit(**_OPTIONS, **options)(function))


def view(function: Function) -> Function:
    """Paste in a function that only makes views. A call cannot return them without a count."""
    return cast(Function, numba.njit(inline="always")(function))
