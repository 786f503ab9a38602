"""Every GPU test, then the GPU benchmark, as one table. It needs only torch's usual companions.

`--rehearse` runs tiny shapes on the CPU, to test this script. Its times mean nothing.
"""

import argparse
import os
import runpy
import subprocess
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
import torch.nn.functional as F
from common import print_row, published, side_by_side, training_step
from torch import Tensor, nn

from spirula import RTF, LanguageModel, Stream, backend, ops
from spirula.tasks.plain_fft import PlainFFT

ROOT, START, SECONDS = Path(__file__).parents[1], time.monotonic(), 420
IS_REAL = torch.cuda.is_available()
DEVICE = "cuda" if IS_REAL else "cpu"
# 2^27 values each, or 2^28 where that would leave fewer than 8 rows.
SHAPES = [
    (128, 1024, 1024),
    (512, 1024, 256),
    (64, 4096, 512),
    (8, 16_384, 1024),
    (16, 65_536, 256),
]
TOLERANCE = {torch.float32: 1e-4, torch.bfloat16: 2e-2}
Call = Callable[[], object]


def timed(calls: dict[str, Call]) -> dict[str, float]:
    """Calls go in runs, so that launches overlap as they do in training."""

    def run(call: Call) -> None:
        for _ in range(repeats):
            call()
        if IS_REAL:
            torch.cuda.synchronize()

    repeats = 5 if IS_REAL else 1
    times = side_by_side({name: partial(run, call) for name, call in calls.items()}, 0.1, 2)
    return {name: seconds / repeats for name, seconds in times.items()}


def on(name: str, call: Call) -> Call:
    return backend(name)(lambda: call())


def peak(call: Call) -> float:
    if not IS_REAL:
        return 1
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    call()
    return torch.cuda.max_memory_allocated() - before


def error_of(call: Call, name: str) -> float:
    """The worst relative error among a call's tensors, against the references'."""
    pairs = zip(on(name, call)(), on("reference", call)(), strict=True)
    return max(
        float((a.float() - b.float()).norm() / b.float().norm().clamp(min=1e-30)) for a, b in pairs
    )


class InFloat32(nn.Module):
    """The baselines' FFTs take no bfloat16."""

    def __init__(self, inner: nn.Module) -> None:
        super().__init__()
        self.inner = inner

    def forward(self, x: Tensor) -> Tensor:
        return self.inner(x.float()).to(x.dtype)


def layer_row(shape: tuple[int, ...], dtype: torch.dtype, authors: type | None) -> list[object]:
    _, length, channels = shape
    x, order = torch.randn(shape, device=DEVICE, dtype=dtype), min(64, length // 2)
    layer = RTF(channels, order, length, init="xavier").to(DEVICE)
    plain, step = InFloat32(PlainFFT(channels, order, length)).to(DEVICE), training_step(layer, x)
    calls = {
        "triton": on("triton", step),
        "torch": on("torch", step),
        "plain": training_step(plain, x),
    }
    calls["copy"] = partial(torch.empty_like(x).copy_, x)
    if authors:
        calls["authors"] = training_step(InFloat32(authors(channels, order, length)).to(DEVICE), x)
    if time.monotonic() - START < SECONDS - 120:  # compiling is slow, so it is dropped first
        torch.compiler.reset()
        compiler = "inductor" if IS_REAL else "aot_eager"
        calls["compiled"] = training_step(torch.compile(plain, backend=compiler), x)
    error = error_of(lambda: (layer(x).detach(), *step()), "triton")
    times, baseline = timed(calls), "authors" if authors else "plain"
    goal = 3 if dtype == torch.float32 else 8 if length <= 4096 else 5 if length <= 16_384 else None
    # Forward reads x and writes y. Backward reads x and dy, and writes dx. A copy moves two.
    floor = f"{times['triton'] / (2.5 * times['copy']):.1f}"
    memory = f"{peak(calls['triton']) / peak(calls[baseline]):.2f}"
    return row("convolve", shape, dtype, error, times, baseline, goal, floor, memory)


def op_row(op: str, tensors: list[Tensor], *rest: object) -> list[object]:
    inputs = [tensor.to(DEVICE).requires_grad_() for tensor in tensors]

    def call() -> tuple[Tensor, ...]:
        y = getattr(ops, op)(*inputs, *rest)
        y = y[0] if isinstance(y, tuple) else y
        return y.detach(), *torch.autograd.grad(y, inputs, y.detach())

    times = timed({name: on(name, call) for name in ("triton", "torch", "reference")})
    return row(op, tensors[0].shape, tensors[0].dtype, error_of(call, "triton"), times, "reference")


def eager_token(model: LanguageModel, ids: Tensor) -> Call:
    """The model's step in plain torch, with its filters worked out once."""
    states = {}
    for block in model.stack[::2]:
        b, a = (part.float().T for part in block.rtf.coefficients())
        short, long = (b.new_zeros(len(ids), *size) for size in ((2, 3 * model.width), a[1:].shape))
        states[block] = [short, long, b, a[1:]]

    def norm(layer: nn.Module, x: Tensor) -> Tensor:
        return F.layer_norm(x, (model.width,), layer.weight, layer.bias)

    def call() -> Tensor:
        x = model.embed(ids)
        for block in model.stack:
            hidden = block.project(norm(block.normalize, x))
            if state := states.get(block):
                taps = torch.cat([hidden[:, None], state[0]], dim=1)
                x0, x1, v = ((taps * block.short.weight).sum(1) + block.short.bias).chunk(3, 1)
                w = torch.cat([(v * x1 - (state[3] * state[1]).sum(1))[:, None], state[1]], dim=1)
                state[:2], hidden = (taps[:, :-1], w[:, :-1]), x0 * (state[2] * w).sum(1)
            x = x + block.mix(hidden if state else F.gelu(hidden))
        return F.linear(norm(model.last_norm, x), model.embed.weight)

    return call


@torch.no_grad()
def token_row(vocabulary: int, width: int, blocks: int) -> list[object]:
    with torch.device(DEVICE):
        model = LanguageModel(vocabulary, width=width, blocks=blocks, state_size=64).eval()
    ids = torch.ones(1, dtype=torch.int64, device=DEVICE)
    calls = {name: on(name, partial(Stream(model).step, ids)) for name in ("triton", "torch")}
    calls["eager"] = eager_token(model, ids)
    for _ in range(5):
        ours, theirs = calls["triton"](), calls["eager"]()
    weights = torch.cat([weight.flatten() for weight in model.parameters()])
    times = timed({**calls, "read": weights.sum})
    error, floor = (
        float((ours - theirs).norm() / theirs.norm()),
        f"{times['triton'] / times['read']:.1f}",
    )
    return row("step", (1, 1), torch.int64, error, times, "eager", 5, floor)


def row(
    op: str, shape: tuple[int, ...], dtype: torch.dtype, error: float, times: dict[str, float],
    baseline: str, goal: float | None = None, floor: str = "", memory: str = "",
) -> list[object]:  # fmt: skip
    def lead(name: str) -> str:
        return f"{times[name] / times['triton']:.1f}x" if name in times else ""

    is_fit = error <= TOLERANCE.get(dtype, 1e-4) and times["triton"] < times["torch"]
    leads = f"{lead(baseline)} ({baseline})", goal or "", lead("compiled"), lead("torch")
    figures = f"{error:.0e}", f"{times['triton'] * 1e3:.3g}", floor, *leads, memory
    return [
        op,
        tuple(shape),
        str(dtype).removeprefix("torch."),
        *figures,
        "yes" if is_fit else "NO",
    ]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--reference", type=Path, help="the folder with published_code.py")
    parser.add_argument("--rehearse", action="store_true")
    options = parser.parse_args()
    if not IS_REAL and not options.rehearse:
        sys.exit("There is no CUDA GPU here. `make test` runs the kernels in Triton's interpreter.")
    if not IS_REAL:
        os.environ["TRITON_INTERPRET"] = "1"
        runpy.run_path(str(ROOT / "tests/gpu/interpreter.py"))["prepare_interpreter"]()
    status = 0
    if not options.rehearse:
        command = [sys.executable, "-m", "pytest", "-q", "-n", "8", "--tb=short", "tests/gpu"]
        status = subprocess.run(command, cwd=ROOT, check=False).returncode
        print(
            f"\n{torch.cuda.get_device_name()}, torch {torch.__version__}; tests",
            "FAILED" if status else "passed",
        )

    authors = options.reference and published(options.reference).rtf.RTF
    shapes, width = ([(1, 16, 2)], 2) if options.rehearse else (SHAPES, 1024)
    b, a = (part.detach() for part in RTF(width, 64, 256, init="xavier").coefficients())
    jobs = [partial(token_row, *((9, 4, 1) if options.rehearse else (50_257, 768, 12)))]
    for count, order in ((width // 4 + 1, 4), (width, 64), (width, 2048))[
        : 1 if options.rehearse else 3
    ]:
        jobs.append(
            partial(
                op_row, "stable_denominator", [torch.randn(count, order), torch.randn(count)], 6.0
            )
        )
    weights = [a[:, 1:].clone(), torch.randn(width, 64), torch.randn(width)]
    jobs.append(partial(op_row, "folded_kernel", weights, 4 * width + 64, 64, torch.float32))
    for steps in (1, 64)[: 1 if options.rehearse else 2]:
        state = torch.randn(1, 64, width, dtype=torch.float64)
        jobs.append(partial(op_row, "recur", [torch.randn(1, steps, width), b, a[:, 1:], state]))
    jobs += [partial(layer_row, shape, dtype, authors) for shape in shapes for dtype in TOLERANCE]
    names = "op", "shape", "type", "error", "Triton, ms", "over memory's limit", "lead", "target"
    print_row([*names, "over torch.compile", "over cuFFT path", "memory", "right and faster"], True)
    for job in jobs:
        if time.monotonic() - START > SECONDS:
            print("Out of time: the remaining rows were not run.")
            return 1
        print_row(job())
    print('\nRows that end in "yes" may be entered in src/spirula/ops/gpu/verified.py.')
    return status


if __name__ == "__main__":
    sys.exit(main())
