"""Fit a public system-identification record by default, and score its test parts in free run."""

import json
import time
from pathlib import Path
from typing import Literal

import numpy as np
import tyro

from spirula.models import SignalModel
from spirula.tasks import FitSignal, evaluate_signal, fit_signal

Record = Literal["silverbox", "wiener_hammerstein", "cascaded_tanks", "emps", "mirror"]

# (file, input, target, rows) for training, and then for each test.
RECORDS = {
    "silverbox": (
        ("SNLS80mV.csv", "V1", "V2", "40650:105712"),
        {
            "multisine": ("SNLS80mV.csv", "V1", "V2", "105712:127400"),
            "arrow": ("SNLS80mV.csv", "V1", "V2", "100:40575"),
            "arrow without extrapolation": ("SNLS80mV.csv", "V1", "V2", "100:32100"),
        },
    ),
    "wiener_hammerstein": (
        ("WienerHammerBenchMark.mat", "uBenchMark", "yBenchMark", "5200:105200"),
        {"test": ("WienerHammerBenchMark.mat", "uBenchMark", "yBenchMark", "105200:184000")},
    ),
    "cascaded_tanks": (
        ("dataBenchmark.csv", "uEst", "yEst", ":"),
        {"test": ("dataBenchmark.csv", "uVal", "yVal", ":")},
    ),
    "emps": (
        ("DATA_EMPS.mat", "vir", "qm", ":"),
        {"test": ("DATA_EMPS_PULSES.mat", "vir", "qm", ":")},
    ),
    "mirror": (
        ("train.npz", "u", "y", ":"),
        {f"{level} mV": (f"test_{level}mV.npz", "u", "y", ":") for level in (100, 200, 300)},
    ),
}
WARM_UPS = {"emps": 20, "mirror": 100}  # outputs, where the protocol does not allow 50
MIRROR_PERIOD = 8192


def score(model: SignalModel, record: str, path: Path, u: str, y: str, rows: str) -> dict:
    """The RMSE of the model and of the linear one. The mirror's is a mean over its outputs."""
    warmup = WARM_UPS.get(record, 50)
    if record == "mirror":  # each period is a run of its own
        arrays = np.load(path)
        periods = {name: arrays[name].reshape(-1, MIRROR_PERIOD, 3) for name in (u, y)}
        figures = evaluate_signal(model, periods, warmup=warmup)
    else:
        figures = evaluate_signal(model, path, input=[u], target=[y], rows=rows, warmup=warmup)
    both = {"model": figures, "linear": figures["baselines"]["linear"]}
    return {
        name: float(np.mean([target["rmse"] for target in own["targets"].values()]))
        for name, own in both.items()
    }


def main(
    record: Record,
    data: Path,
    /,
    out: Path,
    minutes: float | None = None,
    seed: int = 0,
    resume: bool = False,
) -> None:
    """Args:
    data: a folder with a sub-folder for each record, holding its files as published.
    """
    (name, u, y, rows), tests = RECORDS[record]
    folder, start = data / record, time.monotonic()
    budget = {"minutes": minutes, "seed": seed, "resume": resume}
    model = fit_signal(FitSignal(folder / name, (u,), (y,), rows, out=out, **budget))
    figures = {"seconds": round(time.monotonic() - start)}
    for test, (name, *selection) in tests.items():
        figures[test] = score(model, record, folder / name, *selection)
    print(json.dumps(figures))


if __name__ == "__main__":
    tyro.cli(main)
