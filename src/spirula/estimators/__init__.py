"""scikit-learn estimators over `fit_classifier` and `fit_signal`."""

import importlib.util

if importlib.util.find_spec("sklearn") is None:
    raise ModuleNotFoundError(
        'spirula.estimators needs scikit-learn. Run "pip install scikit-learn", or install Spirula '
        'with its "sklearn" extra.',
        name="sklearn",
    )

from spirula.estimators.classifier import SequenceClassifier
from spirula.estimators.regressor import SignalRegressor

__all__ = ["SequenceClassifier", "SignalRegressor"]
