"""Follows a walk-through as its reader would, in the working folder.

`python tests/walkthroughs.py NAME...` does so at full length, and updates each page's picture.
"""

import contextlib
import re
import runpy
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from c_programs import CC
from helpers import spirula

PAGES = Path(__file__).parents[1] / "docs" / "walkthroughs"


def follow(name, fit_flags="", skip=()):
    """Run the page's code, but for commands with a word in `skip`. Returns Python's variables."""
    page, variables = PAGES / f"{name}.md", {}
    for language, code in re.findall(r"```(\w+)\n(.*?)```", page.read_text("utf-8"), re.DOTALL):
        if file := re.match(r"(?:#|//) (\w+\.(?:py|c))\n", code):
            Path(file[1]).write_text(code)
        elif language == "python":
            exec(compile(code, str(page), "exec"), variables)
        elif language == "sh":
            for command in code.splitlines():
                if not any(word in command for word in skip):
                    run(f"{command} {fit_flags}" if command.startswith("spirula fit") else command)
    return variables


def run(command):
    """Python programs run in this process, which has already imported torch."""
    program, rest = command.split(" ", 1)
    if program == "spirula":
        assert spirula(rest) == 0, command
    elif program == "python":
        runpy.run_path(rest, run_name="__main__")
    else:
        line = f"{shlex.join(CC)} {rest}" if program == "cc" else command
        subprocess.run(line, shell=True, check=True)


if __name__ == "__main__":
    for name in sys.argv[1:]:
        with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
            follow(name)
            shutil.copy(f"{name}.png", PAGES)
