"""Complex vectors inside a kernel, buffers of them, and the small DFTs that FFTs are made of."""

import math
from dataclasses import dataclass

from spirula.ops.codegen import Index, Operand, Pointer, Type, Value, constant, loop


@dataclass
class Complex:
    real: Value
    imaginary: Value

    def __add__(self, other: "Complex") -> "Complex":
        return Complex(self.real + other.real, self.imaginary + other.imaginary)

    def __sub__(self, other: "Complex") -> "Complex":
        return Complex(self.real - other.real, self.imaginary - other.imaginary)

    def __mul__(self, other: "Complex | Operand") -> "Complex":
        if not isinstance(other, Complex):
            return Complex(self.real * other, self.imaginary * other)
        return Complex(
            self.real * other.real - self.imaginary * other.imaginary,
            self.real * other.imaginary + self.imaginary * other.real,
        )

    def times_i(self) -> "Complex":
        return Complex(-self.imaginary, self.real)

    def conjugate(self) -> "Complex":
        return Complex(self.real, -self.imaginary)

    def power(self) -> Value:
        return self.real * self.real + self.imaginary * self.imaginary

    def to(self, element: Type) -> "Complex":
        return Complex(self.real.to(element), self.imaginary.to(element))


class Spectrum:
    """A run of complex vectors, each a vector of real parts and then one of imaginary parts."""

    def __init__(self, memory: Pointer) -> None:
        self.memory, self.type = memory, memory.element.vector()
        self.lanes, self.zero = self.type.lanes, constant(0, self.type)

    def __getitem__(self, index: Index) -> Complex:
        return self.load(index * (2 * self.lanes), self.lanes)

    def __setitem__(self, index: Index, x: Complex) -> None:
        self.store(index * (2 * self.lanes), x)

    def __add__(self, index: Index) -> "Spectrum":
        return Spectrum(self.memory + index * (2 * self.lanes))

    def place(self, point: Value) -> Value:
        """Where a point's real part is, for access to less than a whole vector."""
        return point + (point & -self.lanes)

    def load(self, at: Index, lanes: int) -> Complex:
        return Complex(self.memory.load(at, lanes), self.memory.load(at + self.lanes, lanes))

    def store(self, at: Index, x: Complex) -> None:
        self.memory.store(at, x.real)
        self.memory.store(at + self.lanes, x.imaginary)

    def clear(self, start: Index, stop: Index) -> None:
        for index in loop(start, stop):
            self[index] = Complex(self.zero, self.zero)


def dft(x: list[Complex]) -> list[Complex]:
    """The sums of x[j] exp(2 pi i j k / n), for an odd n or a power of two."""
    size = len(x)
    if size == 1:
        return x
    if size % 2:
        return _odd_dft(x)
    low, high = [], []
    for k, (even, odd) in enumerate(zip(dft(x[::2]), dft(x[1::2]), strict=True)):
        if 4 * k >= size:
            odd = odd.times_i()
        if rest := 4 * k % size:
            angle = 0.5 * math.pi * rest / size
            slope = 1 if 2 * rest == size else math.tan(angle)
            odd = (odd + odd.times_i() * slope) * math.cos(angle)  # this fuses with the sums below
        low.append(even + odd)
        high.append(even - odd)
    return low + high


def _odd_dft(x: list[Complex]) -> list[Complex]:
    size, halves = len(x), range(1, len(x) // 2 + 1)
    sums, gaps = [x[j] + x[-j] for j in halves], [(x[j] - x[-j]).times_i() for j in halves]
    result = [sum(sums, x[0]), *x[1:]]
    for k in halves:
        angles = [2 * math.pi * j * k / size for j in halves]
        middle = sum((s * math.cos(angle) for s, angle in zip(sums, angles, strict=True)), x[0])
        first, *others = (gap * math.sin(angle) for gap, angle in zip(gaps, angles, strict=True))
        turned = sum(others, first)
        result[k], result[-k] = middle + turned, middle - turned
    return result
