"""Few-shot models that learn from many tasks: tables, functions and fixed vectors."""

import csv
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
import torch.nn.functional as F
from helpers import assert_near, printed_json, spirula
from scipy.optimize import minimize

from spirula import FewShotModel, Learner, SpirulaError, Stream, load
from spirula.data.task_tables import read_task_rows
from spirula.models.mixed_model import MixedModel
from spirula.models.plain_fits import logistic_regression, ridge_regression
from spirula.tasks import FitFewShot, evaluate_fewshot, fit_fewshot, predict
from spirula.tasks.few_shot import fit, learning, sizing
from spirula.tasks.few_shot.episodes import split_rows

SMALL = "--stack mlp(16)attention(16,16,2)mlp(16) --quiet"


def write(path, header, rows):
    Path(path).write_text("\n".join(",".join(map(str, row)) for row in [header, *rows]) + "\n")


def read(path):
    return list(csv.DictReader(Path(path).read_text().splitlines()))


def sensors(count, seed):
    """Each has an offset and a gain of its own, on a curve that no line fits."""
    random, rows = np.random.default_rng(seed), []
    for name in range(count):
        x, (offset, gain) = random.uniform(-2, 2, 14), random.normal((1e5, 3), (5, 0.5))
        y = offset + gain * x**2 + random.normal(0, 0.3, 14)
        rows += [[f"s{name}", *pair] for pair in zip(x, y, strict=True)]
    return [rows[place] for place in random.permutation(len(rows))]


@pytest.fixture(scope="module", autouse=True)
def _small_validations():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(learning, "_CHECKED_ROWS", 1500)
        patch.setattr(learning._Learning, "validations", 2)
        patch.setattr(sizing, "_SAMPLED_TASKS", 100)
        yield


@pytest.fixture(scope="module")
def fitted(tmp_path_factory, _small_validations):
    folder = tmp_path_factory.mktemp("tables")
    write(folder / "known.csv", ["sensor", "x", "y"], sensors(60, 0))
    write(folder / "later.csv", ["Sensor", "x", "y"], sensors(30, 1))
    flags = f"--task sensor --target y --missing -200 --steps 100 {SMALL}"
    assert spirula(f"fit fewshot {folder}/known.csv --out {folder}/model {flags}") == 0
    return folder


@pytest.fixture(autouse=True)
def _in_scratch_folder(tmp_path, monkeypatch, fitted):
    shutil.copytree(fitted, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)


def test_training_beats_the_ridge_and_spreads_hold(capsys):
    figures = printed_json(capsys, "eval model later.csv --episodes 300")
    others = figures["baselines"]
    assert (figures["shots"], figures["tasks"]) == (5, 30)
    assert figures["rmse"] < 0.5 * min(others["ridge"], others["untrained"])
    assert others["ridge"] < others["line"]
    assert 0.8 < figures["coverage"] < 0.99
    assert spirula("eval model later.csv --shots 2 --episodes 9") == 0
    assert "ridge" in capsys.readouterr().out
    assert printed_json(capsys, "inspect model later.csv")["type"] == "FewShotRegressor"


def test_run_answers_the_rows_without_a_target_as_a_learner_does():
    examples = [[x, 1e5 + 3 * x**2] for x in (-2, -1, 0, 1.5)]
    rows = [["=a", 1, ""], *(["=a", *row] for row in examples), ["1.10", 1, -200], ["=a", "", ""]]
    write("new.csv", ["sensor", "x", "y"], [*rows, ["1.1", 0, 5], ["=a", 2, "NA"]])
    assert spirula("run model new.csv --out predicted.csv") == 0
    first, alone, gap, last = read("predicted.csv")
    assert [(row["row"], row["sensor"]) for row in (first, alone)] == [("0", "'=a"), ("5", "1.10")]
    assert gap["y"] == gap["y spread"] == ""

    def assert_same(row, estimate):
        found = float(row["y"]), float(row["y spread"])
        assert found == pytest.approx(estimate, abs=1e-3)

    learner = Learner("model")
    assert_same(alone, learner.predict(1))
    for x, y in reversed(examples):
        learner.learn({"x": x}, y)
    assert_same(first, learner.predict([1]))
    assert_same(last, [part[1, 0].item() for part in learner.estimates([[0], [2]])])
    assert learner.predict(1).mean == pytest.approx(1e5 + 3, abs=2)
    for example, target, message in ((1, np.nan, "finite"), ({}, 1, "'x'"), (-200, 1, "gap")):
        with pytest.raises(SpirulaError, match=message):
            learner.learn(example, target)
    assert_same(first, learner.predict([1]))


def test_an_interrupted_fit_resumes_to_the_same_weights(monkeypatch):
    line = f"fit fewshot known.csv --task sensor --target y --steps 4 {SMALL} --out"
    losses = learning.LearningNumbers.losses

    def interrupted(task, step):
        if step.number == 3:
            raise SpirulaError("The power failed.")
        return losses(task, step)

    with monkeypatch.context() as patch:
        patch.setattr(learning.LearningNumbers, "losses", interrupted)
        assert spirula(f"{line} broken") == 1
    assert spirula(f"{line} broken --resume") == spirula(f"{line} whole") == 0
    torch.testing.assert_close(load("broken").state_dict(), load("whole").state_dict())


def test_whole_tasks_are_held_out():
    write("t.csv", ["task", "x", "y"], [[n % 16, n % 16, n / 7] for n in range(160)])
    options = FitFewShot("t.csv", out="m", task="task", target="y")
    source = sizing.learning_tasks(options).source
    training, held_out = (set(p.vectors[:, 0].tolist()) for p in (source.training, source.held_out))
    assert (len(training), len(held_out), training & held_out) == (14, 2, set())


def test_queries_are_never_examples():
    counts, tasks = np.array([4, 30, 9]), np.arange(900) % 3
    examples, queries = split_rows(np.random.default_rng(0), counts, tasks, 3, 4)
    assert (np.arange(3).repeat(counts)[np.c_[examples, queries]] == tasks[:, None]).all()
    assert not (examples[:, :, None] == queries[:, None]).any()
    assert set(queries.ravel()) == set(range(43))


def hidden_rule(random):
    x = random.normal(size=(20, 4))
    return x, np.where(x[:, random.integers(4)] > 0, "up", "down")


def test_a_rule_is_learned_from_a_function():
    options = FitFewShot(hidden_rule, shots=10, out="rule", steps=120, stack="mlp(4)", quiet=True)
    figures = evaluate_fewshot(fit_fewshot(options), hidden_rule, episodes=200)
    assert figures["accuracy"] > max(0.92, *figures["baselines"].values())
    learner = Learner("rule")
    for x, label in zip(*hidden_rule(np.random.default_rng(0)), strict=True):
        learner.learn(x, label)
    assert list(learner.predict(x)) == ["down", "up"]
    assert learner.predict(x)[label] > 0.5
    learner.learn(x + 9, "left")
    assert learner.predict(x + 9)["left"] > 0.5


@pytest.mark.parametrize("own_labels", [False, True])
def test_tables_of_labels(own_labels, capsys):
    random, rows = np.random.default_rng(0), []
    for task in range(24):
        for label, centre in enumerate(random.permutation([-5, 0, 5])):
            name = f"{task}-{label}" if own_labels else label - 1
            rows += [[task, centre + random.normal() / 3, name] for _ in range(5)]
    write("t.csv", ["id", "x", "kind"], rows)
    flags = f"--task id --target kind --shots 11 --steps 2 {SMALL}"
    assert spirula(f"fit fewshot t.csv --out m {flags}") == 0
    assert printed_json(capsys, "eval m t.csv --episodes 50")["accuracy"] > 0.9
    asked = [[task, x, "" if n % 5 == 0 else name] for n, (task, x, name) in enumerate(rows)]
    novel = [["novel", x, name] for x, name in zip(range(0, 50, 10), "abcde", strict=True)]
    write("new.csv", ["id", "x", "kind"], [*asked, *novel, ["novel", 31, ""], ["unseen", 0, ""]])
    assert spirula("run m new.csv --out labels.csv") == 0
    *answers, new, unseen = read("labels.csv")
    assert [row["kind"] for row in answers] == [str(row[2]) for row in rows[::5]]
    assert (new["kind"], unseen["kind"] == "") == ("d", own_labels)
    predicted = ["" if label is None else str(label) for label in predict("m", "new.csv")]
    assert predicted == [row["kind"] for row in (*answers, new, unseen)]


def test_a_rule_that_all_tasks_share_is_fitted_on_all_their_rows():
    x = np.random.default_rng(0).normal(size=(400, 6))
    table = {"task": np.arange(400) // 10, "x": x, "y": x.sum(1) > 0}
    model = fit_fewshot(x, table["y"], task=table["task"], steps=1, quiet=True)
    figures = evaluate_fewshot(model, table, episodes=80)
    assert min(figures["accuracy"], figures["baselines"]["global"]) > 0.95
    assert figures["baselines"]["logistic"] < 0.8


def test_categories_gaps_constants_and_a_wild_value():
    random, count = np.random.default_rng(0), 400
    frame = pd.DataFrame({"day": np.arange(count) // 10, "x": random.normal(size=count), "k": 7.0})
    frame["site"], frame["code"] = random.choice(["in", "out"], count), list(map(hex, range(count)))
    frame["rare"] = np.where(random.random(count) < 0.9, np.nan, random.normal(size=count))
    frame["y"] = frame.x + 5 * (frame.site == "out") + frame.day % 3 + random.normal(0, 0.01, count)
    frame.loc[3, "y"] = -9999
    model = fit_fewshot(frame, "y", task="day", steps=1, quiet=True)
    assert (model.table.inputs, model.table.optional) == (["x", "k", "site", "rare"], [3])

    new = frame[10:20].assign(k=1e6, site=lambda rows: rows.site.str.upper())
    new.loc[17:, "y"] = np.nan
    mean, spread = predict(model, new, spreads=True)
    np.testing.assert_allclose(mean, frame.y[17:20], atol=0.1)
    learner = Learner(model)
    for _, row in new[:7].iterrows():
        learner.learn(row, row.y)
    query = dict(new.loc[19])
    assert learner.predict(query) == pytest.approx((mean[2], spread[2]), abs=1e-4)
    means = [learner.predict(query | {"site": site}).mean for site in ("in", "roof", "out")]
    assert means == sorted(means)
    with pytest.raises(SpirulaError, match="400 different texts"):
        fit_fewshot(frame, "y", task="day", input=["x", "code"])


def test_snail_learns_sinusoids_from_random_weights():
    def draw(random):
        x = random.uniform(-5, 5, 24)
        return x, random.uniform(0.1, 5) * np.sin(x + random.uniform(0, np.pi))

    model = fit_fewshot(draw, shots=12, steps=150, learning_rate=0.02, quiet=True)
    figures = evaluate_fewshot(model, draw, episodes=200)
    assert figures["rmse"] < min(figures["baselines"].values()) / 4


def test_the_mixed_model_finds_how_tasks_differ():
    random = torch.Generator().manual_seed(0)
    x, noise = torch.randn(2, 500, 12, 3, generator=random)
    direction = torch.tensor([1.0, -1, 0])
    slopes = 0.5 + torch.randn(500, 1, generator=random) * direction
    model = MixedModel(3, 1)
    model.fit(x, y := x @ slopes[..., None] + 2 + noise[..., :1] / 2)
    assert model.mean[:, 0].tolist() == pytest.approx([0.5, 0.5, 0.5, 2], abs=0.1)
    expected = F.pad(direction.outer(direction), (0, 1, 0, 1)) * 4
    assert_near(model.covariance[0].float(), expected, 0.15)
    assert (model(x[:, :4], y[:, :4], x[:, 4:]) - y[:, 4:]).std() < 0.65


def test_several_targets():
    def draw(random):
        x = random.normal(size=(9, 2))
        return x, x @ random.normal(size=(2, 2)) * [1, 100]

    model = fit_fewshot(FitFewShot(draw, out="m", steps=2, stack="mlp(4)", quiet=True))
    assert max(evaluate_fewshot(model, draw, episodes=20)["targets"].values()) < 1
    learner = Learner(model)
    for x in ([1, 0], [0, 1], [1, 1], [2, 3]):
        learner.learn(x, [x[0], 100 * x[1]])
    assert learner.predict([-1, 2]).mean == pytest.approx([-1, 200], rel=0.02)


def test_vectors_whose_loud_features_are_noise(capsys, monkeypatch):
    random, y = np.random.default_rng(0), np.arange(400) // 8
    for name in ("known", "unseen"):
        x = np.c_[random.normal(size=(50, 6))[y], 3 * random.normal(size=(400, 66))]
        np.savez(f"{name}.npz", x=x + random.normal(size=x.shape) / 9, y=y)
    assert spirula("fit fewshot known.npz --out m --steps 2 --quiet") == 0
    figures = printed_json(capsys, "eval m unseen.npz --episodes 100")
    assert figures["accuracy"] > 0.3 + max(
        figures["baselines"][k] for k in ("prototypes", "logistic")
    )
    with pytest.raises(SpirulaError, match="--window"):
        Stream(load("m"))

    # A matcher's run, as release 0.2.0 made them on vectors, goes on as one.
    line = "fit fewshot known.npz --out old --ways 2 --shots 1 --steps 1 --quiet"
    with monkeypatch.context() as patch:
        patch.setattr(fit, "_wants_matcher", lambda options: True)
        assert spirula(line) == 0
    assert spirula(f"{line} --resume") == 0
    assert isinstance(load("old"), FewShotModel)


def test_the_plain_fits_are_the_textbook_ones():
    random = torch.Generator().manual_seed(0)
    x, queries, y = torch.randn(3, 9, 4, generator=random, dtype=torch.float64)
    ones = F.pad(x, (0, 1), value=1)
    line = torch.linalg.solve(ones.T @ ones + torch.tensor([2.0] * 4 + [0.5]).diag(), ones.T @ y)
    found = ridge_regression(x[None], y[None], queries[None], torch.tensor([2, 0.5]))[0]
    assert_near(found, F.pad(queries, (0, 1), value=1) @ line, 1e-9)

    def loss(values):
        weights = torch.from_numpy(values).view(5, 3)
        fit = F.cross_entropy(ones @ weights, labels, reduction="sum")
        return float(fit + weights[:4].square().sum() / 2)

    labels = torch.arange(9) % 3
    weights = torch.from_numpy(minimize(loss, np.zeros(15)).x).view(5, 3)
    found = logistic_regression(x[None], F.one_hot(labels).double()[None], queries[None])[0]
    assert_near(found.softmax(1), (F.pad(queries, (0, 1), value=1) @ weights).softmax(1), 0.01)


def test_a_table_as_a_spreadsheet_saves_it():
    Path("t.csv").write_text("Day;id;a;b;;\n1.1;1;0,5;-200;;\n1.10;2;1,5;2,5;;\n;;;;;\n")
    rows = read_task_rows(Path("t.csv"), "day", (), ["b"], missing=-200)
    assert (rows.task_names, rows.inputs, rows.labels) == (["1.1", "1.10"], ["a"], None)
    np.testing.assert_equal(np.c_[rows.x, rows.y], [[0.5, np.nan], [1.5, 2.5]])


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("fit fewshot known.csv --target y --out m", "--task"),
        ("fit fewshot known.csv --task sensor --out m", "--target"),
        ("fit fewshot known.csv --task day --target y --out m", "'day'"),
        ("fit fewshot known.csv --task sensor --input y --target y --out m", "named twice"),
        (
            "fit fewshot known.csv --task sensor --target y --shots 14 --out m",
            "largest task has 14",
        ),
        ("fit fewshot known.csv --task sensor --target y --ways 3 --out m", "ways cannot be set"),
        ("fit fewshot known.csv --task sensor --target y --stack tc(4) --out m", "no order"),
        ("fit fewshot known.csv --task sensor --target y --stack mlp(3000000) --out m", "smaller"),
        ("eval model later.csv --ways 2", "apply to classes"),
        ("eval model later.csv --channels-first", "applies to sequences"),
        ("eval model later.npz", "not a table"),
        ("run model later.csv --out m.csv", "no query"),
        ("run model later.csv --support known.csv --out m.csv", "does not apply"),
        ("export model --out m.onnx", "does not stream"),
    ],
)
def test_bad_input_is_named_before_any_work(line, message, capsys):
    assert spirula(line) == 1
    assert message in capsys.readouterr().err
    assert not [*Path().glob("m"), *Path().glob("m.*")]


@pytest.mark.parametrize(
    ("task", "message"),
    [
        (None, "must return one task"),
        ((np.zeros((9, 2)), np.zeros(8)), r"\(9, 2\) and \(8,\)"),
        ((np.zeros(9), np.full(9, np.nan)), "a gap"),
        ((np.zeros(9), np.ones(9)), "never changes"),
        ((np.zeros(5), np.arange(5.0)), "more than 5 rows"),
    ],
)
def test_a_bad_function_is_named(task, message):
    with pytest.raises(SpirulaError, match=message):
        fit_fewshot(FitFewShot(lambda random: task, out="m"))
