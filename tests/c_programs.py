"""Builds exported C, and runs it."""

import functools
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import torch

CC = ["cc"] if shutil.which("cc") else [sys.executable, "-m", "ziglang", "cc"]
STRICT = ["-Wall", "-Wextra", "-pedantic", "-Werror"]

# It reads each input from a file, and feeds it in calls of many sizes, from memory with no slack.
MAIN = """
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include "model.h"

int main(int argc, char **argv) {
    static const size_t calls[] = {1, 1, 0, 5, 64, 1, 33, 7, 200}, widths[] = {WIDTHS};
    static const int held[] = {HELD};
    enum { PORTS = sizeof widths / sizeof *widths };
    const size_t frames = (size_t)atol(argv[argc - 1]);
    model_state *state = (model_state *)malloc(model_state_size());
    FILE *files[PORTS];
    void *p[PORTS];
    if (MODEL_STATE_BYTES - model_state_size() >= 8) return 3;
    for (int i = 0; i < PORTS; i++) files[i] = fopen(argv[i + 1], i < INPUTS ? "rb" : "wb");
    memset(state, 0xff, model_state_size());
    model_reset(state);
    for (size_t done = 0, turn = 0, count; done < frames; done += count, turn++) {
        count = calls[turn % 9] < frames - done ? calls[turn % 9] : frames - done;
        for (int i = 0; i < PORTS; i++) {
            const size_t size = widths[i] * (held[i] ? 1 : count);
            p[i] = malloc(4 * size + !size);
            if (held[i]) rewind(files[i]);
            if (i < INPUTS && fread(p[i], 4, size, files[i]) != size) return 2;
        }
        model_process(state, ARGUMENTS, count);
        for (int i = 0; i < PORTS; i++) {
            if (i >= INPUTS) fwrite(p[i], 4, widths[i] * count, files[i]);
            free(p[i]);
        }
    }
    for (int i = 0; i < PORTS; i++) fclose(files[i]);
    free(state);
    return 0;
}
"""


def build(*arguments, compiler=CC, cwd=None):
    done = subprocess.run(
        [*compiler, *map(str, arguments)], cwd=cwd, capture_output=True, text=True
    )
    assert not done.returncode, done.stderr[:3000]


@functools.cache
def sanitisers(folder):
    """The flags, if this machine can build and run a program with them."""
    flags, source = (
        ["-fsanitize=address,undefined", "-fno-sanitize-recover=all"],
        folder / "empty.c",
    )
    source.write_text("int main(void) { return 0; }\n")
    commands = [*CC, *flags, source, "-o", folder / "empty"], [folder / "empty"]
    return [] if any(subprocess.run(c, capture_output=True).returncode for c in commands) else flags


def run(folder, inputs, *flags, compiler=CC):
    """The outputs of folder/model.c, each (time, width), for one row of each input."""
    header, frames = (Path(folder) / "model.h").read_text(), inputs[0].shape[1]
    ports = re.findall(
        r"#define MODEL_(?:IN|OUT)PUTS\w* (\d+) /\* (\w+).*?(hold)?(?: for.*)?\*/", header
    )
    kinds = ["float" if kind == "floats" else "int32_t" for _, kind, _ in ports]
    words = {
        "WIDTHS": ", ".join(width for width, _, _ in ports),
        "HELD": ", ".join(str(int(bool(held))) for *_, held in ports),
        "< INPUTS": f"< {len(inputs)}",
        ">= INPUTS": f">= {len(inputs)}",
        "ARGUMENTS": ", ".join(f"({kind} *)p[{i}]" for i, kind in enumerate(kinds)),
    }
    (folder / "main.c").write_text(
        functools.reduce(lambda s, x: s.replace(*x), words.items(), MAIN)
    )
    build(*STRICT, *flags, "model.c", "main.c", "-o", "main", "-lm", compiler=compiler, cwd=folder)
    files, types = (
        [folder / f"{i}.raw" for i in range(len(ports))],
        [k.removesuffix("_t") + "32" * (k == "float") for k in kinds],
    )
    for x, file, type in zip(inputs, files, types, strict=False):
        x[0].numpy().astype(type).tofile(file)
    subprocess.run(
        [folder / "main", *files, str(frames)], check=True, env={"ASAN_OPTIONS": "detect_leaks=0"}
    )
    outputs = list(zip(files, types, strict=True))[len(inputs) :]
    return [torch.from_numpy(np.fromfile(file, type).reshape(frames, -1)) for file, type in outputs]


def stated(header, name):
    return int(re.search(rf"_{name} (\d+)", Path(header).read_text())[1])


def stack_bytes(usage):
    """From the compiler's .su file: the entry point, and the largest function that it calls."""
    sizes = {
        line.split()[0]: int(line.split("\t")[1]) for line in Path(usage).read_text().splitlines()
    }
    outer = [name for name in sizes if re.search("_process|advance", name)]
    return sum(sizes.pop(name) for name in outer) + max(sizes.values())
