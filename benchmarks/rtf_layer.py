"""The whole RTF layer, forward plus backward in float32, beside its peers."""

import math
import random
import statistics
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple
from unittest import mock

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

from spirula import RTF, ops
from spirula.tasks.plain_fft import PlainFFT

with warnings.catch_warnings(action="ignore"):
    from philtorch.lti import lfilter

# The ends of each size's range. Sizes are drawn evenly in their logarithms.
BATCH, LENGTH, CHANNELS, ORDER = (1, 64), (100, 100_000), (1, 512), (2, 2048)
MOST_ELEMENTS, MOST_TAPS = 8_400_000, 3_200_000  # of an input, and of one direction's kernels
WEIGHTS = "fresh", "trained", "slow"
PEERS = "reference", "torch.fft", "philtorch"
# philtorch keeps batch * length * channels * N states and spends N times that: beyond this it takes
# minutes or runs out of memory, and it is already far behind.
PHILTORCH_WORK = 2e8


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


class Case(NamedTuple):
    batch: int
    length: int
    channels: int
    order: int
    bidirectional: bool
    weights: str


SMALLEST = [Case(1, 100, 1, 2, False, "fresh"), Case(1, 100, 2, 99, True, "trained")]
# Few rows, many channels and an order near the length: most of the work is making the kernel.
HARDEST = [Case(1, 206, 512, 150, False, "fresh"), Case(2, 1000, 100, 900, True, "slow")]


def draw_cases(seed: int, count: int) -> list[Case]:
    """A third of them are bidirectional, and the kinds of weights take turns."""
    generator, cases = random.Random(seed), []
    while len(cases) < count:
        batch, length, channels, order = (
            round(math.exp(generator.uniform(*map(math.log, ends))))
            for ends in (BATCH, LENGTH, CHANNELS, ORDER)
        )
        taps = length * channels
        if order < length and taps <= MOST_TAPS and batch * taps <= MOST_ELEMENTS:
            both, weights = generator.random() < 1 / 3, WEIGHTS[len(cases) % len(WEIGHTS)]
            cases.append(Case(batch, length, channels, order, both, weights))
    return sorted(cases, key=lambda case: math.prod(case[:3]))


def make_layer(case: Case) -> RTF:
    """Only Spirula's time depends on its weights, so the peers keep small ones."""
    layer = awake(RTF(case.channels, case.order, case.length, bidirectional=case.bidirectional))
    if case.weights == "trained":  # sharp poles that spend most of the budget
        layer.denominator.data.normal_().mul_(2 / torch.arange(1, case.order + 1))
        layer.budget.data.normal_(0.5, 0.3)
    if case.weights == "slow":  # spans of up to twice the length
        layer.start_with_long_memory()
    return layer


def time_case(case: Case, reference: Callable[..., nn.Module]) -> list[float]:
    """Prints the case's row, and returns Spirula's lead over each peer."""
    batch, length, channels, order, both, weights = case
    sizes = channels, order, length
    layers = {
        "ours": make_layer(case),
        "reference": awake(reference(*sizes, bidirectional=both)),
        "torch.fft": awake(PlainFFT(*sizes, bidirectional=both)),
    }
    if batch * length * channels * order**2 * (1 + both) <= PHILTORCH_WORK:
        layers |= {form: Philtorch(channels, order, both, form) for form in ("df2", "tdf2")}
    x = torch.randn(batch, length, channels)
    steps = {name: training_step(layer, x) for name, layer in layers.items()}
    times = side_by_side(steps, seconds=0.03)
    times["philtorch"] = min(times.get("df2", math.inf), times.get("tdf2", math.inf))
    leads = [times[peer] / times["ours"] for peer in PEERS]
    cells = [f"{lead:.1f}x" if math.isfinite(lead) else "-" for lead in leads]
    shape = f"{batch}, {length}, {channels}"
    print_row([shape, order, 1 + both, weights, f"{times['ours'] * 1e3:.2f}", *cells])
    return leads


def compare_shapes(reference: Callable[..., nn.Module], seed: int, count: int) -> None:
    print_row(
        ["batch, length, channels", "N", "ways", "weights", "Spirula, ms", *PEERS], header=True
    )
    smallest, hardest = ([time_case(c, reference) for c in cases] for cases in (SMALLEST, HARDEST))
    leads = [(case, time_case(case, reference)) for case in draw_cases(seed, count)]
    print()
    for index, (mean, least) in enumerate(((8, 3), (4, 2))):
        value = statistics.geometric_mean(lead[index] for _, lead in leads)
        print_target(f"Geometric mean over {PEERS[index]}, of the drawn shapes", value, least=mean)
        value = min(lead[index] for case, lead in leads if math.prod(case[:3]) >= 100_000)
        print_target(f"Least lead over {PEERS[index]}, from 100,000 elements", value, least=least)
        value = min(lead[index] for lead in hardest)
        print_target(f"Least lead over {PEERS[index]}, on the two hardest", value, least=least)
    value = min(map(min, smallest + hardest + [lead for _, lead in leads]))
    print_target("Least lead over any peer, on any shape", value, least=1)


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
        # Order 16 takes the recurrence, so it is also held to the FFT, which higher orders take.
        by_fft = mock.patch.object(ops, "recurrence_is_faster", mock.Mock(return_value=False))
        steps_by_order["16 by FFT"] = by_fft(steps_by_order["16"])
        times = side_by_side(steps_by_order, seconds=0.05, rounds=8)
        for base in ("16", "16 by FFT"):
            for order, most in (("256", 1.15), ("2048", limit)):
                name = f"{constraint}: N = {order} over N = {base}"
                print_target(name, times[order] / times[base], most=most)


def main(reference: Path, seed: int = 23, shapes: int = 30, orders: bool = True) -> None:
    """Args:
    reference: a folder whose published_code.py loads the authors' code.
    seed: of the shapes and the weights.
    shapes: how many to draw.
    orders: also measure memory, and the cost of the state size.
    """
    print_machine()
    torch.manual_seed(seed)
    if shapes:
        compare_shapes(published(reference).rtf.RTF, seed, shapes)
        compare_slow_pole()
    if orders:
        compare_memory_and_orders(published(reference).rtf.RTF)


if __name__ == "__main__":
    run_benchmark(lambda: tyro.cli(main))
