"""A system's inputs and targets: columns of one file, or two audio files."""

import itertools
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

import numpy as np

from spirula.data import records
from spirula.data.records.record import Record
from spirula.data.report import report
from spirula.data.selection import Block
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

    def read(self) -> tuple[Block, Block]:
        """Inputs and targets to fit, each (time, channels)."""
        with self._open() as (opened, inputs, targets):
            if opened[0].may_be_runs:
                raise SpirulaError(
                    f"The arrays in {self.path} have {len(opened[0].channels[0])} long rows each, "
                    "which could be runs or channels. Several runs cannot be read as one record. "
                    "For channels, save them as (time, channels), or name each, as in --input "
                    f"{' '.join(inputs[:2])}."
                )
            x, y = self._split([records.hold(record, self.rows) for record in opened], len(inputs))
        if 1 < len(self.targets) < len(targets):  # so that each output has a name to choose it by
            self.targets = targets
        for name, values in zip(targets, y.T, strict=True):
            if len(values) > 1 and (values == values[0]).all():
                which = f"channel {name}" if self.sample_rate else repr(name)
                raise SpirulaError(
                    f"The target is constant: {which} of {self.target_path} is {values[0]:g} "
                    "throughout, so there is nothing to fit."
                )
        return x, y

    def blocks(self, rows: int, most: int | None = None) -> Iterator[tuple[Block, Block]]:
        """Inputs and targets, `rows` at a time, and at `most` so many times."""
        with self._open() as (opened, inputs, _):
            sources = (records.regroup(record, rows) for record in opened)
            together = itertools.zip_longest(*sources, fillvalue=np.empty((0, 0)))
            for blocks in itertools.islice(together, most):
                yield self._split(blocks, len(inputs))

    @contextmanager
    def _open(self) -> Iterator[tuple[list[Record], list[str], list[str]]]:
        """Yield the one or two records, and the names of the input and target channels."""
        paths = [self.path, self.target_path] if self.sample_rate else [self.path]
        with ExitStack() as stack:
            opened = [
                stack.enter_context(
                    records.open_record(path, self.inputs + self.targets, self.rows)
                )
                for path in paths
            ]
            columns = [column for record in opened for column in record.channels]
            count = len(self.inputs) or 1
            inputs, targets = (
                list(itertools.chain(*x)) for x in (columns[:count], columns[count:])
            )
            if not self.sample_rate and (both := [name for name in targets if name in inputs]):
                raise SpirulaError(f"{both[0]!r} is both an input and a target.")
            yield opened, inputs, targets
            report(*((record.path, record.describe()) for record in opened))

    def _split(self, blocks: Sequence[Block], inputs: int) -> tuple[Block, Block]:
        x, y = blocks if len(blocks) == 2 else np.split(blocks[0], [inputs], axis=1)
        if len(x) != len(y):
            raise SpirulaError(
                f"The input in {self.path} is {'longer' if len(x) > len(y) else 'shorter'} than "
                f"the target in {self.target_path}. Choose rows that both have, with --rows."
            )
        return np.ascontiguousarray(x), np.ascontiguousarray(y)
