"""Running a model and its baselines freely over a record's runs, in constant memory."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import NamedTuple

import numpy as np
import torch

from spirula.models import SignalModel
from spirula.ops import Array
from spirula.stream import Stream
from spirula.tasks.signal.alignment import shift_blocks
from spirula.tasks.signal.warmup import Start, infer_start

_BLOCK_ROWS = 1 << 14
# Making a stream takes as long as `forward` on this many rows, and a call as long as on that many.
_PARALLEL_ROWS, _ROWS_A_CALL = 1 << 16, 1 << 11
_LONGEST_WAIT = 1 << 14  # rows, for a run's first measured output


class Outputs(NamedTuple):
    """Consecutive rows in the user's alignment, each array being (time, targets)."""

    measured: Array  # NaN where it is missing or must not be scored
    predictions: dict[str, Array]


class Simulation:
    """Some models of one system, by name, side by side.

    Args:
        models: The first gives the dead time and the resting input.
        offset: The rows by which the targets are late.
        warmup: The measured outputs that set each run's initial state. No later one is read.
        is_live: Whether each block must be answered before the next one is read. Otherwise the
            first short runs go through `forward`, which is quicker than making a stream.
    """

    def __init__(
        self, models: Mapping[str, SignalModel], offset: int, warmup: int, is_live: bool = False
    ) -> None:
        self._models, self._offset, self._warmup = models, offset, warmup
        self._streams: dict[str, Stream] = {}
        self._parallel_rows = 0 if is_live else _PARALLEL_ROWS
        first = next(iter(models.values()))
        self._rest = first.input_scaling.mean.cpu().numpy()
        self._dead_time = max(first.dead_time, default=0)

    def run(self, blocks: Iterable[Array]) -> Iterator[Outputs]:
        """A row for each row of a run's (time, inputs + targets) blocks, or of its inputs."""
        inputs, early = len(self._rest), max(0, -self._offset)
        head, unscored, rest = self._warm_up(shift_blocks(blocks, self._offset, self._rest))
        starts = {name: self._start(name, head[:unscored]) for name in self._models}
        short, wholes = self._if_short(itertools.chain([head], rest))
        advance = {name: self._runner(name, past, short) for name, (past, _) in starts.items()}
        done = 0
        for whole in wholes:
            size = len(whole) if short else _BLOCK_ROWS
            for first in range(0, len(whole), size):
                block = whole[first : first + size]
                x, y = np.ascontiguousarray(block[None, :, :inputs]), block[:, inputs:].copy()
                y[: max(0, unscored - done)] = np.nan
                kept = slice(max(0, early - done), None)
                predictions = {
                    name: advance[name](x)[0, kept] + level for name, (_, level) in starts.items()
                }
                done += len(block)
                if done > early:
                    yield Outputs(y[kept], predictions)

    def _if_short(self, blocks: Iterator[Array]) -> tuple[bool, Iterator[Array]]:
        """Whether a run is too short to repay a stream, and its blocks, joined into one if so."""
        held: list[Array] = []
        while sum(map(len, held)) < self._parallel_rows:
            if (block := next(blocks, None)) is None:
                self._parallel_rows -= _ROWS_A_CALL + sum(map(len, held))
                return True, iter([np.concatenate(held)] if held else [])
            held += [block] if len(block) else []
        self._parallel_rows = 0
        return False, itertools.chain(held, blocks)

    def _runner(self, name: str, past: Array, is_short: bool) -> Callable[[Array], Array]:
        """A function from the next (1, time, inputs) to the outputs, for a run after this past."""
        model = self._models[name]

        @torch.no_grad()
        def forward(x: Array) -> Array:
            whole = torch.from_numpy(np.concatenate([past[None], x], axis=1))
            y: Array = model(whole.to(model.target_mean.device)).numpy(force=True)
            return y[:, len(past) :]

        if is_short:
            return forward
        if name not in self._streams:
            self._streams[name] = Stream(model)
        stream = self._streams[name]
        stream.reset()
        if len(past):
            stream.chunk(past[None])
        return stream.chunk

    def _warm_up(self, blocks: Iterator[Array]) -> tuple[Array, int, Iterator[Array]]:
        """The first blocks as one, how many of their rows set the state, and the other blocks.

        Outputs within a long dead time depend on inputs from before the run, so they count too.
        """
        head, stop = np.empty((0, 0)), 0
        blind = self._dead_time if self._dead_time > self._warmup else 0
        for block in blocks if self._warmup else ():
            head = np.concatenate([head, block]) if len(head) else block
            awaited = head[: _LONGEST_WAIT + abs(self._offset), len(self._rest) :]
            known = np.isfinite(awaited).any(1)
            stop = max(int(known.argmax()), blind) + self._warmup
            if len(head) >= stop and (known.any() or len(awaited) < len(head)):
                break
        return head, stop, blocks

    def _start(self, name: str, head: Array) -> Start:
        """The inputs to run through first, and the value that an integrator starts from."""
        if not len(head):
            return Start(np.empty((0, len(self._rest))), np.zeros(1))
        return infer_start(self._models[name], *np.split(head, [len(self._rest)], axis=1))
