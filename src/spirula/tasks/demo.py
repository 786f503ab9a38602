"""The whole product in a minute: simulate a system, fit it, stream it, and time the layer."""

import itertools
import statistics
import time
from pathlib import Path
from typing import NamedTuple

import torch
from torch import nn

from spirula.data import resonator, writers
from spirula.errors import check_count
from spirula.files import claim_folder
from spirula.layers import RTF
from spirula.stream import Stream
from spirula.tasks import pictures
from spirula.tasks.plain_fft import PlainFFT
from spirula.tasks.signal.fit import fit_signal
from spirula.tasks.signal.options import FitSignal
from spirula.tasks.signal.use import evaluate_signal, run_signal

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
    check_count("steps", steps)
    with claim_folder(out, "remove it"):
        return _fill(out, steps)


def _fill(out: Path, steps: int) -> Outcome:
    data, test_rows = out / "resonator.csv", f"{_TRAINING_ROWS}:"
    record = resonator.simulate(_TRAINING_ROWS + _TEST_ROWS, seed=0)
    writers.write_blocks(data, ["force", "position"], [record])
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
    panels = pictures.prediction("position", y[-300:, 0].numpy(), streamed[-300:, 0].numpy())
    with pictures.claim(out / "prediction.png") as picture:
        pictures.draw(picture, [], panels)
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
