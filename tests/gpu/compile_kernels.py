"""Compile, for a named GPU, every kernel that some typical calls would launch. No GPU is needed.

Prints a JSON line for each, with its shared memory, registers and spilled bytes. Its arguments are
the capability and the bytes of shared memory. With "all" after them, it also takes the rarer
types and sizes.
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

from spirula.ops.gpu import (
    convolution,
    denominator,
    folded_kernel,
    lines,
    recurrence,
    repair,
    step,
    transform,
)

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
        "mma": "mma" in compiled.asm["ptx"],
    }
    print(json.dumps({**facts, **figures, "constants": str(constants)}), flush=True)


def empty(*shape, dtype=torch.float32):
    return torch.empty(shape, dtype=dtype, device="meta")


for module in (convolution, denominator, folded_kernel, lines, recurrence, repair, step, transform):
    module.launch = compile_launch
transform.shared_bytes = lambda device: int(sys.argv[2])
cases = [(torch.float32, (2, 4096 if TARGET.arch >= 90 else 2048, 256), True)]  # the largest tiles
if "all" in sys.argv:
    shapes = (1, 1, 1), (2, 4096, 512), (2, 16_384, 256), (2, 65_536, 256), (3, 1000, 37)
    cases += itertools.product((torch.bfloat16, torch.float16, torch.float32), shapes, [False])
for dtype, (batch, time, channels), padded in cases:
    x = empty(batch, time, channels, dtype=dtype)
    taps = empty(
        1, channels, time, dtype=torch.float64 if dtype == torch.float32 else torch.float32
    )
    lengths = empty(batch, dtype=torch.int64) if padded else None
    convolution.backward(*convolution.forward(x, taps, lengths, None), x, taps, lengths, None)
weights = empty(4, 64, dtype=torch.float64), empty(4, 64), empty(4), 1024, 1024, torch.float32
folded_kernel.backward(*folded_kernel.forward(*weights), *weights)
program = [("linear", 0, 0, 0, 64), ("normalize", 0, True, 1e-5), ("delay", 1, 0), ("gelu", 2, 2)]
program += [("load", 0, 64, 0, 1), ("filter", 4, 1, 1, 1, 16), ("mul", 3, 5), ("store", 6, 0)]
step.run(program, [empty(1), empty(1, dtype=torch.float64)], 1, 16)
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
