"""For `inspect`: a whole record beside the model's prediction, in constant memory."""

from typing import Any, Unpack

import numpy as np

from spirula.errors import SpirulaError, check_count
from spirula.models import SignalModel
from spirula.ops import Array
from spirula.tasks import pictures
from spirula.tasks.signal.reading import Reading, offset_for, output_names, reader_for
from spirula.tasks.signal.simulation import Simulation
from spirula.tasks.signal.use import WARMUP, check_overflow

_MOST_TARGETS, _MOST_MARKED_RUNS = 4, 100
_BINS = 2048  # at least this many, and fewer than twice as many, for a long record


def show_predictions(
    model: SignalModel, data: Any, *, warmup: int = WARMUP, **reading: Unpack[Reading]
) -> pictures.Scene:
    """Panels of the first targets and their residuals. The arguments are `evaluate_signal`'s."""
    if data is None:
        return pictures.Scene()
    warmup = check_count("warmup", warmup, 0)
    simulation = Simulation({"model": model}, offset_for(model, reading), warmup)
    reader, names = reader_for(model, data, **reading), output_names(model)[:_MOST_TARGETS]
    envelope, starts = Envelope(3 * len(names)), list[int]()
    for run in reader.runs():
        if run.is_gap:
            for block in run.blocks:
                envelope.add(np.full((len(block), 3 * len(names)), np.nan))
            continue
        starts += [envelope.count] * (len(starts) <= _MOST_MARKED_RUNS)
        for measured, predictions in simulation.run(run.blocks):
            check_overflow(predictions["model"], reader.subject())
            y, predicted = measured[:, : len(names)], predictions["model"][:, : len(names)]
            envelope.add(np.stack([y, predicted, y - predicted], axis=2).reshape(len(y), -1))
    reader.report()
    rows, values = envelope.outline()
    if np.isnan(values[:, ::3]).all():
        raise SpirulaError(f"There are no rows to show in {reader.subject()} after the warm-up.")
    step = 1 / model.sample_rate if model.sample_rate else reader.form.step
    marks = starts[1:] if len(starts) <= _MOST_MARKED_RUNS else []
    panels = [
        pictures.prediction(
            name, *values[:, 3 * n : 3 * n + 3].T, rows=rows, step=step, marks=marks
        )
        for n, name in enumerate(names)
    ]
    return pictures.Scene([panel for pair in panels for panel in pair])


class Envelope:
    """The least and the greatest value of each channel, in bins that widen as rows come."""

    def __init__(self, channels: int) -> None:
        self.count, self._width = 0, 1
        self._lows, self._highs = np.full((2, 2 * _BINS, channels), np.nan)

    def add(self, block: Array) -> None:
        """Take the next (time, channels) rows. NaN is passed over."""
        sides = (np.fmin, self._lows), (np.fmax, self._highs)
        while self.count + len(block) > 2 * _BINS * self._width:
            self._width *= 2
            for extreme, held in sides:
                held[:_BINS], held[_BINS:] = extreme(held[::2], held[1::2]), np.nan
        places = (self.count + np.arange(len(block))) // self._width
        firsts = np.flatnonzero(np.diff(places, prepend=-1))
        for extreme, held in sides:
            held[places[firsts]] = extreme(held[places[firsts]], extreme.reduceat(block, firsts))
        self.count += len(block)

    def outline(self) -> tuple[Array, Array]:
        """Rows, and (rows, channels) values: a line through them looks as the whole one would."""
        bins = -(-self.count // self._width)
        rows = (np.arange(bins) + 0.5) * self._width - 0.5
        if self._width == 1:
            return rows, self._lows[:bins]
        both = np.stack([self._lows[:bins], self._highs[:bins]], axis=1)
        return rows.repeat(2), both.reshape(2 * bins, self._lows.shape[1])
