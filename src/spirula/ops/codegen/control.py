"""A kernel's parameters, variables, loops and branches."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Self

from spirula.ops.codegen.values import (
    ADDRESS,
    INT64,
    Index,
    Operand,
    Pointer,
    Type,
    Value,
    as_value,
    current_body,
    record,
)


class Lanes(int):
    """A loop's step of one vector. Printed as C, it may be any factor of this number."""


def named(function: Callable[[Value], Value]) -> Callable[[Value], Value]:
    """Mark a function of one value, so that printed C calls it by its name."""

    @functools.wraps(function)
    def call(x: Value) -> Value:
        result = function(x)
        return record("named", result.type, result, x, detail=function)

    return call


def scalar(type: Type, name: str = "number") -> Value:
    """The kernel's next parameter."""
    current_body().parameters.append(value := Value("parameter", type, (), name))
    return value


def integer(name: str = "count") -> Value:
    """The kernel's next parameter, a whole number."""
    return scalar(INT64, name)


def pointer(element: Type, name: str = "values") -> Pointer:
    """The kernel's next parameter, an address. Pointers may overlap."""
    current_body().parameters.append(value := Value("pointer", ADDRESS, (), (name, element)))
    return Pointer(value, element)


def local(element: Type, count: int, name: str = "buffer") -> Pointer:
    """An array on the stack, which starts on a cache line and is not cleared. Keep it small."""
    return Pointer(record("local", ADDRESS, detail=(name, element, count)), element)


class Variable:
    """A value that changes in a loop or a branch. It lives in a register, if one is free."""

    def __init__(self, place: Value) -> None:
        self._place, self.type = place, place.type

    def get(self) -> Value:
        return record("get", self.type, self._place)

    def set(self, x: Operand) -> None:
        record("set", self.type, self._place, as_value(x, self.type))

    def __iadd__(self, x: Operand) -> Self:
        self.set(self.get() + x)
        return self


def variable(start: Index, name: str = "value") -> Variable:
    start = start if isinstance(start, Value) else as_value(start, INT64)
    return Variable(record("variable", start.type, start, detail=name))


@contextmanager
def _inside(block: list[Value]) -> Iterator[None]:
    blocks = current_body().open
    blocks.append(block)
    try:
        yield
    finally:
        blocks.pop()


def loop(
    start: Index, stop: "Index | None" = None, step: Index = 1, *, name: str = "i"
) -> Iterator[Value]:
    """Like `range`, at run time. A step that is a `Value` must be positive.

    Python goes through the body once. A value made inside it may not be used after it.
    """
    start, stop = (0, start) if stop is None else (start, stop)
    block: list[Value] = []
    bounds = (as_value(bound, INT64) for bound in (start, stop, step))
    index = record("loop", INT64, *bounds, detail=(name, block))
    with _inside(block):
        yield index


def tiles(total: Index, size: int, *, name: str = "j") -> Iterator[tuple[Index, Index]]:
    """(start, count) of each piece of range(total): a loop over whole ones, and then the rest.

    The count of a whole piece is Python's `size`, so masks and unrolling can be left out for it.
    """
    whole = total // size * size
    if isinstance(whole, Value) or whole > size:
        for start in loop(0, whole, size, name=name):
            yield start, size
    elif whole:
        yield 0, size
    if isinstance(total, Value):
        if size > 1:
            with when(total > whole):
                yield whole, total - whole
    elif total % size:
        yield whole, total % size


@contextmanager
def when(condition: Value) -> Iterator[None]:
    with _inside(record("if", condition.type, condition, detail=([], [])).detail[0]):
        yield


@contextmanager
def otherwise() -> Iterator[None]:
    """The other branch of the `when` just before."""
    with _inside(current_body().open[-1][-1].detail[1]):
        yield


def as_argument(x: "Pointer | Operand", type: Type) -> Value:
    return x.address if isinstance(x, Pointer) else as_value(x, type)


def call_address(function: Value, *arguments: Pointer | Value) -> None:
    """Call the C function at an address, which is a whole number. It returns nothing."""
    given = (x.address if isinstance(x, Pointer) else x for x in arguments)
    record("call_address", INT64, function, *given)
