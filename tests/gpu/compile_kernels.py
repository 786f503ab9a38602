"""Compile, for a named GPU, every kernel that some typical calls would launch. No GPU is needed.

Prints a JSON line for each, with its shared memory, registers and spilled bytes. With "all"
after the capability, it also takes the rarer types and sizes.
"""

import itertools
import json
import re
import subprocess
import sys
import tempfile

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import create_function_from_signature

from spirula.ops.gpu import convolution, denominator, recurrence, transform

TARGET = GPUTarget("cuda", int(sys.argv[1]), 32)
BACKEND, DONE = triton.compiler.make_backend(TARGET), set()


def compile_launch(kernel, programs, *arguments, **constants):
    # Triton's own binding, so that arguments are specialised as in a real launch.
    bind = create_function_from_signature(kernel.signature, kernel.params, BACKEND)
    bound = bind(*arguments, **constants)
    options, *parts = kernel._pack_args(BACKEND, constants, *bound)
    if (key := repr((kernel.__name__, parts))) in DONE:
        return
    DONE.add(key)
    compiled = triton.compile(triton.compiler.ASTSource(kernel, *parts), TARGET, vars(options))
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(compiled.asm["cubin"])
        cubin.flush()
        usage = subprocess.check_output(
            [triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin.name], text=True
        )
    registers, spilled = map(int, re.search(r"REG:(\d+) STACK:(\d+)", usage).groups())
    figures = {"shared": compiled.metadata.shared, "registers": registers, "spilled": spilled}
    facts = {
        "kernel": kernel.__name__,
        "type": str(arguments[0].dtype),
        "mma": "mma" in compiled.asm["ptx"],
    }
    print(json.dumps({**facts, **figures, "constants": constants}), flush=True)


def empty(*shape, dtype=torch.float32):
    return torch.empty(shape, dtype=dtype, device="meta")


for module in (convolution, denominator, recurrence, transform):
    module.launch = compile_launch
cases = [(torch.bfloat16, (2, 4096, 256), False), (torch.float32, (2, 1024, 256), True)]
if "all" in sys.argv:
    shapes = (1, 1, 1), (2, 4096, 512), (2, 16_384, 256), (2, 65_536, 256), (3, 1000, 37)
    cases += itertools.product((torch.bfloat16, torch.float16, torch.float32), shapes, [False])
for dtype, (batch, time, channels), padded in cases:
    x, taps = empty(batch, time, channels, dtype=dtype), empty(1, channels, time)
    lengths = empty(batch, dtype=torch.int64) if padded else None
    convolution.forward(x, taps, lengths, None)
    convolution.backward(x, x, taps, lengths, None)
for order in (16, 1024, *(1, 4096) * ("all" in sys.argv)):
    raw = empty(4, order)
    denominator.backward(denominator.forward(raw, empty(4), 6.0), raw, empty(4), 6.0)
for batch, time, channels, order in [
    (2, 8, 256, 64),
    *[(1, 1, 1, 1), (1, 1, 8, 1024)] * ("all" in sys.argv),
]:
    shapes = (channels, order + 1), (channels, order), (batch, order, channels)
    masks = empty(batch, dtype=torch.int64), empty(batch, time, dtype=torch.bool)
    given = (
        empty(batch, time, channels),
        *(empty(*shape, dtype=torch.float64) for shape in shapes),
        *masks,
    )
    recurrence.backward(*recurrence.forward(*given), *given)
