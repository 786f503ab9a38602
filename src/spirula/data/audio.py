"""Audio files. A row is one sample of every channel, with full scale at 1."""

import os
import re
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

import numpy as np
import soundfile
from numpy.typing import NDArray

from spirula.data.memory import check_memory
from spirula.data.selection import Block, Rows, check_finite
from spirula.data.tree import File
from spirula.errors import SpirulaError
from spirula.files import system_errors

READ_ROWS = 1 << 16
_WHOLE = {"PCM_16": ("int16", 2.0**-15), "PCM_24": ("int32", 2.0**-31)}
_UNKNOWN_FRAMES = 2**62
_BYTE_ORDERS = {b"RIFF": "<", b"RF64": "<", b"BW64": "<", b"RIFX": ">", b"FORM": ">"}


class Audio(soundfile.SoundFile):  # type: ignore[misc]
    """A file that is read straight through."""

    def seekable(self) -> bool:
        # Otherwise soundfile seeks after each read, which fails at the end of a streamed FLAC.
        return False

    @property
    def length(self) -> int | None:
        """The samples that the header promises, if it does. MP3's count is an estimate."""
        return None if self.frames >= _UNKNOWN_FRAMES or self.format == "MP3" else int(self.frames)


@contextmanager
def open_audio(path: File) -> Iterator[Audio]:
    with system_errors("read", Path(str(path))):
        file = path.open("rb")
    with file:
        _check_declared_size(path, file)
        file.seek(0)
        with _damage(path):
            audio = Audio(path if isinstance(path, Path) else file)
        with audio:
            yield audio


def read_audio(path: File, audio: Audio, rows: Rows, gaps: bool = False) -> Iterator[Block]:
    if audio.length is not None:
        rows.check_length(path, audio.length)
    stored, scale = _WHOLE.get(audio.subtype, ("float64", 0))  # NumPy scales them faster
    first = 0
    with _damage(path):
        if rows.start and audio.length and soundfile.SoundFile.seekable(audio):
            first = audio.seek(rows.start)
        stop = rows.stop or audio.length or _UNKNOWN_FRAMES
        while len(block := audio.read(min(READ_ROWS, stop - first), stored, always_2d=True)):
            part = block[rows.within(first)]
            if stored == "float64":
                check_finite(path, "the audio", part, max(first, rows.start), gaps)
            yield part * scale if scale else part
            first += len(block)
    if audio.length and first < stop:
        raise SpirulaError(
            f"{path} is damaged: its header gives {audio.length:,} samples, but it has {first:,}."
        )
    rows.check_length(path, first)


def read_recording(file: File) -> tuple[NDArray[np.float32], int]:
    """Return all the samples, of shape (time, channels), and their rate."""
    with open_audio(file) as audio:
        size = 4 * (audio.length or 0) * audio.channels
        check_memory(file, size, "cut it into shorter recordings")
        blocks = [block.astype(np.float32) for block in read_audio(file, audio, Rows(0, None))]
        return np.concatenate(blocks), audio.samplerate


@contextmanager
def _damage(path: File) -> Iterator[None]:
    try:
        yield
    except soundfile.LibsndfileError as error:
        raise SpirulaError(f"{path} is damaged or is not audio: {error.error_string}") from error


def _check_declared_size(path: File, file: IO[bytes]) -> None:
    """libsndfile reads the lesser of what a header declares and what there is, in silence."""
    if (found := _find_samples(file)) is None:
        return
    declared, start = found
    present = file.seek(0, os.SEEK_END) - start
    if declared > present:
        is_sound = _is_placeholder(declared)
    else:
        file.seek(start + declared)
        rest = file.read(4096)
        is_padding = len(rest) < 8 or (declared and len(rest) < 4096 and not any(rest))
        # Notes may follow the samples, as a tag, or as a chunk with a name and a size that fits.
        chunk = re.match(rb"\0?[\w ]{4}(....)", rest, re.DOTALL)
        sizes = [int.from_bytes(chunk[1], order) for order in ("little", "big")] if chunk else []
        is_tag = re.match(rb"\0?(ID3|TAG|APETAGEX)", rest)
        is_sound = bool(is_padding or is_tag or any(x <= present - declared for x in sizes))
    if not is_sound:
        raise SpirulaError(
            f"{path} is damaged: its header gives {declared:,} bytes of samples, but it has "
            f"{present:,}. If its recorder was cut off, save it again in an audio editor."
        )


def _is_placeholder(size: int) -> bool:
    """Writers that cannot seek back declare a size near 2 GiB or 4 GiB."""
    return any(-(2**24) <= size - limit <= 2**16 for limit in (2**31, 2**32))


def _find_samples(file: IO[bytes]) -> tuple[int, int] | None:
    """The size that a WAV, RF64 or AIFF file declares for its samples, and where they start."""
    order, long_size = _BYTE_ORDERS.get(file.read(12)[:4]), None
    while order and len(header := file.read(8)) == 8:
        name, size = struct.unpack(f"{order}4sI", header)
        start = file.tell()
        if name in (b"data", b"SSND"):
            return (size if long_size is None else long_size), start
        if name == b"ds64":
            long_size = int.from_bytes(file.read(16)[8:], "little")
        file.seek(start + size + size % 2)
    return None
