"""Where a system's runs are: files, folders of them, or arrays and data frames in memory."""

import re
from collections.abc import Iterator, Mapping, Sequence, Set
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from spirula.data import tables
from spirula.data.in_memory import Audio, columns_of, is_frame, is_path, to_array, to_samples
from spirula.data.records.clock import likeliest_steps
from spirula.data.records.table import CLOCKS
from spirula.data.report import listed
from spirula.data.selection import loose
from spirula.data.tables import names
from spirula.data.tables.cells import Kind, kind_of
from spirula.errors import SpirulaError

ARRAYS = (".mat", ".npz")
AUDIO = (".wav", ".flac", ".rf64")
SUFFIXES = tables.SUFFIXES + ARRAYS + AUDIO

# The word by which a recording's name may differ from its partner's.
_SIDE = re.compile(r"(?<![a-z])(dry|wet|di|in|out|input|output|target)(?![a-z])")


@dataclass(frozen=True)
class NamedArrays:
    """Named arrays. It prints as messages call it."""

    label: str
    arrays: Mapping[str, Any]
    sample_rate: int | None = None  # of audio, whose one array is "samples"

    def __str__(self) -> str:
        return self.label


Source = Path | NamedArrays


class Part(NamedTuple):
    """One record of a system, and the names of its columns. Audio has none, but a second source."""

    source: Source
    inputs: Sequence[str] = ()
    targets: Sequence[str] = ()
    target_file: Source | None = None


def find_parts(
    data: object,
    inputs: object,
    targets: object,
    *,
    usual: tuple[Sequence[str], Sequence[str]] = ((), ()),
    needs_targets: bool = True,
) -> list[Part]:
    """List the records that a command's arguments name.

    Args:
        data: A file, a folder, an array, a data frame or a dict of arrays; or a list of them.
        inputs: The names of the input's columns.
        targets: The names of the target's columns, or its own audio files or arrays.
        usual: The columns of the inputs and targets, where none are named.
        needs_targets: Whether targets are to be read at all.
    """
    if any(isinstance(item, Audio) for item in as_list(data)):
        if as_list(inputs):
            raise SpirulaError("Audio has no columns, so it takes no input option.")
        return _audio_parts(data, targets if needs_targets else None, needs_targets)
    items, targets = as_list(data), as_list(targets) if needs_targets else []
    if any(isinstance(item, Audio) for item in targets):
        raise SpirulaError("The target is Audio, so the input must be Audio too.")
    if not items:
        raise SpirulaError("Name the data: one or more files, or in Python also arrays.")
    named = as_list(inputs)
    if not all(isinstance(name, str) for name in named):
        raise SpirulaError("The input option takes names of columns. Pass arrays as the data.")
    sources: list[Source] = []
    for place, item in enumerate(items):
        label = f"run {place} of the data" if len(items) > 1 else "the data"
        sources += (
            _files(Path(item)) if is_path(item) else [NamedArrays(label, _columns(item, "u"))]
        )
    if audio := [source for source in sources if isinstance(source, Path) and is_audio(source)]:
        if other := [x for x in sources if not (isinstance(x, Path) and is_audio(x))]:
            raise SpirulaError(f"{audio[0]} is audio and {other[0]} is not. Use one kind of data.")
        if named or (needs_targets and not (targets and all(map(_is_audio_or_folder, targets)))):
            raise SpirulaError(
                f"{audio[0]} is audio, so it is the input. "
                + "Name the target's audio file or folder with --target, and " * needs_targets
                + f"{'give' if needs_targets else 'Give'} no --input."
            )
        return _pair(items, targets) if needs_targets else [Part(file) for file in audio]
    if not all(map(is_path, targets)):
        return _with_target_arrays(sources, named, targets, usual)
    is_bare = all(isinstance(x, NamedArrays) and list(x.arrays) == ["u"] for x in sources)
    columns = named or (["u"] if is_bare else usual[0]), list(map(str, targets)) or usual[1]
    if not columns[0] or (needs_targets and not columns[1]):
        flags = "--input and --target" if needs_targets else "--input"
        raise SpirulaError(f"Name the columns of {sources[0]} to use, with {flags}.")
    return [Part(source, columns[0], columns[1] if needs_targets else ()) for source in sources]


def is_audio(path: Path) -> bool:
    return path.suffix.lower() in AUDIO


def is_dates(value: object) -> bool:
    """Whether this is an array of dates or of durations."""
    return isinstance(value, np.ndarray) and value.dtype.kind in "mM" and value.size > 0


def is_time(name: str, value: object) -> bool:
    """Whether an array of this name tells the time."""
    return names.is_time(name) or name == "tout" or is_dates(value)


def _is_audio_or_folder(item: Any) -> bool:
    return is_path(item) and (is_audio(Path(item)) or Path(item).is_dir())


def as_list(given: Any) -> list[Any]:
    """The items of a list or a tuple, unless those are the numbers of one series."""
    if given is None:
        return []
    is_names = getattr(given, "ndim", 0) == 1 and all(map(is_path, given))  # a frame's columns
    if is_names or isinstance(given, Iterator | Set):
        given = list(given)
    if not isinstance(given, list | tuple):
        return [given]
    is_series = given and isinstance(given[0], list | tuple | int | float | np.number)
    return [given] if is_series else list(given)


def _files(path: Path) -> list[Path]:
    """A folder's records in order of name: its audio, if it has any."""
    if not path.is_dir():
        return [path]
    files = [
        file
        for file in sorted(path.iterdir(), key=_natural)
        if file.suffix.lower() in SUFFIXES and not file.name.startswith((".", "~$"))
        if not file.stem.lower().startswith(("readme", "license"))
    ]
    if not files:
        raise SpirulaError(f"{path} has no file whose name ends in {', '.join(SUFFIXES)}.")
    return list(filter(is_audio, files)) or files


def _natural(path: Path) -> str:
    """A sort key that puts run2 before run10."""
    return re.sub(r"\d+", lambda digits: digits[0].zfill(20), path.name.casefold())


def _pair(inputs: Sequence[Any], targets: Sequence[Any]) -> list[Part]:
    """Files are paired in their order, and those in folders by name."""
    if len(inputs) != len(targets) and not (len(targets) == 1 and Path(targets[0]).is_dir()):
        raise SpirulaError(
            f"Each input needs one target, in the same order, but there are {len(inputs)} and "
            f"{len(targets)}."
        )
    parts = []
    for one, other in zip(map(Path, inputs), map(Path, [*targets] * len(inputs)), strict=False):
        if one.is_dir() and not other.is_dir():
            raise SpirulaError(f"{one} is a folder, so its target must be a folder, not {other}.")
        files, partners = _files(one), _files(other)
        if other.is_dir():
            chosen = [_partner(file, partners, other) for file in files]
            if one.is_dir() and (unused := [x.name for x in partners if x not in set(chosen)]):
                raise SpirulaError(f"{one} has no input for {listed(unused)} in {other}.")
            partners = chosen
        parts += [Part(x, target_file=y) for x, y in zip(files, partners, strict=True)]
    return parts


def _partner(file: Path, others: Sequence[Path], folder: Path) -> Path:
    """The file of the same name, apart from its suffix and a word such as dry or wet."""

    def core(path: Path) -> list[str]:
        return re.findall(r"[^\W_]+", _SIDE.sub("", path.stem.casefold()))

    for key in (lambda path: path.name, lambda path: path.stem.casefold(), core):
        wanted = key(file)
        if len(matches := [other for other in others if key(other) == wanted]) == 1:
            return matches[0]
        if matches:
            raise SpirulaError(f"{file} could go with {listed(list(map(str, matches)))}.")
    raise SpirulaError(f"{folder} has no target for {file}. Files are paired by name.")


def _audio_parts(data: object, target: object, needs_targets: bool) -> list[Part]:
    """Pair the recordings in memory. A plain array as a target has its input's rate."""
    if not (inputs := _recordings(data, "input", None)):
        raise SpirulaError("The audio has no samples.")
    if not needs_targets:
        return list(map(Part, inputs))
    rates = {source.sample_rate for source in inputs}
    targets = _recordings(target, "target", rates.pop() if len(rates) == 1 else None)
    if len(inputs) != len(targets):
        raise SpirulaError(
            f"Each recording needs one target, but there are {len(inputs)} and {len(targets)}."
        )
    return [Part(x, target_file=y) for x, y in zip(inputs, targets, strict=True)]


def _recordings(given: object, role: str, usual_rate: int | None) -> list[NamedArrays]:
    pairs: list[tuple[Any, int | None]] = []
    for item in as_list(given):
        samples, rate = (item.samples, item.rate) if isinstance(item, Audio) else (item, usual_rate)
        for one in as_list(samples):
            pairs += [(x, rate) for x in (one if getattr(one, "ndim", 0) == 3 else [one])]
    sources = []
    for place, (samples, rate) in enumerate(pairs):
        label = f"recording {place} of the {role}" if len(pairs) > 1 else f"the {role}"
        if rate is None:
            raise SpirulaError(f"The sample rate of {label} is unknown. Pass it as Audio.")
        sources.append(NamedArrays(label, {"samples": to_samples(samples, label)}, rate))
    return sources


def _with_target_arrays(
    sources: Sequence[Source],
    inputs: Sequence[str],
    targets: Sequence[Any],
    usual: Sequence[Sequence[str]],
) -> list[Part]:
    """Columns with a model's `usual` names are taken in its order, and any others in their own."""
    if len(sources) != len(targets):
        raise SpirulaError(f"The data has {len(sources)} runs, but the target has {len(targets)}.")
    parts = []
    for source, target in zip(sources, targets, strict=True):
        if not isinstance(source, NamedArrays) or is_path(target):
            raise SpirulaError("The data and the target must both be arrays, or neither.")
        x, y = source.arrays, _columns(target, "y")
        chosen = [
            list(known)
            if known and side.keys() >= set(known)
            else [name for name in side if not is_time(name, side[name])]
            for side, known in zip((x, y), usual, strict=True)
        ]
        if not (inputs or chosen[0]) or not chosen[1]:
            side = source if chosen[1] else "the target"
            raise SpirulaError(f"There are no columns of numbers in {side}, apart from any time.")
        if set(chosen[1]) & set(inputs or chosen[0]):
            raise SpirulaError(f"A column of {source} is both an input and a target: {chosen[1]}.")
        parts.append(Part(NamedArrays(source.label, {**x, **y}), inputs or chosen[0], chosen[1]))
    return parts


def _columns(data: Any, name: str) -> dict[str, Any]:
    """The arrays in a data frame, a dict or a structured array. A plain array gets `name`."""
    if is_frame(data):
        columns = columns_of(data)
    else:
        label = getattr(data, "name", None)
        columns = {label if label and isinstance(label, str) else name: to_array(data)}
    if hasattr(index := getattr(data, "index", None), "dtype"):  # pandas may keep the time there
        label, times = str(getattr(index, "name", None) or "index"), to_array(index)
        is_kept = is_time(label, times) or _is_written_time(times)
        columns = {label: times, **columns} if is_kept else columns
    written = [label for label, values in columns.items() if _is_written_time(values)][:2]
    if written:  # a date and a clock may stand apart, and then each name means both
        columns |= dict.fromkeys(written, _parse_times(written, columns))
    return columns


def _is_written_time(values: Any) -> bool:
    if not isinstance(values, np.ndarray) or values.ndim != 1 or values.dtype.kind not in "UO":
        return False
    return any(kind_of(str(cell)) is Kind.TIME for cell in values[:20])


def _parse_times(labels: Sequence[str], columns: Mapping[str, Any]) -> Any:
    """The time since the first row, from dates and clocks as a table would hold them."""
    from spirula.data.tables.dates import to_seconds

    texts = [list(map(str, columns[label])) for label in labels]
    steps = likeliest_steps(*to_seconds(texts, loose(labels[-1]) in CLOCKS))[0]
    return (1e6 * np.append(0, steps.cumsum())).round().astype("timedelta64[us]")
