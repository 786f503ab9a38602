"""Using a signal model on files, arrays and pipes: scoring it in free run, and streaming it."""

import dataclasses
import logging
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, Unpack, get_args

import numpy as np
from torch import nn

from spirula.data import pipes, records, writers
from spirula.data.in_memory import Audio, is_frame
from spirula.data.records.gaps import Markers
from spirula.data.records.reader import Reader
from spirula.data.records.sources import as_list
from spirula.data.selection import Block
from spirula.errors import SpirulaError, check_choice, check_count
from spirula.files import PIPE
from spirula.models import SignalModel
from spirula.models.folder import Location, open_as
from spirula.tasks.signal.linear import linear_baseline
from spirula.tasks.signal.reading import Reading, markers_in, offset_for, output_names, reader_for
from spirula.tasks.signal.scores import Scores
from spirula.tasks.signal.simulation import Simulation

WARMUP = 50
_log = logging.getLogger("spirula")


def evaluate_signal(
    model: nn.Module | Location, data: Any, *, warmup: int = WARMUP, **reading: Unpack[Reading]
) -> dict[str, Any]:
    """Simulate in free run, and score the model beside a constant and the best linear model.

    Args:
        model: A `SignalModel`, or its folder.
        data: Anything that `fit_signal` takes: files, folders, arrays or data frames.
        warmup: The outputs of each run that set its initial state and are not scored. No later
            one is read by the model.
        reading: `input`, `target`, `rows`, `time`, `missing`, `delay` and `stacked`. See `Reading`.

    Returns:
        "rmse" in the data's units, "esr", "fit" in percent, and the same for each of the
        "targets"; these four for the "baselines", "constant" and "linear"; each target's RMSE in
        "by_target"; and counts of the "rows" scored, the "runs" and the "gaps".
    """
    model, warmup = open_as(SignalModel, model), check_count("warmup", warmup, 0)
    linear, constant = linear_baseline(model), model.target_mean.cpu().numpy()
    models = {"model": model} | ({"linear": linear} if linear and linear is not model else {})
    simulation = Simulation(models, offset_for(model, reading), warmup)
    reader, scores = reader_for(model, data, **reading), Scores(output_names(model))
    for run in reader.runs():
        for measured, predictions in () if run.is_gap else simulation.run(run.blocks):
            check_overflow(predictions["model"], reader.subject())
            if linear is model:
                predictions["linear"] = predictions["model"]
            scores.add(measured, {**predictions, "constant": constant})
    reader.report()
    if not scores.rows:
        raise SpirulaError(
            f"There are no rows to score in {reader.subject()} after the first {warmup} of each "
            "run, the warm-up. Pass a smaller --warmup."
        )
    gaps = {x.replace(" ", "_"): reader.tally[x] for x in ("bridged", "split", "missing targets")}
    return {**scores.figures(), "runs": reader.tally["runs"], "gaps": gaps}


def predict_signal(
    model: nn.Module | Location, data: Any, *, warmup: int = 0, **reading: Unpack[Reading]
) -> Any:
    """Simulate the system on inputs, and return its outputs in the data's units.

    Args:
        model: A `SignalModel`, or its folder.
        data: Inputs in any form that `fit_signal` takes. Each run starts from rest.
        warmup: If above 0, each run starts instead from the state that explains this many of its
            first measured outputs, which `target` must then give or name.
        reading: `input`, `target`, `rows`, `time`, `missing`, `delay` and `stacked`. See `Reading`.

    Returns:
        A float64 array with a row for each input row: (time,) if the model has one output, and
        otherwise (time, outputs). A 3-D input gives (runs, time, outputs), and a list of runs or a
        folder gives a list. Rows in a long gap in the inputs are NaN.
    """
    model, warmup = open_as(SignalModel, model), check_count("warmup", warmup, 0)
    simulation = _start_simulation(model, warmup, reading)
    whole = reader_for(model, data, needs_targets=warmup > 0, restores=True, **reading)
    readers = (dataclasses.replace(whole, parts=[part]) for part in whole.parts)
    outputs = [np.concatenate(list(_record_answers(simulation, reader))) for reader in readers]
    inputs = data.samples if isinstance(data, Audio) else data
    shape: Any = () if is_frame(inputs) else getattr(inputs, "shape", ())
    if len(shape) == 3 or (len(shape) == 2 and reading.get("stacked") == "runs"):
        runs = shape[0] if len(shape) == 3 else min(shape)
        return np.concatenate(outputs).reshape(runs, -1, model.out_channels)
    outputs = [y[:, 0] if model.out_channels == 1 else y for y in outputs]
    items = as_list(inputs)
    is_one = len(outputs) == 1 and items[0] is inputs
    return outputs[0] if is_one else outputs


def run_signal(
    model: nn.Module | Location,
    data: Any,
    out: Location,
    *,
    warmup: int = 0,
    raw: pipes.Raw | None = None,
    overwrite: bool = False,
    **reading: Unpack[Reading],
) -> int:
    """Stream a record's inputs through the model, and write a row of outputs for each of its rows.

    Args:
        model: A `SignalModel`, or its folder.
        data: One file, array or data frame; a named pipe; or "-" for standard input.
        out: A .csv, .tsv, .wav or .flac file, or "-" for standard output.
        warmup: The measured outputs that set each run's initial state. With 0, it starts at rest.
        raw: The format of a pipe that carries samples, and not rows of text.
        overwrite: Whether to replace `out` if it exists.
        reading: `input`, `target`, `rows`, `time`, `missing`, `delay` and `stacked`. See `Reading`.

    Returns:
        The number of rows written. Those of a long gap in the inputs are NaN.
    """
    model, out = open_as(SignalModel, model), Path(out)
    warmup, source = check_count("warmup", warmup, 0), _path_of(data)
    is_pipe = source is not None and (source == PIPE or source.is_fifo())
    check_choice("raw", raw or "f32le", get_args(pipes.Raw))
    if raw and not is_pipe and out != PIPE:
        raise SpirulaError("--raw gives the format of a pipe, but neither side is one.")
    simulation, rate = _start_simulation(model, warmup, reading, is_live=True), None
    if source and is_pipe:
        blocks = _pipe_blocks(model, source, raw, warmup, reading)
        answers = _answers(simulation, blocks, source)
    else:
        reader = reader_for(model, data, needs_targets=warmup > 0, restores=True, **reading)
        if len(reader.parts) > 1 or (source and source.is_dir()):
            raise SpirulaError("The run command takes one record at a time. Name one file.")
        answers, rate = _record_answers(simulation, reader), source and records.sample_rate(source)
    if out == PIPE:
        return writers.write_pipe(pipes.standard("stdout"), answers, raw)
    names, rate = output_names(model), rate or model.sample_rate
    return writers.write_blocks(
        out, names, answers, sample_rate=rate, overwrite=overwrite, source=source
    )


def _start_simulation(
    model: SignalModel, warmup: int, reading: Reading, is_live: bool = False
) -> Simulation:
    if warmup and model.sample_rate:
        raise SpirulaError("A model of audio starts in silence, so it takes no --warmup.")
    if not warmup and as_list(reading.get("target")):
        raise SpirulaError("The target is read only for --warmup. To score the model, use eval.")
    if model.integrates and not warmup:
        _log.warning("This model integrates, so its initial output is a guess without --warmup.")
    return Simulation({"model": model}, offset_for(model, reading), warmup, is_live)


def check_overflow(outputs: Block, source: object) -> None:
    if not np.isfinite(outputs).all():
        raise SpirulaError(f"The model overflows: an input in {source} is far beyond its range.")


def _path_of(data: object) -> Path | None:
    data = data[0] if isinstance(data, list | tuple) and len(data) == 1 else data
    return Path(data) if isinstance(data, str | os.PathLike) else None


def _answers(simulation: Simulation, blocks: Iterable[Block], source: object) -> Iterator[Block]:
    for _, predictions in simulation.run(blocks):
        # A pipe's rows before an overflow cannot be had again.
        yield pipes.finite_start(predictions["model"])
        check_overflow(predictions["model"], source)


def _record_answers(simulation: Simulation, reader: Reader) -> Iterator[Block]:
    def on_the_grid() -> Iterator[Block]:
        assert reader.form.widths
        for run in reader.runs():
            if run.is_gap:
                yield from (np.full((len(x), reader.form.widths[1]), np.nan) for x in run.blocks)
            else:
                yield from _answers(simulation, run.blocks, reader.subject())

    yield from reader.restore(on_the_grid())
    reader.report()


def _pipe_blocks(
    model: SignalModel, pipe: Path, raw: pipes.Raw | None, warmup: int, reading: Reading
) -> Iterator[Block]:
    """A pipe's rows are answered at once, so a gap cannot be bridged, and ends the run."""
    named = reading.get("input") or ()
    if reading.get("rows", ":") != ":" or (raw and named):
        raise SpirulaError(
            "A pipe is read whole: rows, and the columns of raw samples, cannot be chosen."
        )
    if warmup:
        raise SpirulaError("A pipe carries only inputs, so --warmup needs a file.")
    columns = [named] if isinstance(named, str) else named or model.inputs
    known = (model.missing or [[]] * model.in_channels)[: model.in_channels]
    markers = Markers(known, markers_in(reading.get("missing")))

    def blocks() -> Iterator[Block]:
        count = 0
        for block in pipes.read_pipe(pipe, model.in_channels, raw, columns, bool(named)):
            if block.shape[1] != model.in_channels:
                raise SpirulaError(
                    f"The model has {model.in_channels} input channels, but the input in the pipe "
                    f"has {block.shape[1]}."
                )
            yield (good := pipes.finite_start(markers.clear(block)))
            count += len(good)
            if len(good) < len(block):
                raise SpirulaError(f"The pipe has a number that marks a gap at data row {count}.")

    return blocks()
