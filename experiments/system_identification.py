"""Fit a public system-identification record, and score its test parts in free run."""

import json
import time
from pathlib import Path
from typing import Literal

import tyro

from spirula.tasks import FitSignal, evaluate_signal, fit_signal

# The file, then (input, target, rows) for training and for each test.
RECORDS = {
    "silverbox": (
        "SNLS80mV.csv",
        ("V1", "V2", "40650:105712"),
        {
            "multisine": ("V1", "V2", "105712:127400"),
            "arrow": ("V1", "V2", "100:40575"),
            "arrow without extrapolation": ("V1", "V2", "100:32100"),
        },
    ),
    "wiener_hammerstein": (
        "WienerHammerBenchMark.mat",
        ("uBenchMark", "yBenchMark", "5200:105200"),
        {"test": ("uBenchMark", "yBenchMark", "105200:184000")},
    ),
    "cascaded_tanks": ("dataBenchmark.csv", ("uEst", "yEst", ":"), {"test": ("uVal", "yVal", ":")}),
}


def main(
    record: Literal["silverbox", "wiener_hammerstein", "cascaded_tanks"],
    data: Path,
    /,
    out: Path,
    minutes: float | None = None,
    seed: int = 0,
    resume: bool = False,
) -> None:
    """Args:
    data: a folder with a sub-folder for each record, holding its file as published.
    """
    name, (source, target, rows), tests = RECORDS[record]
    path, start = data / record / name, time.monotonic()
    model = fit_signal(
        FitSignal(
            path, (source,), (target,), rows, out=out, minutes=minutes, seed=seed, resume=resume
        )
    )
    figures = {"seconds": round(time.monotonic() - start)}
    for test, (source, target, rows) in tests.items():
        figures[test] = evaluate_signal(model, path, input=[source], target=[target], rows=rows)[
            "rmse"
        ]
    print(json.dumps(figures))


if __name__ == "__main__":
    tyro.cli(main)
