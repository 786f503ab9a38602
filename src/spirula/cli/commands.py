"""The commands, most of which come from the jobs' records. Torch is imported only to run one."""

import json
import operator
import os
import shlex
from dataclasses import dataclass, make_dataclass
from functools import reduce
from pathlib import Path
from typing import Annotated, Any, ClassVar

from tyro.conf import subcommand

from spirula.cli.flags import merge_flags, narrow_flags
from spirula.cli.help import grouped, ungrouped
from spirula.errors import SpirulaError
from spirula.tasks.jobs import Command, Eval, Inspect, Job, OnModel, Run, find_jobs, job_of
from spirula.training.options import Training

# For each suffix: the public function that writes it, and the flags that only it takes.
EXPORTS: dict[str, tuple[str, tuple[str, ...]]] = {
    ".c": ("export_c", ("sample_rate",)),
    ".lv2": ("export_lv2", ("sample_rate",)),
    ".onnx": ("export_onnx", ("block",)),
}
_UNITS = dict.fromkeys(["receptive_field", "memory_length", "delay", "dead_time"], " steps")
_UNITS |= {"time_step": " s", "sample_rate": " Hz"}


@dataclass
class Demo:
    """Fit and stream a simulated resonator, in well under a minute."""

    everyday: ClassVar[tuple[str, ...]] = "out", "steps"

    out: Path | None = None
    """Write the results to this new folder. The default is spirula-demo-1, -2 and so on."""
    steps: int = 2500
    """Train for this many steps."""

    def execute(self) -> None:
        from spirula.tasks.demo import TIMED_SHAPE, demo

        print("Fitting a nonlinear resonator.", flush=True)
        result = demo(self.out, self.steps)
        print(
            f"Error in free run     {result.rmse:.2g} RMS, on a signal of {result.signal_rms:.2g}\n"
            f"Stream and parallel   differ by {result.stream_gap:.1e}, relative\n"
            f"Forward and backward  {result.seconds * 1e3:.1f} ms for a layer on {TIMED_SHAPE}, "
            f"{result.plain_seconds / result.seconds:.1f}x as fast as plain torch.fft\n"
            f"Plot                  {result.plot}"
        )


@dataclass
class Export(OnModel):
    """Export a model as C, an LV2 plug-in or ONNX, which run without Python."""

    everyday = "out", "overwrite"

    out: Path
    """Write to this path. Its suffix sets the format: .c (with a .h), .lv2 (a folder) or .onnx."""
    sample_rate: float | None = None
    """For .c and .lv2, set the sample rate in hertz if the model does not store one."""
    block: int | None = None
    """For .onnx, fix the number of steps in each call. By default, any number is accepted."""
    overwrite: bool = False
    """Replace the file if it exists."""

    def execute(self) -> None:
        import spirula

        if (suffix := self.out.suffix.lower()) not in EXPORTS:
            known = " or ".join(", ".join(EXPORTS).rsplit(", ", 1))
            raise SpirulaError(f"Cannot export to {self.out}: its name must end in {known}.")
        function, own = EXPORTS[suffix]
        special = {name for _, names in EXPORTS.values() for name in names}
        flags = {name: value for name in special if (value := getattr(self, name)) is not None}
        for name in sorted(flags.keys() - own):
            raise SpirulaError(f"--{name.replace('_', '-')} does not apply to a {suffix} file.")
        note = getattr(spirula, function)(self.model, self.out, overwrite=self.overwrite, **flags)
        header = f" and {self.out.with_suffix('.h')}" if suffix == ".c" else ""
        print(f"Wrote {self.out}{header}. {note}")
        if suffix == ".lv2":
            print(f"Build the plug-in with: make -C {shlex.quote(str(self.out))}")


def all_commands() -> Any:
    """The type that the command line is parsed into."""
    fits = [
        # Only Python can do without a folder.
        Annotated[grouped(job.fit.flags, required={"out": Path}), subcommand(job.name)]
        for job in find_jobs().values()
    ]
    namespace = {"__doc__": "Train a model, and save it in a folder."}
    fit = make_dataclass("Fit", [("job", reduce(operator.or_, fits))], namespace=namespace)
    others = _merged(Eval), _merged(Run), _merged(Inspect), Export
    return reduce(operator.or_, [grouped(Demo), fit, *map(grouped, others)])


def command_in(parsed: Any) -> Any:
    """The command that was parsed into `all_commands()`. For a fit, it is the job's options."""
    return ungrouped(getattr(parsed, "job", parsed))


def execute(command: Any) -> None:
    match command:
        case Training():
            _fit(command)
        case Eval():
            _evaluate(command)
        case Run():
            _run(command)
        case Inspect():
            _inspect(command)
        case _:
            command.execute()


def _merged(command: type[OnModel]) -> Any:
    own = {job.name: getattr(job, command.__name__.lower()) for job in find_jobs().values()}
    flags = {name: found.flags for name, found in own.items() if isinstance(found, Command)}
    return merge_flags(command, flags)


def _open(folder: Path, device: str = "cpu") -> tuple[Any, Job | None]:
    from spirula.models import load
    from spirula.training.devices import choose_device

    model = load(folder).to(choose_device(device))
    return model, job_of(model)


def _fit(options: Training) -> None:
    job = next(job for job in find_jobs().values() if job.fit.flags is type(options))
    job.load(job.fit)(options)
    if not options.quiet and os.environ.get("RANK", "0") == "0":
        print(f"Saved the model to {options.out}")


def _evaluate(merged: Eval) -> None:
    model, job = _open(merged.model, merged.device)
    if job is None:
        raise SpirulaError(f"{merged.model} is a {type(model).__name__}, which no fit makes.")
    flags = narrow_flags(merged, job.eval.flags, model)
    figures = flags.call(job.load(job.eval), model)
    print(json.dumps(figures) if flags.json else flags.summarise(figures))


def _run(merged: Run) -> None:
    model, job = _open(merged.model, merged.device)
    if job is None or isinstance(job.run, str):
        raise SpirulaError(f"{merged.model} is a {type(model).__name__}. {(job or Job).run}")
    narrow_flags(merged, job.run.flags, model).call(job.load(job.run), model)


def _inspect(merged: Inspect) -> None:
    from spirula.tasks.inspection import inspect_model

    model, job = _open(merged.model)
    flags = narrow_flags(merged, job.inspect.flags if job and job.inspect else Inspect, model)
    out = flags.out or Path(f"{flags.model.resolve().name}.png")
    facts = inspect_model(
        flags.model, out, data=flags.data, overwrite=flags.overwrite, **flags.own_flags()
    )
    shown = {**facts, "receptive_field": facts["receptive_field"] or "unbounded", "plot": out}
    lines = (_fact(name, value) for name, value in shown.items() if value is not None)
    print(json.dumps(facts) if flags.json else "\n".join(lines))


def _fact(name: str, value: object) -> str:
    values = value if isinstance(value, list) else [value]
    text = ", ".join(format(x, {int: ",", float: ".6g"}.get(type(x), "")) for x in values)
    unit = "" if isinstance(value, str) else _UNITS.get(name, "")
    return f"{name.replace('_', ' '):<17} {text}{unit}"
