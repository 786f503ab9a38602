"""A processor's vector register as a Numba type, real and complex.

Arrays are addressed flat, by element, with no bounds check. LLVM lowers the same code to AVX-512,
AVX2, SSE or NEON.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import extending, types
from numba.core import cgutils, codegen, config

_FEATURES = codegen.get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES
VECTOR_BYTES = 64 if "+avx512f" in _FEATURES else 32
WIDE = VECTOR_BYTES // 8  # float64 lanes

Vector = Any  # what the type checker sees of a value that exists only in compiled code
intrinsic: Callable[[Callable[..., Any]], Callable[..., Any]] = extending.intrinsic
_INT = ir.IntType(32)
_FUSE = ("contract",)


class VectorType(types.Type):  # type: ignore[misc]
    def __init__(self, dtype: Any, is_complex: bool = False) -> None:
        self.dtype, self.is_complex = dtype, is_complex
        self.lanes = VECTOR_BYTES * 8 // dtype.bitwidth
        super().__init__(f"Vector({dtype}, {is_complex})")


@extending.register_model(VectorType)
class _VectorModel(extending.models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, kind: VectorType) -> None:
        real = ir.VectorType(manager.lookup(kind.dtype).get_value_type(), kind.lanes)
        super().__init__(manager, kind, ir.ArrayType(real, 2) if kind.is_complex else real)


def _shuffle(builder: Any, left: Any, right: Any, picks: list[int]) -> Any:
    return builder.shuffle_vector(left, right, ir.Constant(ir.VectorType(_INT, len(picks)), picks))


def _repeat(builder: Any, scalar: Any, lanes: int) -> Any:
    single = builder.insert_element(ir.VectorType(scalar.type, lanes)(None), scalar, _INT(0))
    return _shuffle(builder, single, single, [0] * lanes)


def _pointer(context: Any, builder: Any, kind: Any, place: Any, lanes: int) -> Any:
    array, at = place
    data = context.make_array(kind)(context, builder, array).data
    vector = ir.VectorType(context.get_value_type(kind.dtype), lanes)
    return builder.bitcast(builder.gep(data, [at]), vector.as_pointer())


def _convert(builder: Any, vector: Any, element: Any) -> Any:
    if vector.type.element == element:
        return vector
    convert = builder.fpext if element == ir.DoubleType() else builder.fptrunc
    return convert(vector, ir.VectorType(element, vector.type.count))


def _masked(builder: Any, pointer: Any, count: Any, value: Any = None) -> Any:
    """Load (or store `value` to) the first `count` lanes, and touch no other memory."""
    vector = pointer.type.pointee
    indices = ir.Constant(ir.VectorType(_INT, vector.count), list(range(vector.count)))
    limit = _repeat(builder, builder.trunc(count, _INT), vector.count)
    access = [pointer, _INT(1), builder.icmp_signed("<", indices, limit)]
    if value is None:
        verb, result, arguments = "load", vector, [*access, vector(None)]
    else:
        verb, result, arguments = "store", ir.VoidType(), [value, *access]
    name = f"llvm.masked.{verb}.v{vector.count}{vector.element.intrinsic_name}.p0"
    signature = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), arguments)


@intrinsic
def lanes(_: Any, array: Any) -> Any:
    """How many of the array's elements one vector holds: a constant to the compiler."""
    count = VectorType(array.dtype).lanes
    return types.intp(array), lambda context, *_: context.get_constant(types.intp, count)


@intrinsic
def splat(_: Any, like: Any, value: Any) -> Any:
    """`value` in every lane, in the element type of `like`."""
    kind = VectorType(like.dtype)

    def emit(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        return _repeat(builder, arguments[1], kind.lanes)

    return kind(like, like.dtype), emit


@intrinsic
def broadcast(_: Any, array: Any, at: Any) -> Any:
    """One element of the array in every lane."""
    kind = VectorType(array.dtype)

    def emit(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        single = builder.load(_pointer(context, builder, array, arguments, 1), align=1)
        return _shuffle(builder, single, single, [0] * kind.lanes)

    return kind(array, types.intp), emit


@intrinsic
def load(_: Any, array: Any, at: Any) -> Any:
    kind = VectorType(array.dtype)

    def emit(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        return builder.load(_pointer(context, builder, array, arguments, kind.lanes), align=1)

    return kind(array, types.intp), emit


@intrinsic
def store(_: Any, array: Any, at: Any, vector: Any) -> Any:
    def emit(context: Any, builder: Any, _: Any, arguments: Any) -> None:
        pointer = _pointer(context, builder, array, arguments[:2], vector.lanes)
        builder.store(arguments[2], pointer, align=1)

    return types.void(array, types.intp, VectorType(array.dtype)), emit


@intrinsic
def load_some(_: Any, like: Any, array: Any, at: Any, count: Any) -> Any:
    """At most `count` elements, converted to the element type of `like`. Other lanes are zero."""
    kind = VectorType(like.dtype)

    def emit(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        pointer = _pointer(context, builder, array, arguments[1:3], kind.lanes)
        slot = cgutils.alloca_once(builder, pointer.type.pointee)
        is_whole = builder.icmp_signed(">=", arguments[3], arguments[3].type(kind.lanes))
        with builder.if_else(is_whole, likely=True) as (whole, partial):
            with whole:
                builder.store(builder.load(pointer, align=1), slot)
            with partial:
                builder.store(_masked(builder, pointer, arguments[3]), slot)
        return _convert(builder, builder.load(slot), context.get_value_type(like.dtype))

    return kind(like, array, types.intp, types.intp), emit


@intrinsic
def store_some(_: Any, array: Any, at: Any, count: Any, vector: Any) -> Any:
    """Store at most `count` lanes, converted to the array's element type."""

    def emit(context: Any, builder: Any, _: Any, arguments: Any) -> None:
        pointer = _pointer(context, builder, array, arguments[:2], vector.lanes)
        value = _convert(builder, arguments[3], context.get_value_type(array.dtype))
        is_whole = builder.icmp_signed(">=", arguments[2], arguments[2].type(vector.lanes))
        with builder.if_else(is_whole, likely=True) as (whole, partial):
            with whole:
                builder.store(value, pointer, align=1)
            with partial:
                _masked(builder, pointer, arguments[2], value)

    return types.void(array, types.intp, types.intp, vector), emit


@intrinsic
def prefetch(_: Any, array: Any, at: Any) -> Any:
    def emit(context: Any, builder: Any, _: Any, arguments: Any) -> None:
        pointer = _pointer(context, builder, array, arguments, 1)
        signature = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, _INT, _INT, _INT])
        function = cgutils.get_or_insert_function(builder.module, signature, "llvm.prefetch.p0")
        pointer = builder.bitcast(pointer, cgutils.voidptr_t)
        builder.call(function, [pointer, _INT(0), _INT(2), _INT(1)])  # to read, into level 2

    return types.void(array, types.intp), emit


@intrinsic
def transpose(_: Any, source: Any, at: Any, step: Any, target: Any, to: Any, stride: Any) -> Any:
    """Copy a square of vectors, transposed. Source and target may be the same square."""
    size = VectorType(source.dtype).lanes

    def emit(context: Any, builder: Any, _: Any, arguments: Any) -> None:
        def row(kind: Any, place: Any, index: int) -> Any:
            array, start, stride = place
            offset = builder.add(start, builder.mul(stride, stride.type(index)))
            return _pointer(context, builder, kind, (array, offset), size)

        rows = [builder.load(row(source, arguments[:3], i), align=1) for i in range(size)]
        # Each round swaps one bit of the row's index with that bit of the lane's.
        for bit in (1 << power for power in range(size.bit_length() - 1)):
            low = [size + lane - bit if lane & bit else lane for lane in range(size)]
            high = [pick + bit for pick in low]
            rows = [
                _shuffle(builder, rows[i & ~bit], rows[i | bit], high if i & bit else low)
                for i in range(size)
            ]
        for index, value in enumerate(rows):
            builder.store(value, row(target, arguments[3:], index), align=1)

    return types.void(source, types.intp, types.intp, target, types.intp, types.intp), emit


@intrinsic
def reverse(_: Any, vector: Any) -> Any:
    def emit(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        return _shuffle(builder, arguments[0], arguments[0], list(range(vector.lanes))[::-1])

    return vector(vector), emit


@intrinsic
def if_less(_: Any, left: Any, right: Any, then: Any, otherwise: Any) -> Any:
    """Lane by lane. NaN is not less than anything."""

    def emit(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        return builder.select(builder.fcmp_ordered("<", *arguments[:2]), *arguments[2:])

    return left(left, right, then, otherwise), emit


@intrinsic
def lane(_: Any, vector: Any, index: Any) -> Any:
    def emit(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        return builder.extract_element(*arguments)

    return vector.dtype(vector, types.intp), emit


@intrinsic
def with_lane(_: Any, vector: Any, index: Any, value: Any) -> Any:
    def emit(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        return builder.insert_element(arguments[0], arguments[2], arguments[1])

    return vector(vector, types.intp, vector.dtype), emit


def _reduction(combine: Callable[[Any, Any, Any], Any]) -> Callable[..., Any]:
    """Combines all lanes, and leaves the result in each."""

    def reduce(_: Any, vector: Any) -> Any:
        def emit(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
            (value,) = arguments
            for power in range(vector.lanes.bit_length() - 1):
                partners = [index ^ (1 << power) for index in range(vector.lanes)]
                value = combine(builder, value, _shuffle(builder, value, value, partners))
            return value

        return vector(vector), emit

    return intrinsic(reduce)


total = _reduction(lambda builder, a, b: builder.fadd(a, b))
largest = _reduction(lambda builder, a, b: builder.select(builder.fcmp_ordered(">", a, b), a, b))


@intrinsic
def power_of_two(_: Any, vector: Any) -> Any:
    """2 ** n and x - n, for the whole number n nearest to each x. It must be a normal exponent."""
    bits = vector.dtype.bitwidth
    fraction, bias = (23, 127) if bits == 32 else (52, 1023)

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        (x,) = arguments
        whole = ir.VectorType(ir.IntType(bits), vector.lanes)
        magic = ir.Constant(x.type, [1.5 * 2**fraction + bias] * vector.lanes)
        rounded = builder.fadd(x, magic)  # its lowest bits are now n + bias
        power = builder.shl(builder.bitcast(rounded, whole), whole([fraction] * vector.lanes))
        rest = builder.fsub(x, builder.fsub(rounded, magic))
        return context.make_tuple(
            builder, signature.return_type, [builder.bitcast(power, x.type), rest]
        )

    return types.UniTuple(vector, 2)(vector), emit


@intrinsic
def registers(_: Any, like: Any) -> Any:
    """32 unset values of the type of `like`. Loops of constant length keep them in registers."""

    def emit(context: Any, builder: Any, *_: Any) -> Any:
        element = context.get_value_type(like)
        slots = cgutils.alloca_once(builder, ir.ArrayType(element, 32))
        return builder.bitcast(slots, element.as_pointer())

    return types.CPointer(like)(like), emit


@intrinsic
def pair(_: Any, real: Any, imaginary: Any) -> Any:
    """A complex vector."""

    def emit(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        return cgutils.pack_array(builder, arguments)

    return VectorType(real.dtype, is_complex=True)(real, imaginary), emit


@intrinsic
def parts(_: Any, vector: Any) -> Any:
    """The real and imaginary parts of a complex vector."""
    both = types.UniTuple(VectorType(vector.dtype), 2)
    return both(vector), lambda context, builder, _, arguments: arguments[0]


def _define(symbol: Any, instruction: str) -> None:
    """Apply an operator lane by lane. A number on the right stands for every lane."""

    @extending.type_callable(symbol)  # type: ignore[untyped-decorator]
    def infer(_: Any) -> Any:
        return lambda left, right: left if isinstance(left, VectorType) else None

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        (kind, other), (left, right) = signature.args, arguments
        if not isinstance(other, VectorType):
            right = _repeat(builder, context.cast(builder, right, other, kind.dtype), kind.lanes)

        def apply(name: str, x: Any, y: Any) -> Any:
            return getattr(builder, name)(x, y, flags=_FUSE)

        if not kind.is_complex:
            return apply(instruction, left, right)
        a, b = cgutils.unpack_tuple(builder, left, 2)
        c, d = cgutils.unpack_tuple(builder, right, 2) if other == kind else (right, right)
        if other == kind and instruction == "fmul":
            real = apply("fsub", apply("fmul", a, c), apply("fmul", b, d))
            imaginary = apply("fadd", apply("fmul", a, d), apply("fmul", b, c))
            return cgutils.pack_array(builder, [real, imaginary])
        return cgutils.pack_array(builder, [apply(instruction, a, c), apply(instruction, b, d)])

    extending.lower_builtin(symbol, VectorType, types.Any)(emit)


for _name in ("add", "sub", "mul", "truediv"):
    for _prefix in ("", "i"):
        _define(getattr(operator, _prefix + _name), "f" + _name.removeprefix("true"))
