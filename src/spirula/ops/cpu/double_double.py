"""Numbers of 106 bits inside a kernel, each the sum of two float64 values."""

from dataclasses import dataclass
from typing import Self

from spirula.ops.codegen import Value, fused_multiply_add


@dataclass
class DoubleDouble:
    high: Value
    low: Value

    def __add__(self, other: Self) -> Self:
        total = self.high + other.high
        part = total - self.high
        error = (self.high - (total - part)) + (other.high - part) + (self.low + other.low)
        high = total + error
        return type(self)(high, error - (high - total))

    def __sub__(self, other: Self) -> Self:
        return self + type(self)(-other.high, -other.low)

    def __mul__(self, other: Self) -> Self:
        # A plain product could be fused into a later sum, and then round differently.
        product = fused_multiply_add(self.high, other.high, 0.0)
        error = fused_multiply_add(self.high, other.high, -product)
        return type(self)(product, error + self.high * other.low + self.low * other.high)
