"""Reading a record for a fit, or in the form that a fitted model expects."""

from collections.abc import Sequence
from typing import Any, NamedTuple, TypedDict, Unpack, get_args

import numpy as np

from spirula.data import records
from spirula.data.records.gaps import Marker
from spirula.data.records.reader import Form, Reader
from spirula.data.records.record import Stacked
from spirula.data.records.sources import Part, find_parts
from spirula.errors import SpirulaError, check_choice, check_count, check_names
from spirula.models import SignalModel
from spirula.tasks.signal.options import FitSignal
from spirula.tasks.signal.runs import Run

_LONGEST_DELAY = 2**24


class Reading(TypedDict, total=False):
    """How to read a record for a fitted model. What is left out is as it was in the fit.

    Attributes:
        input: The names of the input's columns.
        target: The names of the target's columns, or its own audio files or arrays.
        rows: "A:B", the rows of each file to use, counted from 0. By default, all.
        time: The name of the time column, or "none" to ignore it.
        missing: More numbers or words that mark a gap.
        delay: The rows by which the target is late or, if negative, early.
        stacked: "runs" or "channels": what lies along the shorter axis of 2-D arrays.
    """

    input: Sequence[str]
    target: Any
    rows: str
    time: str | None
    missing: Sequence[Marker] | Marker
    delay: int | None
    stacked: Stacked | None


class Record(NamedTuple):
    """All runs of a fit, and what the model keeps about them, as keywords of `SignalModel`."""

    runs: list[Run]
    description: dict[str, Any]
    names: list[str]  # of the input channels


def read_for_fit(options: FitSignal) -> Record:
    """Hold the record in memory, and refuse one that has nothing to fit."""
    parts = find_parts(options.data, options.input, options.target)
    _check(options.delay, options.stacked)
    first, is_audio = parts[0], not parts[0].inputs
    form = Form(step=options.rate and 1 / options.rate, owner=str(first.source))
    form.step_owner = (
        "--rate says that they are" if options.rate else f"those of {first.source} are"
    )
    if is_audio:  # a file that was resampled upwards would lack its top band
        files = [file for part in parts for file in (part.source, part.target_file)]
        rates = [records.sample_rate(file) for file in files]  # type: ignore[arg-type]
        form.sample_rate = round(options.rate or min(filter(None, rates)))
    reader, runs = _hold(parts, form, options)
    if reader.markers.found:  # one may have been recognised only after its first appearance
        form.markers, found = reader.markers.values, reader.markers.found
        reader, runs = _hold(parts, form, options)
        reader.markers.found[:0] = found
    reader.report()
    assert form.widths
    inputs, targets = reader.names[: form.widths[0]], reader.names[form.widths[0] :]
    _check_targets(runs, targets, parts)
    description = {
        "inputs": list(first.inputs),
        # With several arrays, each output needs a name to choose it by.
        "targets": targets if 1 < len(first.targets) < len(targets) else list(first.targets),
        "time": options.time,
        "sample_rate": form.sample_rate,
        "time_step": None if is_audio else form.step,
        "missing": reader.markers.values if any(reader.markers.values) else (),
    }
    return Record(runs, description, inputs)


def reader_for(
    model: SignalModel,
    data: object,
    *,
    needs_targets: bool = True,
    restores: bool = False,
    **reading: Unpack[Reading],
) -> Reader:
    """A reader that gives the data in the model's form, or refuses it."""
    stacked = reading.get("stacked")
    usual = model.inputs, model.targets
    parts = find_parts(
        data, reading.get("input"), reading.get("target"), usual=usual, needs_targets=needs_targets
    )
    widths = model.in_channels, model.out_channels
    form = Form(
        widths=widths, step=model.time_step, sample_rate=model.sample_rate, markers=model.missing
    )
    if not stacked and (len(parts[0].inputs), len(parts[0].targets) or widths[1]) != widths:
        stacked = "channels"  # the arrays are fewer than the model's channels
    return Reader(
        parts,
        form,
        rows=records.parse_rows(reading.get("rows", ":")),
        time=reading.get("time") or model.time,
        stacked=stacked,
        missing=markers_in(reading.get("missing", ())),
        restores=restores,
    )


def offset_for(model: SignalModel, reading: Reading) -> int:
    """The rows by which to move the targets, apart from the dead time that the model holds."""
    check_names("This function", reading, ["warmup", *Reading.__annotations__])
    _check(delay := reading.get("delay"), reading.get("stacked"))
    return model.delay if delay is None else delay - min(model.dead_time, default=0)


def markers_in(missing: Any) -> list[Marker]:
    """The option `missing` as a list. A number in words is a number."""
    markers: list[Marker] = []
    for value in np.array(() if missing is None else missing, object).flat:
        try:
            markers.append(float(value))
        except (TypeError, ValueError):
            markers.append(str(value))
    return markers


def output_names(model: SignalModel) -> list[str]:
    """A name for each of the model's outputs."""
    return _channel_names(model.targets, model.out_channels, "output")


def input_names(model: SignalModel) -> list[str]:
    """A name for each of the model's inputs."""
    return _channel_names(model.inputs, model.in_channels, "input")


def _channel_names(names: list[str], channels: int, stem: str) -> list[str]:
    if len(names) == channels:
        return names
    return [f"{names[0] if len(names) == 1 else stem}_{index}" for index in range(channels)]


def _check(delay: int | None, stacked: str | None) -> None:
    check_count("delay", delay or 0, -_LONGEST_DELAY, most=_LONGEST_DELAY)
    check_choice("stacked", stacked or "runs", get_args(Stacked))


def _hold(parts: Sequence[Part], form: Form, options: FitSignal) -> tuple[Reader, list[Run]]:
    rows, missing = records.parse_rows(options.rows), markers_in(options.missing)
    reader = Reader(parts, form, rows, options.time, options.stacked, missing, holds=True)
    runs = []
    for run in reader.runs():
        if not run.is_gap and form.widths:
            u, y = np.split(np.concatenate(list(run.blocks)), form.widths[:1], axis=1)
            runs.append((np.ascontiguousarray(u), np.ascontiguousarray(y)))
    return reader, runs


def _check_targets(runs: Sequence[Run], names: Sequence[str], parts: Sequence[Part]) -> None:
    where = parts[0].target_file or parts[0].source if len(parts) == 1 else "the data"
    if not runs:
        raise SpirulaError(f"Every row of {where} lacks an input, so there is nothing to fit.")
    lows = np.fmin.reduce([np.fmin.reduce(y) for _, y in runs])
    highs = np.fmax.reduce([np.fmax.reduce(y) for _, y in runs])
    for name, low, high in zip(names, lows, highs, strict=True):
        which = f"channel {name}" if parts[0].target_file else repr(name)
        if np.isnan(low):
            raise SpirulaError(f"The target {which} of {where} has only gaps.")
        if low == high:
            raise SpirulaError(
                f"The target is constant: {which} of {where} is {low:g} throughout, so there is "
                "nothing to fit."
            )
