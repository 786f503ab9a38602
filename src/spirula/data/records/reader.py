"""A system's runs, from records as people have them, in constant memory.

Each record passes through the same stages: markers become gaps, the time column puts the rows on
an even grid, and short gaps in the inputs are bridged. Audio is resampled instead.
"""

import itertools
import logging
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from spirula.data import records
from spirula.data.records.clock import Clock
from spirula.data.records.gaps import Marker, Markers, bridge
from spirula.data.records.record import Chunk, Record, Stacked
from spirula.data.records.resampling import resample
from spirula.data.records.sources import Part
from spirula.data.report import counted, listed, report
from spirula.data.selection import Block
from spirula.errors import SpirulaError

_BLOCK_ROWS = 1 << 16
_log = logging.getLogger("spirula")


class Run(NamedTuple):
    """Consecutive rows, as (time, inputs + targets) blocks. Read it before the next run."""

    blocks: Iterator[Block]
    is_gap: bool  # these are the rows of a long gap, in each of which an input is NaN


@dataclass(kw_only=True)
class Form:
    """What all records of one system share. What is None is taken from the first record.

    Attributes:
        widths: The number of input channels and of target channels.
        step: The seconds between rows of a table.
        sample_rate: That of audio.
        markers: For each channel, the numbers and words that stand for a gap.
        owner, step_owner: The words that messages use for where the form and the step come from.
    """

    widths: tuple[int, int] | None = None
    step: float | None = None
    sample_rate: int | None = None
    markers: Sequence[Sequence[Marker]] = ()
    owner: str = "The model"
    step_owner: str = "the model's are"


@dataclass
class Reader:
    """Reads the runs of some records, once.

    Attributes:
        parts: The records.
        form: What they must agree with. It is filled in as they are read.
        rows, time, stacked: As in `open_record`.
        missing: The user's markers of gaps. If none is a number, the usual ones are recognised.
        restores: Whether `restore` will be called.
        holds: Whether all rows will be kept, so that their size is limited.
        tally: Counts of the runs, the gaps and whatever else was met.
        names: Those of the input channels and then the target channels.
    """

    parts: Sequence[Part]
    form: Form
    rows: slice = field(default_factory=lambda: slice(None))
    time: str | None = None
    stacked: Stacked | None = None
    missing: Sequence[Marker] = ()
    restores: bool = False
    holds: bool = False

    def __post_init__(self) -> None:
        self.tally: Counter[str] = Counter()
        self.names: list[str] = []
        self.markers = Markers((), ())
        self._read: list[tuple[Record, str]] = []  # each with the words for its step
        self._size = self._rate = 0
        self._restore: Callable[[Iterable[Block]], Iterator[Block]] = iter

    def runs(self) -> Iterator[Run]:
        """Every run of every record, with the long gaps between them."""
        for part in self.parts:
            with ExitStack() as stack:
                yield from self._split(self._open(part, stack))

    def restore(self, blocks: Iterable[Block]) -> Iterator[Block]:
        """Turn a row for each row of one record's runs into a row for each of the record's own."""
        blocks = iter(blocks)
        first = list(itertools.islice(blocks, 1))  # by then, the record is open
        return self._restore(itertools.chain(first, blocks))

    def subject(self) -> object:
        """What a message calls all the records."""
        return self.parts[0].source if len(self.parts) == 1 else "the data"

    def report(self) -> None:
        """Say what was read, and what was done about its times and gaps."""
        opened = [record for record, _ in self._read]
        if len(opened) <= 2:
            report(*((record.source, record.describe() + step) for record, step in self._read))
        else:
            inputs = opened[:: len(opened) // len(self.parts)]
            kind = "pairs of files" if len(inputs) < len(opened) else "records"
            rows = inputs[0].describe(sum(record.count for record in inputs))
            report((f"{len(inputs)} {kind}", rows + self._read[0][1]))
        for channel, value in self.markers.doubted.items():
            _log.warning(
                f"{value:g} in {self.names[channel]!r} lies far from all its other values. If it "
                f"marks a gap, pass --missing {value:g}."
            )
        for value in dict.fromkeys(value for _, value in self.markers.found):
            names = [repr(self.names[n]) for n, own in self.markers.found if own == value]
            _log.warning(
                f"{value:g} in {', '.join(names)} is taken to mark a gap. If it is a true value, "
                "pass --missing nan."
            )
        has_targets = bool(self.parts[0].targets or self.parts[0].target_file)
        for line in _summary(self.tally, self._rate, has_targets):
            _log.info(line)

    def _open(self, part: Part, stack: ExitStack) -> Iterator[Chunk]:
        """The record's rows on an even grid, with NaN for every gap."""
        columns, is_audio = [*part.inputs, *part.targets], not part.inputs
        gaps = not (is_audio and self.restores)  # audio has no way to write one
        markers = itertools.chain(self.missing, *self.form.markers)
        words = {marker for marker in markers if isinstance(marker, str)}
        opened = [
            stack.enter_context(
                records.open_record(
                    source,
                    columns,
                    self.rows,
                    gaps=gaps,
                    gap_words=words,
                    time=self.time,
                    stacked=self.stacked,
                )
            )
            for source in filter(None, [part.source, part.target_file])
        ]
        self._check_channels(part, opened)
        if self.holds:
            self._note_columns(part, opened[0])
            expected = sum(records.expected_bytes(record, self.rows) for record in opened)
            records.check_size(self.subject(), self._size + expected)
        if is_audio:
            yield from map(Chunk, map(self.markers.clear, self._audio(opened)))
            self._read += [(record, "") for record in opened]
            return
        form = self.form
        step = form.step or (1 / form.sample_rate if form.sample_rate else None)
        clock = Clock(opened[0], step, form.step_owner, self.tally, self.restores)
        self._restore = clock.restore
        yield from clock.even(map(self._unmarked, opened[0].read()))
        form.step = form.step or clock.step
        self._read.append((opened[0], clock.describe()))

    def _audio(self, opened: Sequence[Record]) -> Iterator[Block]:
        """The files side by side at the form's rate, for as long as both last."""
        own = [record.sample_rate or 0 for record in opened]
        form = self.form
        rate = form.sample_rate or (round(1 / form.step) if form.step else min(own))
        self._rate = rate
        self.tally["resampled files"] += sum(other != rate for other in own)
        self._restore = lambda blocks: _exactly(resample(blocks, rate, own[0]), opened[0])
        sides = [
            records.regroup(resample(record, other, rate), _BLOCK_ROWS)
            for record, other in zip(opened, own, strict=True)
        ]
        left = 0
        for blocks in itertools.zip_longest(*sides, fillvalue=np.empty((0, 0))):
            both = min(map(len, blocks))
            left += max(map(len, blocks)) - both
            if both:
                yield np.concatenate([block[:both] for block in blocks], axis=1)
        self.tally["unequal pairs"] += left > 0
        self.tally["unpaired rows"] += left

    def _unmarked(self, chunk: Chunk) -> Chunk:
        self.markers.learn(chunk.values)
        return chunk._replace(values=self.markers.clear(chunk.values))

    def _check_channels(self, part: Part, opened: Sequence[Record]) -> None:
        columns, count = [x for record in opened for x in record.channels], len(part.inputs) or 1
        inputs, targets = (list(itertools.chain(*x)) for x in (columns[:count], columns[count:]))
        if part.inputs and (both := [name for name in targets if name in inputs]):
            raise SpirulaError(f"{both[0]!r} is both an input and a target.")
        form = self.form
        form.widths = form.widths or (len(inputs), len(targets))
        sides = ("input", inputs, opened[0]), ("target", targets, opened[-1])
        for (role, names, record), width in zip(sides, form.widths, strict=True):
            if names and len(names) != width:
                is_stacked = bool(part.inputs) and min(map(len, columns)) > 1
                raise SpirulaError(
                    f"{form.owner} has "
                    f"{counted(width, f'{role} channel')}, but the {role} in {record.source} has "
                    f"{len(names)}." + " If those are runs, pass --stacked runs." * is_stacked
                )
        if not self.names:
            self.names = inputs + targets
            self.markers = Markers(form.markers or [()] * sum(form.widths), self.missing)

    def _note_columns(self, part: Part, record: Record) -> None:
        """(time, channels) is the usual layout, but runs side by side look the same."""
        count, *others = {len(column) for column in record.channels}
        if part.inputs and count > 1 and not (others or self.stacked or self._read):
            self.tally["columns as channels"] = count

    def _split(self, chunks: Iterable[Chunk]) -> Iterator[Run]:
        starts = 0

        def run_of(chunk: Chunk) -> int:
            nonlocal starts
            starts += chunk.starts_run
            return starts

        for _, own in itertools.groupby(chunks, key=run_of):
            assert self.form.widths
            blocks = bridge((chunk.values for chunk in own), self.form.widths[0], self.tally)
            for is_gap, pieces in itertools.groupby(self._cut(blocks), key=lambda pair: pair[0]):
                self.tally["runs"] += not is_gap
                yield Run((block for _, block in pieces), is_gap)

    def _cut(self, blocks: Iterable[Block]) -> Iterator[tuple[bool, Block]]:
        """Cut the blocks where a long gap begins or ends, and say of each piece if it is one."""
        assert self.form.widths
        inputs = self.form.widths[0]
        for block in blocks:
            self._size += block.nbytes
            if self.holds:
                records.check_size(self.subject(), self._size)
            is_missing = np.isnan(block)
            if not is_missing.any():
                yield False, block
                continue
            is_gap = np.asarray(is_missing[:, :inputs].any(1))
            self.tally["missing targets"] += int(is_missing[~is_gap, inputs:].sum())
            self.tally["rows in long gaps"] += int(is_gap.sum())
            cuts = np.flatnonzero(np.diff(is_gap)) + 1
            yield from zip(is_gap[[0, *cuts]].tolist(), np.split(block, cuts), strict=True)


def _exactly(blocks: Iterable[Block], record: Record) -> Iterator[Block]:
    """As many rows as the record has. Resampling twice may add or lose one at the end."""
    count, last = 0, None
    for block in blocks:
        if len(block := block[: record.count - count]):
            yield (last := block)
            count += len(block)
    if last is not None and count < record.count:
        yield last[-1:].repeat(record.count - count, axis=0)


def _summary(tally: Counter[str], rate: int, has_targets: bool) -> Iterator[str]:
    if count := tally["resampled files"]:
        yield f"Resampled {counted(count, 'file')} to {rate:,} Hz."
    if count := tally["unequal pairs"]:
        yield (
            f"The input and the target differ in length in {counted(count, 'pair')}, so "
            f"the last {counted(tally['unpaired rows'], 'sample')} could not be used."
        )
    if (count := tally["columns as channels"]) and tally["runs"] == 1:
        yield f"Each array's {count} columns are taken as channels. For runs, pass --stacked runs."
    times = [
        (tally["restarts"], "restart", ""),
        (tally["jumps"], "jump", ""),
        (tally["absent rows"], "absent row", " (treated as a gap)"),
        (tally["repeated rows"], "repeated row", " (left out)"),
        (tally["uneven rows"], "uneven row", " (resampled)"),
    ]
    if found := [counted(count, noun) + fate for count, noun, fate in times if count]:
        yield f"The time column shows {listed(found)}."
    if count := tally["bridged"]:
        yield f"Interpolated across {counted(count, 'short gap')} in the inputs."
    if count := tally["split"]:
        rows = counted(tally["rows in long gaps"], "row")
        yield f"Cut out {counted(count, 'long gap')} in the inputs, of {rows} in all."
    if has_targets and (count := tally["missing targets"]):
        yield f"Left out {counted(count, 'missing target value')}."
    if tally["runs"] > 1:
        yield f"That makes {tally['runs']:,} runs."
