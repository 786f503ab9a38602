"""Tasks of rows, from a table or a function: for a fit, for a score, and to answer queries."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from spirula.data.in_memory import as_source
from spirula.data.labels import write_rows
from spirula.data.report import counted, report
from spirula.data.task_tables import DrawTask, TaskRows, draw_task_rows, read_task_rows
from spirula.data.writers import as_text
from spirula.errors import SpirulaError
from spirula.models import FewShotClassifier, FewShotRegressor
from spirula.models.folder import Location
from spirula.models.in_context import InContextModel, check_examples
from spirula.tasks.few_shot.episodes import Indices
from spirula.tasks.few_shot.pools import Pool, targets_of, task_pool

_ROWS = 1 << 12  # through the model at a time


def read_rows_for(
    model: InContextModel, data: Location | DrawTask, tasks: int = 0, seed: Any = 0
) -> TaskRows:
    """A table with the columns that the model was fitted on, or so many tasks from a function."""
    kind: Any = "numbers" if isinstance(model, FewShotRegressor) else "labels"
    if callable(data):
        return draw_task_rows(data, np.random.default_rng(seed), tasks, kind)
    if model.task is None:
        raise SpirulaError(
            "This model was fitted on a function, so it knows no columns. In Python, give it to a "
            "Learner, or score it on a function."
        )
    source = as_source(data)
    return read_task_rows(source, model.task, model.inputs, model.targets, kind, model.missing)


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


def read_pool(
    model: InContextModel, data: Location | DrawTask, shots: int, tasks: int = 0, seed: Any = 0
) -> Pool:
    rows = read_rows_for(model, data, tasks, seed)
    return task_pool(model, rows, usable_rows(rows, shots, data))


def run_table(model: InContextModel, table: Path, out: Path, overwrite: bool) -> int:
    """Answer each row that lacks a target, from those of its task that have theirs."""
    rows = read_rows_for(model, table)
    if not len(asked := np.flatnonzero(~rows.has_targets)):
        raise SpirulaError(
            f"{table} has no query: leave {rows.targets[0]!r} empty in the rows to predict."
        )
    if isinstance(model, FewShotRegressor):
        names = [*rows.targets, *(f"{name} spread" for name in rows.targets)]
    else:
        names = [*rows.targets, "probability", *map(str, getattr(model, "labels", ()))]

    def lines() -> Iterator[list[str]]:
        answers, tasks = dict(_answers(model, rows)), list(map(as_text, rows.task_names))
        for row in asked.tolist():
            yield [str(row), tasks[rows.owners[row]], *answers.get(row, [""] * len(names))]

    header = [as_text(name) for name in ("row", str(rows.task), *names)]
    return write_rows(out, header, lines(), overwrite=overwrite, source=table)


@torch.no_grad()
def _answers(model: InContextModel, rows: TaskRows) -> Iterator[tuple[int, list[str]]]:
    """The place and the cells of each query that can be answered."""
    vectors, is_known = model.embed(torch.from_numpy(rows.x)), rows.has_targets
    known = np.flatnonzero(rows.has_inputs & is_known)
    targets = np.zeros_like(rows.y)
    targets[known] = targets_of(model, rows, known)
    for support, asked in _alike_episodes(rows, known, np.flatnonzero(rows.has_inputs & ~is_known)):
        given = torch.from_numpy(targets[support]).to(vectors.device)
        y = model.predict(vectors[support], given, vectors[asked]).cpu()
        if not y.isfinite().all():
            raise SpirulaError(f"The task of data row {asked[0, 0]} has values too large to use.")
        if not isinstance(model, FewShotClassifier):
            cells = ([f"{value:.10g}" for value in line] for line in y.flatten(0, 1).tolist())
            yield from zip(asked.ravel().tolist(), cells, strict=True)
            continue
        for examples, queries, chances in zip(support, asked, y.softmax(2).numpy(), strict=True):
            names = dict(enumerate(map(str, model.labels))) or {
                targets[row]: (rows.labels or [])[rows.y[row]] for row in examples
            }
            for row, line in zip(queries.tolist(), chances if names else (), strict=False):
                shown = line.max(), *line[: len(model.labels)]
                yield row, [_as_label(names[line.argmax()]), *map("{:.7g}".format, shown)]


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
