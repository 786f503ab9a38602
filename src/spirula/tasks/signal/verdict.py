"""Printing a model's scores beside those of its baselines. `scores.py` computes them."""

from collections.abc import Iterator
from typing import Any

Figures = dict[str, Any]


def tabulate(figures: Figures, is_audio: bool = False, part: str = "") -> str:
    """Format the scores as a small table for each target. `part` says which rows were scored."""
    rows = f"{part} {'samples' if is_audio else 'rows'}".strip()
    titles = {
        name: f"{f'channel {place}' if is_audio else name}, over {own['rows']:,} {rows}"
        for place, (name, own) in enumerate(figures["targets"].items())
    }
    return "\n".join(_lines(figures, titles))


def beats_constant(figures: Figures, name: str) -> bool:
    """Whether the model explains more of a target than the best of many tries would by chance."""
    own, constant = figures["targets"][name], figures["baselines"]["constant"]["targets"][name]
    if not own["rows"]:
        return False
    chance = min(0.3, max(0.01, 9 / own["rows"]))
    return bool(own["rmse"] ** 2 < (1 - chance) * constant["rmse"] ** 2)


def _lines(figures: Figures, titles: dict[str, str]) -> Iterator[str]:
    models = {"model": figures, **figures["baselines"]}
    width = max(len("  constant"), *map(len, titles.values()))
    for name, title in titles.items():
        yield f"{title:<{width}}  {'RMSE':>10}  {'ESR':>10}  {'fit':>8}"
        for model, scores in models.items():
            if scores:
                own = scores["targets"][name]
                rmse, esr = _number(own["rmse"], ".4g"), _number(own["esr"], ".3g")
                fit = _number(own["fit"], "z.2f" if abs(own["fit"] or 0) < 1e3 else ".3g", "%")
                yield f"  {model:<{width - 2}}  {rmse:>10}  {esr:>10}  {fit:>8}"


def _number(value: float | None, form: str, unit: str = "") -> str:
    return "-" if value is None else f"{value:{form}}{unit}"
