"""The one line in which a command says what it read."""

import logging
from collections.abc import Sequence


def report(*readings: tuple[object, str]) -> None:
    """Say in one line what was read from each source. The command line shows it."""
    text = "; ".join(f"{source}: {what}" for source, what in readings)
    logging.getLogger("spirula").info("Read %s.", " ".join(text.split()))


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def listed(names: Sequence[str], most: int = 8) -> str:
    shown = [*names[: most - 1], f"{len(names) - most + 1} more"] if len(names) > most else names
    return " and ".join(filter(None, [", ".join(shown[:-1]), *shown[-1:]]))
