"""Fitting a `SignalModel` to a record: read it, line it up, train, and judge the result."""

import logging
from collections.abc import Iterator
from typing import Any

import numpy as np

from spirula.data.records.clock import duration
from spirula.data.report import counted, listed
from spirula.errors import SpirulaError
from spirula.models import SignalModel
from spirula.tasks.signal import alignment, released, verdict
from spirula.tasks.signal.linear import linear_baseline
from spirula.tasks.signal.options import FitSignal
from spirula.tasks.signal.reading import Record, output_names, read_for_fit
from spirula.tasks.signal.scores import Scores
from spirula.tasks.signal.training import Fitted, fit_runs
from spirula.training import processes
from spirula.training.runner import fitting

_FEW_STEPS, _SHORT_RUN, _FEW_ROWS = 500, 100, 1000
_log = logging.getLogger("spirula")


class NoBetterThanConstant(SpirulaError):
    """A fit ended with a model that has learned nothing. That model is the attribute `model`."""

    model: SignalModel


def fit_signal(data: Any, target: Any = None, **settings: Any) -> SignalModel:
    """Fit a model of a dynamic system to its measured inputs and outputs.

    Args:
        data: The inputs, as an array or tensor of shape (time,), (time, channels) or
            (runs, time, channels), or as `Audio` or an audio file. Or the whole record, as a data
            frame, a dict of arrays, a file or a folder. A list of any of these is several runs.
            It may also be a `FitSignal`.
        target: The outputs, in the same form as the inputs. For a whole record, it is the names
            of their columns, and the setting `input` names those of the inputs.
        settings: Any other fields of `FitSignal`, such as `minutes`, `quiet` or `out`. Nothing is
            written unless `out` names a folder.

    Returns:
        The model with the lowest validation error, which may be a linear one. It works in the
        data's units. Its scores are printed unless `quiet` is set.

    Raises:
        SpirulaError: For bad input, or if the model is no better than a constant. The error's
            attribute `model` then holds it.

    Example:
        >>> import numpy as np
        >>> from spirula.tasks import fit_signal, predict
        >>> u = np.random.default_rng(0).normal(size=2000)
        >>> y = np.tanh(np.convolve(u, [0.5, 0.3, 0.2])[:2000])
        >>> model = fit_signal(u, y, steps=20, quiet=True)
        >>> predict(model, u[:100]).shape
        (100,)
    """
    options = FitSignal.of(data, **settings, **({} if target is None else {"target": target}))
    with fitting(options):
        record, dead_time = _line_up(read_for_fit(options), options)
        fitted = fit_runs(record.runs, options, dead_time, **record.description)
    model = fitted.model
    scores = Scores(output_names(model))
    scores.add(fitted.measured, {x: fitted.predictions[x] for x in ("model", "linear", "constant")})
    figures = scores.figures()
    if not options.quiet and processes.index() == 0:
        table = verdict.tabulate(figures, bool(model.sample_rate), "validation")
        print(*_findings(fitted, record), table, sep="\n", flush=True)
    failed = [name for name in scores.names if not verdict.beats_constant(figures, name)]
    if failed == scores.names:
        kept = f" It is kept in {options.out}." if options.out else ""
        error = NoBetterThanConstant(
            f"The model does not beat a constant: its RMSE on the validation rows is "
            f"{figures['rmse']:.4g}, against {figures['baselines']['constant']['rmse']:.4g}."
            f"{kept} Likely causes: {'; '.join(_causes(record, options))}."
        )
        error.model = model
        raise error
    if failed:
        _log.warning(f"The model does not beat a constant for {listed(failed)}.")
    return model


def _line_up(record: Record, options: FitSignal) -> tuple[Record, int | None]:
    """The record without its offset, and any dead time that the user gave.

    A late target in audio is the recording's latency, which a plug-in should not have. Elsewhere
    it is the system's dead time, which stays in the model.
    """
    is_audio, runs, dead_time = bool(record.description["sample_rate"]), record.runs, None
    if options.delay is not None:
        if abs(options.delay) >= (longest := max(len(u) for u, _ in runs)):
            raise SpirulaError(
                f"A delay of {options.delay:,} is beyond the {longest:,} rows of a run."
            )
        dead_time = 0 if is_audio else max(0, options.delay)
        offsets = [options.delay - dead_time] * len(runs)
    elif released.is_resumed(options):
        offsets = [0] * len(runs)
    elif is_audio:
        offsets = alignment.audio_offsets(runs)
    else:
        offset, is_sure = alignment.early_offset(runs)
        offsets = [offset * is_sure] * len(runs)
        if not is_sure:
            _log.warning(
                f"The input follows the target by up to {_amount(-offset, record)}, as it does "
                f"under feedback. If the target was only recorded early, pass --delay {offset}."
            )
    usual = sorted(offsets)[(len(runs) - 1) // 2]
    if usual and options.delay is None:
        amount = _amount(abs(usual), record)
        _log.warning(
            f"The target is {amount} {'late' if usual > 0 else 'early'}, so it is moved for the "
            f"fit. eval and run keep your alignment. To choose another offset than {usual}, pass "
            "--delay."
        )
    if others := [f"{own} in run {n + 1}" for n, own in enumerate(offsets) if own != usual]:
        _log.warning(
            f"Some runs have an offset of their own, which is taken out: {listed(others)}."
        )
    moved = list(map(alignment.shift, runs, offsets))
    return Record(moved, {**record.description, "delay": usual}, record.names), dead_time


def _amount(rows: int, record: Record) -> str:
    rate, step = record.description["sample_rate"], record.description["time_step"]
    step = 1 / rate if rate else step
    time = f" ({duration(rows * step)})" if step else ""
    return counted(rows, "sample" if rate else "row") + time


def _findings(fitted: Fitted, record: Record) -> Iterator[str]:
    model = fitted.model
    for name, rows in zip(record.names, model.dead_time, strict=False):
        if rows:
            which = f"channel {name}" if model.sample_rate else name
            yield f"The model includes a dead time of {_amount(rows, record)} after {which}."
    if model.integrates:
        names = listed([output_names(model)[place] for place in model.integrators])
        yield f"The model integrates to give {names}, so run needs --warmup for its start."
    if (linear := linear_baseline(model)) and linear.plant:
        fate = ", and no network beat it, so it is the fitted model" * fitted.is_linear
        yield f"The best linear model has order {linear.plant.order}{fate}."


def _causes(record: Record, options: FitSignal) -> Iterator[str]:
    """Likely causes of a failed fit: first those that the record shows, and then the others."""
    lengths = [len(u) for u, _ in record.runs]
    inputs = np.concatenate([u for u, _ in record.runs])
    if still := [name for name, x in zip(record.names, inputs.T, strict=True) if not np.ptp(x)]:
        yield f"the input {listed(still)} never changes"
    if options.delay is not None:
        yield f"--delay {options.delay} is wrong"
    if sum(lengths) < _FEW_ROWS:
        yield f"{sum(lengths)} rows are too few"
    elif np.median(lengths) < _SHORT_RUN:
        yield f"runs of about {np.median(lengths):.0f} rows are too short"
    if record.description["sample_rate"]:
        yield "the target is not a recording of this input"
    else:
        yield "the target does not depend on these inputs, or one that matters is missing"
        yield "a number marks gaps (--missing)"
    if options.delay is None:
        yield "the target is far out of step with the input (--delay)"
    if (options.steps or _FEW_STEPS) < _FEW_STEPS or (options.minutes or 1) < 0.1:
        yield "the training was too short"
