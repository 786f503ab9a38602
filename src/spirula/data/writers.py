"""Write records to tables, audio files and pipes."""

import csv
import re
from collections.abc import Iterable, Iterator, Sequence
from io import BufferedIOBase
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from spirula.data.pipes import Raw
from spirula.data.selection import Block
from spirula.errors import SpirulaError, check_count
from spirula.files import atomic_path, system_errors

AUDIO = (".wav", ".flac")
MAX_WAV_BYTES = 2**32 - 2**16  # the format counts bytes in 32 bits, its header included


def write_blocks(
    path: Path,
    names: Sequence[str],
    blocks: Iterable[NDArray[Any]],
    *,
    sample_rate: int | None = None,
    overwrite: bool = False,
    source: Path | None = None,
) -> int:
    """Write (time, len(names)) blocks to a table or an audio file, and return the row count."""
    suffix = path.suffix.lower()
    if suffix not in (".csv", ".tsv", *AUDIO):
        raise SpirulaError(f"Cannot write {path}: its name must end in .csv, .tsv, .wav or .flac.")
    if suffix in AUDIO and sample_rate is None:
        raise SpirulaError(f"Cannot write {path} without a sample rate; write .csv or .tsv.")
    blocks = _check_shapes(path, blocks, len(names))
    with (
        system_errors("write", path),
        atomic_path(path, overwrite, sources=[source] if source else []) as temporary,
    ):
        if suffix in AUDIO:
            rate = check_count("sample_rate", sample_rate)
            return write_audio(temporary, len(names), blocks, rate, destination=path)
        return write_table(temporary, names, blocks, "," if suffix == ".csv" else "\t")


def write_table(
    path: Path, names: Sequence[str], blocks: Iterable[NDArray[Any]], separator: str
) -> int:
    count = 0
    with path.open("w", encoding="utf-8", newline="") as file:
        safe = [as_text(name) for name in names]
        plain = all(re.fullmatch(r"[^,;|\s]+", name) for name in safe)
        csv.writer(
            file,
            delimiter=separator,
            lineterminator="\n",
            quoting=csv.QUOTE_MINIMAL if plain else csv.QUOTE_ALL,
        ).writerow(safe)
        for block in blocks:
            number = "%.9g" if block.itemsize <= 4 else "%r"  # enough digits to read back exactly
            line = separator.join([number] * len(names)) + "\n"
            file.write(line * len(block) % tuple(block.ravel().tolist()))
            count += len(block)
    return count


def as_text(cell: str) -> str:
    """Mark a cell that a spreadsheet would otherwise run as a formula."""
    return f"'{cell}" if re.match(r"\s*[=+\-@]", cell) else cell


def write_audio(
    path: Path, channels: int, blocks: Iterable[NDArray[Any]], rate: int, destination: Path
) -> int:
    """WAV gets floats, and FLAC 24 bits. Messages name `destination`, as the user does."""
    import soundfile

    count, is_flac = 0, path.suffix.lower() == ".flac"
    try:
        with soundfile.SoundFile(
            path, "w", rate, channels, "PCM_24" if is_flac else "FLOAT"
        ) as audio:
            for block in blocks:
                if is_flac:
                    check_unclipped(block, count, "write a .wav file, whose floats cannot")
                elif 4 * channels * (count + len(block)) > MAX_WAV_BYTES:
                    raise SpirulaError(f"{destination} would pass the 4 GiB that WAV can hold.")
                audio.write(block.astype(np.float32, copy=False))
                count += len(block)
    except soundfile.LibsndfileError as error:
        raise SpirulaError(f"Cannot write {destination}: {error.error_string}") from error
    return count


def write_pipe(pipe: BufferedIOBase, blocks: Iterable[Block], raw: Raw | None) -> int:
    count = 0
    for block in blocks:
        if raw is None:
            pipe.write("".join(",".join(map(repr, row)) + "\n" for row in block.tolist()).encode())
        elif raw == "f32le":
            pipe.write(block.astype("<f4").tobytes())
        else:
            check_unclipped(block, count, "use f32le")
            pipe.write((block * 32768).round().clip(max=32767).astype("<i2").tobytes())
        pipe.flush()
        count += len(block)
    return count


def check_unclipped(block: Block, first: int, remedy: str) -> None:
    """Refuse samples that an integer format would clip."""
    if (beyond := ~(np.abs(block) <= 1)).any():
        row, channel = np.argwhere(beyond)[0]
        raise SpirulaError(
            f"Output sample {first + row} is {block[row, channel]:.4g}, which would clip; {remedy}."
        )


def _check_shapes(path: Path, blocks: Iterable[NDArray[Any]], width: int) -> Iterator[NDArray[Any]]:
    for block in blocks:
        if block.shape[1:] != (width,):
            raise SpirulaError(f"{path} takes blocks of shape (time, {width}), not {block.shape}.")
        yield block
