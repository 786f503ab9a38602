"""An open record, which is the same to its user whatever the file's format."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from spirula.data.records.clock import Clock
from spirula.data.report import counted, listed
from spirula.data.selection import Block


@dataclass
class Record:
    """The chosen rows and columns of a file. Iterate it once, for (time, channels) blocks."""

    path: Path
    channels: list[list[str]]  # their names, for each chosen column; an array may have several
    blocks: Iterator[Block]
    clock: Clock | None = None  # follows the time column, if there is one
    sample_rate: int | None = None  # of audio
    place: Callable[[], str] = str  # says where in the file the rows were found
    may_be_runs: bool = False  # the rows of its arrays could be runs as well as channels
    count: int = 0  # the rows so far

    def __iter__(self) -> Iterator[Block]:
        for block in self.blocks:
            self.count += len(block)
            yield block
        if self.clock:
            self.clock.check()

    def describe(self) -> str:
        """What has been read, such as "2,000 rows of CH1 and CH2 from line 13, 1 ms apart"."""
        names = [name for column in self.channels for name in column]
        if self.sample_rate:
            channels = counted(len(names), "channel")
            return f"{counted(self.count, 'sample')} of {channels} at {self.sample_rate:,} Hz"
        step = self.clock.describe() if self.clock else ""
        return f"{counted(self.count, 'row')} of {listed(names)}{self.place()}{step}"
