"""The record of a job, from which its commands, flags and Python names are derived.

Each folder beside this file that has a `job.py` is a job. Nothing here or there imports torch.
"""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Any, ClassVar, Generic, TypeVar

from tyro.conf import Positional

from spirula import tasks
from spirula.errors import SpirulaError
from spirula.files import PIPE
from spirula.training.options import Training

Figures = dict[str, Any]
Flags = TypeVar("Flags", covariant=True)


@dataclass
class OnModel:
    """The flags of a command on a saved model. A job adds its own in a subclass of the command."""

    everyday: ClassVar[tuple[str, ...]] = ()  # the flags that `--help` lists first

    model: Positional[Path]
    """The folder of the model."""

    def own_flags(self) -> dict[str, Any]:
        """The job's flags, by name. Those that are None are left to its function's defaults."""
        command = next(kind for kind in (Eval, Run, Inspect) if isinstance(self, kind))
        shared = {field.name for field in dataclasses.fields(command)}
        return {k: v for k, v in vars(self).items() if k not in shared and v is not None}


@dataclass(kw_only=True)
class _OnDevice(OnModel):
    device: str = "cpu"
    """Run on this device: cpu, cuda, cuda:1 and so on, or auto for CUDA if it is available."""


@dataclass
class Eval(_OnDevice):
    """Score a model on data."""

    everyday: ClassVar[tuple[str, ...]] = ("json",)

    data: Positional[str]
    """Data of the kind that the model was fitted on, or an environment for a policy."""
    json: bool = False
    """Print the results as JSON."""
    overwrite: bool = False
    """Replace the plot if it exists. Only a policy's evaluation draws one."""

    def call(self, evaluate: Callable[..., Figures], model: Any) -> Figures:
        return evaluate(model, self.data, **self.own_flags())

    def summarise(self, figures: Figures) -> str:
        """What is printed without --json."""
        return "\n".join(f"{name}: {value}" for name, value in figures.items())


@dataclass
class Run(_OnDevice):
    """Stream inputs through a model, in constant memory, or sample text from it."""

    everyday: ClassVar[tuple[str, ...]] = "out", "overwrite"

    data: Positional[Path | None] = None
    """The inputs, or - for standard input. A few-shot model takes a table of tasks, or queries."""
    out: Path | None = None
    """Write to this new .csv, .tsv, .wav or .flac file, or to standard output with -. Piped input
    and sampled text go to standard output by default."""
    overwrite: bool = False
    """Replace the output file if it exists."""

    def call(self, run: Callable[..., Any], model: Any) -> None:
        if self.data is None:
            raise SpirulaError("Give the input file after the model's folder.")
        if self.out is None and self.data != PIPE:
            raise SpirulaError("Name a file to write with --out.")
        out = self.out or PIPE
        count = run(model, self.data, out, overwrite=self.overwrite, **self.own_flags())
        if out != PIPE:
            print(f"Wrote {count:,} rows to {out}")


@dataclass
class Inspect(OnModel):
    """Print a model's size, memory and stability, and plot what it has learned."""

    everyday: ClassVar[tuple[str, ...]] = "out", "json", "overwrite"

    data: Positional[Path | None] = None
    """Data on which to plot the model's predictions."""
    out: Path | None = None
    """Write the plot to this new .png, .svg or .pdf file. The default is MODEL.png."""
    json: bool = False
    """Print the results as JSON."""
    overwrite: bool = False
    """Replace the plot if it exists."""


@dataclass(frozen=True)
class Command(Generic[Flags]):
    """A dataclass of flags, and the function that takes them, as "module.name" in the folder.

    Each field's docstring is its help. The class lists its most used fields in `everyday`.
    """

    flags: type[Flags]
    function: str


@dataclass(frozen=True, kw_only=True)
class Job:
    """What a folder's `job.py` holds, under the name `JOB`.

    Args:
        name: the word after `spirula fit`.
        model: the name of the class that it trains, by which a saved model finds its job.
        fit: its function takes the options, and returns the model.
        eval: its function takes the model, the data and the flags, and returns figures.
        run: its function takes the model, the data, the output, `overwrite` and the flags, and
            returns the rows written. For a job with none, a sentence that says what to use instead.
        predict: its function, as "module.name", takes the model, the data and any options, and
            returns predictions in memory. `spirula.tasks.predict` calls it.
        inspect: its function takes the model, the data or None, and the flags, and returns a
            `tasks.pictures.Scene`.
        layer: the submodule that reads sequences, if that is not the model itself.
    """

    name: str
    model: str
    fit: Command[Training]
    eval: Command[Eval]
    run: Command[Run] | str = "In Python, spirula.Stream runs it."
    predict: str | None = None
    inspect: Command[Inspect] | None = None
    layer: str = ""

    def load(self, command: Command[Any] | str) -> Any:
        """Import a command's function, and with it torch."""
        folder = next(folder for folder, job in find_jobs().items() if job is self)
        module, name = (command if isinstance(command, str) else command.function).rsplit(".", 1)
        return getattr(import_module(f"{tasks.__name__}.{folder}.{module}"), name)


@cache
def find_jobs() -> dict[str, Job]:
    """Each job, by the name of its folder."""
    records = (record for root in tasks.__path__ for record in Path(root).glob("*/job.py"))
    folders = sorted(record.parent.name for record in records)
    return {folder: import_module(f"{tasks.__name__}.{folder}.job").JOB for folder in folders}


def job_of(model: object) -> Job | None:
    kinds = [kind.__name__ for kind in type(model).__mro__]
    return next((job for kind in kinds for job in find_jobs().values() if job.model == kind), None)
