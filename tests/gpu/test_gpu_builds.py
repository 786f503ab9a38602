import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from test_gpu_ops import NEEDS_TRITON


@NEEDS_TRITON
@pytest.mark.parametrize("capability", [80, 90])
def test_the_kernels_compile_and_fit(capability):
    command = [sys.executable, Path(__file__).with_name("compile_kernels.py"), str(capability)]
    printed = subprocess.check_output(command, env={**os.environ, "TRITON_INTERPRET": "0"})
    kernels = list(map(json.loads, printed.splitlines()))
    names = {"_split", "_multiply", "_denominator", "_recur", "_recur_backward"}
    assert {kernel["kernel"] for kernel in kernels} == names
    for kernel in kernels:
        assert kernel["shared"] <= 99 * 1024, kernel  # what the smallest sm_8x gives a program
        assert kernel["spilled"] <= 32, kernel  # bytes a thread
        assert kernel["mma"] == (kernel["kernel"] in ("_split", "_multiply")), kernel
