"""SNAIL's blocks beside the published ones, in float32: training, memory and a streamed step."""

import statistics
import time
from pathlib import Path
from types import ModuleType

import numpy as np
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
from small_models import product_rate

from spirula import AttentionBlock, Sequential, Stream, TCBlock


def draw_shapes(seed: int, count: int) -> list[tuple[int, ...]]:
    """(batch, length, channels, filters, keys, values), each uniform in its logarithm."""
    random, shapes = np.random.default_rng(seed), []
    lowest, highest = (1, 6, 16, 16, 16, 16), (256, 2048, 128, 128, 128, 128)
    while len(shapes) < count:
        shape = tuple(map(round, np.exp(random.uniform(np.log(lowest), np.log(highest)))))
        if shape[0] * shape[1] * shape[3] <= 400_000:
            shapes.append(shape)
    return sorted(shapes, key=lambda shape: shape[0] * shape[1])


def both_steps(
    theirs: torch.nn.Module, kind: type[TCBlock | AttentionBlock], x: torch.Tensor
) -> dict:
    ours = kind.from_reference(theirs.state_dict())
    steps = {"ours": training_step(ours, x), "theirs": training_step(theirs, x.mT.contiguous())}
    torch.testing.assert_close(ours(x[:1, :200]), theirs(x[:1, :200].mT).mT, atol=1e-4, rtol=1e-4)
    return steps


def compare_training(snail: ModuleType, shapes: list[tuple[int, ...]]) -> None:
    rate, leads, shares = product_rate(), [], []
    print(f"A large matrix product: {2 * rate / 1e9:.0f} GFLOP/s\n")
    measures = "lead", "of the product rate"
    titles = "filters", "TC, ms", *measures, "keys, values", "attention, ms", *measures
    print_row(["batch, length, channels", *titles], header=True)
    for batch, length, channels, filters, keys, values in shapes:
        x, cells = torch.randn(batch, length, channels), []
        tc = snail.TCBlock(channels, length, filters)
        attention = snail.AttentionBlock(channels, keys, values)
        for block, kind, sizes, mixing in (
            (tc, TCBlock, filters, 0),
            (attention, AttentionBlock, f"{keys}, {values}", (keys + values) * (length + 1) / 2),
        ):
            times = side_by_side(both_steps(block, kind, x), 0.04)
            products = 3 * batch * length * (sum(w.numel() for w in block.parameters()) + mixing)
            leads.append(times["theirs"] / times["ours"])
            shares.append(products / times["ours"] / rate)
            cells += [sizes, f"{times['ours'] * 1e3:.2f}", f"{leads[-1]:.1f}x", f"{shares[-1]:.0%}"]
        print_row([f"{batch}, {length}, {channels}", *cells])
    print()
    for name, column in (("TCBlock", leads[0::2]), ("AttentionBlock", leads[1::2])):
        print_target(f"{name}, geometric mean", statistics.geometric_mean(column), least=2)
        print_target(f"{name}, least lead", min(column), least=1)


def compare_memory(snail: ModuleType) -> None:
    x, shares = torch.randn(32, 101, 64), []
    for filters in (16, 128):
        steps = both_steps(snail.TCBlock(64, 101, filters), TCBlock, x).values()
        for step in steps:
            step()
        ours, theirs = map(peak_bytes, steps)
        shares.append(f"{ours / theirs:.2f} with {filters} filters")
    print("A TCBlock's peak memory on (32, 101, 64), over the published one's:", ", ".join(shares))


def show_attention_memory() -> None:
    layer, peaks = AttentionBlock(64, 16, 200), []
    for length in (4096, 16384):
        step = training_step(layer, torch.randn(1, length, 64))
        step()
        peaks.append(f"{peak_bytes(step) / 1e6:.0f} MB at length {length}")
    print("Attention with keys of 16 and values of 200 peaks at", " and ".join(peaks))


@torch.inference_mode()
def compare_steps(snail: ModuleType, filters: int) -> None:
    blocks = (
        snail.TCBlock(32, 501, filters),
        snail.AttentionBlock(32 + 9 * filters, filters, filters),
    )
    weights = [block.state_dict() for block in blocks]
    stream = Stream(
        Sequential(TCBlock.from_reference(weights[0]), AttentionBlock.from_reference(weights[1]))
    )
    x = torch.randn(1, 520, 32)
    prefix, samples, times = x[:, :501].mT.contiguous(), x[:, 480:].unbind(1), []
    for _ in range(30):
        stream.reset()
        stream.chunk(x[:, :480])
        start = time.perf_counter()
        for sample in samples:
            stream.step(sample)
        times.append((time.perf_counter() - start) / len(samples))
    ours = statistics.median(times)
    theirs = side_by_side({"theirs": lambda: blocks[1](blocks[0](prefix))})["theirs"]
    print_target(
        f"A step at 500 with {filters} filters, {ours * 1e6:.0f} us; lead", theirs / ours, least=50
    )


def main(reference: Path, seed: int = 1, shapes: int = 12, only_speed: bool = False) -> None:
    """Args:
    reference: a folder whose published_code.py loads the authors' code.
    seed, shapes: which shapes are drawn, and how many. The kernels were tuned on seed 0.
    only_speed: leave out memory and streams.
    """
    print_machine()
    snail = published(reference).snail
    compare_training(snail, [(48, 26, 90, 32, 96, 48), *draw_shapes(seed, shapes)])
    if not only_speed:
        compare_memory(snail)
        show_attention_memory()
        for filters in (16, 32, 128):
            compare_steps(snail, filters)


if __name__ == "__main__":
    run_benchmark(lambda: tyro.cli(main))
