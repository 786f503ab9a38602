"""The signal job, through the command line."""

import io
import json
import subprocess
import sys

import numpy as np
import pytest
import scipy.io
import scipy.signal
import soundfile
import torch
from helpers import assert_near, printed_json, spirula

from spirula import RTF, SignalModel, load, save
from spirula.training.soap import SOAP

SMALL = "--width 8 --blocks 1 --state-size 4 --window 128 --quiet"


def write(path, **columns):
    table = np.column_stack(list(columns.values()))
    np.savetxt(path, table, delimiter=",", header=",".join(columns), comments="")


@pytest.fixture(scope="module")
def fitted(tmp_path_factory):
    """A slow resonance on a large offset, so that scaling and the initial state both matter."""
    folder, u = tmp_path_factory.mktemp("signal"), np.random.default_rng(0).standard_normal(4000)
    y = 1e6 + scipy.signal.lfilter([0, 1], [1, -1.6, 0.86], u)
    write(folder / "data.csv", u=50 * u - 7, y=y)
    fit = f"fit signal {folder}/data.csv --input u --target y --rows :3000 --out {folder}/model"
    assert spirula(f"{fit} {SMALL} --steps 600 --learning-rate 0.03") == 0
    return folder, 50 * u - 7, y


@pytest.fixture(autouse=True)
def _in_scratch_folder(tmp_path, monkeypatch, fitted):
    monkeypatch.chdir(tmp_path)
    for name in ("data.csv", "model"):
        (tmp_path / name).symlink_to(fitted[0] / name)


def evaluate(capsys, line):
    return printed_json(capsys, f"eval {line}")


def test_eval_reports_the_error_of_run_in_the_datas_units(fitted, capsys):
    _, u, y = fitted
    write("inputs.csv", u=u[3000:])
    assert spirula("run model inputs.csv --out predicted.csv") == 0
    predicted = np.loadtxt("predicted.csv", skiprows=1)
    parallel = load("model")(torch.tensor(u[None, 3000:, None])).flatten()
    assert_near(predicted - 1e6, parallel - 1e6, 1e-4)
    cold = evaluate(capsys, "model data.csv --rows 3000: --warmup 0")
    assert cold["rmse"] == pytest.approx(np.sqrt(np.mean((predicted - y[3000:]) ** 2)), 1e-4)
    warm = evaluate(capsys, "model data.csv --rows 3000:")
    assert (cold["rows"], warm["rows"]) == (1000, 950)
    assert warm["rmse"] < 0.02 * y.std()


def test_the_warm_up_sets_the_state_and_later_outputs_do_not(fitted, capsys):
    _, u, y = fitted
    start = 3000 + np.abs(y[3000:3900] - 1e6).argmax()
    u, y = u[start : start + 30], y[start : start + 30]
    write("short.csv", u=u, y=y)
    from_rest = load("model")(torch.tensor(u[None, :, None])).detach().flatten().numpy() - y
    warm = evaluate(capsys, "model short.csv --warmup 10")["rmse"]
    assert warm < 0.2 * np.sqrt(np.mean(from_rest[10:] ** 2))
    write("shifted.csv", u=u, y=y + 100 * (np.arange(30) >= 10))
    assert evaluate(capsys, "model shifted.csv --warmup 10")["rmse"] == pytest.approx(100, abs=warm)


def test_every_format_gives_the_same_model(capsys):
    u, v, noise = np.random.default_rng(1).uniform(-1, 1, (3, 400))
    u, v, y, z = np.float32([u, v, u / 2 + noise / 9, v / 2 - noise / 9]).astype(float)
    write("a.csv", u=u, v=v, y=y, z=z)
    np.savez("a.npz", x=np.c_[u, v], y=y, z=z)
    scipy.io.savemat("a.mat", {"u": u, "v": v[:, None], "out": np.c_[y, z]})
    soundfile.write("in.wav", np.c_[u, v], 8000, "FLOAT")
    soundfile.write("out.wav", np.c_[y, z], 8000, "FLOAT")
    sources = ["a.csv --input u v --target y z", "a.npz --input x --target y z"]
    sources += ["a.mat --input u v --target out", "in.wav --target out.wav"]
    errors = []
    for index, source in enumerate(sources):
        assert spirula(f"fit signal {source} --out m{index} {SMALL} --steps 5") == 0
        errors.append(evaluate(capsys, f"m{index} {source}")["rmse"])
    assert errors[:3] == pytest.approx([errors[0]] * 3, 1e-6)
    assert errors[3] == pytest.approx(errors[0], 0.05)  # audio has a recipe of its own
    assert spirula("run m3 in.wav --out predicted.wav") == 0
    assert soundfile.read("predicted.wav")[0].shape == (400, 2)


FIT = f"fit signal data.csv --input u --target y {SMALL}"


def test_a_resumed_run_ends_like_an_unbroken_one(monkeypatch, capsys):
    assert spirula(f"{FIT} --steps 60 --members 2 --out whole") == 0
    step, calls = SOAP.step, iter(range(34))

    def interrupted(self):
        if next(calls, None) is None:
            raise KeyboardInterrupt
        step(self)

    with monkeypatch.context() as patch:
        patch.setattr(SOAP, "step", interrupted)
        assert spirula(f"{FIT} --steps 60 --members 2 --out broken") == 130
    assert spirula(f"{FIT} --steps 60 --members 2 --out broken --resume --seed 1") == 1
    assert "seed was 0, not 1" in capsys.readouterr().err
    assert spirula(f"{FIT} --steps 60 --members 2 --out broken --resume") == 0
    torch.testing.assert_close(
        load("broken").state_dict(), load("whole").state_dict(), rtol=0, atol=0
    )


def test_minutes_end_the_run(tmp_path):
    assert spirula(f"{FIT} --minutes 0.01 --out m") == 0
    last = json.loads((tmp_path / "m" / "metrics.jsonl").read_text().splitlines()[-1])
    assert last["seconds"] >= 0.6
    assert last["step"] < 5000


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("fit signal data.csv --input x --target y --out m", "'u', 'y'"),
        ("fit signal data.csv --input y --target y --out m", "both an input and a target"),
        ("fit signal data.csv --input Y --target y --out m", "both an input and a target"),
        ("fit signal data.csv --out m", "--input and --target"),
        ("fit signal gap.csv --input u --target y --out m", "row 1"),
        ("fit signal none.csv --input u --target y --out m", "does not exist"),
        (f"{FIT} --rows :20 --out m", "gives 20 rows"),
        (f"{FIT} --rows :5000 --out m", "4000"),
        (f"{FIT} --out model", "already exists"),
        (f"{FIT} --out . --resume", "no checkpoint"),
        (f"{FIT} --out m --steps 5 --minutes 1", "not both"),
        (f"{FIT} --out m --steps 0", "steps must be"),
        (f"{FIT} --out m --device moon", "no device 'moon'"),
        ("eval model data.csv --rows :50", "no rows to score"),
        ("eval model data.csv --input u u", "2"),
        ("eval data.csv data.csv", "not a model"),
        ("run model data.csv --out gap.csv", "already exists"),
        ("run model data.csv", "--out"),
        ("run model data.csv --out m.csv --support x", "--support does not apply"),
        ("run model data.csv --out m.csv --raw f32le", "pipe"),
        ("export model --out gap.csv", "must end in"),
        ("inspect model --out m.txt", ".png"),
        ("run model gap.csv --input y --out m.csv", "row 1"),
    ],
)
def test_bad_input_gets_one_line(line, message, capsys, tmp_path):
    (tmp_path / "gap.csv").write_text("u,y\n1,2\n3,x\n4,5\n")
    assert spirula(line) == 1
    error = capsys.readouterr().err
    assert message in error.replace(",000", "000")
    assert sum(not text.startswith("Read ") for text in error.splitlines()) == 1
    assert {path.name for path in tmp_path.iterdir()} == {"data.csv", "gap.csv", "model"}


def test_demo(capsys, tmp_path):
    assert spirula("demo --steps 20") == 0
    assert float(capsys.readouterr().out.split("differ by ")[1].split(",")[0]) < 1e-4
    assert (tmp_path / "spirula-demo-1" / "prediction.png").read_bytes()[1:4] == b"PNG"


def test_a_pipe_answers_each_row_as_it_arrives(fitted):
    u = fitted[1][:3]
    expected = load("model")(torch.tensor(u[None, :, None])).flatten().tolist()
    command = [sys.executable, "-m", "spirula", "run", "model", "-"]
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as child:
        child.stdin.write("time;U\n")
        for value, wanted in zip(u, expected, strict=True):
            print(f"noon;{value}", file=child.stdin, flush=True)
            assert float(child.stdout.readline()) == pytest.approx(wanted, abs=1e-3)
        child.stdin.close()
    assert child.returncode == 0


@pytest.fixture
def amplifier(tmp_path):
    """A model of audio at 8 kHz that doubles its input."""
    model = SignalModel(1, 1, width=1, blocks=1, sample_rate=8000)
    first, block, last = model.networks[0]
    for weight in (last.bias, *block.mix.parameters()):
        weight.data.zero_()
    first.weight.data.fill_(1)
    last.weight.data.fill_(2)
    save(model, tmp_path / "double")


@pytest.mark.usefixtures("amplifier")
def test_flac_keeps_its_rate_and_never_clips(capsys, tmp_path):
    x = np.linspace(-0.5, 0.49, 40_000)
    soundfile.write("quiet.flac", x, 8000, "PCM_24")
    assert spirula("run double quiet.flac --out a.flac") == 0
    y, rate = soundfile.read("a.flac")
    assert rate == 8000
    assert_near(y, 2 * x, 1e-6)
    assert spirula("run double a.flac --out b.flac") == 1
    assert "would clip" in capsys.readouterr().err
    assert not (tmp_path / "b.flac").exists()
    assert spirula("run double a.flac --out b.wav") == 0
    assert_near(soundfile.read("b.wav")[0], 4 * x, 1e-6)


@pytest.mark.usefixtures("amplifier")
@pytest.mark.parametrize(
    ("flags", "sent", "answer", "problem"),
    [
        ("--raw s16le", np.int16([3, -16384]).tobytes(), np.int16([6, -32768]).tobytes(), ""),
        ("--raw f32le", np.float32([3, -0.5]).tobytes(), np.float32([6, -1]).tobytes(), ""),
        ("--raw s16le", np.int16([20_000]).tobytes(), b"", "would clip"),
        ("--raw s16le", b"\1\0\1", b"\2\0", "inside sample 1"),
        ("", b"\n1\r\n2.5,\n-3", b"2.0\n5.0\n-6.0\n", ""),
        ("", b"1\n1,5\n", b"2.0\n", "data row 1"),
        ("", b"1\n\n2\n", b"2.0\n", "a gap in 'column_1' at data row 1"),
        ("", b"1e300\n", b"", "overflows"),
        ("--input u", b"# y,u\n1,2\n\n", b"4.0\n", ""),
        ("--input u", b"1\n", b"", "no header"),
        ("", b"1\nnan\n", b"2.0\n", "data row 1"),
    ],
)
def test_pipes(flags, sent, answer, problem, monkeypatch, capsysbinary):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(sent)))
    assert spirula(f"run double - {flags}") == bool(problem)
    out, error = capsysbinary.readouterr()
    assert out == answer
    assert problem in error.decode()


def test_inspect(capsys, tmp_path):
    facts = printed_json(capsys, "inspect model data.csv --rows 3000:")
    assert facts["parameters"] == sum(weight.numel() for weight in load("model").parameters())
    assert (facts["filters"], facts["unstable_filters"]) == (1 + 8 * load("model").members, 0)
    assert (tmp_path / "model.png").read_bytes()[1:4] == b"PNG"
    save(RTF.from_coefficients([1], [1, -0.99], 64), "pole")
    facts = printed_json(capsys, "inspect pole --out pole.svg")
    assert facts["largest_pole"] == pytest.approx(0.99)
    assert facts["memory_length"] == pytest.approx(np.log(1e-3) / np.log(0.99), abs=1)


@pytest.mark.usefixtures("amplifier")
def test_a_target_with_other_channels_is_named(capsys):
    soundfile.write("dry.flac", np.zeros(100), 8000)
    soundfile.write("stereo.wav", np.zeros((100, 2)), 8000)
    assert spirula("eval double dry.flac --target stereo.wav") == 1
    assert "the target in stereo.wav has 2" in capsys.readouterr().err


def test_a_command_says_what_it_read(capsys):
    assert spirula("eval model data.csv --json") == 0
    assert "data.csv: 4,000 rows of u and y from line 2.\n" in capsys.readouterr().err
