import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from test_gpu_ops import NEEDS_TRITON

ON_TENSOR_CORES = {"_level", "_multiply", "_sample", "_sample_backward"}
OTHERS = {
    "_measure",
    "_find",
    "_sum_directly",
    "_denominator",
    "_recur",
    "_recur_backward",
    "_step",
}


@NEEDS_TRITON
@pytest.mark.parametrize(("capability", "shared"), [(80, 99 << 10), (90, 227 << 10)])
def test_the_kernels_compile_and_fit(capability, shared):
    """The shared memory is the least that a GPU of the family gives a program."""
    script = Path(__file__).with_name("compile_kernels.py")
    command = [sys.executable, script, str(capability), str(shared)]
    printed = subprocess.check_output(command, env={**os.environ, "TRITON_INTERPRET": "0"})
    kernels = list(map(json.loads, printed.splitlines()))
    assert {kernel["kernel"] for kernel in kernels} == ON_TENSOR_CORES | OTHERS
    for kernel in kernels:
        assert kernel["shared"] <= shared, kernel
        assert kernel["spilled"] <= 256, kernel  # bytes a thread
        assert kernel["mma"] == (kernel["kernel"] in ON_TENSOR_CORES), kernel
