"""Whole models in real time on one thread: `Stream` beside onnxruntime, plain torch and others."""

import bisect
import copy
import itertools
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import onnxruntime
import psutil
import soundfile
import torch
from common import print_machine, print_row, print_target, side_by_side
from plain_stream import PlainStream
from pytorch_tcn import TCN
from torch import Tensor, nn

from spirula import RTF, SNAIL, SignalModel, Stream, export_onnx, ops, save

RATE, BLOCKS = 48_000, (1, 64, 512)
Advance = Callable[[Tensor], object]


def signal_model(width: int, blocks: int, order: int) -> SignalModel:
    model = SignalModel(1, 1, width=width, blocks=blocks, state_size=order)
    for layer in model.modules():
        if isinstance(layer, RTF):
            layer.denominator.data.normal_(std=1 / order)
            layer.numerator.data.normal_(std=0.2 / order)
    return model.eval()


MODELS = {
    "16 x 4, N = 16": lambda: signal_model(16, 4, 16),
    "64 x 4, N = 32": lambda: signal_model(64, 4, 32),
    "256 x 6, N = 64": lambda: signal_model(256, 6, 64),
    "SNAIL policy": lambda: SNAIL(
        7, 5, 100, "linear(32) tc(32) tc(32) attention(32, 32)", window=100
    ),
}


def on_onnxruntime(model: nn.Module, block: int) -> Advance:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = options.inter_op_num_threads = 1
    with tempfile.TemporaryDirectory() as folder:
        export_onnx(model, path := Path(folder) / "model.onnx", block=block)
        session = onnxruntime.InferenceSession(path, options)
    names = [slot.name for slot in session.get_inputs()]
    state = [
        np.zeros((1, *s.shape[1:]), "f8" if "double" in s.type else "f4")
        for s in session.get_inputs()[1:]
    ]

    def advance(x: Tensor) -> Tensor:
        y, *state[:] = session.run(None, dict(zip(names, [x.numpy(), *state], strict=True)))
        return y

    return advance


def repeated(advance: Advance, x: Tensor, calls: int) -> Callable[[], None]:
    def call() -> None:
        for _ in range(calls):
            advance(x)

    return call


def compare_runtimes() -> None:
    print_row(
        ["model", "block", "Spirula, us", "onnxruntime", "plain torch", "products' limit"],
        header=True,
    )
    leads, a = [], torch.randn(768, 768)
    best = side_by_side({"torch": lambda: a @ a, "ours": lambda: ops.linear(a, a)})
    seconds_a_product = min(best.values()) / 768**3
    for (name, make), block in itertools.product(MODELS.items(), BLOCKS):
        model, stream = (model := make()), Stream(model)
        x, calls = torch.randn(1, block, model.in_channels), 64 if block == 1 else 1
        peers = {"onnxruntime": on_onnxruntime(model, block), "plain": PlainStream(model, block)}
        expected = model(torch.cat([x, x], dim=1))[:, block:]
        for advance in (stream.chunk, *peers.values()):
            second = torch.as_tensor([advance(x), advance(x)][1])
            torch.testing.assert_close(second, expected, atol=1e-3, rtol=1e-3)
        ours = repeated(stream.step, x[:, 0], calls) if block == 1 else repeated(stream.chunk, x, 1)
        times = side_by_side(
            {"ours": ours, **{k: repeated(v, x, calls) for k, v in peers.items()}}, 0.05
        )
        ratios = [times[peer] / times["ours"] for peer in peers]
        weights = sum(w.numel() for name, w in model.named_parameters() if name.endswith("weight"))
        over_limit = times["ours"] / (calls * block * weights * seconds_a_product)
        leads += [min(ratios)] if over_limit > 1.3 else []
        print_row(
            [
                name,
                block,
                f"{times['ours'] / calls * 1e6:.1f}",
                *(f"{r:.1f}x" for r in ratios),
                f"{over_limit:.2f}",
            ]
        )
    print()
    print_target(
        "Least lead over the faster peer, where over 1.3 of the limit", min(leads), least=2
    )


def compare_smallest_step() -> None:
    model, x = signal_model(16, 4, 16), torch.randn(1, 1)
    calls = {"tensors": (Stream(model).step, x), "arrays": (Stream(model).step, x.numpy())}
    calls["plain"] = PlainStream(model, 1), x[None]
    times = side_by_side({name: repeated(*call, 256) for name, call in calls.items()}, rounds=10)
    for kind in ("tensors", "arrays"):
        name = f"The smallest model's step on {kind}, {times[kind] / 256 * 1e6:.1f} us; lead"
        print_target(name, times["plain"] / times[kind], least=20)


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
    for (name, make), block in itertools.product(MODELS.items(), BLOCKS):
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


def compare_prefill() -> None:
    models = {**MODELS, "RTF(64, 1024)": lambda: RTF(64, 1024, 16384)}
    for name, make in models.items():
        model = make()
        x, stream = torch.randn(1, 16384, model.in_channels), Stream(model)
        times = side_by_side(
            {"stream": lambda s=stream, x=x: s.chunk(x), "forward": lambda m=model, x=x: m(x)}
        )
        speed = times["forward"] / times["stream"]
        print(f"A prefill of 16,384 steps through {name} runs at {speed:.2f}x forward.")


if __name__ == "__main__":
    torch.set_num_threads(1)
    print_machine()
    with torch.inference_mode():
        compare_runtimes()
        compare_smallest_step()
        compare_prefill()
        check_endurance()
        check_long_file()
        compare_deadlines()
