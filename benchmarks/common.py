"""Timing and reporting that the benchmarks share."""

import ctypes
import importlib
import platform
import statistics
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from types import ModuleType

import torch

from spirula.ops.cpu import runtime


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
    print(f"torch {torch.__version__}\n")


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

    runtime.spare.clear()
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
