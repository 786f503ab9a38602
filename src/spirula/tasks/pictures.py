"""Plots. Each function returns a panel: something that draws itself on the axes it is given."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, NamedTuple

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator
from numpy.typing import NDArray
from torch import Tensor

from spirula.data.records.clock import time_unit
from spirula.errors import SpirulaError
from spirula.files import atomic_path

Array = NDArray[Any]
Panel = Callable[[Axes], None]

_STYLE: dict[Any, Any] = {
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.titlesize": 11,
    "legend.frameon": False,
    "text.parse_math": False,  # a column may be called $a$
    "axes.formatter.use_mathtext": False,
}


class Scene(NamedTuple):
    """A job's part of `inspect`: wide panels, and an input to show the model's attention on."""

    panels: Sequence[Panel] = ()
    tokens: Tensor | None = None


def claim(
    path: Path, overwrite: bool = False, sources: Iterable[Path] = ()
) -> AbstractContextManager[Path]:
    """Take a picture's place before the work that it shows. Pass what this yields to `draw`."""
    if path.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise SpirulaError(f"Cannot write {path}: its name must end in .png, .svg or .pdf.")
    return atomic_path(path, overwrite, sources=sources)


def draw(path: Path, panels: Sequence[Panel], wide: Sequence[Panel] = ()) -> None:
    """Panels go up to five to a row, and each wide one has a row to itself."""
    columns = len(panels) if 0 < len(panels) <= 5 else 4 if panels else 3
    heights = [3.3] * -(-len(panels) // columns) + [1.9] * len(wide)
    if not heights:
        raise SpirulaError("This model has nothing to draw.")
    with matplotlib.rc_context(_STYLE):
        figure = Figure(
            figsize=(max(5.5, min(16, 3.5 * columns)), sum(heights)), layout="constrained"
        )
        grid = figure.add_gridspec(len(heights), columns, height_ratios=heights)
        for index, panel in enumerate(panels):
            panel(figure.add_subplot(grid[divmod(index, columns)]))
        for row, panel in enumerate(wide, -len(wide)):
            panel(figure.add_subplot(grid[row, :]))
        figure.savefig(path, dpi=100)


def poles_and_zeros(poles: Array, zeros: Array) -> Panel:
    def panel(axes: Axes) -> None:
        circle, reach = (
            np.exp(2j * np.pi * np.linspace(0, 1, 200)),
            max(1.3, 1.05 * np.abs(poles).max()),
        )
        size = np.clip(80 / len(poles) ** 0.5, 1.5, 6)
        axes.plot(
            zeros.real,
            zeros.imag,
            "o",
            color="0.75",
            fillstyle="none",
            markersize=size,
            label="zeros",
        )
        axes.plot(poles.real, poles.imag, "x", color="C0", markersize=size, label="poles")
        axes.plot(circle.real, circle.imag, color="black", linewidth=0.6)
        axes.set(
            xlim=(-reach, reach), ylim=(-reach, reach), aspect=1, title="Poles (x) and zeros (o)"
        )

    return panel


def bode(frequencies: Array, responses: Mapping[str, Array], step: float | None) -> list[Panel]:
    """Gain and phase of complex responses, at frequencies in cycles a step of `step` seconds."""
    unit, scaled = (
        ("frequency, Hz", frequencies / step) if step else ("cycles per step", frequencies)
    )

    def plot(axes: Axes, lines: Mapping[str, Array]) -> None:
        for name, values in lines.items():
            axes.semilogx(scaled, values, linewidth=1, label=name)
        axes.set(xlabel=unit, xmargin=0)
        axes.grid(which="both", color="0.92")
        _plain_ticks(axes.xaxis)

    def gain(axes: Axes) -> None:
        lines = {name: 20 * np.log10(np.abs(x) + 1e-30) for name, x in responses.items()}
        floor = max(values.max() for values in lines.values()) - 120
        plot(axes, {name: values.clip(min=floor) for name, values in lines.items()})
        axes.set(ylabel="gain, dB", title="Bode plot: gain")
        if len(lines) > 1:
            axes.legend(fontsize="x-small")

    def phase(axes: Axes) -> None:
        plot(axes, {name: np.degrees(np.unwrap(np.angle(x))) for name, x in responses.items()})
        axes.set(ylabel="phase, degrees", title="Bode plot: phase")

    return [gain, phase]


def impulse_response(
    response: Array, title: str = "Impulse response", step: float | None = None
) -> Panel:
    def panel(axes: Axes) -> None:
        label, scale = _time_axis(len(response), step)
        axes.plot(np.arange(len(response)) * scale, response, linewidth=1)
        axes.set(xlabel=label, title=title)

    return panel


def _plain_ticks(axis: Axis) -> None:
    """A logarithmic axis labels itself with formulas, which are turned off here."""
    axis.set_major_locator(LogLocator(numticks=4))
    axis.set_major_formatter("{x:g}")
    axis.set_minor_formatter("")


def _time_axis(steps: float, step: float | None) -> tuple[str, float]:
    """The label of an axis of so many steps, and the length of one step on it."""
    if not step:
        return "steps", 1
    unit, size = time_unit(steps * step / 2)
    unit, size = ("s", 1) if steps * step < 1000 and size > 1 else (unit, size)
    return f"time, {'days' if unit == 'd' else unit}", step / size


def training_curve(history: Sequence[dict[str, float]]) -> Panel:
    def panel(axes: Axes) -> None:
        steps = [row["step"] for row in history]
        # The first figure after the loss is the job's metric. Without one, the loss stands alone.
        metric, *loss = [name for name in history[0] if name not in ("step", "seconds")][1::-1]
        curves = [(axes, metric, "C0"), *((axes.twinx(), name, "0.6") for name in loss)]
        for side, name, color in curves:
            values = [row[name] for row in history]
            side.plot(steps, values, ".-", color=color)
            side.set_ylabel(name.replace("_", " "), color=color)
            if 0 < 20 * min(values) < max(values):
                side.set_yscale("log")
                _plain_ticks(side.yaxis)
        axes.set(xlabel="step", title="Training")

    return panel


def attention(title: str, weights: Array) -> Panel:
    def panel(axes: Axes) -> None:
        axes.imshow(np.sqrt(weights), cmap="Blues", vmin=0, interpolation="nearest")
        axes.locator_params(integer=True)
        axes.set(xlabel="step read", ylabel="step reading", title=title)

    return panel


def prediction(
    name: str,
    measured: Array,
    predicted: Array,
    residual: Array | None = None,
    *,
    rows: Array | None = None,
    step: float | None = None,
    marks: Sequence[int] = (),
) -> list[Panel]:
    """A target beside its prediction, and their difference below.

    The values stand at `rows`, which are `step` seconds apart. `marks` are where runs begin.
    """
    places = np.arange(len(measured)) if rows is None else rows
    label, scale = _time_axis(places[-1], step)

    def plot(axes: Axes, values: Array, **style: Any) -> None:
        axes.plot(places * scale, values, **style)
        is_known = np.pad(np.isfinite(values), 1)
        is_alone = is_known[1:-1] & ~is_known[:-2] & ~is_known[2:]  # a line would not show these
        axes.plot(places[is_alone] * scale, values[is_alone], ".", color=style["color"])
        axes.set_xlim(0, max(1, places[-1]) * scale)

    def signals(axes: Axes) -> None:
        is_dense = len(places) > 1000
        plot(axes, measured, color="0.7", linewidth=1.5 if is_dense else 3.5, label="measured")
        plot(axes, predicted, color="C0", linewidth=0.5 if is_dense else 1, label="model, free run")
        for row in marks:
            axes.axvline(row * scale, color="black", linewidth=0.5, linestyle=":")
        axes.set(ylabel=name)
        axes.legend(ncols=2, loc="lower right", bbox_to_anchor=(1, 0.95))

    def difference(axes: Axes) -> None:
        plot(
            axes, measured - predicted if residual is None else residual, color="C3", linewidth=0.7
        )
        axes.set(xlabel=label, ylabel="residual")

    return [signals, difference]


def curves(lines: Mapping[str, Array], title: str) -> Panel:
    def panel(axes: Axes) -> None:
        for name, values in lines.items():
            steps = np.arange(1, len(values) + 1)
            axes.plot(
                steps, values, linewidth=2.5 if name == "agent" else 1, label=name.replace("_", " ")
            )
        axes.set(xlabel="step", title=title)
        axes.legend()

    return panel
