"""Tasks of rows, from a table or a function: for a fit, for a score, and to answer queries."""

import dataclasses
import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from spirula.data.in_memory import as_source
from spirula.data.labels import write_rows
from spirula.data.report import counted, listed, report
from spirula.data.task_tables import DrawTask, TaskRows, draw_task_rows, read_task_rows
from spirula.data.writers import as_text
from spirula.errors import SpirulaError
from spirula.models import FewShotRegressor
from spirula.models.folder import Location
from spirula.models.in_context import InContextModel, check_examples
from spirula.tasks.few_shot.episodes import Indices
from spirula.tasks.few_shot.pools import Pool, targets_of, task_pool

_ROWS = 1 << 12  # through the model at a time
_WILD_RANGES = 10


def read_rows_for(
    model: InContextModel, data: Location | DrawTask, tasks: int = 0, seed: Any = 0
) -> TaskRows:
    """A table with the columns that the model was fitted on, or so many tasks from a function."""
    kind: Any = "numbers" if isinstance(model, FewShotRegressor) else "labels"
    if callable(data):
        return draw_task_rows(data, np.random.default_rng(seed), tasks, kind)
    if (table := model.table) is None:
        raise SpirulaError(
            "This model was fitted on a function, so it knows no columns. In Python, give it to a "
            "Learner, or score it on a function."
        )
    columns, forms = (table.task, table.inputs, table.targets), (table.categories, table.optional)
    return read_task_rows(as_source(data), *columns, kind, table.missing, *forms)


def usable_rows(rows: TaskRows, shots: int, source: object, fewest: int = 1) -> NDArray[np.bool_]:
    """The rows without gaps, of the tasks that have a query left after `shots` of them."""
    whole = rows.has_inputs & rows.has_targets
    sizes = np.bincount(rows.owners[whole], minlength=len(rows.task_names))
    source = "The function" if callable(source) else as_source(source)
    if (count := int((sizes > shots).sum())) < fewest:
        raise SpirulaError(
            f"{source} has {counted(count, 'task')} with more than {counted(shots, 'row')} free of "
            f"gaps, and this needs {fewest}. Its largest task has {sizes.max()}."
        )
    if count < len(sizes) and rows.task is not None:
        report((source, f"{counted(count, 'task')} with over {shots} whole rows, and no others"))
    return np.asarray(whole & (sizes > shots)[rows.owners])


def without_outliers(rows: TaskRows, source: object) -> TaskRows:
    """For training, where one wild value, such as an unmarked -9999, would set a column's scale.

    A row's target becomes a gap if a number in it is far outside the central 98% of its column.
    """
    names = [*rows.inputs, *(rows.targets if rows.labels is None else ())]
    is_wild, columns = np.zeros(len(rows.x), bool), list[str]()
    for name, values in zip(names, [*rows.x.T, *rows.y.reshape(len(rows.x), -1).T], strict=False):
        if len(known := values[~np.isnan(values)]):
            low, high = np.quantile(known, [0.01, 0.99], method="nearest")
            found = np.abs(values - (low + high) / 2) > _WILD_RANGES * (high - low)
            if high > low and found.any():
                is_wild, columns = is_wild | found, [*columns, name]
    if not columns:
        return rows
    count = counted(int(is_wild.sum()), "row")
    report((source, f"{count} with an extreme value in {listed(columns)}, which training omits"))
    y = rows.y.copy()
    y[is_wild] = np.nan if rows.labels is None else -1
    return dataclasses.replace(rows, y=y)


def read_pool(
    model: InContextModel, data: Location | DrawTask, shots: int, tasks: int = 0, seed: Any = 0
) -> Pool:
    rows = read_rows_for(model, data, tasks, seed)
    return task_pool(model, rows, usable_rows(rows, shots, data))


class Answers(NamedTuple):
    """For each query of a table. One that cannot be answered has NaN, and no label."""

    rows: Indices
    values: NDArray[
        np.float64
    ]  # means and spreads; or the top probability, and each shared label's
    labels: NDArray[np.object_]


@torch.no_grad()
def answer_queries(model: InContextModel, rows: TaskRows, source: object) -> Answers:
    """Answer each row that lacks a target, from those of its task that have theirs."""
    if not len(asked := np.flatnonzero(~rows.has_targets)):
        raise SpirulaError(
            f"{source} has no query: leave {rows.targets[0]!r} empty in the rows to predict."
        )
    vectors, has_inputs = model.embed(torch.from_numpy(rows.x)), rows.has_inputs
    known, targets = np.flatnonzero(has_inputs & rows.has_targets), np.zeros_like(rows.y)
    targets[known] = targets_of(model, rows, known)
    shared = np.array([*map(str, getattr(model, "labels", ()))], object)
    width = 2 * len(rows.targets) if rows.labels is None else 1 + len(shared)
    values, labels = np.full((len(rows.x), width), np.nan), np.full(len(rows.x), None)
    for support, queries in _alike_episodes(rows, known, asked[has_inputs[asked]]):
        given = torch.from_numpy(targets[support]).to(vectors.device)
        y = model.predict(vectors[support], given, vectors[queries]).cpu()
        if not (is_finite := y.isfinite().all(2).numpy()).all():
            row = queries[~is_finite][0]
            raise SpirulaError(f"The task of data row {row} has values too large to use.")
        if rows.labels is None:
            values[queries] = y.numpy()
        elif support.size or len(shared):
            chances, names = y.softmax(2).numpy(), np.full((len(y), y.shape[2]), None)
            names[:, : len(shared)] = shared
            np.put_along_axis(names, targets[support], np.array(rows.labels)[rows.y[support]], 1)
            labels[queries] = np.take_along_axis(names, chances.argmax(2), 1)
            values[queries] = np.dstack([chances.max(2), chances[..., : len(shared)]])
    return Answers(asked, values[asked], labels[asked])


def run_table(model: InContextModel, table: Path, out: Path, overwrite: bool) -> int:
    rows = read_rows_for(model, table)
    if rows.labels is None:
        names, form = [*rows.targets, *(f"{name} spread" for name in rows.targets)], "{:.10g}"
    else:
        names, form = (
            [*rows.targets, "probability", *map(str, getattr(model, "labels", ()))],
            "{:.7g}",
        )

    def lines() -> Iterator[list[str]]:
        answers, tasks = answer_queries(model, rows, table), list(map(as_text, rows.task_names))
        for row, numbers, label in zip(*(part.tolist() for part in answers), strict=True):
            cells = [] if label is None else [_as_label(label)]
            cells = (
                [""] * len(names)
                if math.isnan(numbers[0])
                else [*cells, *map(form.format, numbers)]
            )
            yield [str(row), tasks[rows.owners[row]], *cells]

    header = [as_text(name) for name in ("row", str(rows.task), *names)]
    return write_rows(out, header, lines(), overwrite=overwrite, source=table)


def _as_label(text: str) -> str:
    return text if re.fullmatch(r"-[0-9]+", text) else as_text(text)


def _alike_episodes(
    rows: TaskRows, known: Indices, asked: Indices
) -> Iterator[tuple[Indices, Indices]]:
    """Rows of examples and of queries, each (episodes, count), for tasks of one size at a time."""
    known, asked = (part[np.argsort(rows.owners[part], kind="stable")] for part in (known, asked))
    count = len(rows.task_names)
    sizes = np.stack(
        [np.bincount(rows.owners[part], minlength=count) for part in (known, asked)], 1
    )
    starts = sizes.cumsum(0) - sizes
    for shots, queries in np.unique(sizes[sizes[:, 1] > 0], axis=0).tolist():
        tasks = np.flatnonzero((sizes == (shots, queries)).all(1))
        check_examples(shots, f"Task {rows.task_names[tasks[0]]!r}")
        support = known[starts[tasks, :1] + np.arange(shots)]
        places = asked[starts[tasks, 1:] + np.arange(queries)]
        step = 1 + _ROWS // (shots + queries)
        for first in range(0, len(tasks), step):
            for start in range(0, queries, _ROWS):
                some = slice(first, first + step)
                yield support[some], places[some, start : start + _ROWS]
