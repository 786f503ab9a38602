"""A system's runs, from several sources, and with gaps."""

import numpy as np
import polars as pl
import pytest
import soundfile
import torch
from helpers import read_runs

from spirula import SpirulaError
from spirula.data.records import arrays
from spirula.data.records.reader import Form

U, Y = np.random.default_rng(0).normal(size=(2, 200))
PAIR = np.c_[U, Y]


@pytest.mark.parametrize("block", [1, 7, 1000])
def test_short_gaps_are_bridged_and_long_ones_split(monkeypatch, block, caplog):
    monkeypatch.setattr(arrays, "_BLOCK_ROWS", block)
    u, y = np.arange(200.0), Y.copy()
    u[[0, 20]] = u[40:50] = u[100:111] = u[170:] = y[[5, 6, 105]] = np.nan
    with caplog.at_level("INFO", "spirula"):
        first, second = read_runs(u, targets=y)
    np.testing.assert_array_equal(first, np.c_[np.arange(100).clip(1), y[:100]])
    np.testing.assert_array_equal(second, np.c_[u, y][111:170])
    summary = "2 long gaps in the inputs, of 41 rows in all."
    assert summary in caplog.text


@pytest.mark.parametrize(
    ("values", "marker"),
    [
        (U, -200),
        (U, 9.969209968386869e36),
        (np.exp(U) * 400, -200),
        (np.round(U), -9999),
        (101325 + U, -1),
        (50 * U, np.float32(-999.9)),
        (np.round(500 + 100 * U), 32767),
    ],
)
def test_a_plain_marker_is_a_gap(values, marker, caplog):
    y = np.where(np.arange(200) % 50 == 9, marker, values)
    [run] = read_runs(np.sign(U), targets=y)
    np.testing.assert_array_equal(run, np.c_[np.sign(U), np.where(y == marker, np.nan, y)])
    assert f"{marker:g} in 'y' is taken to mark a gap" in caplog.text
    assert np.isfinite(read_runs(U, targets=y, missing=[np.nan])).all()


@pytest.mark.parametrize(
    "values",
    [
        np.sign(U),
        np.where(U > 0, 999, 0),
        np.where(U > 0, 1200 + 100 * Y, 0),
        np.clip(150 * U, -200, 200),
        np.round(U).clip(-1, 1) * 100,
        np.round(U * 3 + 6).clip(-1),
        np.round(U * 20000).clip(-32768, 32767),
        np.r_[U[1:] / 1000, 5],
    ],
)
def test_switches_limits_and_pulses_are_values(values):
    np.testing.assert_array_equal(read_runs(values, targets=values), [np.c_[values, values]])


def test_a_usual_marker_is_found_within_the_range_of_the_values():
    y = np.where(np.arange(200) % 20, 3000 * Y, -999)
    assert np.isnan(read_runs(U, targets=y)).sum() == 10


def test_a_doubtful_marker_is_named_and_a_named_one_is_a_gap(caplog):
    y = np.where(np.arange(200) % 50 == 9, 0, 1000 + Y)
    assert np.isfinite(read_runs(U, targets=y)).all()
    assert "pass --missing 0" in caplog.text
    assert np.isnan(read_runs(U, targets=y, missing=[0])).sum() == 4


@pytest.mark.parametrize(
    "arguments",
    [
        (U, (), Y),
        (U.tolist(), (), torch.tensor(Y, requires_grad=True)[:, None]),
        ({"a": U, "b": Y}, "a", "b"),
        (np.rec.fromarrays([U, Y], names="a,b"), ["a"], ["b"]),
        (pl.DataFrame({"note": ["x"] * 200, "a": U, "b": Y}), "a", "b"),
        (pl.DataFrame({"time": np.arange(200), "a": U}), (), pl.Series("b", Y)),
    ],
)
def test_what_is_in_memory_reads_as_a_file_does(arguments):
    np.testing.assert_array_equal(read_runs(*arguments), [PAIR])


def test_lists_are_runs_and_a_frames_dates_are_its_time():
    runs = read_runs([U, U[:50]], targets=[Y, Y[:50]])
    np.testing.assert_array_equal(np.concatenate(runs), np.r_[PAIR, PAIR[:50]])
    when = np.datetime64("2024-02-01", "ms") + 20 * (np.arange(200) % 150)
    runs = read_runs(pl.DataFrame({"when": when, "a": U, "b": [None, *Y[1:]]}), "a", "b")
    assert ([len(run) for run in runs], runs.reader.form.step) == ([150, 50], 0.02)
    assert runs.reader.tally["missing targets"] == 1
    days, clocks = zip(*(str(time).split("T") for time in when), strict=True)
    runs = read_runs(pl.DataFrame({"day": days, "clock": clocks, "a": U, "b": Y}), "a", "b")
    assert [len(run) for run in runs] == [150, 50]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((U, (), Y[1:]), "'u' has 200 rows, 'y' has 199 rows"),
        (([U, U], (), [Y]), "2 runs, but the target has 1"),
        (([U, PAIR], (), [Y, Y]), "1 input channel, but the input in run 1 of the data has 2"),
        ((U, (), Y * np.inf), "not a finite number"),
        ((U, (), np.array(["a"] * 200)[:, None]), "not a plain array"),
        ((U, (), ()), "--input and --target"),
        (([], "u", "y"), "Name the data"),
    ],
)
def test_refused_arrays(arguments, message):
    with pytest.raises(SpirulaError, match=message):
        read_runs(*arguments)


@pytest.fixture
def takes(tmp_path):
    def write(name, values, rate=8000):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        soundfile.write(tmp_path / name, values, rate)

    for number, wet in [(2, "2.flac"), (10, "10_wet.wav")]:
        write(f"dry/{number}.wav", np.full(100 * number, number / 64))
        write(f"wet/{wet}", np.full(100 * number + 5, -number / 64))
    (tmp_path / "dry" / "._2.wav").write_text("left by another system")
    return tmp_path / "dry", tmp_path / "wet", write


def test_folders_are_paired_by_name_for_as_long_as_both_last(takes):
    runs = read_runs(takes[0], targets=takes[1])
    assert [(len(run), *64 * run[0]) for run in runs] == [(200, 2, -2), (1000, 10, -10)]
    assert runs.reader.tally["unpaired rows"] == 10


@pytest.mark.parametrize(
    ("name", "message"), [("dry/3.wav", "no target"), ("wet/3.wav", "no input")]
)
def test_a_file_without_a_partner_is_named(takes, name, message):
    takes[2](name, U / 9)
    with pytest.raises(SpirulaError, match=f"{message} for .*3.wav"):
        read_runs(takes[0], targets=takes[1])


def test_audio_is_resampled_without_a_delay(tmp_path):
    for name, rate in [("a.wav", 8000), ("b.wav", 11025)]:
        soundfile.write(tmp_path / name, np.sin(3000 * np.arange(rate) / rate), rate, "FLOAT")
    [run] = read_runs(tmp_path / "a.wav", (), tmp_path / "b.wav", Form(sample_rate=8000))
    np.testing.assert_allclose(*run[200:-200].T, atol=1e-4)
