"""Numbers, vectors and pointers of a kernel. Each operation on them records one instruction."""

from collections.abc import Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple, TypeAlias

import torch

from spirula.ops.codegen.processor import HOST


class Type(NamedTuple):
    kind: str  # "float", "int", "bool" or "pointer"
    bits: int
    lanes: int = 1

    @property
    def size(self) -> int:
        """The bytes of one lane."""
        return self.bits // 8

    def vector(self, lanes: int | None = None) -> "Type":
        """This type in so many lanes. By default, as many as fill a register."""
        return Type(self.kind, self.bits, lanes or HOST.vector_bytes // self.size)


FLOAT32, FLOAT64, BOOL = Type("float", 32), Type("float", 64), Type("bool", 1)
UINT8, INT16, INT32, INT64 = (Type("int", bits) for bits in (8, 16, 32, 64))
ADDRESS = Type("pointer", 64)


def type_of(dtype: torch.dtype) -> Type:
    return Type("float" if dtype.is_floating_point else "int", 8 * dtype.itemsize)


class Body:
    """The record of one kernel."""

    def __init__(self) -> None:
        self.parameters: list[Value] = []
        self.statements: list[Value] = []
        self.open = [self.statements]  # the blocks being written, the innermost last


recording: ContextVar[Body | None] = ContextVar("recording", default=None)
Operand: TypeAlias = "Value | float"
Index: TypeAlias = "Value | int"


def record(op: str, type: Type, *operands: "Value", detail: Any = None) -> "Value":
    value = Value(op, type, operands, detail)
    current_body().open[-1].append(value)
    return value


def current_body() -> Body:
    if (body := recording.get()) is None:
        raise RuntimeError("Values exist only while a kernel is being built.")
    return body


def constant(number: float | Sequence[float], type: Type) -> "Value":
    """One number in every lane, or one for each."""
    return Value("constant", type, (), number)


def as_value(x: Operand, type: Type) -> "Value":
    """Python's numbers take any type, and a scalar fills any vector. Nothing else converts."""
    if not isinstance(x, Value):
        return constant(x, type)
    if x.type != type and x.type != type.vector(1):
        raise TypeError(f"Expected {type}, not {x.type}. Convert it with to().")
    return x.broadcast(type.lanes)


def _alike(a: Operand, b: Operand) -> tuple["Value", "Value"]:
    types = [x.type for x in (a, b) if isinstance(x, Value)]
    type = max(types, default=INT64)
    return as_value(a, type), as_value(b, type)


def _binary(op: str, a: Operand, b: Operand) -> "Value":
    is_neutral = isinstance(b, int) and b == (1 if op in ("mul", "div") else 0)
    if is_neutral and isinstance(a, Value) and op in ("add", "sub", "mul", "div"):
        return a
    a, b = _alike(a, b)
    return record(op, a.type, a, b)


def _compare(op: str, a: Operand, b: Operand) -> "Value":
    a, b = _alike(a, b)
    return record(op, BOOL.vector(a.type.lanes), a, b)


class Value:
    """An instruction and its result. Products and sums may be fused, but are never reordered.

    Whole numbers are signed, and wrap. `//` and `%` round toward zero, as in C.
    """

    __slots__ = ("detail", "op", "operands", "type")
    __array_ufunc__ = None  # so that NumPy's numbers defer to the operators below

    def __init__(self, op: str, type: Type, operands: tuple["Value", ...], detail: Any) -> None:
        self.op, self.type, self.operands, self.detail = op, type, operands, detail

    # fmt: off
    def __add__(self, other: Operand) -> "Value": return _binary("add", self, other)
    def __radd__(self, other: Operand) -> "Value": return _binary("add", self, other)
    def __sub__(self, other: Operand) -> "Value": return _binary("sub", self, other)
    def __rsub__(self, other: Operand) -> "Value": return _binary("sub", other, self)
    def __mul__(self, other: Operand) -> "Value": return _binary("mul", self, other)
    def __rmul__(self, other: Operand) -> "Value": return _binary("mul", self, other)
    def __truediv__(self, other: Operand) -> "Value": return _binary("div", self, other)
    def __rtruediv__(self, other: Operand) -> "Value": return _binary("div", other, self)
    def __floordiv__(self, other: Index) -> "Value": return _binary("div", self, other)
    def __rfloordiv__(self, other: Index) -> "Value": return _binary("div", other, self)
    def __mod__(self, other: Index) -> "Value": return _binary("rem", self, other)
    def __rmod__(self, other: Index) -> "Value": return _binary("rem", other, self)
    def __and__(self, other: Index) -> "Value": return _binary("and", self, other)
    def __or__(self, other: Index) -> "Value": return _binary("or", self, other)
    def __xor__(self, other: Index) -> "Value": return _binary("xor", self, other)
    def __lshift__(self, other: Index) -> "Value": return _binary("shl", self, other)
    def __rshift__(self, other: Index) -> "Value": return _binary("lshr", self, other)
    def __invert__(self) -> "Value": return record("not", self.type, self)
    def __neg__(self) -> "Value": return record("neg", self.type, self)
    def __abs__(self) -> "Value": return record("abs", self.type, self)
    def __lt__(self, other: Operand) -> "Value": return _compare("lt", self, other)
    def __le__(self, other: Operand) -> "Value": return _compare("le", self, other)
    def __gt__(self, other: Operand) -> "Value": return _compare("lt", other, self)
    def __ge__(self, other: Operand) -> "Value": return _compare("le", other, self)
    def equals(self, other: Operand) -> "Value": return _compare("eq", self, other)
    def sqrt(self) -> "Value": return record("sqrt", self.type, self)
    # fmt: on

    def __bool__(self) -> bool:
        raise TypeError("This value is not known until the kernel runs. Use when() or where().")

    def to(self, element: Type) -> "Value":
        """Each lane's number in another type. Bytes and booleans are unsigned."""
        type = element.vector(self.type.lanes)
        return self if type == self.type else record("convert", type, self)

    def view(self, type: Type) -> "Value":
        """The same bits as another type. A scalar type stands for a vector of the same size."""
        lanes = self.type.bits * self.type.lanes // type.bits
        return record("view", type.vector(lanes), self)

    def broadcast(self, lanes: int) -> "Value":
        """A scalar in every lane."""
        if lanes == self.type.lanes:
            return self
        return record("broadcast", self.type.vector(lanes), self)

    def lane(self, index: Index) -> "Value":
        if self.type.lanes == 1:
            return self
        return record("lane", self.type.vector(1), self, as_value(index, INT64))

    def sum(self) -> "Value":
        """The sum of the lanes, in any order."""
        return self._reduce("sum")

    def max(self) -> "Value":
        """The largest lane that is not NaN."""
        return self._reduce("max")

    def any(self) -> "Value":
        return self._reduce("any")

    def _reduce(self, op: str) -> "Value":
        return self if self.type.lanes == 1 else record(op, self.type.vector(1), self)


def where(condition: Value, a: Operand, b: Operand) -> Value:
    a, b = _alike(a, b)
    lanes = max(a.type.lanes, condition.type.lanes)
    return record("where", a.type.vector(lanes), condition, a.broadcast(lanes), b.broadcast(lanes))


def minimum(a: Operand, b: Operand) -> Value:
    """It is `b` where either is NaN."""
    a, b = _alike(a, b)
    return record("minimum", a.type, a, b)


def maximum(a: Operand, b: Operand) -> Value:
    """It is `b` where either is NaN."""
    a, b = _alike(a, b)
    return record("maximum", a.type, a, b)


def fused_multiply_add(a: Value, b: Value, c: Operand) -> Value:
    """a * b + c, with exactly one rounding. The operators leave that to the compiler."""
    return record("fma", a.type, a, b, as_value(c, a.type))


def lane_numbers(type: Type) -> Value:
    """0, 1, 2, ..."""
    return constant(range(type.lanes) if type.lanes > 1 else 0, type)


def shuffle(a: Value, b: Value, picks: Sequence[int]) -> Value:
    """The picked lanes of a followed by b. There may be any number of them above one."""
    return record("shuffle", a.type.vector(len(picks)), a, b, detail=picks)


def transpose(rows: Sequence[Value]) -> list[Value]:
    """The columns of a square of vectors. With more lanes than rows, entries are runs of lanes."""
    size, lanes, result = len(rows), rows[0].type.lanes, list(rows)
    for step in (1 << power for power in range(size.bit_length() - 1)):
        run = step * lanes // size
        low = [lanes + j - run if j & run else j for j in range(lanes)]
        high = [lanes + j if j & run else j + run for j in range(lanes)]
        result = [
            shuffle(result[i & ~step], result[i | step], high if i & step else low)
            for i in range(size)
        ]
    return result


class Pointer:
    """An address of numbers of one type. `p[i]` is a scalar, and `p + i` another pointer."""

    def __init__(self, address: Value, element: Type) -> None:
        self.address, self.element = address, element

    def __add__(self, at: Index) -> "Pointer":
        if isinstance(at, int) and at == 0:
            return self
        moved = record("offset", ADDRESS, self.address, as_value(at, INT64), detail=self.element)
        return Pointer(moved, self.element)

    def __getitem__(self, at: Index) -> Value:
        return self.load(at, 1)

    def __setitem__(self, at: Index, x: Operand) -> None:
        self.store(at, as_value(x, self.element))

    def view(self, element: Type) -> "Pointer":
        """The same address, of another type."""
        return Pointer(self.address, element)

    def pointer_at(self, at: Index, element: Type) -> "Pointer":
        """The address that is stored in this table of addresses."""
        return Pointer(self.view(ADDRESS)[at], element)

    def load(self, at: Index = 0, lanes: int | None = None, count: "Index | None" = None) -> Value:
        """A vector. With `count`, only so many lanes are read, and the others are zero."""
        type = self.element.vector(lanes)
        return record("load", type, (self + at).address, *_mask(type, count))

    def store(self, at: Index, x: Value, count: "Index | None" = None) -> None:
        """With `count`, only so many lanes are written."""
        x = as_value(x, self.element.vector(x.type.lanes))
        record("store", x.type, (self + at).address, x, *_mask(x.type, count))

    def prefetch(self, at: Index) -> None:
        record("prefetch", self.element, (self + at).address)

    def fetch_add(self, at: Index, x: Index) -> Value:
        """Add atomically, in order with other threads' memory, and return the number before."""
        return record("fetch_add", self.element, (self + at).address, as_value(x, self.element))


def _mask(type: Type, count: "Index | None") -> tuple[Value, ...]:
    if count is None or (isinstance(count, int) and count >= type.lanes):
        return ()
    if isinstance(count, int):
        return (constant([lane < count for lane in range(type.lanes)], BOOL.vector(type.lanes)),)
    return (lane_numbers(INT32.vector(type.lanes)) < count.to(INT32),)
