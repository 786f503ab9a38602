"""The numerator of the folded filter, without making its kernel. Each lane holds one filter.

Moving a response on by M steps multiplies its numerator by z^M, modulo the denominator. So the
fold divides it by 1 - z^M, which for stable poles is (1 + z^M)(1 + z^2M)(1 + z^4M)... Squaring
gives those powers in N² log M operations.

Polynomials have N + 1 terms, the highest power first, and the modulus is A with a pole added at
zero, which carries tap 0. For the gradient, each also keeps its quotient by the modulus: a change
dA of the modulus changes the remainder by -dA times that quotient.
"""

from typing import Any

import torch
from torch import Tensor

from spirula.ops.codegen import (
    FLOAT64,
    Index,
    Pointer,
    Value,
    integer,
    kernel,
    local,
    loop,
    maximum,
    minimum,
    pointer,
    type_of,
    variable,
    when,
    where,
)
from spirula.ops.cpu import runtime, threads, workspace
from spirula.ops.cpu.double_double import DoubleDouble
from spirula.ops.cpu.lanes import WIDE, Lanes, absolute_sum, dot

HIGHEST_ORDER = 64

_TERMS = HIGHEST_ORDER + 2  # a zero follows the last term
_MOST_GROWTH = 256.0  # squaring loses the square of a power's size, so larger ones need more bits
_MOST_DOUBLINGS = 48
Number = Any  # a `Value` or a `DoubleDouble`


class _Polynomial:
    """Room for the remainder, and then the quotient, in one or two float64 values for each term."""

    def __init__(self, is_extended: bool, memory: Pointer | None = None) -> None:
        self.memory = memory or local(FLOAT64, 2 * (1 + is_extended) * _TERMS * WIDE)
        self.is_extended, self.high = is_extended, Lanes(self.memory)
        self.parts = [self.high, self.high + _TERMS][: 1 + is_extended]

    @property
    def quotient(self) -> "_Polynomial":
        return _Polynomial(self.is_extended, self.memory + len(self.parts) * _TERMS * WIDE)

    def number(self, x: Value) -> Number:
        return DoubleDouble(x, self.high.zero) if self.is_extended else x

    def __getitem__(self, t: Index) -> Number:
        return DoubleDouble(*(part[t] for part in self.parts)) if self.is_extended else self.high[t]

    def __setitem__(self, t: Index, x: Number) -> None:
        self.high[t] = x.high if self.is_extended else x
        if self.is_extended:
            self.parts[1][t] = x.low

    def clear(self, terms: Value) -> None:
        for part in self.parts:
            part.clear(terms + 1)


def _times_z(p: _Polynomial, a: Lanes, terms: Value, added: Any = lambda j, x: x) -> Number:
    """p becomes z p, and what `added` adds to each term. Returns the term that overflowed."""
    top = p[0]
    for j in loop(terms):
        p[j] = added(j, p[j + 1]) - top * p.number(a[j])
    return top


@kernel
def _multiply(is_extended: bool, has_quotient: bool) -> None:
    """p becomes p q, by Horner's rule."""
    p, q = (_Polynomial(is_extended, pointer(FLOAT64)) for _ in range(2))
    a, terms, product = Lanes(pointer(FLOAT64)), integer(), _Polynomial(is_extended)
    pairs = [(p, product), (p.quotient, product.quotient)][: 1 + has_quotient]
    for _, part in pairs:
        part.clear(terms)
    for t in loop(terms):
        term = p[t]
        top = _times_z(product, a, terms, lambda j, x, term=term: x + term * q[j])
        if has_quotient:
            quotient, factors = product.quotient, (term, p.quotient[t])
            _times_z(
                quotient, a, terms, lambda j, x, f=factors: x + f[0] * q.quotient[j] + f[1] * q[j]
            )
            quotient[terms - 1] = quotient[terms - 1] + top
    for t in loop(terms):
        for target, part in pairs:
            target[t] = part[t]


@kernel
def _fold_tile(is_extended: bool, is_backward: bool) -> None:
    """Forward, `out` is the folded n. Backward, it is the gradient of n and then that of a."""
    a, n, gradient, out, growth = (Lanes(pointer(FLOAT64)) for _ in range(5))
    terms, period, squarings = integer(), integer(), integer()
    power, inverse, other = (_Polynomial(is_extended) for _ in range(3))
    one = power.number(a.zero + 1.0)

    def parts(p: _Polynomial) -> list[_Polynomial]:
        return [p, p.quotient][: 1 + is_backward]

    def multiply(p: _Polynomial, q: _Polynomial) -> None:
        _multiply(is_extended, is_backward)(p.memory, q.memory, a.memory, terms)

    def square() -> None:
        """A power whose square is negligible becomes zero, which also avoids subnormal numbers."""
        size = absolute_sum(power.high, terms)
        growth[0] = maximum(size, growth[0])  # in this order, a later NaN keeps the peak
        is_spent = size < (1e-18 if is_extended else 1e-12)
        for t in loop(terms):
            for part in (part for p in parts(power) for part in p.parts):
                part[t] = where(is_spent, 0.0, part[t])
        is_live.set((~is_spent).any())
        with when(is_live.get()):
            multiply(power, power)

    for p in (*parts(power), *parts(inverse), *parts(other)):
        p.clear(terms)
    power[terms - 1 - (period >> squarings)] = inverse[terms - 1] = one
    growth[0], is_live = 0, variable(terms > 0)
    for bit in loop(squarings - 1, -1, -1):
        with when(is_live.get()):
            square()
            with when(((period >> bit) & 1) > 0):
                tops = [_times_z(p, a, terms) for p in parts(power)]
                if is_backward:
                    power.quotient[terms - 1] = power.quotient[terms - 1] + tops[0]
    for _ in loop(_MOST_DOUBLINGS):
        with when(is_live.get()):
            for t in loop(terms):
                for target, source in zip(parts(other), parts(power), strict=True):
                    target[t] = source[t]
            other[terms - 1] = other[terms - 1] + one
            multiply(inverse, other)
            square()
    for p in parts(other):
        p.clear(terms)
    for t in loop(terms):
        other[t] = other.number(n[t])
    multiply(other, inverse)
    if not is_backward:
        for t in loop(terms):
            out[t] = other.high[t]
        return
    # The adjoint of a product with p takes the gradient's inner products with p, z p, z² p, ...
    for result, p in ((out, inverse), (out + _TERMS, other.quotient)):
        for t in loop(terms - 1, -1, -1):
            power[0] = power.number(a.zero)
            for j in loop(terms):
                power[0] = power[0] + p[j] * p.number(gradient[j])
            result[t] = power.high[0]
            _times_z(p, a, terms)


@kernel
def fold(numerator_type: torch.dtype, direct_type: torch.dtype, is_backward: bool) -> None:
    """Forward writes `folded`. Backward reads its gradient there, and adds to `da`."""
    denominators, folded, da = (pointer(FLOAT64) for _ in range(3))
    numerators, dnumerators = (pointer(type_of(numerator_type)) for _ in range(2))
    direct, ddirect = (pointer(type_of(direct_type)) for _ in range(2))
    order, period, squarings, start, stop = (integer() for _ in range(5))
    a, n, gradient, out, growth = Lanes(local(FLOAT64, (5 * _TERMS + 1) * WIDE)).cut(
        _TERMS, _TERMS, _TERMS, 2 * _TERMS, 1
    )
    terms, a[order], n[0] = order + 1, 0, 0
    for first in loop(start, stop, WIDE):
        count = minimum(WIDE, stop - first)
        a.gather(denominators + first * order, count, order)
        (n + 1).gather(numerators + first * order, count, order)
        h0 = direct.load(first, WIDE, count).to(FLOAT64)
        if is_backward:
            gradient.gather(folded + first * terms, count, terms)
        buffers = [buffer.memory for buffer in (a, n, gradient, out, growth)]
        _fold_tile(False, is_backward)(*buffers, terms, period, squarings)
        with when((growth[0] > _MOST_GROWTH).any()):
            _fold_tile(True, is_backward)(*buffers, terms, period, squarings)
        if is_backward:
            (out + 1).scatter(dnumerators + first * order, count, order)
            dh0 = gradient[0] + dot(gradient + 1, a, order)
            ddirect.store(first, dh0.to(ddirect.element), count)
            out.gather(da + first * order, count, order)
            for j in loop(order):
                out[j] = out[j] + h0 * gradient[j + 1] - out[_TERMS + j]
            out.scatter(da + first * order, count, order)
        else:
            out[0] = out[0] + h0
            for j in loop(order):
                out[j + 1] = out[j + 1] + h0 * a[j]
            out.scatter(folded + first * terms, count, terms)


def _launch(
    a: Tensor, numerator: Tensor, direct: Tensor, period: int, folded: Tensor, *gradients: Tensor
) -> None:
    channels, order = a.shape
    code = fold(numerator.dtype, direct.dtype, bool(gradients))
    da, dnumerator, ddirect = gradients or (0, 0, 0)
    a, numerator, direct, folded = map(runtime.dense, (a, numerator, direct, folded))
    tensors = a, folded, da, numerator, dnumerator, direct, ddirect
    squarings = (period // (order + 1)).bit_length()  # from the first power that needs reducing
    count = threads.threads_for(channels * (order + 4) ** 2 * squarings * 2 // WIDE)
    workspace.run(code, (*tensors, order, period, squarings), threads.split(channels, count, WIDE))


def forward(a: Tensor, numerator: Tensor, direct: Tensor, period: int) -> Tensor:
    """b (channels, order + 1), from stable float64 denominators of at most `HIGHEST_ORDER`."""
    channels, order = numerator.shape
    runtime.expect(a=(a, (channels, min(order, HIGHEST_ORDER))), direct=(direct, (channels,)))
    b = runtime.output((channels, order + 1), torch.float64)
    _launch(a, numerator, direct, period, b)
    return b


def backward(
    db: Tensor, a: Tensor, numerator: Tensor, direct: Tensor, period: int
) -> tuple[Tensor, Tensor, Tensor]:
    da = runtime.output(a.shape, a.dtype, zeroed=True)
    return da, *add_gradients(db, da, a, numerator, direct, period)


def add_gradients(
    db: Tensor, da: Tensor, a: Tensor, numerator: Tensor, direct: Tensor, period: int
) -> tuple[Tensor, Tensor]:
    """Add to `da`, and return the gradients of `numerator` and `direct`."""
    dnumerator = runtime.output(numerator.shape, numerator.dtype)
    ddirect = runtime.output(direct.shape, direct.dtype)
    _launch(a, numerator, direct, period, db, da, dnumerator, ddirect)
    return dnumerator, ddirect
