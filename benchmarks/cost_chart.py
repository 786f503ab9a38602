"""Draw the amplifier models' error against their cost, from the table in docs/results.md."""

import re
from pathlib import Path

from matplotlib.figure import Figure

DOCS = Path(__file__).parents[1] / "docs"
ROW = r"^\| ([^|]+) \| (0\.\d+) \| (\d+) \|"

section = (DOCS / "results.md").read_text("utf-8").split("## Exported C")[1].split("\n## ")[0]
figure = Figure(figsize=(7.5, 3.8), layout="constrained")
axes = figure.add_subplot()
for place, (name, error, cost) in enumerate(re.findall(ROW, section, re.M)):
    point = int(cost), float(error)
    axes.loglog(*point, "o", color="C0" if name.startswith("Spirula") else "C3")
    axes.annotate(
        name, point, (7, -3) if place else (-20, 9), textcoords="offset points", fontsize=9
    )
axes.set_xticks(costs := [20, 50, 100, 200, 500, 1000, 2000], map(str, costs))
axes.set_yticks(errors := [0.005, 0.01, 0.02, 0.05, 0.1, 0.2], map(str, errors))
axes.set(
    xlabel="nanoseconds a sample, on one thread",
    ylabel="error-to-signal ratio",
    title="A guitar amplifier: error against cost",
)
axes.spines[["top", "right"]].set_visible(False)
axes.minorticks_off()
figure.savefig(DOCS / "cost.png", dpi=100)
