"""The scikit-learn estimators."""

import importlib
import os
import pickle
import random
import sys

import joblib
import numpy as np
import onnxruntime
import pandas as pd
import pytest
import torch
from sklearn.exceptions import ConvergenceWarning
from sklearn.model_selection import GridSearchCV, TimeSeriesSplit, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_estimator

from spirula import SpirulaError, Stream, export_onnx
from spirula.estimators import SequenceClassifier, SignalRegressor

RANDOM = np.random.default_rng(0)
U = 100 + 20 * RANDOM.normal(size=(900, 1))
Y = 5 + np.convolve(U[:, 0] - 100, [0.5, 0.3, 0.2])[:900]
LABELS = np.array([10, 9, -1] * 6, np.int8)  # as text, they sort in another order
X = RANDOM.normal(size=(18, 16)) + 4 * (np.arange(18) % 3)[:, None]
SMALL = {"method": "bank", "width": 32}


@pytest.fixture(scope="module")
def regressor():
    return SignalRegressor(steps=2).fit(pd.DataFrame({"y": U[:, 0]}), Y)


@pytest.fixture(scope="module")
def classifier():
    return SequenceClassifier(causal=True, **SMALL).fit(X, LABELS)


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize(
    "estimator",
    [SequenceClassifier(**SMALL), SignalRegressor(steps=1)],
    ids=["classifier", "regressor"],
)
def test_scikit_learns_checks(estimator):
    """The regressor passes two of them only because their 20 rows give a model without memory.

    They are check_methods_sample_order_invariance and check_methods_subset_invariance.
    """
    results = check_estimator(estimator, on_skip=None)
    assert sum(result["status"] == "passed" for result in results) >= 50


def test_the_regressors_model_streams_and_exports_in_the_datas_units(regressor, tmp_path):
    frame = pd.DataFrame({"y": U[:, 0]})
    expected = regressor.predict(frame)
    np.testing.assert_allclose(expected[3:], Y[3:], atol=0.05)
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(regressor)).predict(frame), expected)
    np.testing.assert_allclose(Stream(regressor.model_).chunk(U[None])[0, :, 0], expected)
    export_onnx(regressor.model_, tmp_path / "rig.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "rig.onnx")
    kinds = {"tensor(float)": np.float32, "tensor(double)": np.float64}
    first, *states = session.get_inputs()
    feed = {one.name: np.zeros([1, *one.shape[1:]], kinds[one.type]) for one in states}
    found = session.run(None, {first.name: U[None].astype(kinds[first.type]), **feed})[0]
    np.testing.assert_allclose(found.ravel(), expected, atol=1e-3)


@pytest.mark.filterwarnings("ignore:X does not have valid feature names")
def test_runs_keep_their_form_and_first_outputs_set_the_state(regressor):
    assert [y.shape for y in regressor.predict([U[:50], U[:7, 0]])] == [(50,), (7,)]
    assert regressor.predict(torch.tensor(U).view(3, 300, 1)).shape == (3, 300)
    later = slice(500, 600)
    cold, warm = (regressor.predict(U[later], start) for start in (None, Y[later][:10]))
    assert abs(warm - Y[later]).max() < 0.5 * abs(cold - Y[later]).max()
    gappy = np.where(np.arange(900) % 9, Y, np.nan)
    assert regressor.score([U[:400], U[400:]], [gappy[:400], gappy[400:]]) > 0.99


def test_a_short_or_hopeless_record_gives_a_model_and_a_warning():
    with pytest.warns(ConvergenceWarning, match="no memory"):
        short = SignalRegressor().fit(X[:, :3], X[:, :3] @ [[1, 0], [2, 1], [0, -3]] + 7)
    np.testing.assert_allclose(short.predict([[1, 1, 1]]), [[10, 5]], atol=1e-6)
    with pytest.warns(ConvergenceWarning, match="constant"):
        SignalRegressor(steps=1).fit(U, RANDOM.normal(size=900))
    with pytest.raises(SpirulaError, match="more channels"):
        SignalRegressor().fit(U.reshape(3, 300), Y.reshape(3, 300))


def test_labels_keep_their_type_and_order_and_the_model_streams(classifier):
    found, probabilities = classifier.predict(X), classifier.predict_proba(X)
    assert found.dtype == np.int8
    assert found.tolist() == LABELS.tolist()
    ragged = classifier.predict_proba([X[0], X[1, :12], X[2, :, None]])
    np.testing.assert_allclose(ragged[[0, 2]], probabilities[[0, 2]], atol=1e-5)
    last = Stream(classifier.model_).chunk(torch.tensor(X[:1, :, None]))[0, -1].softmax(0)
    streamed = [last[classifier.model_.labels.index(str(label))] for label in classifier.classes_]
    np.testing.assert_allclose(streamed, probabilities[0], atol=1e-4)


@pytest.mark.parametrize(
    "settings", [SMALL, {"steps": 8, "width": 8, "blocks": 1}], ids=["bank", "stack"]
)
def test_fits_in_threads_repeat_and_leave_no_trace(settings, tmp_path, monkeypatch):
    def generators():
        legacy = np.random.get_state()  # noqa: NPY002
        return pickle.dumps([legacy, random.getstate(), torch.get_rng_state().numpy()])

    def probabilities(seed):
        return SequenceClassifier(**settings, random_state=seed).fit(X, LABELS).predict_proba(X)

    monkeypatch.chdir(tmp_path)
    before = generators()
    threads = joblib.Parallel(3, backend="threading")
    same, other, fresh = threads(map(joblib.delayed(probabilities), [0, 1, None]))
    with joblib.parallel_config("threading"):
        splits = TimeSeriesSplit(2)
        pipeline = make_pipeline(StandardScaler(), SignalRegressor(steps=1))
        assert cross_val_score(pipeline, U, Y, cv=splits, n_jobs=2).min() > 0.95
    np.testing.assert_array_equal(same, probabilities(0))
    assert not np.array_equal(same, other)
    assert not np.array_equal(same, fresh)
    assert generators() == before
    assert not os.listdir()  # noqa: PTH208


def test_a_search_in_processes():
    search = GridSearchCV(SequenceClassifier(**SMALL), {"causal": [False, True]}, cv=2, n_jobs=2)
    assert search.set_params(error_score="raise").fit(list(X), LABELS).best_score_ > 0.8


def test_an_option_that_clones_would_share_is_refused():
    with pytest.raises(SpirulaError, match="cannot hold 'out'"):
        SequenceClassifier(options={"out": "model"}).fit(X, LABELS)


def test_without_scikit_learn_the_import_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "sklearn", None)
    monkeypatch.delitem(sys.modules, "spirula.estimators")
    with pytest.raises(ImportError, match="pip install scikit-learn"):
        importlib.import_module("spirula.estimators")
