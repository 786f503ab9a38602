"""Streams as a live system meets them: deadlines, ten million samples, silence and long files."""

import bisect
import copy
import itertools
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable

import numpy as np
import psutil
import soundfile
import torch
from common import print_machine, print_row, run_benchmark
from pytorch_tcn import TCN
from stream_models import BLOCKS, MODELS, Advance, repeated, signal_model
from torch import Tensor, nn

from spirula import RTF, Stream, save

RATE = 48_000


def count(model: nn.Module) -> int:
    return sum(weight.numel() for weight in model.parameters())


def sized_like(model: nn.Module, make: Callable[[int], nn.Module]) -> nn.Module:
    """The narrowest network of a family with at least as many parameters."""
    with torch.device("meta"):
        width = bisect.bisect_left(range(1, 2048), count(model), key=lambda n: count(make(n))) + 1
    return make(width).eval()


def live_networks(model: nn.Module) -> dict[str, Advance]:
    inputs, outputs, state = model.in_channels, model.out_channels, [None]
    lstm, head = sized_like(
        model,
        lambda n: nn.ModuleList([nn.LSTM(inputs, n, batch_first=True), nn.Linear(n, outputs)]),
    )
    tcn = sized_like(
        model,
        lambda n: TCN(
            inputs,
            [n] * 6,
            3,
            dropout=0,
            use_norm=None,
            input_shape="NLC",
            output_projection=outputs,
        ),
    )

    def lstm_advance(x: Tensor) -> Tensor:
        y, state[0] = lstm(x, state[0])
        return head(y)

    return {"Spirula": Stream(model).chunk, "LSTM": lstm_advance, "TCN": tcn.inference}


def compare_deadlines() -> None:
    print("\nReal-time factor at 48 kHz (above 1 keeps up), and the 99.9th percentile in us:\n")
    print_row(
        ["model", "parameters", "block", "deadline", "Spirula", "LSTM", "pytorch-tcn"], header=True
    )
    for (name, make), block in itertools.product([*MODELS.items()][:2], BLOCKS):
        model, cells = make(), []
        x = torch.randn(1, block, model.in_channels)
        for advance in live_networks(model).values():
            repeated(advance, x, 5)()
            marks = [time.perf_counter()]
            while len(marks) <= 1000 or marks[-1] - marks[0] < 0.3:
                advance(x)
                marks.append(time.perf_counter())
            times = np.diff(marks)
            cells.append(
                f"{block / RATE / times.mean():.3g}, {np.quantile(times, 0.999) * 1e6:.0f}"
            )
        print_row([name, count(model), block, f"{block / RATE * 1e6:.0f}", *cells])


def check_endurance() -> None:
    model, process = signal_model(16, 4, 16), psutil.Process()
    for layer in model.modules():
        if isinstance(layer, RTF):  # slow poles, near 0.999
            layer.denominator.data[:, 0], layer.budget.data[:] = -4, 1
            layer.numerator.data *= 0.01
    single, double, memory = Stream(model), Stream(copy.deepcopy(model).double()), []
    for _ in range(1000):
        x = torch.randn(1, 10_000, 1)
        y, exact = single.chunk(x), double.chunk(x.double())
        memory.append(process.memory_info().rss)
    error = (y - exact).norm() / exact.norm()
    print(f"\nAfter 10 million samples, the error is {error:.1e} (target: under 1e-4).")
    print(f"Memory grew by {memory[-1] - memory[10]} bytes.")

    # Nothing but a bare filter decays all the way to zero, where denormal numbers lie in wait.
    stream, sound = (
        Stream(RTF.from_coefficients(np.ones((16, 1)), [1, -0.99], 64).float()),
        torch.randn(1, 512, 16),
    )
    spans = []
    for x in (sound, 0 * sound):
        marks = [time.perf_counter()]
        for _ in range(200):
            stream.chunk(x)
            marks.append(time.perf_counter())
        spans.append(np.median(np.diff(marks).reshape(-1, 5), axis=1))
    mean, worst = (spans[1].mean() / spans[0].mean(), spans[1].max() / spans[0].max())
    print(f"Silence takes {mean:.2f} of sound's time, and {worst:.2f} in the slowest stretch.")


def check_long_file() -> None:
    peaks, random = [], np.random.default_rng(0)
    with tempfile.TemporaryDirectory() as folder:
        save(signal_model(16, 4, 16), f"{folder}/model")
        for minutes in (1, 60):
            with soundfile.SoundFile(f"{folder}/in.wav", "w", RATE, 1, "PCM_16") as audio:
                for _ in range(minutes):
                    audio.write(random.integers(-9999, 9999, 60 * RATE, np.int16))
            program = f"spirula.cli.main('run model in.wav --out {minutes}.wav'.split())"
            report = "print(open('/proc/self/status').read().split('VmHWM:')[1].split()[0])"
            command = [sys.executable, "-c", f"import spirula.cli; {program}; {report}"]
            peaks.append(int(subprocess.check_output(command, cwd=folder).split()[-1]) / 1024)
    print(f"`spirula run` peaks at {peaks[0]:.0f} MiB on a minute, {peaks[1]:.0f} MiB on an hour.")


@torch.inference_mode()
def main() -> None:
    torch.set_num_threads(1)
    print_machine()
    compare_deadlines()
    check_endurance()
    check_long_file()


if __name__ == "__main__":
    run_benchmark(main)
