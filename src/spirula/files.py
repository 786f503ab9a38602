"""Outputs. A writer claims its destination when it starts, and never replaces a file unasked."""

import itertools
import os
import re
import shutil
import signal
import threading
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from io import FileIO
from pathlib import Path

from spirula.errors import SpirulaError

PIPE = Path("-")  # standard input or output

_FOLDER_LOCK = ".spirula.lock"
_SECONDS_BETWEEN_SYNCS = 0.5
_ENDING_SIGNALS = [s for s in signal.Signals if s.name in ("SIGTERM", "SIGHUP", "SIGQUIT")]
_held: set[tuple[int, Path]] = set()  # each lock file, and the thread that holds it


@contextmanager
def atomic_path(
    path: Path, overwrite: bool = False, *, sources: Iterable[Path] = ()
) -> Iterator[Path]:
    """Claim `path`, yield a temporary path with its suffix, and move that there if all goes well.

    A symbolic link is written through, and a replaced file keeps its mode. `sources` are the files
    that the result is made from, which it may not replace.
    """
    with _claim_file(path, overwrite, sources) as target:
        temporary = _hidden_beside(target, path.suffix)
        try:
            temporary.unlink(missing_ok=True)  # a killed run may have left it
            if target.exists():
                temporary.touch(0o600)  # the file that it will replace may be private
            yield temporary
            with temporary.open("rb+") as file:
                os.fsync(file.fileno())
            place = target if overwrite else free_name(target)
            if place.exists():
                shutil.copymode(place, temporary)
            temporary.replace(place)
        finally:
            temporary.unlink(missing_ok=True)
    _check_placed(path, target, place)


@contextmanager
def growing_file(
    path: Path, overwrite: bool = False, *, sources: Iterable[Path] = ()
) -> Iterator[Callable[[], FileIO]]:
    """Claim `path` for a result that cannot be made again, and yield a function that opens it.

    The file has no buffer, reaches the disk within a second, and stays however the run ends. Open
    it once there is something to write, so that an old file is not emptied for nothing.
    """
    with _claim_file(path, overwrite, sources) as target, ExitStack() as stack:
        place = target

        def begin() -> FileIO:
            nonlocal place
            place = target if overwrite else free_name(target)
            file = stack.enter_context(FileIO(place, "w" if overwrite else "x"))
            stack.enter_context(_syncing(file))
            return file

        yield begin
    _check_placed(path, target, place)


@contextmanager
def claim_folder(folder: Path, remedy: str | None = None) -> Iterator[None]:
    """Keep every other Spirula process and thread from writing to a folder.

    With a `remedy`, which ends the refusal's message, the folder must be new or empty.
    """
    if folder.exists() and not folder.is_dir():
        raise SpirulaError(f"{folder} already exists, and is not a folder. Choose another name.")
    with _locked(folder.resolve() / _FOLDER_LOCK, folder):
        if remedy and not all(map(is_unfinished, folder.iterdir())):
            raise SpirulaError(f"{folder} already exists. Choose another folder, or {remedy}.")
        yield


def is_unfinished(path: Path) -> bool:
    """Whether this is a lock or a temporary file, which only a killed process leaves behind."""
    temporary = r"\..+\.[0-9a-f]{8}\.(json|jsonl|safetensors|lock)"
    return path.name == _FOLDER_LOCK or re.fullmatch(temporary, path.name) is not None


def remove_unfinished(folder: Path) -> None:
    """Clear a claimed folder of the temporary files of a killed process."""
    for path in folder.iterdir():
        if is_unfinished(path) and path.suffix != ".lock":
            path.unlink()


def free_name(path: Path) -> Path:
    """`path` if nothing is there, or else the first free one of NAME-2.SUFFIX, NAME-3.SUFFIX..."""
    others = (path.with_stem(f"{path.stem}-{number}") for number in itertools.count(2))
    return next(name for name in itertools.chain([path], others) if not os.path.lexists(name))


@contextmanager
def system_errors(verb: str, path: object) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise SpirulaError(f"Cannot {verb} {path}: {error.strerror or error}.") from error


@contextmanager
def unwinding_on_signals() -> Iterator[None]:
    """A signal that would end the process at once ends it after the block has cleaned up."""
    received: list[int] = []

    def unwind(number: int, _: object) -> None:
        received.append(number)
        raise SystemExit(128 + number)

    is_main = threading.current_thread() is threading.main_thread()
    taken = [s for s in _ENDING_SIGNALS if is_main and signal.getsignal(s) == signal.SIG_DFL]
    for number in taken:
        signal.signal(number, unwind)
    try:
        yield
    finally:
        for number in taken:
            if signal.getsignal(number) is unwind:
                signal.signal(number, signal.SIG_DFL)
        if received:
            signal.raise_signal(received[0])


@contextmanager
def _claim_file(path: Path, overwrite: bool, sources: Iterable[Path]) -> Iterator[Path]:
    """Yield the file that `path` leads to. A system error in the block is made to name `path`."""
    if path.is_dir():
        raise SpirulaError(f"{path} is a folder. Name a file to write.")
    if path.exists() and not path.is_file():
        raise SpirulaError(f"{path} is a device or a pipe. Name a file to write.")
    if any(_is_same_file(path, source) for source in sources):
        raise SpirulaError(f"{path} is an input, and cannot also be the output.")
    target = Path(os.path.realpath(path))
    lock = _hidden_beside(target, ".lock")
    is_in_claimed_folder = (threading.get_ident(), target.with_name(_FOLDER_LOCK)) in _held
    try:
        with ExitStack() if is_in_claimed_folder else _locked(lock, path):
            if target.exists() and not overwrite:
                raise SpirulaError(
                    f"{path} already exists. Choose another name, or pass --overwrite "
                    "(overwrite=True)."
                )
            yield target
    except OSError as error:
        if error.errno and Path(str(error.filename or lock)).stem == lock.stem:
            error.filename = str(path)
        raise


def _hidden_beside(target: Path, suffix: str) -> Path:
    """A hidden name that is the same in every run, so each clears what a killed one left."""
    checksum = zlib.crc32(os.fsencode(target.name))
    return target.with_name(f".{target.stem[:40]}.{checksum:08x}{suffix or '.part'}")


def _is_same_file(path: Path, source: Path) -> bool:
    with suppress(OSError):  # standard input may have been redirected from the file
        return os.path.samestat(path.stat(), os.fstat(0) if source == PIPE else source.stat())
    return False


def _check_placed(path: Path, target: Path, place: Path) -> None:
    if place != target:
        raise SpirulaError(
            f"{path} appeared while the result was being made, and was left as it is. "
            f"The result is in {place}."
        )


@contextmanager
def _locked(lock: Path, output: Path) -> Iterator[None]:
    """Hold a lock file, which the system frees if the process dies. A thread may hold it twice."""
    import filelock

    if (key := (threading.get_ident(), lock)) in _held:
        yield
        return
    with unwinding_on_signals(), ExitStack() as stack:
        for folder in reversed(lock.parents):
            if not folder.exists():
                folder.mkdir(exist_ok=True)
                stack.callback(_quietly, folder.rmdir)  # this fails unless it has stayed empty
        try:
            stack.enter_context(filelock.FileLock(lock, timeout=0))
        except filelock.Timeout:
            raise SpirulaError(
                f"Another run is writing {output}. Choose another name, or wait for it to end."
            ) from None
        stack.callback(_quietly, lock.unlink)
        _held.add(key)
        stack.callback(_held.remove, key)
        yield


def _quietly(remove: Callable[[], None]) -> None:
    with suppress(OSError):
        remove()


@contextmanager
def _syncing(file: FileIO) -> Iterator[None]:
    """Sync the file to disk from another thread, so that a live stream never waits for it."""
    finished = threading.Event()

    def sync() -> None:
        while not finished.wait(_SECONDS_BETWEEN_SYNCS):
            os.fsync(file.fileno())

    thread = threading.Thread(target=sync, daemon=True)
    thread.start()
    try:
        yield
    finally:
        finished.set()
        thread.join()
        os.fsync(file.fileno())
