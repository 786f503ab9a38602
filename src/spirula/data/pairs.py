"""A system's inputs and targets: columns of one file, or two audio files."""

import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from spirula.data import records
from spirula.data.selection import Block, loose
from spirula.errors import SpirulaError


class Pair:
    """`inputs` and `targets` end up as the columns' names, which audio does not have."""

    def __init__(
        self, path: Path, inputs: Sequence[str], targets: Sequence[str], rows: slice
    ) -> None:
        inputs, targets = ([x] if isinstance(x, str) else list(x) for x in (inputs, targets))
        self.path, self.target_path, self.rows = path, path, rows
        self.inputs, self.targets, self.sample_rate = inputs, targets, records.sample_rate(path)
        if records.is_audio(path):
            if inputs or len(targets) != 1 or not records.is_audio(Path(targets[0])):
                raise SpirulaError(
                    f"{path} is audio, so it is the input. Name the target's audio file with "
                    "--target, and give no --input."
                )
            self.target_path, self.targets = Path(targets[0]), []
            if (rate := records.sample_rate(self.target_path)) != self.sample_rate:
                raise SpirulaError(
                    f"{path} is at {self.sample_rate} Hz, but {self.target_path} is at {rate} Hz."
                )
        elif not inputs or not targets:
            raise SpirulaError(f"Name the columns of {path} to use, with --input and --target.")
        elif both := [name for name in targets if self._is_input(name)]:
            raise SpirulaError(f"{both[0]!r} is both an input and a target.")

    def _is_input(self, target: str) -> bool:
        """Names that differ only in case may be one column, or two."""

        def start(name: str) -> Block:
            return next(records.read_blocks(self.path, [name], self.rows))

        twins = (name for name in self.inputs if loose(name) == loose(target))
        return any(np.array_equal(start(name), start(target)) for name in twins)

    def read(self) -> tuple[Block, Block]:
        """Inputs and targets, each (time, channels)."""
        x = records.read_record(self.path, self.inputs or None, self.rows)
        return self._matched(
            x, records.read_record(self.target_path, self.targets or None, self.rows)
        )

    def blocks(self, rows: int) -> Iterator[tuple[Block, Block]]:
        inputs = records.read_blocks(self.path, self.inputs or None, self.rows, rows)
        targets = records.read_blocks(self.target_path, self.targets or None, self.rows, rows)
        for x, y in itertools.zip_longest(inputs, targets, fillvalue=np.empty((0, 0))):
            yield self._matched(x, y)

    def _matched(self, x: Block, y: Block) -> tuple[Block, Block]:
        if len(x) != len(y):
            raise SpirulaError(
                f"The input in {self.path} is {'longer' if len(x) > len(y) else 'shorter'} than "
                f"the target in {self.target_path}. Choose rows that both have, with --rows."
            )
        return np.ascontiguousarray(x), np.ascontiguousarray(y)
