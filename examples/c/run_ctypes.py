"""Stream float32 frames through exported C, with nothing but Python's standard library.

spirula export MODEL --out model.c
cc -O3 -march=native -shared -fPIC model.c -o model.so -lm
python run_ctypes.py model.so < input.raw > output.raw
"""

import ctypes
import re
import sys
from pathlib import Path


def main(library: Path) -> None:
    header = library.with_suffix(".h").read_text()
    inputs, outputs = map(int, re.findall(r"#define MODEL_(?:IN|OUT)PUTS (\d+)", header))
    model = ctypes.CDLL(str(library.resolve()))
    model.model_state_size.restype = ctypes.c_size_t
    state = ctypes.create_string_buffer(model.model_state_size())
    model.model_reset(state)
    while block := sys.stdin.buffer.read(1024 * 4 * inputs):
        frames = len(block) // (4 * inputs)
        answer = (ctypes.c_float * (frames * outputs))()
        model.model_process(state, block, answer, ctypes.c_size_t(frames))
        sys.stdout.buffer.write(answer)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
