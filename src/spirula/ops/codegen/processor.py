"""The vector registers that kernels are built for."""

import platform
from typing import NamedTuple

import torch


class Processor(NamedTuple):
    vector_bytes: int
    registers: int
    disabled: str = ""  # the LLVM feature that is turned off, with all that depends on it


def _host() -> Processor:
    """It follows torch, so that ATEN_CPU_CAPABILITY holds both to an older processor."""
    if platform.machine().lower() not in ("x86_64", "amd64"):
        return Processor(16, 32)
    levels = {"AVX512": Processor(64, 32), "AVX2": Processor(32, 16, "avx512f")}
    return levels.get(torch.backends.cpu.get_cpu_capability(), Processor(16, 16, "avx"))


HOST = _host()
