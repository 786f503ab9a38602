"""Running a model and its baselines freely over a record's runs, in constant memory."""

import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

import numpy as np

from spirula.models import SignalModel
from spirula.ops import Array
from spirula.stream import Stream
from spirula.tasks.signal.alignment import shift_blocks
from spirula.tasks.signal.warmup import infer_start

_BLOCK_ROWS = 1 << 14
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
    """

    def __init__(self, models: Mapping[str, SignalModel], offset: int, warmup: int) -> None:
        self._models, self._offset, self._warmup = models, offset, warmup
        self._streams = {name: Stream(model) for name, model in models.items()}
        first = next(iter(models.values()))
        self._rest = first.input_scaling.mean.cpu().numpy()
        self._dead_time = max(first.dead_time, default=0)

    def run(self, blocks: Iterable[Array]) -> Iterator[Outputs]:
        """A row for each row of a run's (time, inputs + targets) blocks, or of its inputs."""
        inputs, early = len(self._rest), max(0, -self._offset)
        head, unscored, rest = self._warm_up(shift_blocks(blocks, self._offset, self._rest))
        levels = {name: self._start(name, head[:unscored]) for name in self._models}
        done = 0
        for whole in itertools.chain([head], rest):
            for first in range(0, len(whole), _BLOCK_ROWS):
                block = whole[first : first + _BLOCK_ROWS]
                x, y = np.ascontiguousarray(block[None, :, :inputs]), block[:, inputs:].copy()
                y[: max(0, unscored - done)] = np.nan
                kept = slice(max(0, early - done), None)
                predictions = {
                    name: stream.chunk(x)[0, kept] + levels[name]
                    for name, stream in self._streams.items()
                }
                done += len(block)
                if done > early:
                    yield Outputs(y[kept], predictions)

    def _warm_up(self, blocks: Iterator[Array]) -> tuple[Array, int, Iterator[Array]]:
        """The first blocks as one, how many of their rows set the state, and the other blocks.

        Outputs within a long dead time answer to inputs from before the run, so they count too.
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

    def _start(self, name: str, head: Array) -> Array | float:
        """Put a stream in its starting state. Returns what an integrator's output starts from."""
        stream = self._streams[name]
        stream.reset()
        if not len(head):
            return 0.0
        past, level = infer_start(self._models[name], *np.split(head, [len(self._rest)], axis=1))
        if len(past):
            stream.chunk(past[None])
        return level
