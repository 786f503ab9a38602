"""The `Stream` of one RTF layer beside the reference's step and `scipy.signal.lfilter`."""

from collections.abc import Callable
from pathlib import Path

import numpy as np
import scipy.signal
import torch
import tyro
from common import print_machine, print_target, published, run_benchmark, side_by_side

from spirula import RTF, Stream

CHANNELS, ORDER, STEPS = 256, 64, 128


def compare_with_scipy(channels: int, order: int, block: int, least: float) -> None:
    """SciPy gets each channel's samples side by side, in whichever precision is faster."""
    layer, x = RTF(channels, order, 1024), torch.randn(1, block, channels)
    for weight in (layer.numerator, layer.denominator):
        weight.normal_(std=0.25 / order)
    stream = Stream(layer)

    def by_scipy(dtype: type) -> Callable[[], None]:
        b, a, lines = (
            np.ascontiguousarray(part, dtype) for part in (*layer.coefficients(), x[0].T)
        )
        memory = np.zeros((channels, order), dtype)

        def call() -> None:
            for c in range(channels):
                _, memory[c] = scipy.signal.lfilter(b[c], a[c], lines[c], zi=memory[c])

        return call

    calls = {"single": by_scipy(np.float32), "double": by_scipy(np.float64)}
    times = side_by_side({"ours": lambda: stream.chunk(x), **calls}, 0.05, rounds=5)
    name = f"A block of {block} through RTF({channels}, {order}), {times['ours'] * 1e6:.0f} us"
    lead = min(times["single"], times["double"]) / times["ours"]
    print_target(f"{name}; lead over lfilter", lead, least=least)


@torch.inference_mode()
def main(reference: Path) -> None:
    """Args:
    reference: a folder whose published_code.py loads the authors' code.
    """
    print_machine()
    layer, theirs = RTF(CHANNELS, ORDER, 1024), published(reference).rtf.RTF(CHANNELS, ORDER, 1024)
    for weight in (layer.numerator, layer.denominator, theirs.ab):
        weight.normal_(std=0.25 / ORDER)
    correction = theirs.get_c()
    theirs.get_c = lambda: correction
    stream, x = Stream(layer), torch.randn(1, STEPS, CHANNELS)
    samples = x[:, :STEPS].unbind(1)

    def reference_steps() -> None:
        state = theirs.x_0(1)
        for sample in samples:
            _, state = theirs.step(sample, state)

    def steps(stream: Stream) -> None:
        for sample in samples:
            stream.step(sample)

    times = side_by_side({"ours": lambda: steps(stream), "theirs": reference_steps}, rounds=10)
    ours, other = (times[name] / STEPS * 1e6 for name in ("ours", "theirs"))
    print(f"A step takes {ours:.1f} us against {other:.0f} us.")
    print_target("Lead over the reference's step", other / ours, least=15)

    compare_with_scipy(CHANNELS, ORDER, 256, least=8)
    compare_with_scipy(192, 48, 300, least=10)

    for trunc_len in (1024, 16384):
        unstable = RTF(CHANNELS, ORDER, trunc_len, constraint="none", init="xavier")
        unstable.denominator[:, 0] = -2
        stream = Stream(unstable)

        def whole_period(stream: Stream = stream, rounds: int = trunc_len // STEPS) -> None:
            stream.reset()
            for _ in range(rounds):
                steps(stream)

        mean = side_by_side({"ours": whole_period})["ours"] / trunc_len
        print(f"With every channel unstable and trunc_len {trunc_len}: {mean * 1e6:.0f} us a step.")


if __name__ == "__main__":
    run_benchmark(lambda: tyro.cli(main))
