"""What a policy observes and does, as plain data that is saved with it."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from spirula.errors import SpirulaError

Array = NDArray[Any]
ObservationKind = Literal["vector", "index", "image", "structured"]

# How choices and numbers make up an action. It is one of these lists, which nest:
#   ["dict", keys, layouts]            ["choice", start]
#   ["tuple", layouts]                 ["choices", shape, dtype, starts]
#   ["numbers", shape, dtype]
Layout = Sequence[Any]


class Image(NamedTuple):
    """Where the pixels lie in a flat observation. Frames and channels come before or after."""

    start: int
    leading: int
    rows: int
    columns: int
    trailing: int
    white: float

    @property
    def channels(self) -> int:
        return self.leading * self.trailing

    @property
    def stop(self) -> int:
        return self.start + self.channels * self.rows * self.columns


@dataclass
class Spaces:
    """What is observed, and what can be done.

    An action is some choices and then some numbers. A batch of them is (rows, choices + numbers),
    or (rows,) if there is one choice and nothing else.

    Args:
        kind, shape: of an observation. One with parts ("structured") is flattened.
        actions: the actor's outputs: one for each option of each choice, and for each number.
        first, action_shape: the layout of a lone choice or of an array of numbers.
        low, high: the bounds of each number.
        choices: how many options each choice has.
        ends: what -1, and what 1, stand for in each number. By default, finite bounds.
        layout: how the environment takes an action.
        image: the fields of an `Image`. By default, (rows, columns, channels) up to 255.
    """

    kind: ObservationKind
    shape: Sequence[int]
    actions: int
    first: int = 0
    low: Sequence[float] = ()
    high: Sequence[float] = ()
    action_shape: Sequence[int] = ()
    choices: Sequence[int] = ()
    ends: Sequence[Sequence[float]] = ()
    layout: Layout = ()
    image: Sequence[Any] = ()

    def __post_init__(self) -> None:
        self.shape, self.low, self.high = tuple(self.shape), tuple(self.low), tuple(self.high)
        self.size, self.numbers = math.prod(self.shape), len(self.low)
        self.options = self.actions - self.numbers
        self.choices = tuple(self.choices or [self.options][: self.options])
        bounds, starts = np.array([self.low, self.high]), np.cumsum([0, *self.choices])
        self.choice_starts = starts[:-1]
        self.choice_slices = [slice(*pair) for pair in itertools.pairwise(starts.tolist())]
        self.ends = self.ends or np.where(np.isfinite(bounds).all(0), bounds, [[-1], [1]]).tolist()
        self._bounds, self._ends = bounds, np.array(self.ends)
        if not self.layout and self.numbers:
            with np.errstate(over="ignore"):
                dtype = "float32" if (bounds.astype(np.float32) == bounds).all() else "float64"
            self.layout = ["numbers", self.action_shape, dtype]
        self.layout = self.layout or ["choice", self.first]
        if self.kind == "image" and not self.image:
            self.image = (0, 1, *self.shape, 255)
        self.pixels = Image(*self.image) if self.image else None

    @property
    def scaled_size(self) -> int:
        """How many of an observation's entries are standardised: all or none."""
        return self.size if self.kind in ("vector", "structured") else 0

    @property
    def token_size(self) -> int:
        return self.size * (1 + (self.kind == "index")) + 2 * self.options + self.numbers + 2

    def suits(self, other: "Spaces") -> bool:
        """Whether a policy for one can act in the other. An image is also a vector."""

        def essence(spaces: Spaces) -> tuple[object, ...]:
            kind = "vector" if spaces.kind == "image" else spaces.kind
            return kind, spaces.shape, spaces.choices, spaces.low, spaces.high

        return essence(self) == essence(other)

    def read_mask(self, mask: Any) -> Array:
        """(options,): which options are allowed, from flags for each choice in turn.

        A choice with none allowed, as at an episode's end, is left free.
        """
        allowed = np.hstack([[], *(mask if np.iterable(mask) else [mask])]).astype(bool)
        if allowed.shape != (self.options,):
            raise SpirulaError(
                f"An action mask needs a flag for each of {self.options} options, not "
                f"{allowed.size} flags."
            )
        for options in self.choice_slices:
            allowed[options] |= not allowed[options].any()
        return allowed

    def join(self, picks: list[Array], numbers: Array | None) -> Array:
        """A batch of actions, from the picks (rows,) of each choice and numbers (rows, numbers)."""
        if numbers is None:
            return picks[0] if len(picks) == 1 else np.stack(picks, 1)
        return np.column_stack([*picks, numbers]).astype(np.float32)

    def split(self, actions: Array) -> tuple[Array, Array]:
        """The picks (rows, choices) and the numbers (rows, numbers) of a batch of actions."""
        columns, count = actions.reshape(len(actions), -1), len(self.choices)
        return columns[:, :count].astype(np.int64, copy=False), columns[:, count:]

    def for_environment(self, actions: Array) -> list[Any]:
        """Each row's action as the environment takes it, within its bounds."""
        picks, numbers = self.split(actions)
        if self.numbers:
            low, high = self._ends
            numbers = (low + (numbers + 1) / 2 * (high - low)).clip(*self._bounds)
        return _assemble(self.layout, iter(picks.T), iter(numbers.T))


def _assemble(layout: Layout, picks: Iterator[Array], numbers: Iterator[Array]) -> list[Any]:
    """Each row's action, from as many of the columns as this layout holds."""

    def take(columns: Iterator[Array], shape: Sequence[int]) -> Array:
        return np.array(list(itertools.islice(columns, math.prod(shape)))).T

    match layout:
        case ["dict", keys, parts]:
            rows = _assemble(["tuple", parts], picks, numbers)
            return [dict(zip(keys, row, strict=True)) for row in rows]
        case ["tuple", parts]:
            return list(zip(*(_assemble(part, picks, numbers) for part in parts), strict=True))
        case ["choice", start]:
            return list((next(picks) + start).tolist())
        case ["choices", shape, dtype, starts]:
            values = take(picks, shape) + starts
        case [_, shape, dtype]:
            values = take(numbers, shape)
            values = values if np.dtype(dtype).kind == "f" else values.round()
    return list(values.astype(dtype, order="C").reshape(len(values), *shape))
