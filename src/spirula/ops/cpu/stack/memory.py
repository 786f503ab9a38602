"""Where a fused stack's kernels find everything, so that Python passes only a few addresses."""

from typing import Generic, NamedTuple, TypeVar

from spirula.ops.codegen import FLOAT64, INT64, UINT8, Index, Pointer, Type, Value, pointer
from spirula.ops.cpu.stack.steps import Step

Number = TypeVar("Number", int, Value)

TERMS = 4  # of a norm, for each channel
ENDS = 4  # a table of weights starts with the entry's two and the exit's two, which may be null


class Shape(NamedTuple):
    """What a stack's kernels are built for."""

    step: Step
    order: int
    normed: bool
    measures: bool  # whether the norms take the batch's moments, and not given ones

    @property
    def planes(self) -> int:
        return self.step.first_plane(len(self.step.activations))

    @property
    def channels(self) -> int:
        """A block's filters."""
        return self.step.directions * self.step.layout.width

    @property
    def coefficients(self) -> int:
        """The values in a block's b and a."""
        return (2 * self.order + 1) * self.channels

    @property
    def state_size(self) -> int:
        return 2 * self.order * self.step.layout.pitch

    def first_weight(self, block: Index, part: str) -> Index:
        """The place of a block's "filters", "norm" or "step" in the table of weights."""
        step = 4 + 2 * self.normed
        start = {"filters": 0, "norm": 4, "step": step}[part]
        return ENDS + block * (step + 2 * len(self.step.activations)) + start


class Sizes(NamedTuple, Generic[Number]):
    """A call's record. After it comes the place of each weight in a copy of the gradients.

    A group is the rows that one thread takes. Each has its own copy of everything that it adds to.
    """

    time: Number
    span: Number  # steps that go through the blocks together
    blocks: Number
    groups: Number
    inputs: Number  # of the entry, and zero if it only copies
    outputs: Number
    plane: Number  # the values between two planes
    stride: Number  # and between two blocks' planes
    copy: Number  # and between two copies of the gradients
    period: Number
    ceiling: Number  # its bits


class Regions(NamedTuple, Generic[Number]):
    """The parts of a pass's own memory: first their bytes, and in the record where they start.

    Those up to `states` start as zeros.
    """

    sums: Number  # float64 (groups, blocks, 2, pitch), for the norms
    terms: Number  # (blocks, TERMS, pitch)
    copies: Number  # backward: the weights' gradients
    dlags: Number  # backward: float64 (groups, blocks, coefficients)
    states: Number  # float64 (groups, blocks, state)
    rows: Number  # float64 (blocks, coefficients): b and a, or their gradients, by channel
    lags: Number  # forward: the same by lag
    bits: Number  # forward: a byte for each block, the precision of its filters
    moments: Number  # forward: float64 (blocks, 2, width)
    running: Number  # backward: a plane for the gradient of a stage's output
    normed: Number  # backward: a plane for that of a norm's output
    filtered: Number  # backward: a span for each job, for that of the filters' output


class Memory:
    """Inside a kernel: one pass's own memory, from two parameters."""

    def __init__(self, shape: Shape) -> None:
        table, self._start = pointer(INT64, "regions"), pointer(UINT8, "memory")
        self.at = Regions(*(table[i] for i in range(len(Regions._fields))))
        self._shape, self._layout = shape, shape.step.layout

    def region(self, start: Value, element: Type = FLOAT64) -> Pointer:
        return (self._start + start).view(element)

    def coefficients(self, start: Value, block: Index) -> tuple[Pointer, Pointer]:
        """b and a in one of their regions."""
        b = self.region(start) + block * self._shape.coefficients
        return b, b + (self._shape.order + 1) * self._shape.channels

    def terms(self, block: Index) -> Pointer:
        return self.region(self.at.terms, self._layout.dtype) + block * (TERMS * self._layout.pitch)

    def sums(self, block: Index) -> Pointer:
        return self.region(self.at.sums) + block * (2 * self._layout.pitch)


class Call:
    """Inside a kernel: the parameters that all of a stack's kernels start with.

    `own` is the memory of this pass, and `forward` that of the forward pass, which may be the same.
    """

    def __init__(self, shape: Shape) -> None:
        self.shape, self.layout = shape, shape.step.layout
        record, self.weights = pointer(INT64, "record"), pointer(INT64, "weights")
        self.sizes = Sizes(*(record[i] for i in range(len(Sizes._fields))))
        self.places = record + len(Sizes._fields)
        self.forward, self.own = Memory(shape), Memory(shape)

    def weight(self, index: Index) -> Pointer:
        return self.weights.pointer_at(index, self.layout.dtype)

    def gradient(self, index: Index, group: Index = 0) -> Pointer:
        copies = self.own.region(self.own.at.copies, self.layout.dtype)
        return copies + (group * self.sizes.copy + self.places[index])
