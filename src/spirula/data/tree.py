"""The files in a folder or a zip, listed alike. Nothing is ever unpacked to disk."""

import posixpath
import unicodedata
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from io import BytesIO
from pathlib import Path
from typing import BinaryIO
from zipfile import ZIP_DEFLATED, ZIP_STORED, ZipFile, ZipInfo

from spirula.errors import SpirulaError
from spirula.files import system_errors

MAX_MEMBER_BYTES, MAX_ZIP_BYTES = 2**28, 2**34
ENCRYPTED, NAMED_IN_UTF8 = 0x1, 0x800  # a zip member's flags

Parts = tuple[str, ...]


@dataclass(frozen=True)
class Member:
    """A file inside a zip. It opens and prints as a Path does."""

    archive: ZipFile
    info: ZipInfo

    def __str__(self) -> str:
        return f"{self.info.filename} in {self.archive.filename}"

    @property
    def suffix(self) -> str:
        return _suffix(self.info.filename)

    def open(self, mode: str) -> BinaryIO:
        if self.info.flag_bits & ENCRYPTED:
            raise SpirulaError(f"{self} is encrypted; unpack the zip first.")
        if self.info.compress_type not in (
            ZIP_STORED,
            ZIP_DEFLATED,
        ):  # other methods cannot limit the unpacked size
            raise SpirulaError(f"{self} is compressed in an unusual way; unpack the zip first.")
        if self.info.file_size > MAX_MEMBER_BYTES:
            raise SpirulaError(f"{self} unpacks past the limit of {MAX_MEMBER_BYTES >> 20} MiB.")
        try:
            with self.archive.open(self.info) as file:
                return BytesIO(file.read(self.info.file_size))  # bounded, even if that size lies
        except Exception as error:  # on a damaged zip, the library raises almost any type
            raise SpirulaError(f"{self} cannot be unpacked: the zip is damaged.") from error


File = Path | Member


@contextmanager
def open_tree(path: Path, suffixes: Collection[str]) -> Iterator[dict[Parts, File]]:
    """Yield the files with these suffixes in a folder, a zip or one file, sorted by relative path.

    A zip in a folder counts as unpacked in place. Hidden files and folders are passed over.
    """
    with ExitStack() as archives, system_errors("read", path):
        if not path.exists():
            raise SpirulaError(f"{path} does not exist.")
        files: dict[Parts, File] = {}
        for parts, found in _walk(path, (), ()) if path.is_dir() else [((path.name,), path)]:
            is_zip = _suffix(found.name) == ".zip"
            for place, file in _unpack(found, parts[:-1], archives) if is_zip else [(parts, found)]:
                if file.suffix.lower() in suffixes and files.setdefault(place, file) is not file:
                    _check_same(files[place], file)
        yield dict(sorted(files.items()))


def check_unpacked_size(path: Path, archive: ZipFile, limit: int) -> None:
    if (size := sum(info.file_size for info in archive.infolist())) > limit:
        raise SpirulaError(
            f"{path} unpacks to {size / 2**30:,.1f} GiB, past the limit of {limit / 2**30:g} GiB."
        )


def split_path(text: str) -> Parts:
    """Split at either kind of slash, and spell accents one way, since macOS has its own."""
    parts = unicodedata.normalize("NFC", text).replace("\\", "/").split("/")
    return tuple(part for part in parts if part not in ("", ".", ".."))


def _walk(folder: Path, parts: Parts, above: tuple[Path, ...]) -> Iterator[tuple[Parts, Path]]:
    if (real := folder.resolve()) in above:  # a symbolic link leads back to a parent
        return
    with system_errors("read", folder):
        for path in sorted(folder.iterdir()):
            if _is_hidden(path.name):
                continue
            if path.is_dir():
                yield from _walk(path, parts + split_path(path.name), (*above, real))
            else:
                yield parts + split_path(path.name), path


def _unpack(path: Path, folder: Parts, archives: ExitStack) -> Iterator[tuple[Parts, File]]:
    with system_errors("read", path):
        file = archives.enter_context(path.open("rb"))
    try:
        archive = archives.enter_context(ZipFile(file))
    except Exception as error:
        raise SpirulaError(f"{path} is damaged or is not a zip.") from error
    check_unpacked_size(path, archive, MAX_ZIP_BYTES)
    for info in archive.infolist():
        name = info.filename
        if not info.flag_bits & NAMED_IN_UTF8:
            with suppress(UnicodeError):  # many programs write UTF-8 without saying so
                name = name.encode("cp437").decode("utf-8")
        parts = split_path(name)
        if name.endswith(("/", "\\")) or any(map(_is_hidden, parts)):
            continue
        if _suffix(name) == ".zip":
            raise SpirulaError(f"{path} holds another zip, {name}; unpack the outer one first.")
        yield folder + parts, Member(archive, info)


def _check_same(first: File, second: File) -> None:
    """A zip may lie beside its own unpacked copy, but two files cannot share a place."""
    with first.open("rb") as one, second.open("rb") as other:
        if one.read() != other.read():
            raise SpirulaError(f"{first} and {second} differ but have one path; move one of them.")


def _is_hidden(name: str) -> bool:
    return name.startswith(".") or name == "__MACOSX"


def _suffix(name: str) -> str:
    return name[name.rfind(".") :].lower()


def name_folders(path: Path, groups: Mapping[str, Sequence[File]]) -> dict[str, str]:
    """Name each class without the folders that wrap them all, which a zip often adds."""
    wrapper = posixpath.commonpath(list(groups))
    if len(groups) == 1:
        wrapper = posixpath.dirname(wrapper)
    for loose in ("", wrapper):
        if loose in groups:
            raise SpirulaError(
                f"{groups[loose][0]} is in no class folder; "
                f"{path} must be a folder or zip with a sub-folder for each class."
            )
    return {folder: folder.removeprefix(f"{wrapper}/") for folder in groups}
