"""The types and small functions that printed C is written in.

Each is the same text with GCC's and clang's vectors, and with one lane of plain C99.
"""

from spirula.ops.codegen.values import Type

PRELUDE = """\
#include <math.h>
#include <string.h>

#ifdef __FAST_MATH__
#error "Compile this file without -ffast-math, which would undo its care for rounding."
#endif
#if defined(__clang__)
#pragma clang fp contract(fast)
#elif defined(__GNUC__)
#pragma GCC optimize("fp-contract=fast")
#endif

/* Floats in a vector. Define SPIRULA_PLAIN for C99 without any extension. */
#if defined(SPIRULA_PLAIN) || !(defined(__clang__) || __GNUC__ >= 9)
#define LANES 1
#elif defined(__AVX512F__)
#define LANES 16
#elif defined(__AVX__)
#define LANES 8
#elif defined(__SSE2__) || defined(__ARM_NEON) || defined(__wasm_simd128__)
#define LANES 4
#else
#define LANES 1
#endif

#if LANES == 16 && !defined(__clang__)
#pragma GCC optimize("no-tree-fre") /* a lane is spread sooner from memory than from a register */
#endif

#if LANES > 1
#define WIDE_LANES (LANES / 2)
#define VECTOR(type, lanes) type __attribute__((vector_size((lanes) * sizeof(type))))
#define UNALIGNED __attribute__((aligned(4), may_alias))
#define ALIGNED __attribute__((aligned(4 * LANES)))
#define LANE(x, i) (x)[i]
#define CONVERT(x, type) __builtin_convertvector(x, type)
#define SELECT(type, bits, test, a, b) (type)(((test) & (bits)(a)) | (~(test) & (bits)(b)))
#else
#define WIDE_LANES 1
#define VECTOR(type, lanes) type
#define UNALIGNED
#define ALIGNED
#define LANE(x, i) (x)
#define CONVERT(x, type) ((type)(x))
#define SELECT(type, bits, test, a, b) ((test) ? (a) : (b))
#endif

/* Either is b where a or b is NaN. GCC does not find x86's instructions for them by itself. */
#define LESSER(type, bits, a, b) SELECT(type, bits, (bits)(a < b), a, b)
#define GREATER(type, bits, a, b) SELECT(type, bits, (bits)(a > b), a, b)
#if LANES == 1 || defined(__clang__) || !defined(__SSE2__)
#define LESSER_FLOATS LESSER
#define GREATER_FLOATS GREATER
#elif LANES == 16
#define LESSER_FLOATS(type, bits, a, b) __builtin_ia32_minps512_mask(a, b, a, -1, 4)
#define GREATER_FLOATS(type, bits, a, b) __builtin_ia32_maxps512_mask(a, b, a, -1, 4)
#elif LANES == 8
#define LESSER_FLOATS(type, bits, a, b) __builtin_ia32_minps256(a, b)
#define GREATER_FLOATS(type, bits, a, b) __builtin_ia32_maxps256(a, b)
#else
#define LESSER_FLOATS(type, bits, a, b) __builtin_ia32_minps(a, b)
#define GREATER_FLOATS(type, bits, a, b) __builtin_ia32_maxps(a, b)
#endif

/* A loop over sqrtf would have to set errno, one lane at a time. */
#if LANES > 1 && defined(__clang__)
#if __has_builtin(__builtin_elementwise_sqrt)
#define VECTOR_ROOT_FLOATS __builtin_elementwise_sqrt
#endif
#elif LANES == 16
#define VECTOR_ROOT_FLOATS(x) __builtin_ia32_sqrtps512_mask(x, x, -1, 4)
#elif LANES == 8
#define VECTOR_ROOT_FLOATS __builtin_ia32_sqrtps256
#elif LANES == 4 && defined(__SSE2__)
#define VECTOR_ROOT_FLOATS __builtin_ia32_sqrtps
#endif
"""

SCALARS = {
    ("float", 32): "float",
    ("float", 64): "double",
    ("int", 32): "int32_t",
    ("int", 64): "int64_t",
    ("unsigned", 32): "uint32_t",
    ("unsigned", 64): "uint64_t",
    ("bool", 1): "int",
}

# T is the type, E that of a lane, M that of a comparison, and N the number of lanes.
_FOR_VECTORS = {
    "load": "{T} load_{T}(const {E} *p) {{\n"
    "    typedef {T} UNALIGNED anywhere;\n    return *(const anywhere *)p;\n}}",
    "store": "void store_{T}({E} *p, {T} x) {{\n"
    "    typedef {T} UNALIGNED anywhere;\n    *(anywhere *)p = x;\n}}",
    "splat": "{T} splat_{T}({E} x) {{\n    const {T} zero = {{0}};\n    return x - zero;\n}}",
    "where": "{T} where_{T}({M} test, {T} a, {T} b) {{ return SELECT({T}, {M}, test, a, b); }}",
    "minimum": "{T} minimum_{T}({T} a, {T} b) {{ return LESSER{X}({T}, {M}, a, b); }}",
    "maximum": "{T} maximum_{T}({T} a, {T} b) {{ return GREATER{X}({T}, {M}, a, b); }}",
    "abs": "{T} abs_{T}({T} x) {{\n#if LANES > 1\n"
    "    return ({T})(({M})x & INT{B}_MAX);\n#else\n    return fabs{f}(x);\n#endif\n}}",
    "sqrt": "{T} sqrt_{T}({T} x) {{\n#ifdef VECTOR_ROOT{X}\n    return VECTOR_ROOT{X}(x);\n#else\n"
    "    {E} lanes[{N}];\n    memcpy(lanes, &x, sizeof x);\n"
    "    for (int i = 0; i < {N}; i++) lanes[i] = sqrt{f}(lanes[i]);\n"
    "    memcpy(&x, lanes, sizeof x);\n    return x;\n#endif\n}}",
    "sum": "{E} sum_{T}({T} x) {{\n    {E} lanes[{N}];\n    memcpy(lanes, &x, sizeof x);\n"
    "    for (int half = {N} / 2; half; half /= 2)\n"
    "        for (int i = 0; i < half; i++) lanes[i] += lanes[i + half];\n    return lanes[0];\n}}",
    "max": "{E} max_{T}({T} x) {{\n    {E} top = LANE(x, 0);\n    for (int i = 1; i < {N}; i++)\n"
    "        top = LANE(x, i) > top || top != top ? LANE(x, i) : top;\n    return top;\n}}",
    "lanes": "{T} lanes_{T}(void) {{\n    {E} lanes[{N}];\n    {T} x;\n"
    "    for (int i = 0; i < {N}; i++) lanes[i] = ({E})i;\n"
    "    memcpy(&x, lanes, sizeof x);\n    return x;\n}}",
}
_FOR_SCALARS = {
    "minimum": "{T} minimum_{T}({T} a, {T} b) {{ return a < b ? a : b; }}",
    "maximum": "{T} maximum_{T}({T} a, {T} b) {{ return a > b ? a : b; }}",
    "abs": "{T} abs_{T}({T} x) {{ return fabs{f}(x); }}",
    "sqrt": "{T} sqrt_{T}({T} x) {{ return sqrt{f}(x); }}",
}


class Helpers:
    """Collects the definitions that a file uses, each after those that it needs."""

    def __init__(self) -> None:
        self.definitions: dict[str, str] = {}

    def type(self, type: Type, lanes: str) -> str:
        """A type's name. `lanes` is LANES or WIDE_LANES for a vector, and empty for a scalar."""
        scalar = SCALARS[type.kind, type.bits]
        if not lanes:
            return scalar
        is_half = lanes == "WIDE_LANES" and type.bits == 32
        name = ("half_" if is_half else "v") + scalar.removesuffix("_t")
        self.definitions.setdefault(name, f"typedef VECTOR({scalar}, {lanes}) {name};")
        return name

    def function(self, name: str, type: Type, lanes: str, spelled: str) -> str:
        """The name of a function on this type, which is `spelled` so."""
        text = (_FOR_VECTORS if lanes else _FOR_SCALARS)[name]
        mask = self.type(Type("int", type.bits), lanes) if "{M}" in text else ""
        words = {"T": spelled, "E": self.type(type, ""), "M": mask, "N": lanes, "B": type.bits}
        fast = "_FLOATS" if spelled == "vfloat" else ""
        text = text.format(**words, f="f" if type.bits == 32 else "", X=fast)
        self.definitions.setdefault(f"{name}_{spelled}", f"static inline {text}")
        return f"{name}_{spelled}"

    def view(self, source: str, target: str) -> str:
        """The name of the function that reads one type's bits as another's."""
        name = f"{source}_as_{target}"
        self.definitions.setdefault(
            name,
            f"static inline {target} {name}({source} x) {{\n"
            f"    {target} y;\n    memcpy(&y, &x, sizeof y);\n    return y;\n}}",
        )
        return name
