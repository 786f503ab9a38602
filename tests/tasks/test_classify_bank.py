"""The bank of fixed filters, which is the default for small sets."""

import numpy as np
import pytest
import torch
from helpers import assert_near, fitted_bank, printed_json, spirula

from spirula import Classifier, SpirulaError, Stream, load
from spirula.models import BankClassifier
from spirula.tasks import fit_classifier, predict, run_classifier
from spirula.tasks.classify import ridge

NARROW = {"method": "bank", "width": 32, "quiet": True}


def bumps(count, seed, noise=0.3):
    """The class is where a bump is."""
    random, labels = np.random.default_rng(seed), np.arange(count) % 2
    places = np.arange(100) - 35 - 30 * labels[:, None] - random.normal(0, 3, (count, 1))
    return 3 * np.exp(-(places**2) / 9) + random.normal(0, noise, places.shape), labels


def test_the_default_fit_saves_scores_resumes_and_is_inspected(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for seed, name in enumerate(("train", "test")):
        x, y = bumps(30, seed)
        np.savez(name, x=1e6 + x, y=y)
    fit = "fit classify train.npz --out model --validation test.npz"
    assert spirula(fit) == 0
    assert "validation error 0," in capsys.readouterr().err
    assert isinstance(model := load("model"), BankClassifier)
    assert printed_json(capsys, "eval model test.npz")["accuracy"] == 1
    assert run_classifier(model, 1e6 + x, "labels.csv") == 30
    assert spirula("inspect model") == 0
    assert spirula(f"{fit} --resume") == 0
    for other in ("--seed 1", "--steps 2"):
        assert spirula(f"{fit} --resume {other}") == 1
        assert "resume" in capsys.readouterr().err
    assert torch.equal(load("model").bank.head.weight, model.bank.head.weight)


def test_an_option_of_the_stack_selects_it():
    assert type(fit_classifier(*bumps(8, 0), steps=1, blocks=1, quiet=True)) is Classifier
    with pytest.raises(SpirulaError, match="steps applies only to a stack"):
        fit_classifier(*bumps(8, 0), method="bank", steps=1)
    with pytest.raises(SpirulaError, match="multiple of 32"):
        fit_classifier(*bumps(8, 0), method="bank", width=20)


def test_a_causal_bank_streams():
    model, x = fitted_bank(causal=True), torch.randn(2, 300, 2)
    running = Stream(model, 2).chunk(x)
    for steps in (1, 9, 300):
        assert_near(running[:, steps - 1], model.logits(x[:, :steps]), 1e-4)
    with pytest.raises(SpirulaError, match="--causal"):
        Stream(fitted_bank())


def test_probabilities_are_as_sure_as_the_labels_are_right():
    x, y = bumps(1000, 1, noise=2.5)
    model = fit_classifier(*bumps(200, 0, noise=2.5), **NARROW)
    chances = predict(model, x, probabilities=True)
    accuracy = (chances.argmax(1) == y).mean()
    assert 0.65 < accuracy < 0.95
    assert chances.max(1).mean() == pytest.approx(accuracy, abs=0.07)


def test_one_telling_input_among_many_with_unequal_lengths():
    random = np.random.default_rng(0)
    x = [random.normal(size=(random.integers(30, 90), 12)) for _ in range(120)]
    for row, sequence in enumerate(x):
        sequence[:, 7] += 1.5 * np.sin(np.arange(len(sequence)) * (0.4, 1.2)[row % 2] + row)
        sequence[:, 3] = 5  # a sensor that is stuck
    y = np.arange(120) % 2
    assert (predict(fit_classifier(x[:40], y[:40], quiet=True), x[40:]) == y[40:]).mean() > 0.95


@pytest.mark.parametrize("x", [np.eye(2, 5), np.zeros((4, 3)), np.arange(4.0)[:, None]])
def test_the_least_of_data_gives_finite_probabilities(x):
    model = fit_classifier(x, np.arange(len(x)) % 2, **NARROW)
    assert np.isfinite(predict(model, x, probabilities=True)).all()


def test_left_out_logits_are_those_of_a_fit_without_the_example(monkeypatch):
    features, targets = torch.randn(12, 30), torch.eye(3).repeat(4, 1)
    features -= features.mean(0)
    monkeypatch.setattr(ridge, "_PENALTIES", torch.tensor([0.3], dtype=torch.float64))
    monkeypatch.setattr(ridge, "_calibrate", lambda *_: (1.0, 0.0))
    x, y = features[1:] - features[1:].mean(0), targets[1:]
    penalty = 0.3 * features.square().sum(1).mean()
    weight = torch.linalg.solve(x.T @ x + penalty * torch.eye(30), x.T @ y)
    expected = (features[0] - features[1:].mean(0)) @ weight + y.mean(0)
    assert_near(ridge.ridge(features, targets).held_out[0], expected, 1e-4)


def test_interleaved_quantities_are_read_side_by_side():
    def logged(count, seed):
        x, y = bumps(count, seed)
        loud = 300 + 30 * np.random.default_rng(seed).normal(size=x.shape)
        return np.stack([x, loud, -loud], axis=2).reshape(count, -1), y

    model, (x, y) = fit_classifier(*logged(20, 0), quiet=True), logged(40, 1)
    assert model.frame == 3
    assert (predict(model, x) == y).mean() > 0.9


def test_a_class_may_be_a_constant_level():
    levels = np.random.default_rng(0).uniform(0, 3, 160)
    x, y = np.repeat(levels[:, None], 20, axis=1), levels.astype(int)
    assert (predict(fit_classifier(x[:80], y[:80], **NARROW), x[80:]) == y[80:]).mean() > 0.9
