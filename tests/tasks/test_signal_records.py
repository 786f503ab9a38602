"""The signal job on records as people have them, and its verdict."""

import json
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import scipy.signal
import soundfile
from helpers import printed_json, spirula

from spirula import SpirulaError, load
from spirula.tasks import (
    FitSignal,
    evaluate_signal,
    fit_signal,
    inspect_model,
    pictures,
    run_signal,
)
from spirula.tasks.signal import alignment
from spirula.tasks.signal.scores import Scores
from spirula.tasks.signal.show import Envelope

TINY = "--width 4 --blocks 1 --state-size 2 --steps 1"
RANDOM = np.random.default_rng(0)
U = RANDOM.normal(size=2400)
Y = scipy.signal.lfilter([0.3], [1, -0.9], U) + 0.002 * RANDOM.normal(size=len(U))


@pytest.fixture(autouse=True)
def _in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(path, **columns):
    table = np.column_stack(list(columns.values()))
    np.savetxt(path, table, "%.9g", delimiter=",", header=",".join(columns), comments="")


def fit(data, *columns, out="m", **options):
    sizes = {"width": 4, "blocks": 1, "state_size": 2, "steps": 1}
    return fit_signal(FitSignal(data, *columns, out=out, quiet=True, **sizes, **options))


def late(y, rows):
    return np.r_[np.zeros(max(0, rows)), y[max(0, -rows) :], np.zeros(max(0, -rows))][: len(y)]


@pytest.fixture(scope="module")
def plant(tmp_path_factory):
    """Fitted to two runs at 100 Hz, neither from rest, with a marker in both columns."""
    folder, u, y = tmp_path_factory.mktemp("plant"), U.copy(), Y.copy()
    u[1400:1500] = y[700:720] = -999
    write(folder / "a.csv", time=np.arange(800) / 100, u=u[1000:1800], y=y[1000:1800])
    write(folder / "b.csv", time=np.arange(800) / 100, u=u[100:900], y=y[100:900])
    fit([folder / "a.csv", folder / "b.csv"], ["u"], ["y"], out=folder / "model")
    return folder / "model"


@pytest.fixture(scope="module")
def pedal(tmp_path_factory):
    """Fitted to a recording at 8 kHz whose target is 9 samples early."""
    folder = tmp_path_factory.mktemp("pedal")
    soundfile.write(folder / "dry.wav", U / 8, 8000, "FLOAT")
    soundfile.write(folder / "wet.wav", Y[9:] / 8, 8000, "FLOAT")
    fit(folder / "dry.wav", target=folder / "wet.wav", out=folder / "model")
    return folder


def test_eval_scores_several_runs_beside_the_baselines(plant, capsys):
    write("a.csv", u=U[2000:], y=Y[2000:])
    write("b.csv", time=np.arange(300) % 200 / 100, u=U[1800:2100], y=Y[1800:2100])
    figures = printed_json(capsys, f"eval {plant} a.csv b.csv")
    y = np.r_[Y[2050:], Y[1850:2000], Y[2050:2100]]
    assert (figures["runs"], figures["rows"]) == (3, len(y))
    assert figures["rmse"] < 0.003
    assert figures["esr"] == pytest.approx(figures["rmse"] ** 2 / np.mean(y**2))
    assert figures["fit"] == pytest.approx(100 * (1 - figures["rmse"] / y.std()))
    constant = np.sqrt(np.mean((y - load(plant).target_mean.item()) ** 2))
    assert figures["baselines"]["constant"]["rmse"] == pytest.approx(constant)
    assert figures["baselines"]["linear"]["rmse"] < 0.003
    assert spirula(f"eval {plant} a.csv") == 0
    words = capsys.readouterr().out.split()
    assert {"RMSE", "ESR", "fit", "model", "linear", "constant"} <= set(words)
    assert evaluate_signal(plant, U[2000:], target=Y[2000:]) == evaluate_signal(
        plant, {"u": U[2000:], "y": Y[2000:]}
    )


def test_scores_are_exact_across_blocks_on_a_large_offset():
    y, scores = 1e9 + Y[:, None], Scores(["y"])
    y[5] = np.nan
    for block in np.array_split(y, 7):
        scores.add(block, {"model": block + 0.25})
    assert scores.figures()["fit"] == pytest.approx(100 * (1 - 0.25 / np.nanstd(y - 1e9)))


def test_run_answers_each_row_and_may_start_from_measured_outputs(plant):
    u, y = U[2000:].copy(), Y[2000:].copy()
    u[200:230], y[20:230], y[250:] = -999, np.nan, np.nan
    write("a.csv", u=u, y=y)
    assert spirula(f"run {plant} a.csv --warmup 20 --out warm.csv") == 0
    assert spirula(f"run {plant} a.csv --out cold.csv") == 0
    warm, cold = (np.loadtxt(f"{x}.csv", skiprows=1) - Y[2000:] for x in ("warm", "cold"))
    np.testing.assert_array_equal(np.isnan(warm), u == -999)
    assert np.nanmax(np.abs(warm)) < 0.02 < np.nanmax(np.abs(cold)) / 5


def test_the_time_step_is_kept(plant, capsys):
    assert load(plant).time_step == pytest.approx(0.01)
    write("slow.csv", time=np.arange(400) / 50, u=U[:400], y=Y[:400])
    assert spirula(f"run {plant} slow.csv --out a.csv") == 1
    assert "20 ms apart, but the model's are 10 ms apart" in capsys.readouterr().err
    assert spirula(f"run {plant} slow.csv --time none --out a.csv") == 0


@pytest.mark.parametrize("rows", [-60, -9, 0, 300])
def test_an_offset_is_found(rows):
    run = U[:, None], late(np.tanh(Y), rows)[:, None]
    assert alignment.audio_offsets([run]) == [rows]
    assert alignment.early_offset([run]) == (min(0, rows), True)


def test_each_recording_may_have_its_own_offset():
    runs = [(U[:, None], late(Y, rows)[:, None]) for rows in (100, 0, 100)]
    assert alignment.audio_offsets([*runs, (U[:, None], Y[::-1, None])]) == [100, 0, 100, 100]


def test_an_echo_and_feedback_are_no_offsets():
    assert alignment.audio_offsets([(U[:, None], (0.5 * U + late(U, 500))[:, None])]) == [0]
    reference, noise = np.random.default_rng(1).normal(size=(2, 2400))
    u, y = np.zeros((2, 2400))
    for t in range(1, 2400):
        y[t] = 0.9 * y[t - 1] + 0.1 * u[t - 1] + 0.2 * noise[t]
        u[t] = 0.3 * reference[t] - 3 * y[t - 1]
    assert not alignment.early_offset([(u[:, None], y[:, None])])[1]


@pytest.mark.parametrize("rows", [-9, 0, 200])
def test_eval_and_run_keep_the_users_alignment(pedal, rows):
    assert load(pedal / "model").delay == -9
    soundfile.write("wet.wav", wet := late(Y, rows) / 8, 8000, "FLOAT")
    delay = {} if rows == -9 else {"delay": rows}
    assert (
        evaluate_signal(pedal / "model", pedal / "dry.wav", target="wet.wav", **delay)["esr"] < 1e-4
    )
    assert run_signal(pedal / "model", pedal / "dry.wav", "out.wav", **delay) == len(U)
    np.testing.assert_allclose(soundfile.read("out.wav")[0][:-9], wet[:-9], atol=0.002)


def test_a_late_target_in_a_table_is_dead_time_in_the_model(capsys):
    write("a.csv", u=U[200:], y=Y[80:-120])
    assert (
        spirula(f"fit signal a.csv --input u --target y --delay 120 --rate 10 {TINY} --out m") == 0
    )
    assert "dead time of 120 rows (12 s) after u" in capsys.readouterr().out
    assert (load("m").delay, load("m").dead_time) == (0, [120])
    assert evaluate_signal("m", "a.csv", delay=120)["fit"] > 95


def test_an_early_target_and_a_word_for_a_gap_are_kept_with_the_model(capsys):
    write("a.csv", u=U[:-9], y=np.where(np.arange(2391) % 99, Y[9:], np.nan))
    Path("a.csv").write_text(Path("a.csv").read_text().replace("nan", "Offline"))
    assert (
        spirula(f"fit signal a.csv --input u --target y --missing offline -1 {TINY} --out m") == 0
    )
    assert "9 rows early" in capsys.readouterr().err
    figures = evaluate_signal("m", "a.csv")
    assert (figures["gaps"]["missing_targets"], figures["fit"] > 99) == (25, True)


def test_run_resamples_audio_in_constant_memory(pedal):
    peaks = []
    for seconds in (20, 20, 100):
        time = np.arange(11025 * seconds + 1) / 11025
        soundfile.write("in.wav", np.sin(2000 * time) / 2, 11025, "FLOAT")
        tracemalloc.start()
        run_signal(pedal / "model", "in.wav", "out.wav", delay=0, overwrite=True)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    y, rate = soundfile.read("out.wav")
    gain = 0.3 / (1 - 0.9 * np.exp(-2000j / 8000))
    assert (rate, len(y)) == (11025, len(time))
    np.testing.assert_allclose(
        y[500:-500], (gain * np.exp(2000j * time)).imag[500:-500] / 2, atol=2e-3
    )
    assert peaks[2] < 1.2 * peaks[1]


def test_a_fit_that_does_not_beat_a_constant_fails_and_keeps_its_folder(capsys):
    write("noise.csv", u=U[:600], y=U[-600:])
    assert spirula(f"fit signal noise.csv --input u --target y {TINY} --out m") == 1
    out, error = capsys.readouterr()
    assert "constant" in out
    assert "Saved" not in out
    assert "does not beat a constant" in error
    assert "Likely causes: 600 rows are too few" in error
    assert load("m").targets == ["y"]


def test_a_model_from_the_first_release_has_no_linear_baseline():
    model = Path(__file__).parents[1] / "models" / "released" / "v1" / "signal"
    write("a.csv", a=U[:200], b=U[200:400], c=Y[:200])
    figures = evaluate_signal(model, "a.csv")
    assert json.loads(json.dumps(figures, allow_nan=False))["baselines"]["linear"] is None
    assert run_signal(model, "a.csv", "b.csv") == 200
    assert inspect_model(model, "a.png", data="a.csv")["sample_rate"] == 8000


def test_inspect_shows_the_whole_record_and_a_bode_plot(plant, monkeypatch):
    figures = []
    monkeypatch.setattr(
        pictures.Figure, "savefig", lambda figure, path, **_: (figures.append(figure), path.touch())
    )
    inspect_model(plant, "a.png", data=U, target=Y)
    axes = {one.get_ylabel(): one for one in figures[0].axes}
    assert (axes["gain, dB"].get_xscale(), axes["gain, dB"].get_xlabel()) == (
        "log",
        "frequency, Hz",
    )
    hertz, gain = axes["gain, dB"].lines[0].get_data()
    expected = scipy.signal.freqz([0.3], [1, -0.9], hertz, fs=100)[1]
    np.testing.assert_allclose(gain, 20 * np.log10(np.abs(expected)), atol=0.1)
    np.testing.assert_allclose(
        axes["phase, degrees"].lines[0].get_ydata(), np.angle(expected, deg=True), atol=1
    )
    seconds, residual = axes["residual"].lines[0].get_data()
    assert (axes["residual"].get_xlabel(), seconds[-1]) == ("time, s", pytest.approx(23.99))
    assert np.nanstd(residual) < 0.003


def test_a_long_record_keeps_its_extremes_in_the_picture():
    values, envelope = np.zeros((100_000, 1)), Envelope(1)
    values[[3, 77_777, 50_000]] = [[-2], [5], [np.nan]]
    for block in np.array_split(values, 37):
        envelope.add(block)
    rows, outline = envelope.outline()
    assert len(rows) < 10_000
    assert (outline.min(), outline.max()) == (-2, 5)
    assert rows[outline.argmax()] == pytest.approx(77_777, abs=32)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"target": ["y"]}, "only for --warmup"),
        ({"stacked": "rows"}, "stacked must be"),
        ({"time": "when"}, "no column 'when'"),
    ],
)
def test_refused_options(plant, options, message):
    with pytest.raises(SpirulaError, match=message):
        run_signal(plant, plant.parent / "a.csv", "a.csv", **options)
    assert not Path("a.csv").exists()
