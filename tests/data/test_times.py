"""A record's time column: its step, and the even runs that it makes of the rows."""

import numpy as np
import pytest
from helpers import read_runs

from spirula import SpirulaError
from spirula.data import text_files
from spirula.data.records import clock
from spirula.data.records.reader import Form, Reader
from spirula.data.records.sources import find_parts

N = np.arange(600)
JITTER = np.random.default_rng(0).uniform(-1, 1, len(N))


@pytest.fixture(params=[100, 2**16], ids=["windows", "whole"])
def write(request, tmp_path, monkeypatch):
    monkeypatch.setattr(clock, "_WINDOW", request.param)
    monkeypatch.setattr(text_files, "READ_BYTES", 10 * request.param)

    def write(name, times, values=N):
        rows = "".join(f"{t};{u};{u}\n" for t, u in zip(times, values, strict=False))
        (path := tmp_path / "a.csv").write_text(f"{name};u;y\n{rows}")
        return path

    return write


def dates(form, seconds, start="2024-02-01T23:55:00"):
    times = np.datetime64(start, "ms") + (1000 * seconds * N).astype(int)
    return [time.strftime(form) for time in times.tolist()]


EVEN = {
    "seconds": ("Time", N / 1000, 1e-3),
    "a unit in the name": ("t [ms]", 20 * N, 0.02),
    "a unit below it": ("X;u\nmin", N, 60),
    "a unit in the cells": ("time", [f"{5 * n} ms" for n in N], 5e-3),
    "few digits": ("time", np.round(N / 610.35, 3), 1 / 610.35),
    "shared stamps": ("timestamp", N // 10, 0.1),
    "late stamps": ("millis", np.round(100 * N + 20 * JITTER), 0.1),
    "iso": ("when", dates("%Y-%m-%dT%H:%M:%S.%fZ", 0.25), 0.25),
    "day first": ("when", dates("%d.%m.%Y %H:%M", 600), 600),
    "month first": ("when", dates("%m/%d/%y %I:%M:%S %p", 1), 1),
    "no clock at midnight": (
        "when",
        [x.removesuffix(" 00:00") for x in dates("%d/%m/%Y %H:%M", 3600, "2024-02-01")],
        3600,
    ),
    "months by name": ("Date", dates("%d %b %Y", 86400), 86400),
    "two columns": ("Date;Time", dates("%d/%m/%Y;%H.%M.%S", 3600), 3600),
    "past midnight": ("clock", dates("%H:%M:%S,%f", 1.5), 1.5),
    "a spreadsheet's days": ("timestamp", np.round(45352.5 + N / 144, 7), 600),
    "milliseconds since 1970": ("time", 1_700_000_000_000 + 50 * N, 0.05),
    "a stated step": ("Ts", [4, *[""] * 599], 4),
    "a temperature": ("T", np.sort(JITTER), None),
    "another t": ("t", JITTER, None),
}


@pytest.mark.parametrize("name", EVEN)
def test_the_step_is_found(write, name):
    *column, expected = EVEN[name]
    runs = read_runs(write(*column), "u", "y")
    assert runs.reader.form.step == (expected and pytest.approx(expected, rel=0.05))
    np.testing.assert_array_equal(runs, [np.c_[N, N]])


def test_a_time_zone_counts(write):
    times = ["01:00+01:00", "01:30+01:00", "03:00+02:00", "03:30+02:00"]
    path = write("when", [f"2024-03-31 {time}" for time in times])
    assert read_runs(path, "u", "y").reader.form.step == 1800


@pytest.mark.parametrize(
    ("name", "times", "lengths"),
    [
        ("t", N % 400, [400, 200]),
        ("t", N % 25, [25] * 24),
        ("time_s", N / 10 + 60 * (N >= 450), [450, 150]),
        ("Source", N / 10 + 5 * (N >= 450), [450, 150]),
        ("timestamp", N // 10 + 4 * (N >= 300), [300, 300]),
        ("time", np.round(N % 350 / 610.35, 3), [350, 250]),
        ("when", np.delete(dates("%d/%m/%Y %H:%M", 3600), slice(30, 54)), [30, 546]),
    ],
)
def test_restarts_and_jumps_split_the_record(write, name, times, lengths):
    runs = read_runs(write(name, times), "u", "y")
    assert [len(run) for run in runs] == lengths
    np.testing.assert_array_equal(np.concatenate(runs)[:, 1], N[: len(times)])


def test_absent_rows_are_a_gap_and_a_repeated_row_is_dropped(write):
    kept = np.sort([*np.delete(N, [50, 199, 200, 201]), 400])
    runs = read_runs(write("time", kept / 100, kept), "u", "y")
    np.testing.assert_array_equal(runs, [np.c_[N, np.where(np.isin(N, kept), N, np.nan)]])
    assert (runs.reader.tally["absent rows"], runs.reader.tally["repeated rows"]) == (4, 1)


@pytest.mark.parametrize("steps", [np.where(JITTER > 0, 0.5, 1.5), 1 + JITTER / 4])
def test_uneven_steps_are_resampled(write, steps):
    times = np.cumsum(steps)
    [run] = read_runs(write("time", times, np.sin(times / 20)), "u", "y", Form(step=1))
    grid = np.linspace(times[0], times[-1], len(run))
    assert abs(len(run) - np.ptp(times) - 1) < 2
    np.testing.assert_allclose(run[:, 0], np.sin(grid / 20), atol=0.04)
    assert np.abs(np.diff(run[:, 0], 2)).max() < 1.5 / 20**2  # as smooth as the signal


@pytest.mark.parametrize(
    "times",
    [N % 400, np.sort([*np.delete(N, [9, 300, 301]), 17, 17, 599]), np.cumsum(1 + JITTER / 4)],
)
def test_each_row_gets_its_own_answer_back(write, times):
    values = np.sin(times / 20)
    reader = Reader(find_parts(write("time", times, values), "u", "y"), Form(), restores=True)
    on_grid = (block[:, :1] for run in reader.runs() for block in run.blocks)
    np.testing.assert_allclose(np.concatenate([*reader.restore(on_grid)])[:, 0], values, atol=1e-3)


@pytest.mark.parametrize(
    ("times", "message"),
    [
        (-N, "runs backwards"),
        (np.random.default_rng(0).permutation(N), "too uneven"),
        (np.cumsum(np.where(JITTER > 0.5, 20, 0.01)), "steps are from 10 ms to 20 s"),
        (np.r_[N[:400], 3 * N[:200]], "3 s apart, but elsewhere in it they are 1 s apart"),
    ],
)
def test_what_cannot_be_made_even_is_refused(write, times, message):
    with pytest.raises(SpirulaError, match=message):
        read_runs(path := write("time", times), "u", "y")
    assert [len(run) for run in read_runs(path, "u", "y", time="none")] == [600]


def test_another_rate_is_refused(write):
    with pytest.raises(SpirulaError, match="rows 2 ms apart, but the model's are 1 ms apart"):
        read_runs(write("time", N / 500), "u", "y", Form(step=0.001))


def test_a_time_column_may_be_named(write):
    path = write("tick", N % 400)
    assert [len(read_runs(path, "u", "y", time=name)) for name in (None, "tick")] == [1, 2]


def test_only_the_chosen_rows_count(write):
    assert len(read_runs(write("t", N % 400), "u", "y", rows=slice(400, None))) == 1
