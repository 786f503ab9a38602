"""A record's time column: its step, and the refusal of what is not one even run."""

import numpy as np
import pytest

from spirula import SpirulaError
from spirula.data import text_files
from spirula.data.records import clock, open_record

N = np.arange(600)
JITTER = np.random.default_rng(0).uniform(-1, 1, len(N))


@pytest.fixture(params=[100, 2**16], ids=["windows", "whole"])
def step(request, tmp_path, monkeypatch):
    monkeypatch.setattr(clock, "_WINDOW", request.param)
    monkeypatch.setattr(text_files, "READ_BYTES", 10 * request.param)

    def step(name, times, rows=slice(None)):
        (path := tmp_path / "a.csv").write_text(f"{name};u\n" + "".join(f"{t};1\n" for t in times))
        with open_record(path, ["u"], rows) as record:
            list(record)
        return record.clock and record.clock.step

    return step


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
    "a temperature": ("T", np.sort(JITTER), None),
    "another t": ("t", JITTER, None),
}


@pytest.mark.parametrize("name", EVEN)
def test_the_step_is_found(step, name):
    *column, expected = EVEN[name]
    assert step(*column) == (expected and pytest.approx(expected, rel=0.02))


def test_an_offset_counts(step):
    times = ["01:00+01:00", "01:30+01:00", "03:00+02:00", "03:30+02:00"]
    assert step("when", [f"2024-03-31 {time}" for time in times]) == 1800


@pytest.mark.parametrize(
    ("name", "times", "message"),
    [
        ("t", N % 400, "restarts at data row 400.* --rows 0:400"),
        ("t", N + (N >= 300), "jumps by 2 at data row 300"),
        ("time_s", N / 10 + 60 * (N >= 450), "jumps by 1.002 min at data row 450"),
        ("Source", N / 10 + 5 * (N >= 450), "jumps by 5.1 at data row 450"),
        ("time", np.cumsum(np.where(JITTER > 0, 0.5, 1.5)), "uneven: .* from 0.5 to 1.5"),
        ("time", np.cumsum(1 + JITTER / 4), "uneven"),
        ("time", np.cumsum(1 + (N > 300)), "steps are from 1 to 2"),
        ("time", N - (N >= 250), "repeats at data row 250"),
        ("time", -N, "runs backwards"),
        ("when", np.delete(dates("%d/%m/%Y %H:%M", 3600), 30), "jumps by 2 h at data row 30"),
    ],
)
def test_what_is_not_one_even_run_is_refused(step, name, times, message):
    with pytest.raises(SpirulaError, match=message):
        step(name, times)


def test_only_the_chosen_rows_count(step):
    assert step("t", N % 400, slice(400, None)) == 1
