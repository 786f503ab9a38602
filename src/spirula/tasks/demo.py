"""The whole product in a minute: simulate a system, fit it, stream it, and time the layer."""

import itertools
import statistics
import time
from pathlib import Path
from typing import NamedTuple

import torch
from matplotlib.figure import Figure
from torch import Tensor, nn

from spirula.data import records, resonator
from spirula.files import atomic_path
from spirula.layers import RTF
from spirula.models.folder import check_unused
from spirula.stream import Stream
from spirula.tasks.options import FitSignal
from spirula.tasks.plain_fft import PlainFFT
from spirula.tasks.signal import evaluate_signal, fit_signal, run_signal

_TRAINING_ROWS, _TEST_ROWS = 40_000, 4_000
TIMED_SHAPE = 16, 1024, 128


class Outcome(NamedTuple):
    rmse: float
    signal_rms: float
    stream_gap: float
    seconds: float
    plain_seconds: float
    plot: Path


def demo(out: Path | None, steps: int) -> Outcome:
    """Write the data, the model, its predictions and a plot to a new folder, and return figures."""
    if out is None:
        names = (f"spirula-demo-{number}" for number in itertools.count(1))
        out = next(Path(name) for name in names if not Path(name).exists())
    check_unused(out, "remove it")
    data, test_rows = out / "resonator.csv", f"{_TRAINING_ROWS}:"
    record = resonator.simulate(_TRAINING_ROWS + _TEST_ROWS, seed=0)
    records.write_blocks(data, ["force", "position"], [record])
    rows = f":{_TRAINING_ROWS}"
    model = fit_signal(
        FitSignal(data, ("force",), ("position",), rows, out=out / "model", steps=steps)
    )
    rmse = evaluate_signal(model, data, rows=test_rows)["rmse"]
    run_signal(model, data, out / "predicted.csv")

    x, y = torch.from_numpy(record[-_TEST_ROWS:]).split(1, dim=1)
    stream = Stream(model)
    streamed = torch.cat([stream.step(sample) for sample in x.split(1)])
    with torch.no_grad():
        parallel = model(x[None])[0]
    _plot(y[-300:, 0], streamed[-300:, 0], out / "prediction.png")
    return Outcome(
        rmse=rmse,
        signal_rms=y.square().mean().sqrt().item(),
        stream_gap=((streamed - parallel).norm() / parallel.norm()).item(),
        seconds=_time_training(RTF(TIMED_SHAPE[2], 64, TIMED_SHAPE[1])),
        plain_seconds=_time_training(PlainFFT(TIMED_SHAPE[2], 64, TIMED_SHAPE[1])),
        plot=out / "prediction.png",
    )


def _time_training(layer: nn.Module) -> float:
    x, gradient, times = torch.randn(TIMED_SHAPE, requires_grad=True), torch.randn(TIMED_SHAPE), []
    for _ in range(15):
        start = time.perf_counter()
        torch.autograd.grad(layer(x), [x, *layer.parameters()], gradient)
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def _plot(measured: Tensor, predicted: Tensor, path: Path) -> None:
    figure = Figure(figsize=(9, 4), layout="constrained")
    top, bottom = figure.subplots(2, sharex=True, height_ratios=[3, 1])
    top.plot(measured, color="0.75", linewidth=4, label="resonator")
    top.plot(predicted, color="C0", linewidth=1, label="model, one sample at a time")
    top.set(ylabel="position", title="Free run on data that the model has not seen")
    figure.legend(loc="outside lower center", ncols=2, frameon=False)
    bottom.plot(predicted - measured, color="C3", linewidth=1)
    bottom.set(xlabel="sample", ylabel="error")
    with atomic_path(path) as temporary:
        figure.savefig(temporary, dpi=130)
