"""Where a run's figures go: the terminal, a JSON Lines file, and Accelerate's trackers."""

import json
from collections.abc import Sequence
from typing import Any, Self

import rich.console
import rich.progress

from spirula.errors import SpirulaError, check_choice
from spirula.files import atomic_path
from spirula.models.folder import METRICS
from spirula.training import processes
from spirula.training.options import Training


def check_trackers(names: Sequence[str]) -> None:
    """Accelerate would pass over a missing one in silence."""
    for name in names:
        from accelerate.tracking import LOGGER_TYPE_TO_CLASS, get_available_trackers

        check_choice("track", name, LOGGER_TYPE_TO_CLASS)
        if name not in map(str, get_available_trackers()):
            raise SpirulaError(f"The tracker {name} is not installed: pip install {name}")


def _start_trackers(options: Training, recipe: dict[str, Any]) -> list[Any]:
    from accelerate import Accelerator  # a run without trackers need not wait for this import

    accelerator = Accelerator(log_with=list(options.track), project_dir=options.out)
    accelerator.init_trackers("spirula", {name: str(value) for name, value in recipe.items()})
    return list(accelerator.trackers)


class Report:
    def __init__(self, options: Training, recipe: dict[str, Any]) -> None:
        self._folder, is_first = options.out, processes.index() == 0
        self._trackers = _start_trackers(options, recipe) if options.track else []
        self._bar = rich.progress.Progress(
            rich.progress.BarColumn(24),
            rich.progress.TaskProgressColumn(),
            rich.progress.TimeRemainingColumn(elapsed_when_finished=True),
            rich.progress.TextColumn("{task.description}"),
            console=rich.console.Console(stderr=True, highlight=False),
            refresh_per_second=2,
            transient=True,
            disable=options.quiet or not is_first,
        )
        self._line = self._bar.add_task("", total=1)

    def __enter__(self) -> Self:
        self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._bar.stop()
        for tracker in self._trackers:
            tracker.finish()

    def advance(self, done: float) -> None:
        self._bar.update(self._line, completed=done)

    def record(self, history: list[dict[str, float]], done: float) -> None:
        with atomic_path(self._folder / METRICS, overwrite=True) as path:
            path.write_text("".join(json.dumps(row) + "\n" for row in history))
        figures = dict(history[-1])
        step, _ = figures.pop("step"), figures.pop("seconds")
        for tracker in self._trackers:
            tracker.log(figures, step=step)
        shown = (
            f"{name.replace('_', ' ')} {value:{',' if isinstance(value, int) else '.4g'}}"
            for name, value in figures.items()
        )
        summary = ", ".join([f"step {step}", *shown])
        self._bar.update(self._line, description=summary)
        if not self._bar.console.is_terminal and not self._bar.disable:
            self._bar.console.print(f"{min(1, done):4.0%} {summary}", soft_wrap=True)
