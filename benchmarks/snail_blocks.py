"""SNAIL's blocks beside the published ones, in float32: training, memory and a streamed step."""

import statistics
import time
from pathlib import Path
from types import ModuleType

import torch
import tyro
from common import (
    peak_bytes,
    print_machine,
    print_row,
    print_target,
    published,
    side_by_side,
    training_step,
)

from spirula import AttentionBlock, Sequential, Stream, TCBlock, ops

SHAPES = [  # batch, length, input channels, filters (and attention's key and value size)
    (1, 6, 69, 16),
    (1, 6, 69, 128),
    (32, 6, 101, 128),
    (256, 6, 69, 32),
    (32, 26, 101, 128),
    (256, 21, 84, 16),
    (1, 101, 32, 32),
    (16, 101, 116, 128),
    (256, 100, 32, 32),
    (8, 500, 32, 64),
    (4, 1025, 24, 20),
    (1, 4096, 32, 16),
    (1, 4096, 64, 128),
]


def matrix_product_rate() -> float:
    """The best rate of a large float32 product, by torch or by Spirula."""
    a = torch.randn(2048, 2048)
    times = side_by_side({"torch": lambda: a @ a, "ours": lambda: ops.linear(a, a)})
    rates = {name: 2 * 2048**3 / seconds for name, seconds in times.items()}
    print(
        "Matrix products, GFLOP/s:", *(f"{name} {rate / 1e9:.0f}" for name, rate in rates.items())
    )
    return max(rates.values())


def both_steps(
    theirs: torch.nn.Module, kind: type[TCBlock | AttentionBlock], x: torch.Tensor
) -> dict:
    ours = kind.from_reference(theirs.state_dict())
    steps = {"ours": training_step(ours, x), "theirs": training_step(theirs, x.mT.contiguous())}
    torch.testing.assert_close(ours(x[:1, :200]), theirs(x[:1, :200].mT).mT, atol=1e-4, rtol=1e-4)
    return steps


def compare_training(snail: ModuleType) -> None:
    rate, leads = matrix_product_rate(), []
    titles = "TC, ms", "lead", "of the product rate", "memory", "attention, ms", "lead"
    print_row(["batch, length, channels", "filters", *titles], header=True)
    for batch, length, channels, filters in SHAPES:
        x, block = torch.randn(batch, length, channels), snail.TCBlock(channels, length, filters)
        steps = both_steps(block, TCBlock, x)
        tc = side_by_side(steps, 0.05)
        ours, theirs = map(peak_bytes, steps.values())
        share = 6 * batch * length * sum(w.numel() for w in block.parameters()) / tc["ours"] / rate
        attention = side_by_side(
            both_steps(snail.AttentionBlock(channels, filters, filters), AttentionBlock, x), 0.05
        )
        leads.append([times["theirs"] / times["ours"] for times in (tc, attention)])
        memory = f"{ours / theirs:.2f}" if theirs > 2e7 else "-"  # pages blur smaller figures
        cells = [f"{tc['ours'] * 1e3:.2f}", f"{leads[-1][0]:.1f}x", f"{share:.0%}", memory]
        cells += [f"{attention['ours'] * 1e3:.2f}", f"{leads[-1][1]:.1f}x"]
        print_row([f"{batch}, {length}, {channels}", filters, *cells])
    print()
    for name, column in zip(("TCBlock", "AttentionBlock"), zip(*leads, strict=True), strict=True):
        print_target(f"{name}, geometric mean", statistics.geometric_mean(column), least=2)
        print_target(f"{name}, least lead", min(column), least=1)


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


def main(reference: Path) -> None:
    """Args:
    reference: a folder whose published_code.py loads the authors' code.
    """
    print_machine()
    compare_training(published(reference).snail)
    show_attention_memory()
    for filters in (16, 32, 128):
        compare_steps(published(reference).snail, filters)


if __name__ == "__main__":
    tyro.cli(main)
