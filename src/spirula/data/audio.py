"""WAV and FLAC files. A row is one sample of every channel, with full scale at 1."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import soundfile
from numpy.typing import NDArray

from spirula.data.memory import check_memory
from spirula.data.selection import Block, Rows, check_finite
from spirula.data.tree import File
from spirula.errors import SpirulaError

READ_ROWS = 1 << 16
_WHOLE = {"PCM_16": ("int16", 2.0**-15), "PCM_24": ("int32", 2.0**-31)}
UNKNOWN_SIZE = 0x7FFF0000  # a program that writes to a pipe declares at least this many bytes


@contextmanager
def open_audio(path: File) -> Iterator[Any]:
    try:
        with soundfile.SoundFile(path if isinstance(path, Path) else path.open("rb")) as audio:
            # libsndfile shortens a WAV file that was cut off, and says so only in its log.
            cut = re.search(r"^data : (\d+) \(should be \d+\)", audio.extra_info, re.MULTILINE)
            if cut and int(cut[1]) < UNKNOWN_SIZE:
                raise SpirulaError(f"{path} is damaged: it is shorter than its header says.")
            yield audio
    except soundfile.LibsndfileError as error:
        raise SpirulaError(f"{path} is damaged or is not audio: {error.error_string}") from error


def read_audio(path: Path, rows: Rows) -> Iterator[Block]:
    with open_audio(path) as audio:
        rows.check_length(path, audio.frames)
        stop = rows.stop or audio.frames
        stored, scale = _WHOLE.get(audio.subtype, ("float64", 0))  # NumPy scales them faster
        if rows.start:
            audio.seek(rows.start)
        for first in range(rows.start, stop, READ_ROWS):
            count = min(READ_ROWS, stop - first)
            block = audio.read(count, dtype=stored, always_2d=True)
            if len(block) < count:
                raise SpirulaError(f"{path} is damaged: it is shorter than its header says.")
            if stored == "float64":
                check_finite(path, "the audio", block, first)
            yield block * scale if scale else block


def read_recording(file: File) -> tuple[NDArray[np.float32], int]:
    """All its samples (time, channels), and their rate."""
    with open_audio(file) as audio:
        check_memory(file, 4 * audio.frames * audio.channels, "cut it into shorter recordings")
        samples = audio.read(dtype="float32", always_2d=True)
        if not len(samples) or not np.isfinite(samples).all():
            raise SpirulaError(f"{file} is empty, or has samples that are not finite.")
        return samples, audio.samplerate
