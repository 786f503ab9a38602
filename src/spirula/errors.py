"""The one error that Spirula raises for bad input, and checks of plain arguments."""

from collections.abc import Collection
from numbers import Integral


class SpirulaError(ValueError):
    """Bad input. The message names the cause, and the command line prints nothing else."""


def check_count(name: str, value: object, minimum: int = 1) -> int:
    """Return `value` as an int, if it is a whole number of at least `minimum`."""
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < minimum:
        raise SpirulaError(f"{name} must be a whole number of at least {minimum}, not {value!r}.")
    return int(value)


def check_choice(name: str, value: object, choices: Collection[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise SpirulaError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}.")
