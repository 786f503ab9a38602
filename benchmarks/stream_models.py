"""Whole models in real time on one thread: `Stream` beside onnxruntime and plain torch."""

import functools
import itertools
import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np
import onnxruntime
import torch
from common import print_machine, print_row, print_target, run_benchmark, side_by_side
from plain_stream import PlainStream
from torch import Tensor, nn

from spirula import RTF, SNAIL, SignalModel, Stream, export_onnx, ops

BLOCKS = 1, 64, 512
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


@functools.cache
def seconds_a_product() -> float:
    """Of one multiplication, in the faster of two large matrix products."""
    a = torch.randn(768, 768)
    best = side_by_side({"torch": lambda: a @ a, "ours": lambda: ops.linear(a, a)})
    return min(best.values()) / 768**3


def compare_runtimes() -> None:
    print_row(
        ["model", "block", "Spirula, us", "onnxruntime", "plain torch", "products' limit"],
        header=True,
    )
    leads = []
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
        over_limit = times["ours"] / (calls * block * weights * seconds_a_product())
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


def compare_six_blocks() -> None:
    """The arithmetic is that of the linear layers and the filters."""
    model, x = signal_model(16, 6, 16), torch.randn(1, 64, 1)
    stream, products = Stream(model), 6 * 16 * (32 + 2 * 16 + 1) + 2 * 16
    calls = {"make": lambda: Stream(model), "update": lambda: stream.update(model)}
    times = side_by_side({**calls, "block": repeated(stream.chunk, x, 16)})
    sample = times["block"] / (16 * 64)
    name = f"Six blocks of 16 take {sample * 1e9:.0f} ns a sample; over their arithmetic"
    print_target(name, sample / (products * seconds_a_product()), most=2.5)
    print_target("Making their Stream, in ms", times["make"] * 1e3, most=50)
    print_target("Its update, in ms", times["update"] * 1e3, most=5)


def compare_prefill() -> None:
    models = {**MODELS, "RTF(64, 1024)": lambda: RTF(64, 1024, 16384)}
    for name, make in models.items():
        model = make()
        x, stream = torch.randn(1, 16384, model.in_channels), Stream(model)
        times = side_by_side(
            {"stream": lambda s=stream, x=x: s.chunk(x), "forward": lambda m=model, x=x: m(x)}
        )
        speed = times["forward"] / times["stream"]
        print_target(f"A prefill of 16,384 steps through {name}, over forward", speed, least=1)


@torch.inference_mode()
def main() -> None:
    torch.set_num_threads(1)
    print_machine()
    compare_runtimes()
    compare_smallest_step()
    compare_six_blocks()
    compare_prefill()


if __name__ == "__main__":
    run_benchmark(main)
