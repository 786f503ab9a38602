"""What the loops may assume of a processor, and what each node's routine provides."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import Generic, NamedTuple, TypeVar

import numpy as np
from numpy.typing import DTypeLike

from spirula.compiler.graph import Array, Node, State
from spirula.ops.codegen import (
    HOST,
    Index,
    Kernel,
    Lanes,
    Pointer,
    Type,
    Value,
    constant,
    loop,
    named,
    tiles,
    variable,
    where,
)

Kind = TypeVar("Kind", bound=Node)

_WIDEST = 16  # lanes


class View(NamedTuple):
    """A value in memory, one step after another. Its rows are padded, unless it is a port's."""

    type: Type
    width: int
    pitch: int


class Machine(NamedTuple):
    vector_bytes: int | None  # None where the compiler of the C decides
    registers: int
    steps: int  # that go through the whole graph together

    def lanes(self, width: int, *types: Type) -> int:
        if width == 1:
            return 1
        return self.vector_bytes // max(t.size for t in types) if self.vector_bytes else _WIDEST

    def pitch(self, width: int, type: Type, slack: bool = False) -> int:
        """Whole vectors. With `slack`, a vector may be written from any column."""
        lanes = self.lanes(width, type)
        vectors = -(-(width + slack * (lanes - 1)) // lanes)
        return lanes * (vectors | (vectors > 4))  # odd, to spread over the cache's sets

    def columns(self, start: Index, stop: Index, lanes: int, name: str = "j") -> Iterator[Index]:
        """The start of each vector. The last may reach into the padding."""
        is_known = isinstance(start, int) and isinstance(stop, int)
        if is_known and stop - start <= (lanes if self.vector_bytes else 1):
            yield from [start] if stop > start else []
        else:
            yield from loop(start, stop, Lanes(lanes) if lanes > 1 else 1, name=name)

    def exactly(self, width: int, lanes: int) -> Iterator[tuple[Index, int]]:
        """(start, lanes) of whole vectors and then of single numbers, which touch no padding."""
        whole = width // lanes * lanes
        yield from ((j, lanes) for j in self.columns(0, whole, lanes))
        yield from ((j, 1) for j in self.columns(whole, width, 1))


THIS_MACHINE = Machine(HOST.vector_bytes, HOST.registers, 96)
ANY_MACHINE = Machine(None, 16, 32)
WHOLE_SEQUENCES = Machine(None, 16, 80)  # in C, a whole sequence goes through each call instead


class Routine(ABC, Generic[Kind]):
    """A node's kernel takes its input, output, weights, own state, and then the count of steps.

    A kernel with a state serves one row. Its own state suits its loops, and is all zeros at rest.
    """

    def __init__(self, node: Kind, machine: Machine, x: View, y: View) -> None:
        self.node, self.machine, self.x, self.y = node, machine, x, y

    @abstractmethod
    def kernel(self) -> Kernel: ...

    def weights(self, node: Kind) -> dict[str, Array]:
        """Those of this node, or of one with the same sizes, as the kernel reads them."""
        return {}

    def pack(self, state: State) -> State:
        """From the node's declared state to the kernel's own."""
        return {}

    def unpack(self, own: State) -> State:
        return {}

    def refresh(self, own: State) -> None:
        """Drop whatever the kernel's own state holds that was made from earlier weights."""


def padded(values: Array, width: int, dtype: DTypeLike | None = None) -> Array:
    """With zeros up to this width on the last axis."""
    result = np.zeros((*values.shape[:-1], width), dtype or values.dtype)
    result[..., : values.shape[-1]] = values
    return result


def in_panels(values: Array, columns: int, dtype: DTypeLike | None = None) -> Array:
    """From (..., depth, width) to (..., panels, depth, columns), so that a panel is contiguous."""
    whole = padded(values, -(-values.shape[-1] // columns) * columns, dtype)
    return np.ascontiguousarray(whole.reshape(*whole.shape[:-1], -1, columns).swapaxes(-2, -3))


def from_panels(panels: Array, width: int) -> Array:
    joined = panels.swapaxes(-2, -3)
    return joined.reshape(*joined.shape[:-2], -1)[..., :width]


def panel_at(panels: Pointer, column: Index, depth: int, columns: int) -> Pointer:
    """Where this column starts."""
    return panels + (column // columns * (depth * columns) + column % columns)


def window(rows: Array, starts: Array, length: int) -> Array:
    """(batch, length, ...): each row from its own start, around its end if need be."""
    places = (starts[:, None] + np.arange(length)) % max(rows.shape[1], 1)
    return np.array(rows[np.arange(len(rows))[:, None], places])


@named
def flushed(x: Value) -> Value:
    """A decaying state stops short of the denormal numbers, which are slow."""
    return where(abs(x) < (1e-30 if x.type.bits == 32 else 1e-200), 0.0, x)


def row_product(
    start: Sequence[Value],
    depth: int,
    x: Callable[[Index], Value],
    right: Callable[[Index, int], Value],
) -> list[Value]:
    """start[j] plus the sum over k of x(k) * right(k, j), in enough chains to fill the pipeline."""
    ways = max(1, min(8 // len(start), depth // 2))
    firsts = [start, *[[constant(0, start[0].type)] * len(start)] * (ways - 1)]
    chains = [[variable(value, "sum") for value in first] for first in firsts]
    for k, count in tiles(depth, ways, name="k"):
        for way in range(ways if isinstance(count, Value) else count):
            factor = x(k + way)
            for j, total in enumerate(chains[way]):
                total += factor * right(k + way, j)
    sums = [[total.get() for total in chain] for chain in chains]
    while len(sums) > 1:
        sums = [*sums[2:], [a + b for a, b in zip(*sums[:2], strict=True)]]
    return sums[0]
