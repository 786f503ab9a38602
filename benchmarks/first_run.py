"""What a new user waits for: programs and commands with no kernel cached, and then again.

A command does the least work that it can, so its time is the wait before real work starts.
"""

import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from common import print_machine, print_row, print_target, run_benchmark

from spirula.data.resonator import simulate

README = Path(__file__).parents[1] / "README.md"
FIT = "--steps 2 --quiet --out"
COMMANDS = {
    "fit signal": f"fit signal rig.csv --input u --target y {FIT} signal",
    "run, on a signal": "run first/signal rig.csv --out y.csv --overwrite",
    "fit classify": f"fit classify shapes.csv {FIT} classify",
    "run, on sequences": "run first/classify shapes.csv --out y.csv --overwrite",
    "fit text": f"fit text book.txt {FIT} text",
    "run, on a prompt": "run first/text --prompt The --tokens 2",
    "fit fewshot": f"fit fewshot classes.npz {FIT} fewshot",
    "fit policy": f"fit policy bandit {FIT} policy",
}


def write_inputs(folder: Path) -> None:
    random = np.random.default_rng(0)
    np.savetxt(folder / "rig.csv", simulate(8000, 0), "%.7g", ",", header="u,y", comments="")
    shapes = np.column_stack([np.arange(60) % 3, random.normal(size=(60, 200))])
    np.savetxt(folder / "shapes.csv", shapes, "%.7g", ",")
    (folder / "book.txt").write_text(README.read_text(encoding="utf-8") * 8, encoding="utf-8")
    np.savez(folder / "classes.npz", x=random.normal(size=(600, 16)), y=np.arange(600) % 30)


def first_and_later(arguments: list[str], folder: Path) -> list[float]:
    times = []
    with tempfile.TemporaryDirectory() as cache:
        for turn in ("first", "later"):
            command = [sys.executable, *arguments]
            if command[-2] == "--out":
                command[-1] = f"{turn}/{command[-1]}"
            settings, start = os.environ | {"SPIRULA_CACHE_DIR": cache}, time.perf_counter()
            subprocess.run(command, env=settings, cwd=folder, check=True, capture_output=True)
            times.append(time.perf_counter() - start)
    return times


def main() -> None:
    print_machine()
    print_row(["seconds", "nothing cached", "later"], header=True)
    programs = re.findall(r"```python\n(.*?)```", README.read_text(encoding="utf-8"), re.DOTALL)
    runs = {"The README's program with a Stream": ["-c", programs[-1]]}
    runs |= {name: ["-m", "spirula", *line.split()] for name, line in COMMANDS.items()}
    times = []
    with tempfile.TemporaryDirectory() as folder:
        write_inputs(Path(folder))
        for name, arguments in runs.items():
            times.append(first_and_later(arguments, Path(folder)))
            print_row([name, *(f"{seconds:.1f}" for seconds in times[-1])])
        bare = first_and_later(["-c", "import torch"], Path(folder))[1]
    print(f"\nOf each, importing torch takes {bare:.1f} s.")
    print_target("The README's program, over its later runs", times[0][0] / times[0][1], most=3)
    print_target("The longest first command", max(first for first, _ in times[1:]), most=15)


if __name__ == "__main__":
    run_benchmark(main)
