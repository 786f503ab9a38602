"""The kernels compiled for this processor, for AVX2 only, and for a generic one."""

import json
import os
import subprocess
import sys

import torch
from common import AVX2, print_machine, print_row, run_benchmark, side_by_side, training_step

from spirula import RTF, LanguageModel, Stream, TCBlock

TARGETS = {
    "this processor": {},
    "AVX2 only": AVX2,
    "generic": {"ATEN_CPU_CAPABILITY": "default"},
}


def measure() -> None:
    torch.manual_seed(0)
    x, ids = torch.randn(16, 1024, 128), torch.randint(256, (1, 512))
    stream = Stream(LanguageModel())
    calls = {
        "RTF layer": training_step(RTF(128, 64, 1024, init="xavier"), x),
        "TC block": training_step(TCBlock(128, 100, 32), x[:, :100]),
        "Streamed prompt": lambda: [stream.chunk(ids)],
    }
    samples = torch.cat([call()[0].flatten()[::997] for call in calls.values()])
    print(json.dumps([side_by_side(calls), samples.tolist()]))


def main() -> None:
    print_machine()
    native = None
    for name, settings in TARGETS.items():
        printed = subprocess.check_output(
            [sys.executable, __file__, "measure"], env=os.environ | settings
        )
        times, samples = json.loads(printed)
        if native is None:
            native = torch.tensor(samples)
            print_row(
                ["compiled for", *(f"{call}, ms" for call in times), "difference"], header=True
            )
        difference = (torch.tensor(samples) - native).norm() / native.norm()
        print_row(
            [name, *(f"{seconds * 1e3:.1f}" for seconds in times.values()), f"{difference:.0e}"]
        )


if __name__ == "__main__":
    measure() if sys.argv[1:] == ["measure"] else run_benchmark(main)
