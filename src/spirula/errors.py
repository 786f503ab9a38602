"""The one error that Spirula raises for bad input, and checks of plain arguments."""

import difflib
import importlib.util
import math
from collections.abc import Collection
from numbers import Integral, Real
from types import ModuleType


class SpirulaError(ValueError):
    """The error for bad input. Its message names the cause, and it is a `ValueError`."""


def check_count(name: str, value: object, minimum: int = 1, *, most: float = 2**62) -> int:
    """Return `value` as an int, if it is a whole number from `minimum` to `most`."""
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < minimum:
        raise SpirulaError(f"{name} must be a whole number of at least {minimum}, not {value!r}.")
    if int(value) > most:
        raise SpirulaError(f"{name} must be at most {int(most):,}, not {int(value):,}.")
    return int(value)


def check_choice(name: str, value: object, choices: Collection[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise SpirulaError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}.")


def check_names(owner: str, given: Collection[str], known: Collection[str]) -> None:
    """Refuse an unknown keyword, and suggest the one that was probably meant."""
    for name in sorted(set(given) - set(known)):
        likely = "".join(f" Did you mean {x!r}?" for x in difflib.get_close_matches(name, known, 1))
        raise SpirulaError(f"{owner} has no option {name!r}.{likely}")


def check_number(name: str, value: object, above: float, up_to: float = math.inf) -> float:
    """Return `value` as a float, if it is finite and in (above, up_to]."""
    if not isinstance(value, Real) or not above < float(value) <= up_to or math.isinf(value):
        limit = f" and at most {up_to:g}" if math.isfinite(up_to) else ""
        raise SpirulaError(f"{name} must be a number above {above:g}{limit}, not {value!r}.")
    return float(value)


def check_probability(name: str, value: object) -> float:
    if not isinstance(value, Real) or not 0 <= float(value) < 1:
        raise SpirulaError(f"{name} must be at least 0 and less than 1, not {value!r}.")
    return float(value)


def check_between(name: str, value: object, least: float, most: float) -> None:
    if not isinstance(value, Real) or not least <= float(value) <= most:
        raise SpirulaError(f"{name} must be from {least:g} to {most:g}, not {value!r}.")


def require(module: str, extra: str) -> ModuleType:
    """Import a module that comes with one of Spirula's extras."""
    if importlib.util.find_spec(module) is None:
        raise SpirulaError(
            f'This needs the {module} package: install Spirula with its "{extra}" extra.'
        )
    return importlib.import_module(module)
