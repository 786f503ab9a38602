"""The shape of the project, and its docs."""

import ast
import re
import subprocess
import sys
import tomllib
from itertools import chain
from pathlib import Path

import pytest
from packaging.requirements import Requirement

ROOT = Path(__file__).parent.parent
LEVELS = [
    "errors",
    "files",
    "lazy",
    "ops",
    "layers",
    "models",
    "compiler",
    "stream",
    "data",
    "environments",
    "training",
    "tasks",
    "estimators",
    "cli",
]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def examples(page):
    return re.findall(r"```python\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)


@pytest.mark.parametrize("package", LEVELS[LEVELS.index("ops") :])
def test_imports_point_one_way(package):
    for path in (ROOT / "src" / "spirula" / package).rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("spirula"):
                target = [*node.module.split("."), node.names[0].name][1]
                if target not in LEVELS:  # the command line uses the public names
                    assert package == "cli", path
                    continue
                assert LEVELS.index(target) <= LEVELS.index(package), path


@pytest.mark.parametrize(
    ("program", "heavy"),
    [
        ("import spirula.data.records, spirula.data.sequences", {"torch", "polars"}),
        ("import spirula.cli", {"torch", "llvmlite"}),
        ("import spirula.tasks.signal.use", {"scipy.signal", "scipy.optimize"}),  # half a second
        ("import spirula.tasks.plain_fft", {"tyro"}),  # make gpu-check installs nothing
        ("from spirula import *", {"accelerate", "matplotlib", "soundfile", "spirula.data"}),
    ],
)
def test_imports_are_light(program, heavy):
    command = [sys.executable, "-c", f"{program}; import sys; print(*sys.modules)"]
    assert not heavy & set(subprocess.check_output(command, text=True).split())


def test_what_is_imported_is_declared():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    extras = [x for name, x in project["optional-dependencies"].items() if name != "dev"]
    declared = {x.name: x for x in map(Requirement, chain(project["dependencies"], *extras))}
    assert "0.23.3" in declared["tokenizers"].specifier  # which transformers needs
    texts = (path.read_text(encoding="utf-8") for path in (ROOT / "src").rglob("*.py"))
    pattern = re.compile(r"^ *(?:import (\w+)|from (\w+)[\w.]* import )", re.MULTILINE)
    imported = {a or b for text in texts for a, b in pattern.findall(text)}
    others = {"spirula", "PIL", "sklearn", "triton"}  # two have other names; torch brings Triton
    assert not imported - sys.stdlib_module_names - others - declared.keys()


@pytest.mark.parametrize("page", [page for page in PAGES if examples(page)], ids=lambda p: p.name)
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(compile("\n".join(examples(page)), str(page), "exec"), {})
