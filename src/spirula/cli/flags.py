"""The flags of a command on a saved model.

They are parsed before the model is opened, so the command takes those of every job at once. Then
the model picks its job, and a flag of any other is refused.
"""

import ast
import dataclasses
import inspect
import itertools
import sys
from collections import defaultdict
from collections.abc import Mapping
from functools import cache
from typing import Annotated, Any, TypeVar

import tyro

from spirula.errors import SpirulaError
from spirula.tasks.jobs import OnModel

Flags = TypeVar("Flags", bound=OnModel)


def merge_flags(command: type[Flags], jobs: Mapping[str, type[Flags]]) -> type[Flags]:
    """The command with the flags of each job, by its name. The help says which job takes which."""
    shared = {field.name for field in dataclasses.fields(command)}
    parsed: dict[str, tuple[Any, Any]] = {}
    helps = defaultdict[str, defaultdict[str, list[str]]](lambda: defaultdict(list))
    for job, flags in jobs.items():
        for field in dataclasses.fields(flags):
            if field.name in shared:
                continue
            kind: Any = field.type
            is_empty = field.default is False or field.default == ()
            form = (kind, field.default) if is_empty else (kind | None, None)
            if parsed.setdefault(field.name, form) != form:
                raise TypeError(f"The {job} job gives {field.name} another type than others do.")
            helps[field.name][_help(flags, field.name)].append(job)
    fields = []
    for name, (kind, default) in parsed.items():
        text = " ".join(f"{', '.join(names)}: {line}" for line, names in helps[name].items())
        fields.append((name, Annotated[kind, tyro.conf.arg(help=text)], default))
    return dataclasses.make_dataclass(
        command.__name__, fields, bases=(command,), namespace={"__doc__": command.__doc__}
    )


def narrow_flags(merged: OnModel, flags: type[Flags], model: object) -> Flags:
    """Turn the merged flags into those of the model's job."""
    given = {
        field.name: value
        for field in dataclasses.fields(merged)
        if (value := getattr(merged, field.name)) != field.default
    }
    subject, own = f"{merged.model}, a {type(model).__name__}", dataclasses.fields(flags)
    for name in sorted(given.keys() - {field.name for field in own}):
        what = "A second file" if name == "more_data" else _flag(name)
        raise SpirulaError(f"{what} does not apply to {subject}.")
    for name in (field.name for field in own if field.default is dataclasses.MISSING):
        if name not in given:
            raise SpirulaError(f"{subject}, needs {_flag(name)}. {_help(flags, name)}")
    return flags(**given)


def _flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def _help(flags: type, name: str) -> str:
    home = next(kind for kind in flags.__mro__ if name in inspect.get_annotations(kind))
    return _docstrings(home.__module__).get((home.__name__, name), "")


@cache
def _docstrings(module: str) -> dict[tuple[str, str], str]:
    """The string under each field of each class in a module. Python itself drops them."""
    found = {}
    for kind in ast.parse(inspect.getsource(sys.modules[module])).body:
        if isinstance(kind, ast.ClassDef):
            for pair in itertools.pairwise(kind.body):
                match pair:
                    case ast.AnnAssign(ast.Name(name)), ast.Expr(ast.Constant(str(text))):
                        found[kind.name, name] = " ".join(text.split())
    return found
