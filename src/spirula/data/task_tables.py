"""Tables of many tasks: each row has inputs, targets, and the name of the task that it is from."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from spirula.data.in_memory import Source
from spirula.data.memory import check_memory
from spirula.data.report import counted, listed, report
from spirula.data.sequences.example import clean_label
from spirula.data.tables import SUFFIXES, Columns, first_refusal, names, open_table
from spirula.data.tables.cells import Kind
from spirula.errors import SpirulaError
from spirula.files import system_errors

TargetKind = Literal["numbers", "labels"]
DrawTask = Callable[[np.random.Generator], tuple[Any, Any]]

_MOST_NUMBERED_LABELS = 10
_USUAL_CATEGORIES, _MOST_CATEGORIES = 20, 256  # of an input that is not named, and of one that is
_COMMON_GAPS = 0.02  # an input with gaps in this share of the rows is optional
_NO_LABEL = {"", "na", "n/a", "<na>", "nan", "null", "?", "#n/a"}


@dataclass(frozen=True)
class TaskRows:
    """A table's rows, in its order. A gap is NaN among numbers, and -1 among labels."""

    task: str | None  # this and the next two are names of columns
    inputs: list[str]
    targets: list[str]
    task_names: list[str]
    owners: NDArray[np.int64]  # (rows,), places in `task_names`
    x: NDArray[np.float64]  # (rows, inputs)
    y: NDArray[Any]  # numbers (rows, targets), or (rows,) places in `labels`
    labels: list[str] | None
    categories: list[list[str]] = field(default_factory=list)  # by input; `x` has their places
    optional: list[int] = field(default_factory=list)  # the inputs that a row may lack

    @property
    def has_inputs(self) -> NDArray[np.bool_]:
        """Whether each row has some input, and all that are not optional."""
        gaps = np.isnan(self.x)
        return np.asarray(~gaps.all(1) & ~np.delete(gaps, self.optional, axis=1).any(1))

    @property
    def has_targets(self) -> NDArray[np.bool_]:
        return np.asarray(~np.isnan(self.y).any(1) if self.labels is None else self.y >= 0)


def read_task_rows(
    path: Source,
    task: str,
    inputs: Sequence[str],
    targets: Sequence[str],
    kind: TargetKind | None = None,
    missing: float | None = None,
    categories: Sequence[list[str]] | None = None,
    optional: Sequence[int] | None = None,
) -> TaskRows:
    """Read a whole table, and report what was read.

    Without `inputs`, they are all other columns of numbers or of a few categories, less any that
    only identify the rows. `categories` and `optional` are those of a table that was read before.
    Without `kind`, a target holds labels if it is text, or at most 10 different whole numbers.
    """
    with system_errors("read", path):
        if isinstance(path, Path):
            if path.is_dir() or path.suffix.lower() not in SUFFIXES:
                raise SpirulaError(f"{path} is not a table, such as a .csv or .parquet file.")
            check_memory(path, 2 * path.stat().st_size, "use a part of it")
        rows = _read(path, task, inputs, targets, kind, missing, categories)
        if kind is None and rows.labels is None and _are_labels(rows.y):
            rows = _read(path, task, inputs, targets, "labels", missing, categories)
    rows = replace(rows, optional=[*(_with_common_gaps(rows) if optional is None else optional)])
    what = "numbers" if rows.labels is None else counted(len(rows.labels), "label")
    gaps = len(rows.x) - int((rows.has_inputs & rows.has_targets).sum())
    size = f"{counted(len(rows.x), 'row')} of {counted(len(rows.task_names), 'task')}"
    columns = f"{listed(rows.inputs)} -> {listed(rows.targets)} ({what})"
    notes = [f"{size}, {columns}"]
    if gaps:
        notes.append(f"{counted(gaps, 'row')} without a target or a needed input")
    if rows.optional:
        notes.append(f"{listed([rows.inputs[n] for n in rows.optional])} may have gaps")
    for name, known, cells in zip(rows.inputs, rows.categories, rows.x.T, strict=True):
        if known and (count := int((cells < 0).sum())):
            notes.append(f"{counted(count, 'row')} with a {name} that training never saw")
    report((path, "; ".join(notes)))
    return rows


def _with_common_gaps(rows: TaskRows) -> list[int]:
    """The inputs whose gaps are many enough to learn from, and too many to leave out."""
    gaps = np.isnan(rows.x)
    gaps = gaps[rows.has_targets & ~gaps.all(1)]
    return [*map(int, np.flatnonzero(gaps.sum(0) > _COMMON_GAPS * len(gaps)))]


def _are_labels(y: NDArray[np.float64]) -> bool:
    values = np.unique(y[~np.isnan(y)])
    is_few = y.shape[1] == 1 and 0 < len(values) <= _MOST_NUMBERED_LABELS
    return is_few and bool((values == values.round()).all())


def _read(
    path: Source, task: str, inputs: Sequence[str], targets: Sequence[str], kind: TargetKind | None,
    missing: float | None, categories: Sequence[list[str]] | None,
) -> TaskRows:  # fmt: skip
    with open_table(path) as table:
        firsts = (table.columns.find(path, name) == 0 for name in (task, *targets))
        # Among names such as 101, a row that starts with A7 must not be taken for a note.
        has_names_first = any(firsts) and table.columns.kinds[0] is Kind.NUMBER
    with open_table(path, labelled=has_names_first) as table:
        columns = table.columns
        owner, *wanted = (columns.find(path, name) for name in (task, *targets))
        given = [columns.find(path, name) for name in inputs] or _others(columns, [owner, *wanted])
        if len(places := [owner, *given, *wanted]) > len(set(places)):
            twice = columns.names[max(places, key=places.count)]
            raise SpirulaError(f"{twice!r} is named twice among the task, inputs and targets.")
        is_text = kind is None and Kind.TEXT in (columns.kinds[place] for place in wanted)
        if (has_labels := is_text or kind == "labels") and len(wanted) > 1:
            raise SpirulaError("A model predicts one column of labels, or several of numbers.")
        if categories is None:
            known = {n: list[str]() for n in given if columns.kinds[n] is Kind.TEXT}
        else:
            known = {n: found for n, found in zip(given, categories, strict=True) if found}
        numeric = [n for n in given if n not in known] + wanted * (not has_labels)
        textual = [owner, *known, *wanted * has_labels]
        blocks, texts, first = [], [list[str]() for _ in textual], 0
        for stretch in table.read(numeric, textual):
            if refusal := first_refusal(table, stretch, numeric, first, slice(None), gaps=True):
                raise refusal[1]
            blocks.append(stretch.numbers)
            first += len(stretch.numbers)
            for kept, cells in zip(texts, stretch.texts, strict=True):
                kept += list(cells)
    if not first:
        raise SpirulaError(f"{path} has no data rows.")
    numbers = np.concatenate(blocks)
    if missing is not None:
        numbers[numbers == missing] = np.nan
    task_names, owners = _number(texts[0], str.strip, {""})
    if owners.min() < 0:
        raise SpirulaError(f"{path} names no task in {task!r} at data row {owners.argmin()}.")
    cells = dict(zip(textual, texts, strict=True))
    y: NDArray[Any] = numbers[:, -len(wanted) :]
    labels = None
    if has_labels:
        marks = set() if missing is None else {clean_label(float(missing))}
        labels, y = _number(cells[wanted[0]], clean_label, _NO_LABEL | marks)
    values = dict(zip(numeric, numbers.T, strict=True))
    for place in known:
        known[place], values[place] = _as_categories(cells[place], known[place])
        if not inputs and len(known[place]) > _USUAL_CATEGORIES:
            given.remove(place)
        elif len(known[place]) > _MOST_CATEGORIES:
            raise SpirulaError(
                f"{columns.names[place]!r} in {path} has {len(known[place]):,} different texts. "
                f"An input holds numbers, or at most {_MOST_CATEGORIES} categories."
            )
    if not given:
        raise SpirulaError(f"{path} has no other column of numbers or categories to be an input.")
    named = [columns.names[place] for place in given], [columns.names[place] for place in wanted]
    x, kinds = np.stack([values[n] for n in given], 1), [known.get(n, []) for n in given]
    return TaskRows(
        columns.names[owner],
        *named,
        task_names,
        owners,
        x.astype(float, copy=False),
        y,
        labels,
        kinds,
    )


def _others(columns: Columns, taken: Sequence[int]) -> list[int]:
    return [
        place
        for place, (name, kind) in enumerate(zip(columns.names, columns.kinds, strict=True))
        if kind in (Kind.NUMBER, Kind.TEXT)
        and name
        and place not in taken
        and not names.is_identifier(name)
    ]


def _as_categories(cells: Sequence[Any], known: list[str]) -> tuple[list[str], NDArray[Any]]:
    """The categories, unless some are `known`, and each cell's place among them or -1.

    Letter case does not count, and a gap is the category "".
    """
    found, codes = _number(cells, as_category, set())
    known = known or sorted(found)
    places = {name: place for place, name in enumerate(known)}
    return known, np.array([places.get(name, -1) for name in found])[codes]


def as_category(cell: object) -> str:
    text = "" if cell is None else clean_label(cell).casefold()
    return "" if text in _NO_LABEL else text


def _number(
    cells: Sequence[Any], clean: Callable[[Any], str], gaps: set[str]
) -> tuple[list[str], NDArray[np.int64]]:
    """The different texts, in order of appearance, and each cell's place among them or -1."""
    found: dict[str, int] = {}
    places = {}
    for cell in dict.fromkeys(cells):
        text = "" if cell is None else clean(cell)
        places[cell] = -1 if text.casefold() in gaps else found.setdefault(text, len(found))
    return list(found), np.fromiter(map(places.__getitem__, cells), np.int64, len(cells))


def draw_task_rows(
    draw: DrawTask, random: np.random.Generator, count: int, kind: TargetKind | None = None
) -> TaskRows:
    """The rows of so many tasks from a user's function. Without `kind`, floats are numbers."""
    tasks = [draw(random) for _ in range(count)]
    try:
        inputs, targets = ([np.asarray(v) for v in part] for part in zip(*tasks, strict=True))
        counts, x, y = list(map(len, inputs)), np.concatenate(inputs), np.concatenate(targets)
        x, y = x.astype(np.float64), y.reshape(len(y), -1)
        has_labels = kind == "labels" or (kind is None and y.dtype.kind != "f")
        y = y.reshape(len(y)) if has_labels else y.astype(np.float64)
        if x.ndim > 2 or counts != list(map(len, targets)):
            raise ValueError(f"it gave shapes such as {inputs[0].shape} and {targets[0].shape}")
    except (TypeError, ValueError) as error:
        raise SpirulaError(
            "The function must return one task: inputs (rows, features), and labels (rows,) or "
            f"numbers (rows, outputs). But {error}."
        ) from error
    if not all(np.isfinite(part).all() for part in (x, y) if part.dtype.kind == "f"):
        raise SpirulaError("The function drew a task with a gap or an infinity.")
    labels, y = _number(y.tolist(), clean_label, set()) if has_labels else (None, y)
    names, owners = list(map(str, range(count))), np.arange(count).repeat(counts)
    return TaskRows(None, [], [], names, owners, x.reshape(len(x), -1), y, labels)
