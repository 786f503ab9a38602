"""Runs on several processes, and runs that are stopped."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
from fits import FITS, arguments, write_data
from helpers import assert_near

from spirula import load
from spirula.cli import main
from spirula.tasks.text.fit import TextTask


@pytest.fixture(autouse=True)
def _data(tmp_path, monkeypatch):
    write_data(tmp_path)
    monkeypatch.chdir(tmp_path)


def weights(folder):
    return torch.cat([value.double().flatten() for value in load(folder).state_dict().values()])


def history(folder):
    rows = map(json.loads, Path(folder, "metrics.jsonl").read_text().splitlines())
    return [{**row, "seconds": 0} for row in rows]


def test_two_processes_give_the_result_of_one():
    """Batches and validation sets are odd, so the shares are unequal."""
    for name in FITS:  # first, so that the kernels are compiled once
        assert main(arguments(name, f"one/{name}", "--steps", "3")) == 0
    launch = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--standalone"]
    script = [str(Path(__file__).with_name("fits.py")), "two"]
    # A Mac's own name often does not resolve.
    env = {**os.environ, **({"GLOO_SOCKET_IFNAME": "lo0"} if sys.platform == "darwin" else {})}
    command = [*launch, "--local-addr=127.0.0.1", *script]
    run = subprocess.run(command, env=env, capture_output=True, text=True, timeout=240)
    assert run.returncode == 0, run.stderr
    assert "Warning" not in run.stderr
    assert len(history("two/fewshot")) == 3  # each process draws its own episodes
    for name in FITS.keys() - {"fewshot"}:
        assert history(f"two/{name}") == [
            pytest.approx(row, 2e-3) for row in history(f"one/{name}")
        ]
        assert_near(weights(f"two/{name}"), weights(f"one/{name}"), 2e-3)


@pytest.mark.parametrize("name", ["classify", "text", "policy"])
def test_a_stop_around_any_write_resumes_to_the_same_weights(name, monkeypatch):
    more, replace = (
        ("--steps", "2", *(() if name == "policy" else ("--dropout", "0.2"))),
        Path.replace,
    )
    assert main(arguments(name, "whole", *more)) == 0
    for moment in range(99):
        countdown = iter(range(moment, -99, -1))

        def stop_on_cue(source, target, countdown=countdown):
            if next(countdown) == 0:
                source.with_name(
                    f".{target.stem}.0123abcd{target.suffix}"
                ).touch()  # as a kill leaves
                raise KeyboardInterrupt
            return replace(source, target)

        with monkeypatch.context() as patch:
            patch.setattr(Path, "replace", stop_on_cue)
            if main(arguments(name, moment, *more)) == 0:
                break
        assert main(arguments(name, moment, *more, "--resume")) == 0
        assert torch.equal(weights(str(moment)), weights("whole"))
        assert history(str(moment)) == history("whole")
        assert not list(Path(str(moment)).glob(".*"))
    assert moment > 5


def test_a_killed_run_resumes_to_the_same_weights():
    more = "--steps", "300", "--optimizer", "soap"
    assert main(arguments("classify", "whole", *more)) == 0
    command = [sys.executable, "-m", "spirula", *arguments("classify", "killed", *more)]
    threads = {"OMP_NUM_THREADS": str(torch.get_num_threads())}
    with subprocess.Popen(command, env={**os.environ, **threads}) as run:
        while not Path("killed/metrics.jsonl").exists() and run.poll() is None:
            time.sleep(0.002)
        run.kill()
    assert len(history("killed")) < len(history("whole"))
    assert main(arguments("classify", "killed", *more, "--resume")) == 0
    assert torch.equal(weights("killed"), weights("whole"))


@pytest.mark.parametrize("fault", [lambda x: x * torch.nan, lambda x: x + (x - x.detach()).sqrt()])
@pytest.mark.parametrize("optimizer", ["soap", "adamw"])
def test_a_loss_or_gradient_that_is_not_finite_stops_the_run(fault, optimizer, monkeypatch, capsys):
    losses = TextTask.losses

    def failing(task, step):
        return (fault(loss) if step.number == 20 else loss for loss in losses(task, step))

    monkeypatch.setattr(TextTask, "losses", failing)
    assert main(arguments("text", "model", "--steps", "30", "--optimizer", optimizer)) == 1
    assert "The best weights so far are in model" in capsys.readouterr().err
    assert weights("model").isfinite().all()


def test_trackers_get_the_figures():
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    assert main(arguments("text", "model", "--steps", "3", "--track", "tensorboard")) == 0
    logged = EventAccumulator("model/spirula").Reload().Scalars("validation_loss")
    expected = [row["validation_loss"] for row in history("model")]
    assert [event.value for event in logged] == pytest.approx(expected)
