"""Runs that earlier releases left half done go on.

Each folder is the release's own run of the command below, stopped after 3 of 6 steps. Beside its
files, `unbroken.jsonl` has the figures of the same run when that release took it to its end.
"""

import dataclasses
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from fits import write_data
from helpers import spirula

from spirula import load
from spirula.errors import SpirulaError
from spirula.tasks import FitText, fit_text
from spirula.training import runner

RELEASED = Path(__file__).with_name("released")
SMALL = "--width 2 --blocks 1 --batch-size 5"
COMMANDS = {
    "signal": f"signal record.npz --input u --target y --window 32 {SMALL}",
    "classify": f"classify set.npz --validation 0.3 {SMALL}",
    "text": f"text ids.npy --state-size 2 --context 8 --optimizer adamw {SMALL}",
    "policy": "policy bandit --arms 2 --pulls 4 --stack tc(1) --critic-stack linear(2) --trials 8",
    "fewshot": "fewshot vectors.npz --ways 2 --shots 1 --stack linear(2)attention(2,2)",
}


@pytest.fixture(autouse=True)
def _data(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_data(tmp_path)
    np.save("ids.npy", np.arange(500) ** 2 % 7)


def rows(path):
    return [{**json.loads(line), "seconds": 0} for line in path.read_text().splitlines()]


@pytest.mark.parametrize("folder", sorted(RELEASED.glob("*/*")), ids=lambda path: path.name)
def test_a_released_run_goes_on_from_its_weights(folder, monkeypatch):
    shutil.copytree(folder, "run")
    starts, write = [], runner.write_checkpoint

    def noting(out, model, *rest):
        starts.append({name: value.clone() for name, value in model.state_dict().items()})
        write(out, model, *rest)

    monkeypatch.setattr(runner, "write_checkpoint", noting)
    assert spirula(f"fit {COMMANDS[folder.name]} --steps 6 --out run --resume --quiet") == 0
    stored = safetensors.torch.load_file(folder / "checkpoint.safetensors")
    weights = {name[6:]: value for name, value in stored.items() if name.startswith("model/")}
    if folder.name == "signal":  # its biases are converted as they load
        (model := load(folder)).load_state_dict(weights)
        weights = model.state_dict()
    for name, value in weights.items():
        torch.testing.assert_close(starts[0][name], value, check_dtype=False)
    history, unbroken = rows(Path("run/metrics.jsonl")), rows(folder / "unbroken.jsonl")
    assert (history[:3], len(history)) == (unbroken[:3], 6)
    # One action that rounding changes would change a whole trial. Signals have a new loss.
    if folder.name not in ("policy", "signal"):
        assert history == [pytest.approx(row, 2e-3) for row in unbroken]


def test_an_option_newer_than_the_checkpoint_must_have_its_default():
    later = dataclasses.make_dataclass("Later", [("more", tuple, ())], bases=(FitText,))
    sizes = {"state_size": 2, "context": 8, "width": 2, "blocks": 1, "batch_size": 5}
    options = later("ids.npy", **sizes, optimizer="adamw", steps=6, out="run", resume=True)
    shutil.copytree(RELEASED / "0.2.0" / "text", "run")
    with pytest.raises(SpirulaError, match=r"its more was \[\], not \[1\]"):
        fit_text(dataclasses.replace(options, more=(1,)))
    fit_text(options)
    assert len(rows(Path("run/metrics.jsonl"))) == 6
