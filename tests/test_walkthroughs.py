"""The walk-throughs, with short fits. `make hosts` adds the commands that need other tools."""

from pathlib import Path

import numpy as np
import pytest
import soundfile
from helpers import assert_near, printed_json
from walkthroughs import follow

from spirula import load

OTHER_TOOLS = "arm-none-eabi", "make -C", "lv2apply"


@pytest.fixture(autouse=True)
def _empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_a_rigs_log_becomes_c(capsys):
    follow("rig", "--steps 100", OTHER_TOOLS)
    assert_near(np.loadtxt("from-c.csv"), np.loadtxt("from-python.csv", skiprows=1), 1e-4)
    scores = printed_json(capsys, "eval tank tuesday.csv")
    assert scores["rmse"] < scores["baselines"]["linear"]["rmse"] / 2
    assert Path("rig.png").exists()


def test_an_amplifier_becomes_a_plug_in():
    follow("amplifier", "--steps 100", OTHER_TOOLS)
    wet, played = (soundfile.read(f"test-{name}.wav")[0] for name in ("wet", "model"))
    assert np.sum((played - wet) ** 2) / np.sum(wet**2) < 0.03  # a linear model gets 0.066
    assert 30 <= load("amp").delay <= 40
    assert Path("plugins/amp.lv2/amp.c").exists()
    assert Path("amplifier.png").exists()


def test_rtf_learns_in_a_users_model():
    assert follow("own-model")["accuracy"] > 0.9
    assert Path("detector.c").exists()
    assert Path("own-model.png").exists()
