"""Every fit on data in memory, without a folder."""

import io
import os
import tempfile

import numpy as np
import pandas as pd
import polars as pl
import pytest
import soundfile
import torch

from spirula import SpirulaError, load
from spirula.data.sequences import read_examples
from spirula.tasks import (
    Audio,
    FitSignal,
    FitText,
    evaluate_classifier,
    evaluate_fewshot,
    evaluate_signal,
    evaluate_text,
    fit_classifier,
    fit_fewshot,
    fit_policy,
    fit_signal,
    fit_text,
    predict,
)

BRIEF = {"steps": 3, "quiet": True}
TINY_TEXT = {"width": 8, "blocks": 1, "state_size": 2, "context": 16, **BRIEF}
RANDOM = np.random.default_rng(0)
U = RANDOM.normal(size=1200)
Y = np.convolve(U, [0.5, 0.3, 0.2])[:1200]
LABELS = np.arange(12) % 2 * 7
X = RANDOM.normal(size=(12, 20)) + LABELS[:, None]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))


def same_weights(one, other):
    ours, theirs = one.state_dict(), other.state_dict()
    return ours.keys() == theirs.keys() and all(torch.equal(ours[k], theirs[k]) for k in ours)


def test_signal_arrays_give_the_files_model_and_predictions_keep_their_form():
    model = fit_signal(U, Y, **BRIEF)
    assert not os.listdir()  # noqa: PTH208
    np.savez("rig.npz", u=U, y=Y)
    assert same_weights(model, fit_signal(FitSignal("rig.npz", ["u"], ["y"], out="m", **BRIEF)))
    expected = predict(model, U)
    np.testing.assert_allclose(expected[5:], Y[5:], atol=1e-2)
    for form in (U.tolist(), U[:, None], torch.tensor(U), pd.Series(U), pl.DataFrame({"u": U})):
        np.testing.assert_array_equal(predict("m", form), expected)
    first, second = predict(model, [U[:100], U[:50]])
    np.testing.assert_allclose(first[:50], second, atol=1e-6)
    stacked = predict(model, U.reshape(3, 400, 1))
    np.testing.assert_allclose(stacked[1, :, 0], predict(model, U[400:800]), atol=1e-6)


def test_a_frames_columns_are_matched_by_name():
    frame = pd.DataFrame({"a": U, "b": U[::-1]})
    model = fit_signal(frame, Y, **BRIEF)
    assert evaluate_signal(model, frame[["b", "a"]], target=Y)["fit"] > 99
    np.testing.assert_array_equal(predict(model, frame[["b", "a"]]), predict(model, frame))


def test_audio_in_memory_gives_the_files_model():
    dry = (RANDOM.normal(size=8000) * 3000).astype(np.int16)
    wet = np.tanh(np.convolve(dry / 2**14, [0.5, 0.3])[:8000]).astype(np.float32)
    soundfile.write("dry.wav", dry, 8000)
    soundfile.write("wet.wav", wet, 8000, "FLOAT")
    model = fit_signal(Audio(dry, 8000), wet, **BRIEF)
    assert model.sample_rate == 8000
    assert same_weights(model, fit_signal("dry.wav", "wet.wav", **BRIEF))
    np.testing.assert_array_equal(predict(model, Audio(dry, 8000)), predict(model, "dry.wav"))
    assert predict(model, Audio(dry[:1001], 11025)).shape == (1001,)


def test_sequences_read_alike_in_every_form():
    columns = {f"t{step}": X[:, step] for step in range(20)}
    padded = np.pad(X, ((0, 0), (0, 3)), constant_values=np.nan)
    for form in (
        (torch.tensor(X), torch.tensor(LABELS)),
        (X.tolist(), LABELS.tolist()),
        (list(X), LABELS[:, None].astype(float)),
        (padded, pd.Series(LABELS, dtype="category")),
        (pd.DataFrame(X), pl.Series(LABELS)),
        (pd.DataFrame({"sample_id": range(12), **columns, "kind": LABELS}), "kind"),
        pl.DataFrame({"label": LABELS, **columns}),
        pl.DataFrame({"series": X.tolist(), "label": LABELS}),
        {"x": np.nan_to_num(padded), "y": LABELS, "lengths": [20] * 12},
    ):
        examples = list(read_examples(form))
        assert [example.label for example in examples] == list(map(str, LABELS))
        np.testing.assert_array_equal([example.parts[0] for example in examples], X[..., None])
    (example,) = read_examples([np.ones((2, 9))], labelled=False, channels=2)
    assert example.parts[0].shape == (9, 2)


def test_a_classifier_predicts_labels_of_the_type_that_it_was_given():
    model = fit_classifier(X, LABELS, steps=15, quiet=True)
    assert not os.listdir()  # noqa: PTH208
    assert predict(model, X).tolist() == LABELS.tolist()
    assert predict(model, [X[0, :15], X[1]], probabilities=True).shape == (2, 2)
    assert evaluate_classifier(model, (X, LABELS))["accuracy"] == 1


def test_text_and_token_ids(tmp_path):
    text = "tick tock\n" * 40
    model = fit_text(text, **TINY_TEXT)
    ids = fit_text(torch.arange(400) % 5, validation=[1, 2, 3], **TINY_TEXT)
    assert not os.listdir()  # noqa: PTH208
    (tmp_path / "book.txt").write_text(text)
    fit_text(FitText("book.txt", out="m", **TINY_TEXT))
    assert same_weights(model, load("m"))
    assert evaluate_text(model, text.encode()) == evaluate_text(model, "book.txt")
    assert isinstance(predict(model, "tick", tokens=4), str)
    assert predict(ids, [1, 2], tokens=4).shape == (4,)
    with pytest.raises(SpirulaError, match=r"Cannot read my book\.txt"):
        evaluate_text(model, "my book.txt")


def test_few_shot_data_and_a_policy():
    frame = pd.DataFrame({"day": np.arange(1200) // 30, "u": U, "y": Y})
    model = fit_fewshot(frame, task="day", target="y", **BRIEF)
    figures = evaluate_fewshot(model, pl.DataFrame(frame.to_dict("list")), episodes=10)
    labels = np.arange(24) % 6
    sizes = {"ways": 2, "shots": 1, "steps": 2, "quiet": True}
    assert fit_fewshot(RANDOM.normal(size=(24, 4)), labels, **sizes).example_shape == (4,)
    images = fit_fewshot(RANDOM.random((24, 16, 16, 3)), labels, image_size=16, **sizes)
    assert images.example_shape == (3, 16, 16)
    assert not fit_policy("bandit", pulls=4, trials=16, **BRIEF).training
    assert not os.listdir()  # noqa: PTH208
    frame.to_csv("days.csv", index=False)
    assert figures["rmse"] == pytest.approx(
        evaluate_fewshot(model, "days.csv", episodes=10)["rmse"]
    )


def test_the_progress_bar_redraws_itself_where_standard_error_is_no_file(monkeypatch):
    monkeypatch.setattr("sys.stderr", cell := io.StringIO())
    fit_text("tick tock\n" * 40, **{**TINY_TEXT, "quiet": False})
    assert cell.getvalue().startswith("\rTraining")
    assert "\n" not in cell.getvalue()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: fit_signal(U), "target"),
        (lambda: fit_signal(None, Y), "Name the data"),
        (lambda: fit_signal(U, Y[:-1]), "differ in length"),
        (lambda: fit_signal(U, Y, step=3), "no option 'step'. Did you mean 'steps'"),
        (lambda: fit_signal(U, Y, resume=True), "resume needs a folder"),
        (lambda: fit_signal(U, Y, steps=[1, 2]), "steps takes one value"),
        (lambda: fit_signal(pd.DataFrame(), Y), "no columns of numbers"),
        (lambda: fit_signal(U, Y, out=3), "path of a folder"),
        (lambda: fit_signal(U, Audio(Y, 8000)), "must be Audio too"),
        (lambda: fit_signal(FitText("book.txt")), "takes FitSignal"),
        (lambda: fit_classifier(X), "no labels"),
        (lambda: fit_classifier(X, LABELS[1:]), "12 examples in the data, but 11 labels"),
        (lambda: fit_classifier(X, np.eye(12)), "one value for each example"),
        (lambda: fit_classifier(X, [None, *LABELS[1:]]), "Example 0 of the data has no label"),
        (lambda: fit_classifier(X * 1j, LABELS), "complex"),
        (lambda: fit_classifier(X[:, 0], LABELS), r"must be \(examples, time\)"),
        (lambda: fit_classifier(X.reshape(12, 2, 10), LABELS), "more channels than steps"),
        (lambda: fit_classifier(object(), LABELS), "real numbers"),
        (lambda: fit_text(U), "whole numbers"),
        (lambda: fit_text({"a": 1}), "real numbers"),
        (lambda: fit_fewshot(X), "needs a label"),
        (lambda: fit_fewshot(X, task="day", target="y"), "data frame"),
        (lambda: predict(X, X), "a model or its folder"),
        (lambda: predict(torch.nn.GELU(), X), "does not take a GELU"),
    ],
)
def test_wrong_input_is_named(call, message):
    with pytest.raises(SpirulaError, match=message):
        call()
