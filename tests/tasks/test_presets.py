"""Each of the paper's settings, on a few generated files in its data set's format."""

import json

import numpy as np
import pytest
import soundfile
from helpers import printed_json, spirula
from PIL import Image

from spirula import load
from spirula.data.sequences import listops
from spirula.data.sequences.benchmarks import read_benchmark

SPLITS = "train", "validation", "test"


def file(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    return path


def write_listops(root):
    listops.write_listops(root / "listops-1000", (15, 1, 1), (8, 60))
    for name in ("basic_val.tsv", "basic_test.tsv"):  # the release brackets every pair
        rows = "Source\tTarget\r\n" + "( ( ( [MAX 2 ) 9 ) ] )\t9\r\n"
        (root / "listops-1000" / name).write_text(rows)
    with (root / "listops-1000" / "basic_train.tsv").open("a") as train:
        train.write("[MAX 9 1 ]\t9\n")


def write_reviews(root):
    for index in range(80):
        folder = root / "aclImdb" / ("train", "test")[index % 2] / ("neg", "pos")[index // 2 % 2]
        file(folder / f"{index}_7.txt").write_text("Süß.<br /> " * (1 + index % 5), "utf-8")


def write_pairs(root):
    rows = "".join(f"{n % 2}.0\tA{n}\tB{n}\tb'One {'x' * n}'\tb'Two \"2\"'\n" for n in range(6))
    for part in ("train", "eval", "test"):
        file(root / "tsv_data" / f"new_aan_pairs.{part}.tsv").write_text(rows)


def write_cifar(root):
    for name in [*(f"data_batch_{n}" for n in range(1, 6)), "test_batch"]:
        records = np.random.default_rng(0).integers(256, size=(3, 3073), dtype=np.uint8)
        records[:, 0] = 0, 0, 1
        records.tofile(file(root / "cifar-10-batches-bin" / f"{name}.bin"))


def write_paths(root, size):
    folder, lines = root / f"pathfinder{size}" / "curv_contour_length_14", []
    for index in range(24):
        Image.new("L", (size, size), 9 * index).save(file(folder / f"imgs/0/sample_{index}.png"))
        lines.append(f"imgs/0 sample_{index}.png {index} {index % 2} 1.8 14 4 2 0.5 1\n")
    file(folder / "metadata" / "0.npy").write_text("".join(lines))


def write_speech(root):
    for word in ("yes", "no", "_background_noise_"):
        for index in range(4):
            soundfile.write(
                file(root / word / f"{index}_nohash_0.wav"), np.full(200, 0.1 * index), 16000
            )
    (root / "validation_list.txt").write_text("yes/0_nohash_0.wav\n")
    (root / "testing_list.txt").write_text("yes/1_nohash_0.wav\nno/1_nohash_0.wav\n")


@pytest.mark.parametrize(
    ("preset", "write", "total", "order"),
    [
        ("listops", write_listops, 18, 4),
        ("text", write_reviews, 80, 4),
        ("retrieval", write_pairs, 18, 4),
        ("image", write_cifar, 18, 64),
        ("pathfinder", lambda root: write_paths(root, 32), 24, 64),
        ("path-x", lambda root: write_paths(root, 128), 24, 2048),
        ("speech-commands", write_speech, 8, 64),
    ],
)
def test_classifier_presets(preset, write, total, order, tmp_path, capsys):
    data, out = tmp_path / "data", tmp_path / "model"
    write(data)
    counts = [len(list(read_benchmark(preset, data, split))) for split in SPLITS]
    assert sum(counts) == total
    small = "--width 4 --steps 1 --batch-size 2 --quiet"
    assert spirula(f"fit classify {data} --preset {preset} --out {out} {small}") == 0
    model = load(out)
    assert (model.blocks, model.state_size, model.pairs) == (6, order, preset == "retrieval")
    assert printed_json(capsys, f"eval {out} {data}")["examples"] == counts[2]


def test_listops_answers_are_right(tmp_path):
    listops.write_listops(tmp_path, (30, 2, 2))
    rows = (tmp_path / "basic_train.tsv").read_text().splitlines()[1:]
    rules = {"[MIN": min, "[MAX": max, "[MED": np.median, "[SM": lambda v: sum(v) % 10}
    assert len(set(rows)) == 30
    for source, target in (row.split("\t") for row in rows):
        stack = [[]]
        for word in source.split():
            if word == "]":
                operation, *values = stack.pop()
                stack[-1].append(int(rules[operation](values)))
            elif word in rules:
                stack.append([word])
            else:
                stack[-1].append(int(word))
        assert stack == [[int(target)]]
        assert 500 < len(source.split()) < 2000


def word_tokenizer(text):
    words = {word: index for index, word in enumerate(dict.fromkeys(text.split()))}
    model = {"type": "WordLevel", "vocab": words, "unk_token": "="}
    return {"version": "1.0", "pre_tokenizer": {"type": "WhitespaceSplit"}, "model": model}


def test_wikitext(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    text = " \n = A Title = \n \n Some words @-@ and more words . \n"
    for part in ("train", "valid", "test"):
        file(tmp_path / "wiki" / f"wiki.{part}.raw").write_text(text * 120)
    (tmp_path / "tokenizer.json").write_text(json.dumps(word_tokenizer(text)))
    small = "--width 4 --steps 1 --batch-size 1 --quiet"
    assert (
        spirula(
            f"fit text wiki --preset wikitext-103 --tokenizer tokenizer.json --out model {small}"
        )
        == 0
    )
    (tmp_path / "tokenizer.json").unlink()  # the model has its own copy
    assert (load("model").blocks, load("model").context) == (12, 1024)
    assert 1024 < printed_json(capsys, "eval model wiki/wiki.test.raw")["tokens"] < len(text) * 60
    assert spirula("run model --prompt Some --tokens 5") == 0
    assert len(capsys.readouterr().out) >= len("Some\n")
