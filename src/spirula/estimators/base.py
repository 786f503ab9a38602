"""What the estimators share: their parameters become the settings of a fit."""

from collections.abc import Mapping
from numbers import Integral
from typing import Any

import numpy as np
from sklearn.base import BaseEstimator

from spirula.errors import SpirulaError

_OWN_PARAMETERS = "audio_rate", "options", "random_state", "verbose"
# Clones would share a folder, and the estimator's own parameters set the others.
_RESERVED = "data", "input", "target", "out", "resume", "track", "seed", "quiet"


class Estimator(BaseEstimator):  # type: ignore[misc]
    """An estimator whose parameters are named as the options of its fit are."""

    def _settings(self) -> dict[str, Any]:
        """The keywords for the fit. A parameter that is None is left to the fit's default."""
        parameters = self.get_params(deep=False)
        options = {} if self.options is None else self.options
        if not isinstance(options, Mapping):
            raise SpirulaError(f"options must be a dict, not {options!r}.")
        for name in (name for name in options if name in (*parameters, *_RESERVED)):
            advice = "Pass it as a parameter." if name in parameters else "The estimator sets it."
            raise SpirulaError(f"options cannot hold {name!r}. {advice}")
        given = {k: v for k, v in parameters.items() if k not in _OWN_PARAMETERS and v is not None}
        return {**given, **options, "seed": _seed(self.random_state), "quiet": not self.verbose}

    def _forget_features(self) -> None:
        for name in {"n_features_in_", "feature_names_in_"} & vars(self).keys():
            delattr(self, name)


def _seed(random_state: object) -> object:
    """Unlike scikit-learn's own estimators, None does not draw from NumPy's global generator."""
    if isinstance(random_state, Integral):
        return int(random_state)
    if not isinstance(random_state, np.random.RandomState | np.random.Generator | None):
        raise SpirulaError(
            f"random_state must be an integer, a NumPy generator or None, not {random_state!r}."
        )
    return int.from_bytes((random_state or np.random.default_rng()).bytes(4))


def is_list_of_arrays(x: Any) -> bool:
    """Whether each item is an array of its own, and not a row of one table."""
    if not isinstance(x, list | tuple) and not (getattr(x, "ndim", 0) == 1 and x.dtype == object):
        return False
    first = next(iter(x), None)
    if isinstance(first, list | tuple):
        lengths = {len(item) if hasattr(item, "__len__") else 0 for item in x}
        return len(lengths) > 1 or np.ndim(first[:1]) > 1
    return len(getattr(first, "shape", ())) > 0
