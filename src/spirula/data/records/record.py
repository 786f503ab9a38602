"""An open record, which is the same to its user whatever its format."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Literal, NamedTuple

from spirula.data.report import counted, listed
from spirula.data.selection import Block

Stacked = Literal["runs", "channels"]  # what lies along the shorter axis of a 2-D array

STEPS = ("Ts", "dt")
RATES = ("fs", "Fs", "sr", "sample_rate", "samplerate", "sampling_rate")
NO_TIME = "none"  # in the place of a time column's name: the rows are evenly spaced


class Chunk(NamedTuple):
    """Consecutive rows of a record."""

    values: Block
    # Seconds of shape (rows, 1), with NaN where unknown. Dates have two columns, for the day
    # first and for the month first.
    times: Block | None = None
    period: float | None = None  # after which a clock without a date starts again
    starts_run: bool = False


class Time(NamedTuple):
    """A record's time column."""

    name: str
    has_unit: bool  # without one, it counts as seconds
    doubt: float = 1  # if more than this share of its first steps do not rise, it is no time


@dataclass
class Record:
    """The chosen rows and columns of a file. Iterate it once, for (time, channels) blocks."""

    source: object  # what messages call it
    channels: list[list[str]]  # their names, for each chosen column; an array may have several
    chunks: Iterator[Chunk]
    time: Time | None = None
    step: float | None = None  # the seconds between rows, if the file states them as a number
    sample_rate: int | None = None  # of audio
    place: Callable[[], str] = str  # says where in the file the rows were found
    count: int = 0  # the rows so far

    def __iter__(self) -> Iterator[Block]:
        return (chunk.values for chunk in self.read())

    def read(self) -> Iterator[Chunk]:
        """The rows with their times, once."""
        for chunk in self.chunks:
            if len(chunk.values):
                self.count += len(chunk.values)
                yield chunk

    def describe(self, count: int | None = None) -> str:
        """What has been read, such as "2,000 rows of CH1 and CH2 from line 13".

        Given the `count` of rows in several such records, it describes them all.
        """
        names = [name for column in self.channels for name in column]
        place, count = ("", count) if count else (self.place(), self.count)
        if self.sample_rate:
            channels = counted(len(names), "channel")
            return f"{counted(count, 'sample')} of {channels} at {self.sample_rate:,} Hz"
        return f"{counted(count, 'row')} of {listed(names)}{place}"


def stated_step(name: str, value: float) -> float | None:
    """The seconds between rows, if a single number of this name tells them."""
    if not 0 < value < float("inf"):
        return None
    return value if name in STEPS else 1 / value if name in RATES else None
