"""Exported C on one thread, beside Neural Amp Modeler, NeuralAudio and RTNeural."""

import re
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import tyro
from common import print_row, print_target
from user_streams import Recurrent

from spirula import export_c, load

ROUNDS = 5
# The peers' method: the median of 15 passes over one second of sound. Only they flush denormals.
TIMER = r"""
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>
#include "model.h"
enum { FRAMES = 48000, PASSES = 15 };
static model_state state __attribute__((aligned(64)));
static float x[FRAMES], y[FRAMES];
static double now(void) {
    struct timespec t;
    clock_gettime(CLOCK_MONOTONIC, &t);
    return t.tv_sec * 1e9 + t.tv_nsec;
}
static int order(const void *a, const void *b) { return *(double *)a < *(double *)b ? -1 : 1; }
static void report(float level, int block) {
    double ns[PASSES];
    for (int i = 0; i < FRAMES; i++) x[i] = level * (sin(0.0144 * i) + 0.1 * rand() / RAND_MAX);
    for (int pass = 0; pass < PASSES; pass++) {
        const double start = now();
        for (int i = 0; i < FRAMES; i += block) model_process(&state, x + i, y + i, block);
        ns[pass] = (now() - start) / FRAMES;
    }
    qsort(ns, PASSES, sizeof *ns, order);
    printf("%f\n", ns[PASSES / 2]);
}
int main(void) {
    report(0.2, 64), report(0, 64), report(0.2, 1);
    return 0;
}
"""


def build_timer(model: object, compiler: str, folder: Path) -> Path:
    """It prints the nanoseconds a sample: in blocks of 64, on silence, and in single samples."""
    folder.mkdir()
    export_c(model, folder / "model.c")
    (folder / "timer.c").write_text(TIMER)
    subprocess.run(f"{compiler} model.c timer.c -o timer -lm", shell=True, cwd=folder, check=True)
    return folder / "timer"


def time_peers(folder: Path) -> dict[str, float]:
    """The faster of two implementations of each."""

    def run(*command: str) -> list[float]:
        printed = subprocess.check_output(command, cwd=folder, text=True)
        return [*map(float, re.findall(r"([\d.]+) ns/sample", printed))]

    lstms = map(min, run("./rtneural_eigen"), run("./rtneural_xsimd"))
    times = dict(zip(("LSTM of 32", "LSTM of 40"), lstms, strict=True))
    for name, size in (("A2-Lite", "0"), ("A2-Full", "1")):
        programs, model = ("./nam_bench", "./neuralaudio_bench"), "NAMCore/example_models/A2.nam"
        times[name] = min(run(program, model, size)[0] for program in programs)
    return times


def main(amplifiers: list[Path], /, peers: Path, compiler: str = "gcc -O3 -march=native") -> None:
    """Args:
    amplifiers: models of audio, the default one first.
    peers: a folder with the peers' timing programs, built with the same compiler and flags.
    compiler: the command and its flags.
    """
    models = {folder.name: load(folder) for folder in amplifiers}
    models |= {f"LSTM of {width}": Recurrent(width) for width in (32, 40)}
    with tempfile.TemporaryDirectory() as folder:
        timers = [build_timer(x, compiler, Path(folder, name)) for name, x in models.items()]
        rounds = [  # the contenders take turns, to share any drift
            (
                [[*map(float, subprocess.check_output(timer).split())] for timer in timers],
                time_peers(peers),
            )
            for _ in range(ROUNDS)
        ]
    ours = dict(zip(models, np.median([own for own, _ in rounds], axis=0), strict=True))
    theirs = {name: np.median([other[name] for _, other in rounds]) for name in rounds[0][1]}
    print_row(["ns a sample", "blocks of 64", "on silence", "single samples"], header=True)
    for name, times in ours.items():
        print_row([f"Spirula, {name}", *(f"{time:.0f}" for time in times)])
    for name, time in theirs.items():
        print_row([name, f"{time:.0f}", "", ""])
    print()
    block, silent, single = ours[amplifiers[0].name]
    print_target("The amplifier's lead over A2-Lite", theirs["A2-Lite"] / block, least=2)
    print_target("Its lead over A2-Full", theirs["A2-Full"] / block, least=8)
    print_target("Its time on silence, over sound", silent / block, most=1.05)
    print_target("Its single samples, over blocks", single / block, most=2)
    print_target("Their lead over the LSTM of 32", theirs["LSTM of 32"] / single, least=1)
    for name in ("LSTM of 32", "LSTM of 40"):
        print_target(f"The {name}, over RTNeural", theirs[name] / ours[name][0], least=1.5)


if __name__ == "__main__":
    tyro.cli(main)
