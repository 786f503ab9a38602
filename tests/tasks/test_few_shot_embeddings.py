"""Few-shot models of sounds and time series, and on a pretrained backbone."""

import csv
import sys
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import soundfile
import torch
from helpers import printed_json, spirula
from PIL import Image
from torch import nn

from spirula import Learner, SpirulaError, load
from spirula.models.pretrained import open_backbone
from spirula.tasks import predict
from spirula.tasks.few_shot import learning, sequences

SMALL = "--ways 3 --shots 1 --quiet"


@pytest.fixture(autouse=True)
def _small_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(learning, "_CHECKED_ROWS", 300)
    monkeypatch.setattr(sequences, "_PAIRS", 16)
    monkeypatch.setattr(sequences, "_POOL_CLASSES", 24)
    monkeypatch.setattr(sequences.SequenceTask, "validations", 1)
    open_backbone.cache_clear()


def labels_in(path):
    return {
        row["query"]: row["label"] for row in csv.DictReader(Path(path).read_text().splitlines())
    }


def gesture(kind, length):
    knots = np.random.default_rng(kind).normal(size=(2, 6))
    return np.stack([np.interp(np.linspace(0, 5, length), range(6), row) for row in knots], 1)


def test_a_new_gesture_from_one_example(capsys):
    random = np.random.default_rng(0)
    for name, kinds in (("known", range(8)), ("new", range(8, 11))):
        y, x = np.repeat(kinds, 4), np.full((4 * len(kinds), 90, 2), np.nan)
        for row, kind in zip(x, y, strict=True):
            length = random.integers(50, 91)
            row[:length] = gesture(kind, length) + random.normal(size=(length, 2)) / 9
        np.savez(f"{name}.npz", x=x, y=y)
    assert spirula(f"fit fewshot known.npz --out m --steps 10 {SMALL}") == 0
    assert printed_json(capsys, "eval m new.npz --episodes 50")["accuracy"] > 0.9
    assert spirula("run m new.npz --support new.npz --out labels.csv") == 0
    assert list(labels_in("labels.csv").values()) == list(map(str, y))

    # With as many channels as steps, only a flag tells the axes.
    square = np.stack([gesture(kind, 2) for kind in range(8, 14)])
    np.savez("square.npz", x=square.transpose(0, 2, 1), y=range(6))
    assert spirula("run m square.npz --support square.npz --channels-first --out first.csv") == 0
    chances = np.loadtxt("first.csv", delimiter=",", skiprows=1)[:, 2:]
    expected = predict("m", square, support=(square, np.arange(6)), probabilities=True)
    np.testing.assert_allclose(chances, expected, atol=1e-5)
    assert expected.argmax(1).tolist() == list(range(6))  # more classes than the fit's ways

    assert (
        spirula(
            f"fit fewshot known.npz --out n --embedding m --embedding-share 0 {SMALL} --steps 1"
        )
        == 0
    )
    assert torch.equal(
        *(load(name).embedding(torch.ones(1, *load(name).example_shape)) for name in "mn")
    )

    learner = Learner("m")
    learner.learn(gesture(20, 30), "wave")
    learner.learn(torch.tensor(gesture(21, 400)), "nod")
    assert learner.predict(gesture(21, 77).tolist())["nod"] > 0.5
    for example, message in ((np.zeros(9), "1 channels"), ([], "time,"), ("new.npz", "holds 12")):
        with pytest.raises(SpirulaError, match=message):
            learner.predict(example)


def tune(kind, rate, seconds):
    pitch = np.random.default_rng(kind).uniform(300, 3000, 3).repeat(int(seconds * rate / 3))
    return np.sin(2 * np.pi * pitch.cumsum() / rate) / 2


def test_a_new_sound_at_any_rate_and_loudness(capsys):
    for kind, take in np.ndindex(5, 2):
        Path(f"sounds/{kind}").mkdir(parents=True, exist_ok=True)
        soundfile.write(f"sounds/{kind}/{take}.wav", tune(kind, 8000, 0.3 + take / 9), 8000)
    assert spirula(f"fit fewshot sounds --out m --steps 10 {SMALL}") == 0
    soundfile.write("faint.flac", np.pad(tune(8, 22050, 0.5), 9000)[:, None] * [0.1, 0.05], 22050)
    soundfile.write("coarse.wav", tune(8, 4000, 0.5), 4000)
    learner = Learner("m")
    for kind in (7, 8, 9):
        learner.learn(tune(kind, 8000, 0.3), kind)
    assert learner.predict("faint.flac")[8] > 0.5
    assert sum(learner.predict(np.zeros(1)).values()) == pytest.approx(1)
    with pytest.raises(SpirulaError, match="at least 8000 Hz"):
        learner.predict("coarse.wav")
    assert spirula("fit fewshot sounds --image-size 9 --out n") == 1
    assert "the data is sequences" in capsys.readouterr().err


class Colours(nn.Module):
    """Stands in for a backbone: the mean colour of each quarter. It counts the images."""

    config, seen = None, 0

    def __init__(self):
        super().__init__()
        self.weights = nn.Parameter(torch.zeros(10**6))

    def forward(self, pixel_values):
        assert pixel_values.shape[1:] == (3, 12, 12)
        assert -1 <= pixel_values.min() < 0
        Colours.seen += len(pixel_values)
        return {"pooler_output": nn.functional.adaptive_avg_pool2d(pixel_values, 2)}


def write_photos():
    random = np.random.default_rng(0)
    for kind in range(8):
        Path(f"photos/{kind}").mkdir(parents=True)
        pattern = random.integers(230, size=(2, 2, 3)).repeat(8, 0).repeat(8, 1)
        for take in range(3):
            pixels = pattern + random.integers(25, size=pattern.shape)
            Image.fromarray(pixels.astype(np.uint8)).save(f"photos/{kind}/{take}.png")


def test_a_backbone_is_run_once_and_saved_by_name(monkeypatch, capsys):
    def fetch(name, revision, **settings):
        assert settings["use_kernels"] is settings["trust_remote_code"] is False
        if name != "maker/colours":
            raise OSError("no such repository")
        revisions.append(revision)
        return Colours(), {"missing_keys": []}

    settings, revisions = {"crop_size": {"height": 12}, "image_mean": 0.5, "image_std": 0.5}, []
    library = SimpleNamespace(
        __spec__=ModuleSpec("transformers", None),
        utils=SimpleNamespace(cached_file=lambda *_, **__: "snapshots/abc/config.json"),
        AutoModel=SimpleNamespace(from_pretrained=fetch),
        ImageProcessingMixin=SimpleNamespace(get_image_processor_dict=lambda *_, **__: [settings]),
    )
    monkeypatch.setitem(sys.modules, "transformers", library)
    write_photos()
    assert spirula(f"fit fewshot photos --embedding maker/colours --out m --steps 3 {SMALL}") == 0
    assert Colours.seen == 24
    assert sum(path.stat().st_size for path in Path("m").iterdir()) < 10**6
    assert (load("m").embedding.name, revisions[-1]) == ("maker/colours", "abc")
    assert printed_json(capsys, "eval m photos --episodes 20")["accuracy"] > 0.95
    assert spirula(f"fit fewshot photos --embedding maker/typo --out n {SMALL}") == 1
    assert "maker/typo is no folder" in capsys.readouterr().err


def test_a_real_backbone_in_a_folder(capsys):
    transformers = pytest.importorskip("transformers")
    config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[16], depths=[1])
    torch.manual_seed(0)
    transformers.ResNetModel(config).save_pretrained("net")
    Path("net/preprocessor_config.json").write_text('{"size": 16, "image_mean": [0.5, 0.5, 0.5]}')
    write_photos()
    assert spirula(f"fit fewshot photos --embedding net --out m --steps 1 {SMALL}") == 0
    assert (load("m").example_shape, load("m").features) == ((3, 16, 16), 16)
    assert printed_json(capsys, "eval m photos --episodes 20")["accuracy"] > 0.9
