"""The flags of a command on a saved model.

They are parsed before the model is opened, so the command accepts the flags of every job. The
model then determines the job, and a flag that belongs to another job is refused.
"""

import dataclasses
from collections import defaultdict
from collections.abc import Mapping
from typing import Any, TypeVar

from spirula.cli.help import everyday_flags, help_of
from spirula.errors import SpirulaError
from spirula.tasks.jobs import OnModel

Flags = TypeVar("Flags", bound=OnModel)


def merge_flags(command: type[Flags], jobs: Mapping[str, type[Flags]]) -> type[Flags]:
    """Add every job's flags to a command. Each flag's help names the jobs that take it."""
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
            helps[field.name][help_of(flags, field.name)].append(job)
    fields = []
    for name, (kind, default) in parsed.items():
        text = " ".join(f"({', '.join(names)}) {line}" for line, names in helps[name].items())
        fields.append((name, kind, dataclasses.field(default=default, metadata={"help": text})))
    everyday = tuple(name for flags in jobs.values() for name in everyday_flags(flags))
    namespace = {"__doc__": command.__doc__, "everyday": everyday}
    return dataclasses.make_dataclass(
        command.__name__, fields, bases=(command,), namespace=namespace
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
            raise SpirulaError(f"{subject}, needs {_flag(name)}. {help_of(flags, name)}")
    return flags(**given)


def _flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"
