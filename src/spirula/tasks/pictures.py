"""Plots. Each function returns a panel: something that draws itself on the axes it is given."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, NamedTuple

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from numpy.typing import NDArray
from torch import Tensor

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
    """Panels go four to a row, and each wide one has a row to itself."""
    columns = min(4, len(panels)) or 3
    heights = [3.3] * -(-len(panels) // columns) + [1.9] * len(wide)
    if not heights:
        raise SpirulaError("This model has nothing to draw.")
    with matplotlib.rc_context(_STYLE):
        figure = Figure(figsize=(max(5.5, 3.5 * columns), sum(heights)), layout="constrained")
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


def frequency_response(response: Array, rate: int | None) -> Panel:
    def panel(axes: Axes) -> None:
        size = max(1024, len(response))
        gain = 20 * np.log10(np.abs(np.fft.rfft(response, size, axis=0)) + 1e-30)
        axes.plot(np.fft.rfftfreq(size) * (rate or 1), gain.clip(min=gain.max() - 100), linewidth=1)
        unit = "Hz" if rate else "cycles a step"
        axes.set(xlabel=unit, ylabel="gain, dB", title="Frequency response at rest")

    return panel


def impulse_response(response: Array, title: str = "Impulse response at rest") -> Panel:
    def panel(axes: Axes) -> None:
        axes.plot(response, linewidth=1)
        axes.set(xlabel="steps", title=title)

    return panel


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
        axes.set(xlabel="step", title="Training")

    return panel


def attention(title: str, weights: Array) -> Panel:
    def panel(axes: Axes) -> None:
        axes.imshow(np.sqrt(weights), cmap="Blues", vmin=0, interpolation="nearest")
        axes.locator_params(integer=True)
        axes.set(xlabel="step read", ylabel="step reading", title=title)

    return panel


def prediction(name: str, measured: Array, predicted: Array) -> list[Panel]:
    def signals(axes: Axes) -> None:
        axes.plot(measured, color="0.75", linewidth=3.5, label="measured")
        axes.plot(predicted, color="C0", linewidth=1, label="model, in free run")
        axes.set(ylabel=name, xmargin=0)
        axes.legend(ncols=2, loc="lower right", bbox_to_anchor=(1, 0.95))

    def error(axes: Axes) -> None:
        axes.plot(predicted - measured, color="C3", linewidth=1)
        axes.set(xlabel="step", ylabel="error", xmargin=0)

    return [signals, error]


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
