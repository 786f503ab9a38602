"""The limit on what is held in memory."""

import psutil

from spirula.errors import SpirulaError


def check_memory(subject: object, size: float, advice: str) -> None:
    """Refuse what would take more than half of this machine's memory."""
    limit = psutil.virtual_memory().total / 2
    if size > limit:
        raise SpirulaError(
            f"{subject} would take {size / 2**30:,.1f} GiB, over the limit of {limit / 2**30:,.1f} "
            f"GiB, which is half of this machine's memory; {advice}."
        )
