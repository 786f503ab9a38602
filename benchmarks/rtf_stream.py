"""`Stream(RTF(256, 64, 1024))` beside the reference's step and `scipy.signal.lfilter`."""

from pathlib import Path

import numpy as np
import scipy.signal
import torch
import tyro
from common import print_machine, print_target, published, side_by_side

from spirula import RTF, Stream

CHANNELS, ORDER, BLOCK, STEPS = 256, 64, 256, 128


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
    stream, x = Stream(layer), torch.randn(1, BLOCK, CHANNELS)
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

    # Both filter in float64. SciPy gets each channel's samples side by side, as it likes them.
    (b, a), lines = (part.numpy() for part in layer.coefficients()), x[0].T.double().numpy().copy()
    memory = np.zeros((CHANNELS, ORDER))

    def scipy_block() -> None:
        for c in range(CHANNELS):
            _, memory[c] = scipy.signal.lfilter(b[c], a[c], lines[c], zi=memory[c])

    times = side_by_side({"ours": lambda: stream.chunk(x), "scipy": scipy_block}, rounds=10)
    print(f"A block takes {times['ours'] * 1e6:.0f} us against {times['scipy'] * 1e6:.0f} us.")
    print_target("Lead over lfilter", times["scipy"] / times["ours"], least=8)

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
    tyro.cli(main)
