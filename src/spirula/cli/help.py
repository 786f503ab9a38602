"""How `--help` shows a command: its everyday flags first, and then the advanced ones."""

import ast
import dataclasses
import inspect
import itertools
import sys
from collections.abc import Iterator, Mapping
from functools import cache
from pathlib import Path
from types import NoneType
from typing import Annotated, Any, Literal, cast, get_args, get_origin

from tyro.conf import Positional, arg

_POSITIONAL = get_args(cast(Any, Positional)[int])[1]  # the mark that tyro leaves on such a type
_VALUE_NAMES = {int: "INT", float: "FLOAT", Path: "PATH", bool: "{True,False}"}


def grouped(command: type, required: Mapping[str, type] | None = None) -> Any:
    """A dataclass for tyro to parse, which holds a command's rare flags in a group of their own.

    Args:
        command: A dataclass of flags. Those that it or a base class names in `everyday` come first.
        required: The types of the flags that must be given although they have a default.
    """
    first, shown = everyday_flags(command), dict[str, tuple[str, Any, Any]]()
    positional = []
    for field in dataclasses.fields(command):
        kind, default = field.type, field.default
        if required and field.name in required:
            kind, default = required[field.name], dataclasses.MISSING
        if is_positional := _POSITIONAL in _annotations(kind):
            positional.append(field.name)
        is_list = Ellipsis in _annotations(kind)
        name = _value_name(field.name, kind)
        if is_positional:
            name = field.name.upper() + "..." * is_list
            name = name if default is dataclasses.MISSING else f"[{name}]"
        is_unset = is_list or default is None or default is False or default == ":"
        look = arg(
            help=help_of(command, field.name),
            metavar=None if kind is bool else name,
            help_behavior_hint="" if is_unset else None,
        )
        shown[field.name] = field.name, Annotated[kind, look], dataclasses.field(default=default)
    fields = [shown.pop(name) for name in (*positional, *first) if name in shown]
    if shown:
        rare = dataclasses.make_dataclass(
            "Advanced", shown.values(), kw_only=True, namespace={"__doc__": " "}
        )
        fields.append(("advanced", rare, dataclasses.field()))
    namespace = {"__doc__": command.__doc__, "command": command}
    return dataclasses.make_dataclass(command.__name__, fields, kw_only=True, namespace=namespace)


def ungrouped(parsed: Any) -> Any:
    """Turn an instance of `grouped(command)` into one of the command."""
    values = dict(vars(parsed))
    rare = vars(values.pop("advanced")) if "advanced" in values else {}
    return parsed.command(**values, **rare)


def everyday_flags(command: type) -> list[str]:
    """The names in `everyday` of the class and then of its bases."""
    return [name for kind in command.__mro__ for name in vars(kind).get("everyday", ())]


def help_of(command: Any, name: str) -> str:
    """A field's help: that in its metadata, or else its docstring."""
    if text := command.__dataclass_fields__[name].metadata.get("help"):
        return str(text)
    home = next(kind for kind in command.__mro__ if name in inspect.get_annotations(kind))
    return _docstrings(home.__module__).get((home.__name__, name), "")


def _annotations(kind: Any) -> Iterator[object]:
    for inner in get_args(kind):
        yield inner
        yield from _annotations(inner)


def _value_name(name: str, kind: Any) -> str:
    """What stands for a flag's value. Leaving a flag out gives None, so None is not shown."""
    origin, inner = get_origin(kind), get_args(kind)
    if origin is Annotated:
        return _value_name(name, inner[0])
    if origin is Literal:
        return "{" + ",".join(map(str, inner)) + "}"
    if origin is tuple:
        return f"{name.upper()}..."
    if origin is not None:
        return "|".join(_value_name(name, one) for one in inner if one is not NoneType)
    return _VALUE_NAMES.get(kind, name.upper())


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
