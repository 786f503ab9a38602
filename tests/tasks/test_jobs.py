"""A job is one folder, from which its commands, flags and Python names follow."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from helpers import printed_json, spirula

from spirula import SignalModel, __version__, save, tasks
from spirula.tasks.jobs import find_jobs


@pytest.fixture
def _sign_job(tmp_path, monkeypatch):
    """The folder extra_jobs/sign, as if it had been put in spirula/tasks."""
    monkeypatch.chdir(tmp_path)
    np.savetxt("numbers.txt", [-2, -1, -0.1, 0.1, 1, 2])
    extra = str(Path(__file__).with_name("extra_jobs"))
    monkeypatch.setattr(tasks, "__path__", [*tasks.__path__, extra])
    find_jobs.cache_clear()
    yield
    find_jobs.cache_clear()


def help_of(line, capsys):
    with pytest.raises(SystemExit):
        spirula(f"{line} --help")
    return " ".join(capsys.readouterr().out.replace("│", " ").split())


@pytest.mark.usefixtures("_sign_job")
def test_a_new_folder_is_a_new_job_and_keeps_its_highest_accuracy(capsys):
    assert spirula("fit sign numbers.txt --out model --quiet") == 0
    rows = map(json.loads, Path("model/metrics.jsonl").read_text().splitlines())
    accuracies = [row["accuracy"] for row in rows]
    assert (accuracies[0], max(accuracies), accuracies[-1]) == (0, 1, 0)
    assert printed_json(capsys, "eval model numbers.txt") == {"count": 6, "accuracy": 1}
    assert spirula("eval model numbers.txt --margin 0.5 --device cpu") == 0
    assert capsys.readouterr().out == "100% of 4 signs are right\n"
    assert spirula("run model numbers.txt --out signs.csv") == 0
    assert np.loadtxt("signs.csv", skiprows=1).tolist() == [-1, -1, -1, 1, 1, 1]

    model = tasks.fit_sign(tasks.FitSign("numbers.txt", out="other", quiet=True))
    assert tasks.evaluate_sign(model, "numbers.txt")["accuracy"] == 1
    assert {"FitSign", "run_sign", "generate", "inspect_model"} < set(tasks.__all__)
    assert "Learn to tell positive numbers" in help_of("fit", capsys)
    assert "(sign) Leave out numbers this near to zero." in help_of("eval", capsys)

    save(SignalModel(1, 1, blocks=1), "signal")
    for line, message in [
        ("eval model numbers.txt --shots 1", "--shots does not apply to model, a Linear"),
        ("eval signal numbers.txt --margin 0", "--margin does not apply to signal, a SignalModel"),
        ("eval model numbers.txt --device moon", "no device 'moon'"),
        ("run model numbers.txt --out a.csv --device mps", "no float64"),
    ]:
        assert spirula(line) == 1
        assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    "command", ["eval", "run", "inspect", *(f"fit {x.name}" for x in find_jobs().values())]
)
def test_help_lists_the_everyday_flags_first_and_shows_no_python_types(command, capsys):
    text = help_of(command, capsys)
    everyday, advanced = text.split("advanced options")
    assert "None" not in text
    assert "--out" in everyday or command == "eval"
    assert ("--track" if command.startswith("fit") else "--stacked") in advanced
    for job in find_jobs().values():  # a misspelt name would hide a flag in silence
        for flags in (x.flags for x in (job.fit, job.eval, job.run) if not isinstance(x, str)):
            assert set(flags.everyday) <= set(flags.__dataclass_fields__)


def test_the_version(capsys):
    assert spirula("--version") == 0
    assert capsys.readouterr().out == f"spirula {__version__}\n"


def test_help_does_not_load_torch():
    program = """
import contextlib, sys, spirula.cli
for line in ("", "fit", "fit signal", "eval", "run", "inspect", "export"):
    with contextlib.suppress(SystemExit):
        spirula.cli.main([*line.split(), "--help"])
sys.exit("torch" in sys.modules or "numpy" in sys.modules)
"""
    assert b"--warmup" in subprocess.check_output([sys.executable, "-c", program])
