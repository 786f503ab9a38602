"""A model's scores beside its baselines', in words. `scores.py` computes them."""

from collections.abc import Iterator
from typing import Any

Figures = dict[str, Any]


def tabulate(figures: Figures, rows: str = "rows") -> str:
    """Format the scores as a small table for each target."""
    return "\n".join(_lines(figures, rows))


def beats_constant(figures: Figures, name: str) -> bool:
    """Whether the model explains more of a target than the best of many tries would by chance."""
    own, constant = figures["targets"][name], figures["baselines"]["constant"]["targets"][name]
    if not own["rows"]:
        return False
    chance = min(0.3, max(0.01, 9 / own["rows"]))
    return bool(own["rmse"] ** 2 < (1 - chance) * constant["rmse"] ** 2)


def _lines(figures: Figures, rows: str) -> Iterator[str]:
    players = {"model": figures, **figures["baselines"]}
    titles = {name: f"{name}, over {x['rows']:,} {rows}" for name, x in figures["targets"].items()}
    width = max(len("  constant"), *map(len, titles.values()))
    for name, title in titles.items():
        yield f"{title:<{width}}  {'RMSE':>10}  {'ESR':>10}  {'fit':>8}"
        for player, scores in players.items():
            if scores:
                own = scores["targets"][name]
                rmse, esr = _number(own["rmse"], ".4g"), _number(own["esr"], ".3g")
                fit = _number(own["fit"], "z.2f" if abs(own["fit"] or 0) < 1e3 else ".3g", "%")
                yield f"  {player:<{width - 2}}  {rmse:>10}  {esr:>10}  {fit:>8}"


def _number(value: float | None, form: str, unit: str = "") -> str:
    return "-" if value is None else f"{value:{form}}{unit}"
