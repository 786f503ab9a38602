"""`fit_signal` and `predict_signal`, by scikit-learn's conventions."""

import warnings
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from sklearn.base import RegressorMixin
from sklearn.exceptions import ConvergenceWarning
from sklearn.metrics import r2_score
from sklearn.utils.validation import check_array, check_is_fitted, validate_data

from spirula.data.in_memory import Audio, to_array, to_samples
from spirula.errors import SpirulaError
from spirula.estimators.base import Estimator, is_list_of_arrays
from spirula.tasks.signal.fit import NoBetterThanConstant, fit_signal
from spirula.tasks.signal.options import FitSignal
from spirula.tasks.signal.plants import fit_static_gain
from spirula.tasks.signal.runs import FEWEST_ROWS
from spirula.tasks.signal.use import predict_signal

Array = NDArray[np.float64]

_NUMBERS = {"dtype": "numeric", "ensure_all_finite": "allow-nan"}


class SignalRegressor(RegressorMixin, Estimator):  # type: ignore[misc]
    """A scikit-learn regressor for a dynamic system, whose rows are evenly spaced steps in time.

    Rows must stay in order, so split a record with `TimeSeriesSplit`, or pass a list of runs, which
    any splitter keeps whole. A parameter that is None follows from the data, as it does in
    `spirula.tasks.fit_signal`.

    Args:
        steps: The number of training steps.
        minutes: The training time, in the place of `steps`. The result is then not reproducible.
        width: The number of channels in each block.
        blocks: The number of residual blocks.
        state_size: The order of each filter.
        members: The number of networks whose outputs are averaged.
        learning_rate: The peak learning rate.
        delay: The number of rows by which the target lags the input.
        audio_rate: If the signals are audio, their sample rate in hertz.
        options: Any other fields of `spirula.tasks.FitSignal`, by name.
        device: Where to train. The default is the CPU, as these models are too small for a GPU.
        verbose: Whether to show a progress bar and the validation scores.
        random_state: An integer, a NumPy generator to draw a seed from, or None for a new seed.

    Attributes:
        model_: The fitted `spirula.SignalModel`, which `Stream`, `save` and the exports take. It
            works in the units of the data that `fit` was given.
        n_features_in_: The number of input channels.
        feature_names_in_: Their names, if the inputs were a data frame.

    Example:
        >>> import numpy as np
        >>> from spirula.estimators import SignalRegressor
        >>> u = np.random.default_rng(0).normal(size=(1500, 1))
        >>> y = np.convolve(u[:, 0], [0.5, 0.3, 0.2])[:1500]
        >>> regressor = SignalRegressor(steps=5).fit(u[:1000], y[:1000])
        >>> round(regressor.score(u[1000:], y[1000:]), 2)
        1.0
    """

    def __init__(
        self,
        *,
        steps: int | None = None,
        minutes: float | None = None,
        width: int | None = None,
        blocks: int | None = None,
        state_size: int | None = None,
        members: int | None = None,
        learning_rate: float | None = None,
        delay: int | None = None,
        audio_rate: int | None = None,
        options: dict[str, Any] | None = None,
        device: str = "cpu",
        verbose: bool = False,
        random_state: Any = 0,
    ) -> None:
        self.steps, self.minutes, self.width, self.blocks = steps, minutes, width, blocks
        self.state_size, self.members, self.learning_rate = state_size, members, learning_rate
        self.delay, self.audio_rate, self.options, self.device = delay, audio_rate, options, device
        self.verbose, self.random_state = verbose, random_state

    def fit(self, X: Any, y: Any) -> Self:
        """Train a new model.

        Fewer than 128 rows cannot show a system's dynamics. They give a linear model without
        memory, and a `ConvergenceWarning`, as does a model that is no better than a constant.

        Args:
            X: The inputs, of shape (time, channels). Several runs are a list of such arrays, or
                one of shape (runs, time, channels). NaN marks a gap.
            y: The outputs, of shape (time,) or (time, outputs), or one such array for each run.

        Returns:
            The estimator itself.
        """
        settings = self._settings()
        self._forget_features()
        inputs = self._inputs(X, reset=True)
        targets = self._targets(y, _has_runs(X), inputs)
        if self.n_features_in_ > (rows := max(map(len, inputs))):
            raise SpirulaError(
                f"X has more channels ({self.n_features_in_}) than steps (n_samples = {rows}). Its "
                "shape must be (time, channels) or (runs, time, channels)."
            )
        self._is_flat = targets[0].ndim == 1
        targets = [run.reshape(len(run), -1) for run in targets]
        names = list(getattr(self, "feature_names_in_", ())) or _names("x", self.n_features_in_)
        outputs = _names("y", targets[0].shape[1], taken=names)
        if (rows := sum(map(len, inputs))) < FEWEST_ROWS:
            FitSignal.of(X, **settings).check()
            runs = list(zip(inputs, targets, strict=True))
            self.model_ = fit_static_gain(runs, inputs=names, targets=outputs, time="none")
            problem = f"{rows} rows are too few to fit dynamics, so the model has no memory."
            warnings.warn(problem, ConvergenceWarning, stacklevel=2)
            return self
        if self.audio_rate is None:
            data: Any = _columns([*names, *outputs], inputs, targets)
            settings |= {"input": names, "target": outputs, "time": "none"}
        else:
            data, settings["target"] = Audio(inputs, self.audio_rate), targets
        try:
            self.model_ = fit_signal(data, **settings)
        except NoBetterThanConstant as error:  # a search must be able to score a poor candidate
            self.model_ = error.model
            warnings.warn(str(error), ConvergenceWarning, stacklevel=2)
        return self

    def predict(self, X: Any, first_outputs: Any = None) -> Any:
        """Simulate the system. The model sees no measured outputs but `first_outputs`.

        Args:
            X: The inputs, of shape (time, channels), or several runs as in `fit`.
            first_outputs: The first few measured outputs, of shape (rows,) or (rows, outputs), or
                one such array for each run. They set the initial state, which is otherwise rest.

        Returns:
            The outputs, shaped as `y` was in `fit`: (time,) or (time, outputs) for each run.
        """
        check_is_fitted(self, "model_")
        inputs, model, has_runs = self._inputs(X, reset=False), self.model_, _has_runs(X)
        starts: list[Any] = [None] * len(inputs)
        if first_outputs is not None:
            starts = self._targets(first_outputs, has_runs)
        if len(starts) != len(inputs):
            raise SpirulaError(f"X has {len(inputs)} runs, but first_outputs has {len(starts)}.")
        warmup = 0 if first_outputs is None else max(map(len, starts))
        if model.sample_rate:
            data: Any = Audio(inputs, model.sample_rate)
        elif warmup:
            known = list(map(_padded, starts, inputs))
            data = _columns([*model.inputs, *model.targets], inputs, known)
        else:
            data = _columns(model.inputs, inputs)
        runs = predict_signal(model, data, warmup=warmup)
        runs = [y if self._is_flat else y.reshape(len(y), -1) for y in runs]
        return runs if is_list_of_arrays(X) else np.stack(runs) if has_runs else runs[0]

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Compute R² over the rows of all runs, leaving out those with a gap.

        Args:
            X: The inputs, of shape (time, channels), or several runs as in `fit`.
            y: The measured outputs, of shape (time,) or (time, outputs), or those of each run.
            sample_weight: A weight for each row of all the runs, of shape (rows,).

        Returns:
            R², averaged over the outputs. It is 1 for a perfect simulation and 0 for a constant.
        """
        found = self.predict(X) if _has_runs(X) else [self.predict(X)]
        sides = self._targets(y, _has_runs(X), found), found
        measured, predicted = (np.concatenate(s).reshape(sum(map(len, s)), -1) for s in sides)
        known = np.isfinite(measured).all(1) & np.isfinite(predicted).all(1)
        weights = None if sample_weight is None else np.asarray(sample_weight)[known]
        return float(r2_score(measured[known], predicted[known], sample_weight=weights))

    def _inputs(self, x: Any, reset: bool) -> list[Array]:
        """Each run, as (time, channels)."""
        x = to_array(x) if hasattr(x, "detach") else x
        runs = [_as_table(run) for run in x] if _has_runs(x) else [x]
        if not runs:
            raise SpirulaError("X has no runs.")
        checked = (
            validate_data(self, run, reset=reset and not place, **_NUMBERS)
            for place, run in enumerate(runs)
        )
        return list(map(self._as_floats, checked))

    def _targets(self, y: Any, has_runs: bool, like: Any = None) -> list[Array]:
        """Each run, as (time,) or (time, outputs), and as long as its partner in `like`."""
        if y is None:
            raise SpirulaError("SignalRegressor requires y to be passed, but the target y is None.")
        if has_runs and not _has_runs(y) and np.ndim(to_array(y)) < 2:
            raise SpirulaError("X has several runs, so y must hold an array for each of them.")
        runs = [
            to_array(run) if hasattr(run, "detach") else run for run in (y if has_runs else [y])
        ]
        if like is not None and len(runs) != len(like):
            raise SpirulaError(f"X has {len(like)} runs, but y has {len(runs)}.")
        runs = [check_array(run, ensure_2d=False, input_name="y", **_NUMBERS) for run in runs]
        for run, other in zip(runs, runs if like is None else like, strict=True):
            if len(run) != len(other):
                raise SpirulaError(f"X has {len(other)} rows in a run, but y has {len(run)}.")
            if run.shape[1:] != runs[0].shape[1:]:
                raise SpirulaError("The runs of y differ in their number of outputs.")
        return list(map(self._as_floats, runs))

    def _as_floats(self, values: NDArray[Any]) -> Array:
        return np.asarray(to_samples(values, "the audio") if self.audio_rate else values, float)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.three_d_array = True
        tags.target_tags.multi_output = True
        return tags


def _has_runs(x: Any) -> bool:
    return len(getattr(x, "shape", ())) == 3 or is_list_of_arrays(x)


def _as_table(run: Any) -> Any:
    values = run if hasattr(run, "columns") else to_array(run)
    return values[:, None] if getattr(values, "ndim", 0) == 1 else values


def _names(stem: str, count: int, taken: Any = ()) -> list[str]:
    names = [stem] if count == 1 else [f"{stem}{place}" for place in range(count)]
    return _names(f"{stem}_", count, taken) if set(names) & set(taken) else names


def _columns(names: list[str], *sides: list[Array]) -> list[dict[str, Array]]:
    """Each run as named columns, so that no axis has to be guessed."""
    tables = (np.column_stack(parts) for parts in zip(*sides, strict=True))
    return [dict(zip(names, table.T, strict=True)) for table in tables]


def _padded(start: Array, run: Array) -> Array:
    """The first outputs, and then NaN for the rest of the run."""
    rest = np.full((max(0, len(run) - len(start)), *start.shape[1:]), np.nan)
    return np.concatenate([start[: len(run)], rest])
