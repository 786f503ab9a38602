"""The few-shot job, on generated images and vectors."""

import csv
import shutil
from collections import Counter

import numpy as np
import pytest
import torch
from helpers import assert_near, printed_json, spirula, trained
from PIL import Image
from torch import nn

from spirula import SNAIL, FewShotModel, Learner, SpirulaError, Stream, load
from spirula.tasks import FitFewShot, evaluate_fewshot, fit_fewshot
from spirula.tasks.few_shot.episodes import distort, draw_episodes
from spirula.tasks.few_shot.matcher import MatcherTask


def draw_classes(folder, classes, count, seed):
    """Each class is a pattern of blocks, seen through noise."""
    random = np.random.default_rng(seed)
    for name in classes:
        pattern = np.kron(random.integers(2, size=(4, 4, 3)), np.ones((5, 5, 1)))
        (folder / name).mkdir(parents=True)
        for index in range(count):
            pixels = (50 + 150 * pattern + random.normal(0, 40, pattern.shape)).clip(0, 255)
            Image.fromarray(pixels.astype(np.uint8)).save(folder / name / f"{index}.png")


@pytest.fixture(scope="module")
def _few_validations():
    """They would take most of the time of these short fits."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(MatcherTask, "validations", 2)
        yield


@pytest.fixture(scope="module")
def fitted(tmp_path_factory, _few_validations):
    folder = tmp_path_factory.mktemp("fewshot")
    draw_classes(folder / "train", [f"group{n % 2}/class{n}" for n in range(12)], 6, seed=0)
    draw_classes(folder / "new", ["=1+1", "b", "c"], 8, seed=1)
    flags = "--ways 4 --shots 2 --image-size 16 --steps 30 --embedding-share 0.9 --quiet"
    assert spirula(f"fit fewshot {folder}/train --out {folder}/model {flags}") == 0
    return folder


@pytest.fixture(autouse=True)
def _in_scratch_folder(tmp_path, monkeypatch, fitted):
    monkeypatch.chdir(tmp_path)
    for name in ("train", "new", "model"):
        shutil.copytree(fitted / name, tmp_path / name)


@pytest.mark.parametrize("temporal", ["tc", "rtf"])
def test_many_queries_on_one_prefix_equal_one_query_an_episode(temporal):
    snail = SNAIL(9, 3, 7, "attention(4, 2) tc(3) attention(2, 5) tc(2)", temporal=temporal)
    model = trained(FewShotModel(nn.Linear(5, 6), snail, [5])).double()
    examples, weights = torch.randn(40, 5), torch.randn(4, 6, 3, dtype=torch.float64)
    drawn = draw_episodes(np.random.default_rng(0), np.full(8, 5), 4, ways=3, shots=2, queries=2)
    support, labels, queries, _ = map(torch.from_numpy, drawn)

    pool = model.embed(examples)
    shared = model.answer(pool[queries], model.remember(pool[support], labels))
    alone = []
    for episode, query in np.ndindex(4, 6):
        known = model.tokens(model.embed(examples[support[episode]]), labels[episode])
        asked = model.tokens(model.embed(examples[queries[episode, query], None]))
        alone.append(snail(torch.cat([known, asked])[None])[0, -1])
    results = []
    for logits in (shared, torch.stack(alone).view(4, 6, 3)):
        gradients = torch.autograd.grad(logits, list(model.parameters()), weights)
        results.append(torch.cat([part.flatten() for part in (logits, *gradients)]))
    assert_near(*results, 1e-9)


def test_episodes_use_each_example_once_and_evenly():
    counts = np.array([4, 9, 5, 4])
    owner = np.repeat(np.arange(4), counts)
    drawn = draw_episodes(np.random.default_rng(0), counts, 3000, ways=3, shots=3, queries=1)
    for support, labels, queries, answers in zip(*drawn, strict=True):
        assert len({*support, *queries}) == 12
        assert (owner[support] == owner[queries][np.argsort(answers)][labels]).all()
    uses = Counter(drawn.queries[owner[drawn.queries] == 1].tolist())
    assert len(uses) == 9
    assert max(uses.values()) < 1.3 * min(uses.values())
    assert 0.3 < (drawn.labels[:, -1] == 0).mean() < 0.37


def test_poses_are_the_eight_symmetries_of_a_square():
    image = torch.arange(9.0).view(1, 1, 3, 3)
    posed = distort(image.expand(8, -1, -1, -1), torch.arange(8), 0).round()
    expected = [side.rot90(turns, (2, 3)) for side in (image, image.flip(3)) for turns in range(4)]
    assert sorted(posed.flatten(1).tolist()) == sorted(torch.cat(expected).flatten(1).tolist())


def test_new_classes_from_one_example(tmp_path, capsys):
    for name in ("=1+1", "b", "c"):
        (tmp_path / "support" / name).mkdir(parents=True)
        shutil.move(tmp_path / "new" / name / "0.png", tmp_path / "support" / name)
    assert spirula("run model new --support support --out labels.csv") == 0
    rows = list(csv.DictReader((tmp_path / "labels.csv").read_text(encoding="utf-8").splitlines()))
    assert len(rows) == 21
    assert all(row["query"].startswith(row["label"]) for row in rows)
    assert rows[0]["label"] == "'=1+1"
    result = printed_json(capsys, "eval model new --ways 3 --shots 2 --episodes 50")
    assert result["accuracy"] > 0.95
    assert printed_json(capsys, "inspect model new")["type"] == "FewShotModel"


def test_a_prediction_changes_nothing_and_depends_on_no_other():
    learner, queries = Learner("model"), [f"new/{name}/5.png" for name in ("b", "c", "=1+1")]
    with pytest.raises(SpirulaError, match="no example yet"):
        learner.predict(queries[0])
    learner.learn("new/b/0.png", ("any", 1))
    learner.learn(Image.open("new/c/0.png"), None)
    first, together = learner.predict(queries[0]), learner.probabilities(queries)
    assert list(first) == [("any", 1), None]
    assert first["any", 1] > 0.5
    assert sum(first.values()) == pytest.approx(1)
    assert learner.predict(queries[0]) == first
    assert_near(torch.cat([learner.probabilities([query]) for query in queries]), together, 1e-5)

    learner.learn(queries[2], 3)
    learner.learn(queries[2], 4)
    before = learner.predict(queries[0])
    for example, label, message in ((queries[0], 5, "tells 4 classes"), (np.zeros(3), 3, "shape")):
        with pytest.raises(SpirulaError, match=message):
            learner.learn(example, label)
    assert learner.predict(queries[0]) == before


def test_a_stream_forks_one_support_set_for_many_queries():
    model, labels = load("model"), torch.tensor([[0, 1, 2]])
    support, queries = torch.randn(2, 1, 3, model.features)
    stream = Stream(model)
    stream.chunk(model.tokens(support, labels))
    stream.select([0, 0, 0])
    expected = model.answer(queries, model.remember(support, labels))[0]
    assert_near(stream.step(model.tokens(queries[0])), expected, 1e-4)


class Rescale(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.ones(12))

    def forward(self, x):
        return x * self.scale


def test_ready_made_vectors_and_a_module_of_your_own(capsys):
    """Half of the features are loud noise, which only a trained embedding can ignore."""
    random = np.random.default_rng(0)
    for name in ("known", "unseen"):
        y = np.arange(400) // 8
        x = np.c_[random.normal(size=(50, 6))[y], 3 * random.normal(size=(400, 6))]
        np.savez(f"{name}.npz", x=x, y=y)
    assert spirula("fit fewshot known.npz --out plain --window 26 --steps 3 --quiet") == 0
    plain = printed_json(capsys, "eval plain unseen.npz --episodes 200")
    assert 0.2 < plain["accuracy"] - plain["interval"] < 0.5

    options = FitFewShot("known.npz", out="own", steps=60, learning_rate=0.1, quiet=True)
    fit_fewshot(options, embedding=Rescale())
    with pytest.raises(SpirulaError, match="your own Rescale"):
        load("own")
    assert (
        evaluate_fewshot(load("own", external=Rescale()), "unseen.npz", episodes=200)["accuracy"]
        > 0.9
    )


def test_the_mini_imagenet_preset():
    flags = "--preset mini-imagenet --ways 2 --shots 1 --steps 2 --embedding-share 0.5 --quiet"
    assert spirula(f"fit fewshot new --validation new --out photos {flags}") == 0
    model = load("photos")
    assert (model.example_shape, model.features) == ((3, 84, 84), 384)
    assert [block.k_size for block in list(model.snail.network)[:-1:2]] == [64, 256, 512]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("fit fewshot train --shots 6 --out m", "group0/class0"),
        ("fit fewshot new --out m", "has 3 classes"),
        ("fit fewshot broken --ways 2 --out m", "3.png"),
        ("fit fewshot train --ways 1 --out m", "ways must be"),
        ("fit fewshot train --stack lstm(3) --out m", "lstm(3)"),
        ("fit fewshot train --embedding vgg --out m", "vgg"),
        ("eval model v.npz", "takes images"),
        ("eval model none.npz", "none.npz does not exist"),
        ("fit fewshot v.npz --image-size 9 --out m", "image_size cannot be set"),
        ("eval model new", "too few for 4 ways"),
        ("eval model train --ways 5", "at most 4"),
        ("eval model train --rows 0:5", "--rows does not apply"),
        ("run model new --out m", "--support"),
        ("run model new --support train --out m.csv", "at most 4"),
        ("export model --out m.onnx", "without a window"),
    ],
)
def test_bad_input_is_named_before_any_work(line, message, capsys, tmp_path):
    shutil.copytree("train", "broken")
    np.savez("v.npz", x=np.zeros((9, 2)), y=np.arange(9))
    (tmp_path / "broken/group1/class1/3.png").write_bytes(b"not an image")
    assert spirula(line) == 1
    assert message in capsys.readouterr().err
    assert not list(tmp_path.glob("m.*"))
    assert not (tmp_path / "m").exists()


def test_vectors_with_a_large_common_mean(capsys):
    random, y = np.random.default_rng(0), np.arange(400) // 8
    for name in ("known", "unseen"):
        x = 50 + random.normal(size=(50, 24))[y] + random.normal(size=(400, 24)) / 3
        np.savez(f"{name}.npz", x=x, y=y)
    for out, flags in (("learned", "--steps 1"), ("matcher", "--window 26 --steps 20")):
        assert spirula(f"fit fewshot known.npz --out {out} {flags} --quiet") == 0
        assert printed_json(capsys, f"eval {out} unseen.npz --episodes 200")["accuracy"] > 0.98
