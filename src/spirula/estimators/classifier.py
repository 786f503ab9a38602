"""`fit_classifier` and `predict_classifier`, by scikit-learn's conventions."""

from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from sklearn.base import ClassifierMixin
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_array, check_is_fitted, column_or_1d, validate_data

from spirula.data.in_memory import Audio, to_array
from spirula.data.sequences.example import clean_label
from spirula.errors import SpirulaError
from spirula.estimators.base import Estimator, is_list_of_arrays
from spirula.tasks.classify.fit import fit_classifier
from spirula.tasks.classify.use import predict_classifier


class SequenceClassifier(ClassifierMixin, Estimator):  # type: ignore[misc]
    """A scikit-learn classifier of whole sequences, such as sensor traces or sounds.

    A parameter that is None follows from the data, as it does in `spirula.tasks.fit_classifier`.
    By default, a small set gets a bank of fixed filters. Setting `steps`, `minutes`, `width`,
    `blocks`, `state_size` or `learning_rate` selects a stack unless `method` says otherwise.

    Args:
        method: "bank" for fixed filters under a ridge classifier, "stack" for RTF blocks that are
            trained by gradient descent, or "auto".
        causal: Whether the model reads only the past, so that it can label a live stream.
        steps: The number of training steps.
        minutes: The training time, in the place of `steps`. The result is then not reproducible.
        width: The number of channels in each block of a stack, or the size of a bank.
        blocks: The number of residual blocks.
        state_size: The order of each filter.
        learning_rate: The peak learning rate.
        channels_first: True if examples are (channels, time), as in aeon and sktime, and False if
            they are (time, channels). With None, a shape with more channels than steps is refused.
        audio_rate: If the sequences are audio, their sample rate in hertz.
        options: Any other fields of `spirula.tasks.FitClassify`, by name.
        device: Where to train: "cpu", "cuda", or "auto" for CUDA if it is available.
        verbose: Whether to show a progress bar.
        random_state: An integer, a NumPy generator to draw a seed from, or None for a new seed.

    Attributes:
        model_: The fitted `spirula.Classifier`, which `Stream`, `save` and the exports take.
            Its outputs are in the order of `model_.labels`.
        classes_: The labels, sorted, of shape (classes,).
        n_features_in_: The length of the sequences, if they were given as one 2-D table.
        feature_names_in_: The names of that table's columns, if it had any.

    Example:
        >>> import numpy as np
        >>> from spirula.estimators import SequenceClassifier
        >>> y = np.array(["low", "high"] * 10)
        >>> x = np.random.default_rng(0).normal(size=(20, 30)) + 5 * (y == "high")[:, None]
        >>> SequenceClassifier().fit(x, y).predict(x[:2]).tolist()
        ['low', 'high']
    """

    def __init__(
        self,
        *,
        method: str = "auto",
        causal: bool = False,
        steps: int | None = None,
        minutes: float | None = None,
        width: int | None = None,
        blocks: int | None = None,
        state_size: int | None = None,
        learning_rate: float | None = None,
        channels_first: bool | None = None,
        audio_rate: int | None = None,
        options: dict[str, Any] | None = None,
        device: str = "auto",
        verbose: bool = False,
        random_state: Any = 0,
    ) -> None:
        self.method, self.causal, self.steps, self.minutes = method, causal, steps, minutes
        self.width, self.blocks, self.state_size = width, blocks, state_size
        self.learning_rate, self.channels_first = learning_rate, channels_first
        self.audio_rate, self.options, self.device = audio_rate, options, device
        self.verbose, self.random_state = verbose, random_state

    def fit(self, X: Any, y: Any) -> Self:
        """Train a new model.

        Args:
            X: An array of shape (examples, time) or (examples, time, channels), or a list of
                sequences of any lengths. NaN at the end of a sequence is padding.
            y: The labels, of shape (examples,).

        Returns:
            The estimator itself.
        """
        settings = self._settings() | self._axes()
        self._forget_features()
        x, y = self._sequences(X, reset=True), column_or_1d(_required(y), warn=True)
        check_array(y, ensure_2d=False, dtype=None, input_name="y")
        check_classification_targets(y)
        classes = np.unique(y)
        if len(classes) == 1:
            raise SpirulaError(f"y has only one class, {classes[0]}, and a classifier needs two.")
        if len(set(map(clean_label, classes))) < len(classes):
            raise SpirulaError("Some labels differ only in spaces or in how a number is written.")
        self.model_, self.classes_ = fit_classifier(x, y, **settings), classes
        return self

    def predict_proba(self, X: Any) -> NDArray[np.float64]:
        """Estimate the probability of each class.

        Args:
            X: Sequences, as in `fit`. A 2-D array (examples, time) must be as wide as it was there.

        Returns:
            An array of shape (examples, classes), in the order of `classes_`.
        """
        check_is_fitted(self, "model_")
        x = self._sequences(X, reset=False)
        found = predict_classifier(self.model_, x, probabilities=True, **self._axes())
        places = {label: place for place, label in enumerate(self.model_.labels)}
        return found[:, [places[clean_label(label)] for label in self.classes_]]

    def predict(self, X: Any) -> NDArray[Any]:
        """Label each sequence.

        Args:
            X: Sequences, as in `fit`. A 2-D array (examples, time) must be as wide as it was there.

        Returns:
            The likeliest labels, of shape (examples,) and of the type that `fit` was given.
        """
        likeliest = self.predict_proba(X).argmax(1)
        return np.asarray(self.classes_[likeliest])

    def _axes(self) -> dict[str, bool]:
        is_given, is_first = self.channels_first is not None, bool(self.channels_first)
        return {"channels_first": is_first, "channels_last": is_given and not is_first}

    def _sequences(self, x: Any, reset: bool) -> Any:
        """Only a table has features to count: the model itself takes sequences of any length."""
        x = to_array(x) if hasattr(x, "detach") else x
        if is_list_of_arrays(x):
            x = list(x)
        elif len(getattr(x, "shape", ())) != 3:
            x = validate_data(self, x, reset=reset, ensure_all_finite=False)
        return x if self.audio_rate is None else Audio(x, self.audio_rate)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.three_d_array = True
        return tags


def _required(y: Any) -> Any:
    if y is None:
        raise SpirulaError("SequenceClassifier requires y to be passed, but the target y is None.")
    return to_array(y) if hasattr(y, "detach") else y
