"""The whole RTF layer, forward plus backward in float32, beside its peers."""

import math
import statistics
import warnings
from collections.abc import Callable
from pathlib import Path

import torch
import tyro
from common import (
    peak_bytes,
    print_machine,
    print_row,
    print_target,
    published,
    run_benchmark,
    side_by_side,
    training_step,
)
from torch import Tensor, nn

from spirula import RTF
from spirula.tasks.plain_fft import PlainFFT

with warnings.catch_warnings(action="ignore"):
    from philtorch.lti import lfilter

SHAPES = [  # batch, length, channels, state size, bidirectional
    (1, 100, 1, 2, False),
    (1, 1009, 7, 8, True),
    (4, 257, 24, 16, False),
    (64, 100, 32, 4, False),
    (64, 101, 512, 16, True),
    (32, 513, 100, 32, False),
    (16, 1024, 128, 64, False),
    (16, 1024, 128, 64, True),
    (8, 1025, 16, 16, False),
    (64, 2048, 3, 2, False),
    (1, 2053, 512, 512, False),
    (64, 4000, 4, 1024, False),
    (8, 4096, 256, 64, False),
    (2, 4097, 250, 2048, True),
    (4, 10007, 40, 128, True),
    (2, 16384, 128, 64, False),
    (1, 16385, 64, 2048, False),
    (2, 65537, 17, 256, False),
    (1, 100000, 1, 2, False),
    (1, 99991, 2, 64, True),
    (1, 100000, 32, 4, False),
]
# philtorch keeps batch * length * channels * N states and spends N times that: beyond this it takes
# minutes or runs out of memory, and it is already far behind.
PHILTORCH_WORK = 1e9


class Philtorch(nn.Module):
    """The same bank of filters on philtorch's compiled recurrence, in one of its forms."""

    def __init__(self, channels: int, order: int, bidirectional: bool, form: str) -> None:
        super().__init__()
        self.b = nn.Parameter(torch.randn(1 + bidirectional, channels, order + 1))
        self.a = nn.Parameter(torch.randn(1 + bidirectional, channels, order) / (4 * order))
        self.form = form

    def forward(self, x: Tensor) -> Tensor:
        batch, rows = len(x), x.mT.flatten(0, 1)
        b, a = self.b.repeat(1, batch, 1), self.a.repeat(1, batch, 1)
        y = lfilter(b[0], a[0], rows, form=self.form)
        if len(b) == 2:
            y = y + lfilter(b[1], a[1], rows.flip(1), form=self.form).flip(1)
        return y.unflatten(0, (batch, -1)).mT


def awake(layer: nn.Module) -> nn.Module:
    """Small random weights in place of zeros, so that nobody gains from multiplying by nothing."""
    for weight in layer.parameters():
        if weight.dim() == 2:
            nn.init.normal_(weight, std=0.25 / weight.shape[1])
    return layer


def compare_shapes(reference: Callable[..., nn.Module]) -> None:
    peers = ["reference", "torch.fft", "philtorch"]
    print_row(["batch, length, channels", "N", "ways", "Spirula, ms", *peers], header=True)
    ratios = []
    for batch, length, channels, order, both in SHAPES:
        sizes = channels, order, length
        layers = {
            "ours": awake(RTF(*sizes, bidirectional=both)),
            "reference": awake(reference(*sizes, bidirectional=both)),
            "torch.fft": awake(PlainFFT(*sizes, bidirectional=both)),
        }
        if batch * length * channels * order**2 * (1 + both) <= PHILTORCH_WORK:
            layers |= {form: Philtorch(channels, order, both, form) for form in ("df2", "tdf2")}
        x = torch.randn(batch, length, channels)
        times = side_by_side({name: training_step(layer, x) for name, layer in layers.items()})
        times["philtorch"] = min(times.get("df2", math.inf), times.get("tdf2", math.inf))
        ratio = [times[peer] / times["ours"] for peer in peers]
        ratios.append((x.numel(), ratio))
        cells = [f"{value:.1f}x" if math.isfinite(value) else "-" for value in ratio]
        shape = f"{batch}, {length}, {channels}"
        print_row([shape, order, 1 + both, f"{times['ours'] * 1e3:.2f}", *cells])
    print()
    for index, least in enumerate((8, 4)):
        mean = statistics.geometric_mean(ratio[index] for _, ratio in ratios)
        print_target(f"Geometric mean over {peers[index]}", mean, least=least)
    worst = min(min(ratio) for size, ratio in ratios if size >= 100_000)
    print_target("Least lead over the fastest peer, from 100,000 elements", worst, least=2)
    print_target("Least lead over the reference", min(ratio[0] for _, ratio in ratios), least=1)


def compare_slow_pole() -> None:
    """The worst case: a long, narrow, low-order layer whose response outlasts the input."""
    layer, x = RTF(1, 2, 100_000), torch.randn(1, 100_000, 1)
    layer.denominator.data[0, 0], layer.budget.data[0] = -9.0, 2.0
    layers = {"ours": layer, **{form: Philtorch(1, 2, False, form) for form in ("df2", "tdf2")}}
    times = side_by_side({name: training_step(layer, x) for name, layer in layers.items()})
    lead = min(times["df2"], times["tdf2"]) / times["ours"]
    print_target("Lead over philtorch at (1, 100000, 1), with a pole at 0.99998", lead, least=2)


def compare_memory_and_orders(reference: Callable[..., nn.Module]) -> None:
    x = torch.randn(8, 4096, 256)
    steps = [training_step(awake(kind(256, 64, 4096)), x) for kind in (RTF, reference)]
    for step in steps:
        step()
    ours, theirs = map(peak_bytes, steps)
    print(f"\nAt (8, 4096, 256), peak memory is {ours / 1e6:.0f} MB against {theirs / 1e6:.0f} MB.")
    print_target("Share of the reference's memory", ours / theirs, most=1 / 3)
    for constraint, limit in (("stable", 2), ("none", 1.15)):
        layers = {str(n): RTF(256, n, 4096, constraint=constraint) for n in (16, 256, 2048)}
        steps_by_order = {n: training_step(awake(layer), x) for n, layer in layers.items()}
        times = side_by_side(steps_by_order, rounds=10)
        print_target(f"{constraint}: N = 256 over N = 16", times["256"] / times["16"], most=1.15)
        print_target(f"{constraint}: N = 2048 over N = 16", times["2048"] / times["16"], most=limit)


def main(reference: Path, shapes: bool = True) -> None:
    """Args:
    reference: a folder whose published_code.py loads the authors' code.
    shapes: time the table of shapes, not only memory and state size.
    """
    print_machine()
    if shapes:
        compare_shapes(published(reference).rtf.RTF)
        compare_slow_pole()
    compare_memory_and_orders(published(reference).rtf.RTF)


if __name__ == "__main__":
    run_benchmark(lambda: tyro.cli(main))
