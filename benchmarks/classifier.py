"""The default classifier beside aeon's, on UCR sets: the time of a fit, and of one label.

It needs `pip install aeon` and a C compiler. Each classifier first fits a tiny set, so that its
code is compiled. All fit on torch's number of threads, and label one sequence on one thread.
"""

import ctypes
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import tyro
from common import print_machine, print_row, print_target, run_benchmark, side_by_side

from spirula import Classifier, export_c
from spirula.tasks import fit_classifier, predict

sys.path.append(str(Path(__file__).parents[1] / "experiments"))
from ucr_archive import read_sets

_BATCH = 32  # sequences, which share the fixed cost of a call to aeon


def aeon_classifier(name: str, threads: int) -> Any:
    from aeon.classification import convolution_based

    return getattr(convolution_based, f"{name}Classifier")(n_jobs=threads, random_state=0)


def seconds_of(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def time_fits(sets: list[Any], peers: tuple[str, ...]) -> None:
    def fits(x: np.ndarray, y: np.ndarray) -> list[Callable[[], object]]:
        others = (aeon_classifier(name, torch.get_num_threads()) for name in peers)
        ours = partial(fit_classifier, x, y, quiet=True)
        return [ours, *(partial(other.fit, x[:, None], y) for other in others)]

    for call in fits(np.random.default_rng(0).random((10, 50), np.float32), np.arange(10) % 2):
        call()
    print_row(["Fit, s", "Spirula", *peers], header=True)
    rows = []
    for name, train, _ in sets:
        rows.append([seconds_of(call) for call in fits(*train)])
        print_row([name, *(f"{seconds:.2f}" for seconds in rows[-1])])
    print_row(["Median", *(f"{seconds:.2f}" for seconds in np.median(rows, 0))])
    print_target("\nMedian fit, s", np.median(rows, 0)[0], most=15)


def in_c(model: Classifier, x: np.ndarray, folder: Path) -> Callable[[], int]:
    """A call that labels the sequence x. Its time includes that of ctypes."""
    export_c(model, folder / "model.c")
    flags = "-O2", "-march=native", "-shared", "-fPIC", "-o", "model.so", "model.c", "-lm"
    subprocess.run(["cc", *flags], cwd=folder, check=True)
    code, samples = ctypes.CDLL(str(folder / "model.so")), ctypes.c_size_t(len(x))
    work = ctypes.create_string_buffer(code.model_work_size(samples))
    logits = np.zeros(len(model.labels), np.float32)
    call = partial(code.model_label, work, x.ctypes, samples, logits.ctypes)
    assert model.labels[call()] == str(predict(model, x[None])[0])
    return call


def time_labels(sets: list[Any]) -> None:
    torch.set_num_threads(1)
    columns = ["Length", "Classes", "C", "Python", "MiniRocket", f"Each of {_BATCH}", "Ratio"]
    print_row(["One label, µs", *columns], header=True)
    rows = []
    for name, (x, y), (test, _) in sets:
        model, peer = fit_classifier(x, y, quiet=True), aeon_classifier("MiniRocket", 1)
        peer.fit(x[:, None], y)
        many = np.resize(test, (_BATCH, 1, x.shape[1]))
        with tempfile.TemporaryDirectory() as folder:
            calls = {
                "c": in_c(model, test[0].copy(), Path(folder)),
                "python": partial(predict, model, test[:1]),
                "one": partial(peer.predict, many[:1]),
                "many": partial(peer.predict, many),
            }
            c, python, one, batch = (1e6 * s for s in side_by_side(calls, 0.03).values())
        rows.append([x.shape[1], len(model.labels), c, python, one, batch / _BATCH, one / c])
        print_row([name, *(f"{n:.0f}" for n in rows[-1][:-1]), f"{one / c:.1f}x"])
    *medians, ratio = np.median(rows, 0)
    print_row(["Median", *(f"{n:.0f}" for n in medians), f"{ratio:.1f}x"])
    print_target("\nMedian ratio", ratio, least=5)
    print_target("Lowest ratio", min(row[-1] for row in rows), least=5)


def main(
    archive: Path,
    part: str,
    /,
    fits: bool = True,
    labels: bool = True,
    peers: tuple[str, ...] = ("MiniRocket", "MultiRocketHydra"),
) -> None:
    """Args:
    archive: A zip file with PART/NAME_TRAIN.tsv and PART/NAME_TEST.tsv for each set.
    part: The folder in it whose sets to time.
    peers: The aeon classifiers whose fits to time.
    """
    print_machine()
    sets = list(read_sets(archive, part))
    if fits:
        time_fits(sets, peers)
    if labels:
        time_labels(sets)


if __name__ == "__main__":
    run_benchmark(lambda: tyro.cli(main))
