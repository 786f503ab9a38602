"""Timing and reporting that the benchmarks share."""

import argparse
import ctypes
import importlib
import os
import platform
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from types import ModuleType

import torch

# glibc then keeps freed memory, so that no contender pays for fresh pages at each call.
FAIR_ALLOCATOR = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": "8000000000"}
AVX2 = {
    "ATEN_CPU_CAPABILITY": "avx2",  # Spirula's kernels follow torch's
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "OPENBLAS_CORETYPE": "Haswell",
}
_ALLOCATOR = "SPIRULA_BENCHMARK_ALLOCATOR"  # set in the process that does the timing


def run_benchmark(main: Callable[[], object]) -> None:
    """Run this script's `main` under the fair allocator, with the default one's figures beside it.

    `--allocator fair` or `default` runs only one. `--avx2` holds Spirula, torch and its BLAS to
    AVX2. These settings are read as a process starts, so each run is a process of its own.
    """
    if _ALLOCATOR in os.environ:
        main()
        return
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--allocator", choices=["both", "fair", "default"], default="both")
    parser.add_argument("--avx2", action="store_true")
    options, rest = parser.parse_known_args()

    def run(allocator: str, output: int | None) -> str:
        settings = {name: value for name, value in os.environ.items() if name not in FAIR_ALLOCATOR}
        settings |= FAIR_ALLOCATOR if allocator == "fair" else {}
        settings |= (AVX2 if options.avx2 else {}) | {_ALLOCATOR: allocator}
        command = [sys.executable, sys.argv[0], *rest]
        done = subprocess.run(command, env=settings, stdout=output, text=True)
        if done.returncode:
            print(done.stdout or "", end="")
            sys.exit(done.returncode)
        return done.stdout

    if options.allocator != "both":
        run(options.allocator, None)
        return
    fair, default = (run(name, subprocess.PIPE).splitlines() for name in ("fair", "default"))
    for line, other in zip(fair, default, strict=True):
        cells = zip(line.split(" |"), other.split(" |"), strict=True)
        print(" |".join(_beside(*pair) for pair in cells))


def _beside(fair: str, default: str) -> str:
    """The fair text, and in brackets the default one from its first word that differs."""
    shared = os.path.commonprefix([fair, default]).rfind(" ") + 1  # noqa: RUF071
    return fair if fair == default else f"{fair} [{default[shared:]}]"


def published(folder: Path) -> ModuleType:
    """The module `published_code` in this folder, which holds the authors' `rtf` and `snail`."""
    sys.path.insert(0, str(folder))
    sys.dont_write_bytecode = True
    return importlib.import_module("published_code")


def side_by_side(
    calls: Mapping[str, Callable[[], object]], seconds: float = 0.1, rounds: int = 3
) -> dict[str, float]:
    """The median seconds of each call, after a warm-up. They take turns, to share any drift."""
    times: dict[str, list[float]] = {name: [] for name in calls}
    for call in calls.values():
        call()
    for _ in range(rounds):
        for name, call in calls.items():
            if sum(times[name]) > 20 * seconds:
                continue
            deadline = time.perf_counter() + seconds
            while (start := time.perf_counter()) < deadline:
                call()
                times[name].append(time.perf_counter() - start)
    return {name: statistics.median(values) for name, values in times.items()}


def print_machine() -> None:
    capability = torch.backends.cpu.get_cpu_capability()
    print(f"{platform.machine()} {capability}, {torch.get_num_threads()} threads, ", end="")
    print(f"torch {torch.__version__}, allocator: {os.environ.get(_ALLOCATOR, 'default')}\n")


def print_row(cells: Sequence[object], header: bool = False) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)
    if header:
        print("|" + "---|" * len(cells))


def print_target(name: str, value: float, *, least: float = 0, most: float = 0) -> None:
    met = value >= least if least else value <= most
    goal = f"at least {least:g}" if least else f"at most {most:.3g}"
    print(f"{name}: {value:.2f} ({goal}: {'met' if met else 'MISSED'})", flush=True)


def peak_bytes(call: Callable[[], object]) -> int:
    """How far one call raises this process's resident memory, whoever allocates it. Linux only."""

    def status(field: str) -> int:
        text = Path("/proc/self/status").read_text()
        return int(text.split(f"{field}:")[1].split()[0]) * 1024

    ctypes.CDLL(None).malloc_trim(0)  # or earlier calls' freed memory would hide this one's
    Path("/proc/self/clear_refs").write_text("5")
    before = status("VmRSS")
    call()
    return status("VmHWM") - before


def training_step(
    layer: Callable[[torch.Tensor], torch.Tensor], x: torch.Tensor
) -> Callable[[], object]:
    """Forward plus backward, with gradients for the input and every weight."""
    assert isinstance(layer, torch.nn.Module)
    x = x.detach().requires_grad_()
    inputs, gradient = [x, *layer.parameters()], []

    def call() -> object:
        y = layer(x)
        if not gradient:
            gradient.append(torch.randn(y.shape, dtype=y.dtype, device=y.device))
        return torch.autograd.grad(y, inputs, gradient)

    return call
