import numpy as np
import pytest
import torch
from helpers import assert_near, printed_json, spirula, trained

from spirula import LanguageModel, Stream, load
from spirula.data.tokens import read_tokens
from spirula.tasks import evaluate_text, generate

SMALL = "--width 16 --blocks 1 --state-size 4 --context 24 --learning-rate 0.02 --quiet"
LINE = "the spirula drifts über the sea. "


@pytest.fixture(scope="module")
def fitted(tmp_path_factory):
    folder = tmp_path_factory.mktemp("text")
    (folder / "text.txt").write_text(LINE * 40, "utf-8")
    assert spirula(f"fit text {folder}/text.txt --out {folder}/model --steps 150 {SMALL}") == 0
    return folder


@pytest.fixture
def here(fitted, monkeypatch):
    monkeypatch.chdir(fitted)
    return fitted


def test_it_learns_a_line_and_writes_it(here, capsys, tmp_path):
    assert printed_json(capsys, "eval model text.txt")["loss"] < 0.3
    assert spirula("run model --prompt spirula --tokens 60 --temperature 0") == 0
    printed = capsys.readouterr().out
    assert printed.rstrip("\n") in LINE * 4
    assert "über" in printed
    assert spirula(f"run model --prompt spirula --tokens 60 --top-k 1 --out {tmp_path}/a.txt") == 0
    assert (tmp_path / "a.txt").read_text("utf-8") == printed
    assert spirula(f"inspect model --out {tmp_path}/model.png") == 0


def test_eval_counts_each_token_once(here):
    model, ids = load("model"), torch.tensor(list((LINE * 40).encode()))
    windows = zip(ids[:-1].split(24), ids[1:].split(24), strict=True)
    losses = [
        torch.nn.functional.cross_entropy(model(x[None])[0], y, reduction="none")
        for x, y in windows
    ]
    result = evaluate_text(model, "text.txt")
    assert result["tokens"] == len(ids) - 1
    assert result["loss"] == pytest.approx(torch.cat(losses).mean().item(), rel=1e-4)


def test_draws_follow_the_model():
    model = trained(LanguageModel(3, width=4, blocks=1, tokenizer="ids"))
    model.embed.weight.data.normal_(std=0.3)
    drawn = [int(next(generate(model, "1 2", temperature=0.5, seed=seed))) for seed in range(300)]
    expected = (model(torch.tensor([[1, 2]]))[0, -1] / 0.5).softmax(0)
    assert_near(np.bincount(drawn, minlength=3) / 300, expected, 0.15)


def test_a_model_of_bytes_draws_valid_utf8():
    """An untrained model would draw any byte after any other."""
    model = LanguageModel(width=8, blocks=1)
    text = "".join(generate(model, "я", tokens=5000, temperature=50, seed=0))
    assert "\ufffd" not in text
    assert 5000 <= len(text.encode()) <= 5003
    assert {len(character.encode()) for character in text} == {1, 2, 3, 4}
    firsts = {next(generate(model, "я", tokens=1, seed=seed, top_k=99)) for seed in range(8)}
    assert "\ufffd" not in firsts
    assert not all(map(str.isascii, firsts))


def test_the_state_does_not_grow(tmp_path):
    stream = Stream(LanguageModel(width=8, blocks=1))
    stream.save_state(tmp_path / "before")
    stream.chunk(torch.randint(256, (1, 5000)))
    stream.save_state(tmp_path / "after")
    assert (tmp_path / "after").stat().st_size == (tmp_path / "before").stat().st_size


def test_token_ids_are_memory_mapped(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    np.save("ids.npy", np.tile(np.array([300, 7, 9], np.uint16), 100))
    assert isinstance(read_tokens(tmp_path / "ids.npy", "ids"), np.memmap)
    assert (
        spirula(
            f"fit text ids.npy --out model --steps 60 --dropout 0.1 --precision bfloat16 {SMALL}"
        )
        == 0
    )
    assert spirula("run model --prompt 300,7 --tokens 3 --temperature 0") == 0
    assert capsys.readouterr().out == "300,7 9 300 7\n"
    for line, message in [
        ("run model --prompt 301", "from 0 to 300"),
        ("run model --prompt hello", "token ids"),
        ("fit text ids.npy --out m --vocabulary 300", "Token 0 of ids.npy is 300"),
    ]:
        assert spirula(line) == 1
        assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("fit text empty.txt --out m", "empty.txt is empty"),
        ("fit text none.txt --out m", "Cannot read none.txt"),
        ("fit text text.txt --out m --context 5000", "too few"),
        ("fit text text.txt --out m --tokenizer none.json", "Cannot load the tokenizer"),
        ("run model", "--prompt"),
        ("run model --prompt a --temperature -1", "temperature"),
        ("run model --prompt a --out text.txt", "already exists"),
        ("eval model ids.npy", "reads text"),
    ],
)
def test_bad_input(line, message, here, capsys):
    (here / "empty.txt").touch()
    assert spirula(line) == 1
    assert message in capsys.readouterr().err
