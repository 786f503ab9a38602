"""Where a run's metrics go: the terminal, a JSON Lines file, and Accelerate's trackers."""

import io
import json
import sys
from collections.abc import Iterable, Sequence
from typing import Any, Self

from tqdm import tqdm

from spirula.errors import SpirulaError, check_choice
from spirula.files import atomic_path
from spirula.models.folder import METRICS
from spirula.training import processes
from spirula.training.options import Training


def check_trackers(names: Sequence[str]) -> None:
    """Refuse a tracker that is not installed, which Accelerate would silently skip."""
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


def progress_bar(options: Training, steps: Iterable[Any] | None = None, title: str = "") -> Any:
    """A tqdm bar for a terminal or a notebook, over `steps` or else from 0 to 1.

    It is hidden if the fit is quiet, or if standard error is a file or a pipe.
    """
    return tqdm(
        steps,
        desc=title,
        total=1 if steps is None else None,
        bar_format="{desc}{percentage:3.0f}% |{bar:16}| {elapsed}<{remaining}{postfix}",
        mininterval=0.5,
        miniters=0,
        smoothing=0,
        leave=False,
        disable=not _is_shown(options) or _is_logged(),
    )


def _is_shown(options: Training) -> bool:
    return not options.quiet and processes.index() == 0


def _is_logged() -> bool:
    """A notebook's standard error is not a terminal either, but it can redraw a line."""
    return isinstance(sys.stderr, io.TextIOWrapper) and not sys.stderr.isatty()


class Report:
    """Shows a run's progress, and records the metrics of each validation."""

    def __init__(self, options: Training, recipe: dict[str, Any]) -> None:
        self._options = options
        self._trackers = _start_trackers(options, recipe) if options.track else []

    def __enter__(self) -> Self:
        self._bar = progress_bar(self._options, title="Training ")
        return self

    def __exit__(self, *_: object) -> None:
        self._bar.close()
        for tracker in self._trackers:
            tracker.finish()

    def advance(self, done: float) -> None:
        self._bar.update(min(1, done) - self._bar.n)

    def record(self, history: list[dict[str, float]], done: float) -> None:
        if self._options.out:
            with atomic_path(self._options.out / METRICS, overwrite=True) as path:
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
        self._bar.set_postfix_str(summary, refresh=False)
        if _is_shown(self._options) and _is_logged():
            print(f"{min(1, done):4.0%} {summary}", file=sys.stderr, flush=True)
