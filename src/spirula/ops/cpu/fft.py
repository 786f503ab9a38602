"""The passes of an in-place complex FFT, and the kernels that follow a plan from `fft_plan.py`."""

from typing import NamedTuple

from spirula.ops.codegen import (
    INT64,
    Index,
    Pointer,
    Type,
    Value,
    call_address,
    integer,
    kernel,
    loop,
    pointer,
    transpose,
)
from spirula.ops.cpu.complex import Complex, Spectrum, dft


def _butterfly(values: list[Complex], factors: list[Complex], inverse: bool) -> list[Complex]:
    if not inverse:
        return dft([values[0], *(x * w for x, w in zip(values[1:], factors, strict=True))])
    first, *others = dft(values)  # the inverse DFT has these outputs in reverse order
    return [first, *(x * w.conjugate() for x, w in zip(others[::-1], factors, strict=True))]


@kernel
def radix_pass(element: Type, radix: int, inverse: bool, is_real: bool = False) -> None:
    """Split each block of `radix * span` vectors, with one set of twiddles for all its lanes.

    A real pass is the outermost. It reads a line for each block, or writes one if it is inverse.
    """
    buffer, twiddles, span, blocks = (
        Spectrum(pointer(element)),
        pointer(element),
        integer(),
        integer(),
    )
    lines, pitch = (pointer(element), integer()) if is_real else (twiddles, 0)
    for block in loop(blocks):
        own, line = twiddles + block * (2 * radix - 2), lines + block * pitch
        factors = [Complex(own[2 * j], own[2 * j + 1]) for j in range(radix - 1)]
        start = buffer + block * span * radix
        for index in loop(span):
            places = [index + span * j for j in range(radix)]
            if is_real and not inverse:
                first, *others = (line.load(at * buffer.lanes) for at in places)
                turned = (w * x for x, w in zip(others, factors, strict=True))
                results = dft([Complex(first, -buffer.zero), *turned])
            else:
                results = _butterfly([start[at] for at in places], factors, inverse)
            for at, value in zip(places, results, strict=True):
                if is_real and inverse:
                    line.store(at * buffer.lanes, value.real)
                else:
                    start[at] = value


@kernel
def square_pass(element: Type, inverse: bool) -> None:
    """Split single vectors into points. A square of them is transposed, so each has a lane."""
    buffer, twiddles = Spectrum(pointer(element)), Spectrum(pointer(element))
    _, blocks, size = integer(), integer(), buffer.lanes

    def transposed(values: list[Complex]) -> list[Complex]:
        planes = transpose([x.real for x in values]), transpose([x.imaginary for x in values])
        return [Complex(*parts) for parts in zip(*planes, strict=True)]

    for block in loop(blocks):
        square, own = buffer + block * size, twiddles + block * (size - 1)
        values = [square[j] for j in range(size)]
        values = values if inverse else transposed(values)
        values = _butterfly(values, [own[j] for j in range(size - 1)], inverse)
        for j, value in enumerate(transposed(values) if inverse else values):
            square[j] = value


class Pass(NamedTuple):
    """One row of a plan's table."""

    forward: int  # the addresses of its kernels
    inverse: int
    first: int  # the vector that it starts at
    twiddles: int
    span: int
    blocks: int


class Transform:
    """A plan's table inside a kernel: its size, columns and number of passes, and then those.

    The inverse is the adjoint, so it multiplies by `size`. A real plan needs its `lines`.
    """

    def __init__(self, table: Pointer) -> None:
        self._table = table.view(INT64)
        self.size, self.columns, self._count = (self._table[i] for i in range(3))

    def _run(self, index: Index, inverse: bool, buffer: Spectrum, *more: Pointer | Value) -> None:
        row = self._table + (3 + index * len(Pass._fields))
        start = (buffer + row[2]).memory
        call_address(row[int(inverse)], start, row[3], row[4], row[5], *more)

    def forward(self, buffer: Spectrum, *lines: Pointer | Value) -> None:
        self._run(0, False, buffer, *lines)
        for index in loop(1, self._count):
            self._run(index, False, buffer)

    def inverse(self, buffer: Spectrum, *lines: Pointer | Value) -> None:
        for index in loop(self._count - 1, 0, -1):
            self._run(index, True, buffer)
        self._run(0, True, buffer, *lines)
