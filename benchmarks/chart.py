"""Draw docs/speed.png from the table that rtf_layer.py prints, given on standard input."""

import math
import re
import sys
from pathlib import Path

from matplotlib.figure import Figure

DOCS = Path(__file__).parents[1] / "docs"
# A figure in brackets is the default allocator's, and is left out.
FIGURE = r" ([\d.]+)x?(?: \[[\d.]+x?\])? \|"
ROW = r"^\| (\d+), (\d+), (\d+) \| \d+ \| \d \| \w+ \|" + 3 * FIGURE

rows = [list(map(float, row)) for row in re.findall(ROW, sys.stdin.read(), re.M)]
sizes = [math.prod(row[:3]) for row in rows]
figure = Figure(figsize=(7.5, 3.4), layout="constrained")
axes = figure.add_subplot()
for name, column, colour in (("the authors' code", 4, "C3"), ("plain torch.fft", 5, "C0")):
    axes.loglog(sizes, [row[column] for row in rows], "o", color=colour, label=f"over {name}")
axes.axhline(1, color="0.6", linewidth=1)
axes.set_yticks(leads := [1, 2, 5, 10, 20, 50, 100], [f"{lead}x" for lead in leads])
axes.set(
    xlabel="batch x length x channels",
    title="Spirula's speed-up: one RTF layer, forward and backward, on 2 cores",
)
axes.spines[["top", "right"]].set_visible(False)
axes.minorticks_off()
axes.legend(frameon=False)
figure.savefig(DOCS / "speed.png", dpi=100)
