"""Write records to tables, audio files and pipes."""

import csv
import io
import itertools
import logging
import re
import shutil
import struct
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, Final

import numpy as np
from numpy.typing import NDArray

from spirula.data.pipes import Raw
from spirula.errors import SpirulaError, check_count
from spirula.files import (
    PIPE,
    atomic_path,
    free_name,
    growing_file,
    system_errors,
    unwinding_on_signals,
)

Blocks = Iterable[NDArray[Any]]
Writer = Callable[[io.FileIO, Blocks], int]  # it returns the rows written

SEPARATORS = {".csv": ",", ".tsv": "\t"}
_LARGEST_RIFF = 2**32 - 2**16  # WAV counts bytes in 32 bits, and becomes RF64 past that
_MOST_FLAC_CHANNELS, _HIGHEST_FLAC_RATE = 8, 655_350
_MANY_CELLS = 2**14  # Smaller blocks come from short files, which do not repay importing Polars.
_log = logging.getLogger("spirula")


def write_blocks(
    path: Path,
    names: Sequence[str],
    blocks: Blocks,
    *,
    sample_rate: int | None = None,
    overwrite: bool = False,
    source: Path | None = None,
) -> int:
    """Write blocks of samples to a table or an audio file, which appears whole or not at all.

    Args:
        path: A .csv, .tsv, .wav or .flac file.
        names: The name of each channel.
        blocks: Arrays of shape (time, channels).
        sample_rate: The rate in hertz, which an audio file needs.
        overwrite: Whether to replace the file if it exists.
        source: The input that the blocks are made from. If it is a pipe, which cannot be read
            again, blocks are written as they come, and are kept even after an error.

    Returns:
        The number of rows written.
    """
    suffix, sources, channels = path.suffix.lower(), [source] if source else [], len(names)
    blocks = _check_shapes(path, blocks, channels)
    if suffix in SEPARATORS:
        write: Writer = partial(_write_table, names, SEPARATORS[suffix])
    elif suffix not in (".wav", ".flac"):
        raise SpirulaError(f"Cannot write {path}: its name must end in .csv, .tsv, .wav or .flac.")
    elif sample_rate is None:
        raise SpirulaError(f"Cannot write {path} without a sample rate; write .csv or .tsv.")
    else:
        rate = check_count("sample_rate", sample_rate)
        write = partial(_write_wav, channels, rate)
    if suffix == ".flac":
        check_count("A FLAC file's channels", channels, most=_MOST_FLAC_CHANNELS)
        check_count("A FLAC file's sample rate", rate, most=_HIGHEST_FLAC_RATE)
        blocks = _unclipped(blocks, "write a .wav file, whose floats cannot")

    with system_errors("write", path), unwinding_on_signals():
        if source != PIPE and not (source and source.is_fifo()):
            with atomic_path(path, overwrite, sources=sources) as temporary:
                if suffix == ".flac":
                    return _write_flac(temporary, channels, rate, blocks)
                with io.FileIO(temporary, "w") as file:
                    return write(file, blocks)
        if suffix == ".flac":
            return _record_flac(path, overwrite, sources, write, blocks)
        with growing_file(path, overwrite, sources=sources) as begin:
            blocks = _awaited(blocks)
            file = begin()
            with _telling_where(Path(file.name)):
                return write(file, blocks)


def write_pipe(pipe: io.BufferedIOBase, blocks: Blocks, raw: Raw | None) -> int:
    """Write each block as soon as it comes, as rows of text or `raw` samples. Returns the rows."""
    count = 0
    for block in _unclipped(blocks, "use f32le") if raw == "s16le" else blocks:
        if raw is None:
            pipe.write("".join(",".join(map(repr, row)) + "\n" for row in block.tolist()).encode())
        elif raw == "f32le":
            pipe.write(block.astype("<f4").tobytes())
        else:
            pipe.write((block * 32768).round().clip(max=32767).astype("<i2").tobytes())
        pipe.flush()
        count += len(block)
    return count


def as_text(cell: str) -> str:
    """Mark a cell that a spreadsheet would otherwise run as a formula."""
    return f"'{cell}" if re.match(r"\s*[=+\-@]", cell) else cell


def _write_table(names: Sequence[str], separator: str, file: io.FileIO, blocks: Blocks) -> int:
    safe, header, count = [as_text(name) for name in names], io.StringIO(), 0
    is_plain = all(re.fullmatch(r"[^,;|\s]+", name) for name in safe)
    quoting: Final = csv.QUOTE_MINIMAL if is_plain else csv.QUOTE_ALL
    csv.writer(header, delimiter=separator, lineterminator="\n", quoting=quoting).writerow(safe)
    _append(file, header.getvalue().encode())
    for block in blocks:
        _append(file, _as_rows(block, separator))
        count += len(block)
    return count


def _as_rows(block: NDArray[Any], separator: str) -> bytes:
    """Format a block as text, with enough digits to read it back exactly."""
    if block.size >= _MANY_CELLS and block.dtype in (np.float32, np.float64):
        from spirula.data.tables.frames import pl

        frame = pl.from_numpy(block, orient="row")
        return frame.write_csv(include_header=False, separator=separator).encode()
    line = separator.join(["%.9g" if block.itemsize <= 4 else "%r"] * block.shape[1]) + "\n"
    return (line * len(block) % tuple(block.ravel().tolist())).encode()


def _write_wav(channels: int, rate: int, file: io.FileIO, blocks: Blocks) -> int:
    """The header is true after every block. Audio libraries fill it in only when they close."""
    start = len(_wav_header(channels, rate, 0))

    def update_header() -> int:
        frames = max(0, file.seek(0, io.SEEK_END) - start) // (4 * channels)
        file.seek(0)
        file.write(_wav_header(channels, rate, frames))
        return frames

    try:
        update_header()
        for block in blocks:
            _append(file, block.astype("<f4", copy=False).tobytes())
            update_header()
    finally:
        count = update_header()
    return count


def _wav_header(channels: int, rate: int, frames: int) -> bytes:
    """The header for 32-bit floats. A padding chunk keeps room for the 64-bit sizes of RF64."""
    frame, unknown = 4 * channels, 2**32 - 1
    size, whole = frames * frame, frames * frame + 86
    is_long = whole > _LARGEST_RIFF
    return b"".join(
        [
            struct.pack("<4sI4s", *((b"RF64", unknown) if is_long else (b"RIFF", whole)), b"WAVE"),
            struct.pack("<4sIQQQI", b"ds64" if is_long else b"JUNK", 28, whole, size, frames, 0),
            struct.pack("<4sIHHIIHHH", b"fmt ", 18, 3, channels, rate, rate * frame, frame, 32, 0),
            struct.pack("<4sII", b"fact", 4, unknown if is_long else frames),
            struct.pack("<4sI", b"data", unknown if is_long else size),
        ]
    )


def _append(file: io.FileIO, content: bytes) -> None:
    """Write all of the bytes or none, so that a full disk leaves no partial row."""
    end, rest = file.seek(0, io.SEEK_END), memoryview(content)
    try:
        while rest:
            rest = rest[file.write(rest) :]
    except OSError:
        file.truncate(end)
        raise


def _write_flac(path: Path, channels: int, rate: int, blocks: Blocks) -> int:
    import soundfile

    try:
        with soundfile.SoundFile(path, "w", rate, channels, "PCM_24") as audio:
            for block in blocks:
                audio.write(block.astype(np.float32, copy=False))
            count = int(audio.frames)
        # The encoder writes its last samples as it closes, and does not report a failure there.
        if count:
            soundfile.read(path, start=count - 1)
    except (soundfile.LibsndfileError, AssertionError) as error:
        raise OSError("the FLAC encoder failed, as it does when the disk is full") from error
    return count


def _record_flac(
    path: Path, overwrite: bool, sources: list[Path], write_wav: Writer, blocks: Blocks
) -> int:
    """FLAC's encoder holds samples back, so a pipe goes to a WAV file and is encoded at its end."""
    import soundfile

    spool = free_name(path.with_name(f"{path.name}.wav"))
    failure: BaseException | None = None
    with atomic_path(path, overwrite, sources=sources) as temporary:
        blocks = _awaited(blocks)
        with _telling_where(spool):
            with growing_file(spool) as begin:
                file = begin()
                if path.exists():
                    shutil.copymode(path, spool)
                try:
                    write_wav(file, blocks)
                except (SpirulaError, KeyboardInterrupt, SystemExit) as error:
                    failure = error
            with soundfile.SoundFile(spool) as wav:
                samples = wav.blocks(1 << 16, dtype="float32", always_2d=True)
                count = _write_flac(temporary, wav.channels, wav.samplerate, samples)
    spool.unlink()
    if failure:
        with _telling_where(path):
            raise failure
    return count


def _awaited(blocks: Blocks) -> Blocks:
    """The same blocks, once the first row has come or it is known that none will."""
    filled = filter(len, blocks)
    return itertools.chain(list(itertools.islice(filled, 1)), filled)


@contextmanager
def _telling_where(kept: Path) -> Iterator[None]:
    try:
        yield
    except BaseException:
        _log.warning("The rows so far are in %s", kept)
        raise


def _unclipped(blocks: Blocks, remedy: str) -> Iterator[NDArray[Any]]:
    """The samples before the first that an integer format would clip, and then an error."""
    count = 0
    for block in blocks:
        if (beyond := ~(np.abs(block) <= 1)).any():
            row, channel = np.argwhere(beyond)[0]
            yield block[:row]
            raise SpirulaError(
                f"Output sample {count + row} is {block[row, channel]:.4g}, which would clip; "
                f"{remedy}."
            )
        yield block
        count += len(block)


def _check_shapes(path: Path, blocks: Blocks, width: int) -> Iterator[NDArray[Any]]:
    for block in blocks:
        if block.shape[1:] != (width,):
            raise SpirulaError(f"{path} takes blocks of shape (time, {width}), not {block.shape}.")
        yield block
