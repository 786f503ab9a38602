import csv
import io
import sys

import numpy as np
import pytest
import soundfile
import torch
from helpers import assert_near, printed_json, spirula, trained

from spirula import Classifier, SpirulaError, Stream, load

SMALL = "--width 8 --blocks 1 --quiet"


def write_tones(path, count, seed):
    """Two channels of a slow or a fast tone, of unequal lengths, far from zero."""
    random, lines = np.random.default_rng(seed), ["@classLabel true =slow fast\n@data\n"]
    for index in range(count):
        phase = np.arange(random.integers(20, 40)) * (0.3, 1.5)[index % 2] + random.uniform(0, 6)
        channels = (",".join(map(str, 1e6 + wave(phase))) for wave in (np.sin, np.cos))
        lines.append(":".join([*channels, ("=slow", "fast")[index % 2]]) + "\n")
    path.write_text("".join(lines))


@pytest.fixture(scope="module")
def fitted(tmp_path_factory):
    folder = tmp_path_factory.mktemp("classify")
    write_tones(folder / "train.ts", 50, 0)
    write_tones(folder / "test.ts", 30, 1)
    assert (
        spirula(f"fit classify {folder}/train.ts --out {folder}/model --steps 80 --causal {SMALL}")
        == 0
    )
    return folder


@pytest.fixture
def here(fitted, monkeypatch):
    monkeypatch.chdir(fitted)
    return fitted


def test_eval_and_run(here, capsys, tmp_path):
    result = printed_json(capsys, "eval model test.ts")
    assert (result["accuracy"], result["confusion"]) == (1, [[15, 0], [0, 15]])
    assert spirula("eval model test.ts") == 0
    assert "true \\ predicted" in capsys.readouterr().out
    assert spirula(f"run model test.ts --out {tmp_path}/labels.csv") == 0
    header, *rows = csv.reader((tmp_path / "labels.csv").read_text().splitlines())
    assert header == ["query", "label", "'=slow", "fast"]
    assert [row[1] for row in rows] == ["'=slow", "fast"] * 15
    assert [float(row[2]) + float(row[3]) for row in rows] == pytest.approx([1] * 30)
    assert spirula(f"inspect model --out {tmp_path}/model.png") == 0


def test_a_pipe_gets_a_running_answer(here, monkeypatch, capfdbinary):
    x = 1e6 + torch.randn(1, 25, 2, dtype=torch.float64)
    text = "".join(f"{a},{b}\n" for a, b in x[0].tolist())
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(text.encode())))
    assert spirula("run model -") == 0
    answers = np.loadtxt(io.BytesIO(capfdbinary.readouterr().out), delimiter=",")
    for steps in (1, 25):
        assert_near(answers[steps - 1], load("model").logits(x[:, :steps])[0].softmax(0), 1e-4)


@pytest.mark.parametrize("options", [{}, {"prenorm": False}, {"norm": "layer"}, {"frame": 3}])
def test_padding_changes_no_prediction_and_no_statistic(options):
    x, lengths, results = torch.randn(3, 30, 2), torch.tensor([30, 7, 16]), []
    for more, filler in ((0, 0.0), (50, torch.nan)):
        torch.manual_seed(0)
        model = trained(Classifier(2, "abc", width=8, blocks=2, state_size=4, **options))
        padded = torch.nn.functional.pad(x, (0, 0, 0, more))
        padded[torch.arange(30 + more) >= lengths[:, None]] = filler
        logits = model.logits(padded, lengths)
        gradients = torch.autograd.grad(logits.square().sum(), list(model.parameters()))
        results.append([logits, torch.cat([g.flatten() for g in gradients]), *model.buffers()])
    for actual, expected in zip(*results, strict=True):
        assert_near(actual, expected, 1e-4)
    model.eval()
    assert_near(model.logits(padded, lengths)[1], model.logits(x[1:2, :7])[0], 1e-4)


def test_only_a_causal_classifier_streams():
    with pytest.raises(SpirulaError, match="--causal"):
        Stream(Classifier(1, "ab"))
    with pytest.raises(SpirulaError, match="eval"):
        Classifier(1, "ab", bidirectional=False).init_state(1)


def test_recordings(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for index in range(12):
        (folder := tmp_path / "sounds" / ("low", "high")[index % 2]).mkdir(
            parents=True, exist_ok=True
        )
        tone = np.sin(np.arange(400 + 30 * index) * (0.2, 1.1)[index % 2]) / 2
        soundfile.write(folder / f"{index}.wav", tone, 8000)
    assert spirula(f"fit classify sounds --out model --steps 60 --precision bfloat16 {SMALL}") == 0
    assert printed_json(capsys, "eval model sounds")["accuracy"] == 1
    assert spirula("run model sounds/low/0.wav --out one.csv") == 0
    soundfile.write(folder / "odd.wav", tone, 16000)
    for line in ("fit classify sounds --out other", "eval model sounds"):
        assert spirula(line) == 1
        assert "odd.wav is at 16000 Hz" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("line", "content", "message"),
    [
        ("fit classify {} --out m", "1,2:a\n3,4:a", "single class, 'a'"),
        ("fit classify {} --out m", "1,2:a\n3:4:b", "Line 3 of"),
        ("fit classify {} --out m --steps 2 --epochs 1", "", "only one of"),
        ("fit classify {} --out m --width 10000000", "1,2:a\n3,4:b", "GiB"),
        ("fit classify {} --out m --track abacus", "", "track must be"),
        ("eval model {}", "1:2:fast\n1:2:other", "Line 3 of"),
        ("eval model {}", "1:2:other", "label 'other'"),
        ("eval model {}", "1,2:fast", "1 channels"),
        ("eval model {}", "1e300:1:fast", "overflows"),
        ("eval model {} --rows 1:", "", "--rows does not apply"),
    ],
)
def test_bad_input(line, content, message, here, tmp_path, capsys):
    (tmp_path / "bad.ts").write_text("@data\n" + content)
    assert spirula(line.format(tmp_path / "bad.ts")) == 1
    assert message in capsys.readouterr().err
    assert not (here / "m").exists()


def test_a_class_that_lies_in_a_place_is_found_from_50_examples(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    random, labels = np.random.default_rng(0), np.arange(50) % 2
    for name in ("train", "test"):
        places = np.arange(100) - 35 - 30 * labels[:, None] - random.normal(0, 3, (50, 1))
        np.savez(
            name, x=3 * np.exp(-(places**2) / 9) + random.normal(0, 0.3, places.shape), y=labels
        )
    assert spirula("fit classify train.npz --out model --steps 400 --blocks 2 --quiet") == 0
    assert printed_json(capsys, "eval model test.npz")["accuracy"] >= 0.96


def test_channels_may_come_first(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    x, y = np.random.default_rng(0).normal(size=(8, 2, 30)), np.arange(8) % 2
    np.savez("first.npz", x=x, y=y)
    np.savez("last.npz", x=x.transpose(0, 2, 1), y=y)
    fit = f"fit classify first.npz --out model --steps 2 {SMALL}"
    assert spirula(fit) == 1
    assert "--channels-first" in capsys.readouterr().err
    assert spirula(f"{fit} --channels-first") == 0
    first, last = (printed_json(capsys, f"eval model {name}.npz") for name in ("first", "last"))
    assert first == last
    assert spirula("eval model first.npz --channels-last") == 1
    assert "30 channels, but the model has 2" in capsys.readouterr().err


@pytest.mark.parametrize("scale", [0.013, 7])
def test_quantities_are_not_classes(scale, tmp_path, capsys):
    (tmp_path / "a.csv").write_text("".join(f"{n % 110 * scale},1,{n},2\n" for n in range(140)))
    assert spirula(f"fit classify {tmp_path}/a.csv --out {tmp_path}/model {SMALL}") == 1
    assert "look like quantities" in capsys.readouterr().err


@pytest.mark.parametrize(("labels", "status"), [("walk Walk", 1), ("run. run", 1), ("AA Aa aa", 0)])
def test_a_word_that_is_spelt_twice_is_not_two_classes(labels, status, tmp_path, capsys):
    (tmp_path / "a.csv").write_text("".join(f"{label},1,3,2\n" for label in labels.split()) * 4)
    assert spirula(f"fit classify {tmp_path}/a.csv --out {tmp_path}/model {SMALL}") == status
    assert ("Spell them alike" in capsys.readouterr().err) == bool(status)
