"""Fitting a `SignalModel` to a record."""

from pathlib import Path

from spirula.data import records
from spirula.data.records.pairs import Pair
from spirula.models import SignalModel
from spirula.tasks.signal.options import FitSignal
from spirula.tasks.signal.training import fit_runs
from spirula.training.runner import fitting


def fit_signal(options: FitSignal) -> SignalModel:
    """Train a model, and return the best weights, which are also saved in `options.out`."""
    with fitting(options):
        rows = records.parse_rows(options.rows)
        pair = Pair(Path(options.data), options.input, options.target, rows)
        run = pair.read()
        names = {"inputs": pair.inputs, "targets": pair.targets}
        return fit_runs([run], options, **names, sample_rate=pair.sample_rate).model
