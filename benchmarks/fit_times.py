"""`spirula fit` from start to finish, beside another version's on the same model and steps.

Each runs in a process of its own, after a short fit that fills its kernel cache.
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import tyro
from common import print_machine, print_row, print_target, run_benchmark

# Version 0.2.0's defaults, spelled out so that both versions train one model.
_SIZES = "--width 16 --blocks 6 --state-size 16 --members 1 --window 512 --batch-size 8"
_SILVERBOX = f"silverbox/SNLS80mV.csv --input V1 --target V2 --rows 40650:105712 {_SIZES}"
FITS = {  # the job, its arguments, and its default steps
    "Silverbox": ("signal", _SILVERBOX, 16_000),
    "OSULeaf": ("classify", "ucr/OSULeaf_TRAIN.ts", 2500),
    "ACSF1": ("classify", "ucr/ACSF1_TRAIN.ts", 2500),
    "JapaneseVowels": ("classify", "ucr/JapaneseVowels_TRAIN.ts", 2500),
    "fsdd": ("classify", "fsdd/train.zip", 2395),
}
TARGETS = {"signal": 3, "classify": 2}
_WARM_UP_STEPS = 120  # enough for a classifier's trials


def time_fit(name: str, steps: int, data: Path, source: Path | None) -> float:
    job, arguments, _ = FITS[name]
    settings = os.environ | ({"PYTHONPATH": str(source.resolve())} if source else {})
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "spirula", "fit", job, *arguments.split()]
        command += ["--steps", str(steps), "--quiet", "--out", f"{folder}/model"]
        start = time.perf_counter()
        subprocess.run(command, env=settings, cwd=data, check=True, stdout=subprocess.DEVNULL)
        return time.perf_counter() - start


def main(
    data: Path, other: Path, fits: tuple[str, ...] = tuple(FITS), share: float = 1,
    warm_up: bool = True,
) -> None:  # fmt: skip
    """Args:
    data: the folder of public data sets.
    other: the `src` folder of version 0.2.0, whose dependencies must be installed.
    fits, share: which fits to time, and for what share of their steps.
    warm_up: leave it out if both caches are full.
    """
    print_machine()
    print_row(["fit", "steps", "seconds", "the other version's", "lead"], header=True)
    leads = {}
    for name in fits:
        for source in (None, other) * warm_up:
            time_fit(name, _WARM_UP_STEPS, data, source)
        steps = round(share * FITS[name][2])
        ours, theirs = (time_fit(name, steps, data, source) for source in (None, other))
        leads[name] = theirs / ours
        print_row([name, steps, f"{ours:.1f}", f"{theirs:.1f}", f"{theirs / ours:.1f}x"])
    print()
    for name, lead in leads.items():
        print_target(name, lead, least=TARGETS[FITS[name][0]])


if __name__ == "__main__":
    run_benchmark(lambda: tyro.cli(main))
