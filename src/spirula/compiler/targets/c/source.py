"""The plan that a stream would compile, printed as C."""

import textwrap
from collections import Counter
from collections.abc import Iterator

import numpy as np

from spirula.compiler import graph as nodes
from spirula.compiler.graph import Array, Graph, no_form, rest_state
from spirula.compiler.loops.attention import QUERIES
from spirula.compiler.loops.machine import ANY_MACHINE, Machine, View
from spirula.compiler.loops.plan import (
    Argument,
    Call,
    Memories,
    Outside,
    Plan,
    Slot,
    Weights,
    has_loops,
)
from spirula.compiler.targets.c.interface import Channel, Interface
from spirula.errors import SpirulaError
from spirula.ops.codegen import Kernel, Type, c
from spirula.ops.codegen.c_helpers import PRELUDE, SCALARS, Helpers

_MOST_WEIGHT_BYTES = 1 << 28  # their text is four times that, and compilers need more still
LINE = 64  # bytes, which the widest vectors are aligned to
STACK_BYTES = 4096
_MOST_INLINED = 64  # calls


def check_supported(graph: Graph) -> None:
    for node in graph.nodes:
        if not has_loops(node) or (isinstance(node, nodes.Attention) and not node.window):
            raise no_form(node, "C")
    size = sum(x.nbytes for n in graph.nodes for x in vars(n).values() if isinstance(x, np.ndarray))
    if size > _MOST_WEIGHT_BYTES:
        raise SpirulaError(
            f"Cannot export {size >> 20} MiB of weights to C: the limit is "
            f"{_MOST_WEIGHT_BYTES >> 20} MiB. Export to ONNX instead."
        )


def to_c(graph: Graph, interface: Interface) -> dict[str, str]:
    """The text of the header and of the source, by their file names."""
    writer = Writer(graph, interface)
    return {f"{interface.stem}.h": writer.header(), f"{interface.stem}.c": writer.source()}


def element_of(values: Array) -> Type:
    return Type("float" if values.dtype.kind == "f" else "int", 8 * values.itemsize)


def c_type(type: Type) -> str:
    return SCALARS[type.kind, type.bits]


class Writer:
    def __init__(self, graph: Graph, interface: Interface, machine: Machine = ANY_MACHINE) -> None:
        self._interface, self._ports = interface, interface.inputs + interface.outputs
        views = [View(x.type, x.width, 0 if x.port.is_held else x.width) for x in self._ports]
        self._plan = plan = Plan(graph, machine, views)
        self._helpers, self._functions = Helpers(), dict[Kernel, str]()
        self._name_weights(graph)
        rest = rest_state(graph, 1)
        self._memories = {
            routine: {
                f"{name}_{key}": x
                for key, x in routine.pack(graph.part_of(rest, routine.node)).items()
            }
            for name, routine in plan.routines.items()
        }
        # Each type has one array of working memory, of which the buffers and the scores are parts.
        self._work: dict[Type, int] = {}
        self._buffers = [self._reserve(x.type, plan.length(x)) for x in plan.arrays]
        self._scores = {
            type: self._reserve(type, QUERIES * max(lengths))
            for type, lengths in self._attention_lengths().items()
        }

    def _attention_lengths(self) -> dict[Type, list[int]]:
        lengths: dict[Type, list[int]] = {}
        for routine, arrays in self._memories.items():
            if isinstance(routine.node, nodes.Attention):
                lengths.setdefault(routine.x.type, []).append([*arrays.values()][1].shape[1])
        return lengths

    def _reserve(self, type: Type, length: int) -> int:
        start, lanes = self._work.get(type, 0), LINE // type.size
        self._work[type] = start + -(-length // lanes) * lanes
        return start

    def _name_weights(self, graph: Graph) -> None:
        """A layer that is used twice has its weights once."""
        self._constants: dict[tuple[Type, bytes], tuple[str, Array]] = {}
        self._weights, counts = list[list[str]](), Counter[str]()
        for (place, _), arrays in zip(self._plan.packers, self._plan.weights(graph), strict=True):
            kind = type(node := graph.nodes[place]).__name__.lower()
            stem = graph.names.get(node) or f"{kind}_{counts[kind]}"
            counts[kind] += 1
            self._weights.append([])
            for key, values in arrays.items():
                name = stem if key == kind else f"{stem}_{key}"
                found = self._constants.setdefault(
                    (element_of(values), values.tobytes()), (name, values)
                )
                self._weights[-1].append(found[0])

    def _fields(self) -> list[tuple[str, Type, int]]:
        """In an order that keeps each array aligned, with nothing between them."""
        kept = (item for arrays in self._memories.values() for item in arrays.items())
        fields = [(name, element_of(x), x.size) for name, x in kept]
        fields += [
            (_work(type), type, size + LINE // type.size) for type, size in self._work.items()
        ]
        return sorted(fields, key=lambda x: (x[1].size * x[2] % LINE != 0, -x[1].size))

    def _weight_bytes(self) -> int:
        return sum(values.nbytes for _, values in self._constants.values())

    def header(self) -> str:
        fields = self._fields()
        lines = [f"{c_type(type)} {name}[{size}];" for name, type, size in fields]
        size, widest = sum(t.size * n for _, t, n in fields), max(t.size for _, t, _ in fields)
        held = sum(4 * x.width for x in self._ports if x.port.is_held)
        return self._interface.header(
            lines,
            state_bytes=-(-size // widest) * widest,
            weight_bytes=self._weight_bytes(),
            stack_bytes=STACK_BYTES + held,
        )

    def source(self) -> str:
        stem, entries = self._interface.stem, self._entry_points()
        kernels = [
            c.function(kernel, own, self._helpers, "KERNEL")
            for kernel, own in self._functions.items()
        ]
        return "\n\n".join(
            [
                f'/* Exported by Spirula: see {stem}.h. */\n#include "{stem}.h"',
                PRELUDE,
                _INLINING if len(self._plan.calls) <= _MOST_INLINED else "#define KERNEL static",
                *self._helpers.definitions.values(),
                *kernels,
                *(_array(name, values) for name, values in self._constants.values()),
                _ALIGNING,
                *entries,
            ]
        )

    def _entry_points(self) -> list[str]:
        name = self._interface.name
        return [
            self._advance(),
            self._process(),
            f"void {name}_reset({name}_state *state) {{ memset(state, 0, sizeof *state); }}",
            f"size_t {name}_state_size(void) {{ return sizeof({name}_state); }}\n",
        ]

    def _advance(self) -> str:
        lines = [
            f"/* Up to {ANY_MACHINE.steps} frames go through each layer in turn. */",
            *c.wrapped(f"KERNEL void advance({self._interface.parameters}, ptrdiff_t steps) {{", 0),
        ]
        for type in self._work:
            work, spelled = _work(type), c_type(type)
            lines.append(f"    {spelled} *{work} = ({spelled} *)aligned(state->{work});")
        for call in self._plan.calls:
            arguments = ", ".join(x for one in call.arguments for x in self._arguments(one, call))
            lines += c.wrapped(f"{self._function(call.kernel)}({arguments}, steps);", 1)
        return "\n".join([*lines, "}"])

    def _function(self, kernel: Kernel) -> str:
        same = sum(other.name == kernel.name for other in self._functions)
        return self._functions.setdefault(kernel, f"run_{kernel.name}_{same + 1}")

    def _arguments(self, argument: Argument, call: Call) -> Iterator[str]:
        if isinstance(argument, Slot):
            buffer, column = argument
            yield f"{_work(buffer.type)} + {self._buffers[buffer.index] + column}"
        elif isinstance(argument, Outside):
            yield self._ports[argument.place].name
        elif isinstance(argument, Weights):
            yield from self._weights[argument.place]
        elif isinstance(argument, Memories):
            yield from (f"state->{name}" for name in self._memories[argument.routine])
        else:
            type = next(x.routine.x.type for x in call.arguments if isinstance(x, Memories))
            yield f"{_work(type)} + {self._scores[type]}"

    def _protect(self, x: Channel) -> Iterator[str]:
        """Move an input out of the way of an output that may be the same array."""
        name, cast = x.name, f"(const {x.element} *)"
        if x.port.is_held:
            yield f"{x.element} held_{name}[{x.macro}];"
            yield f"{name} = {cast}memcpy(held_{name}, {name}, sizeof held_{name});"
            return
        for y in self._interface.outputs:
            if y.width > x.width and x.type == y.type:
                end = f"{y.name} + frames * ({y.macro} - {x.macro})"
                yield f"if (frames && {name} == {y.name}) /* the wider output would overtake it */"
                size = f"frames * {x.macro} * sizeof *{name}"
                yield f"    {name} = {cast}memmove({end}, {name}, {size});"

    def _process(self) -> str:
        interface, most = self._interface, ANY_MACHINE.steps
        lines = c.wrapped(
            f"void {interface.name}_process({interface.parameters}, size_t frames) {{", 0
        )
        for x in interface.inputs:
            lines += (part for line in self._protect(x) for part in c.wrapped(line, 1))
        names = ", ".join(["state", *(x.name for x in self._ports)])
        lines += [
            "#ifdef INLINED /* a lone frame then stays in registers */",
            f"    if (frames == 1) {{\n        advance({names}, 1);\n        return;\n    }}",
            "#endif",
            "    while (frames) {",
            f"        const size_t steps = frames < {most} ? frames : {most};",
            f"        advance({names}, (ptrdiff_t)steps);",
            *(f"        {x.name} += steps * {x.macro};" for x in self._ports if not x.port.is_held),
            "        frames -= steps;\n    }\n}",
        ]
        return "\n".join(lines)


_INLINING = """\
#if LANES > 1 && defined(__OPTIMIZE__)
#define INLINED
#define KERNEL static inline __attribute__((always_inline))
#else
#define KERNEL static
#endif"""
_ALIGNING = f"""\
/* Working memory holds nothing between calls, so it may start wherever it is aligned. */
static inline void *aligned(void *p) {{ return (char *)p + (0 - (uintptr_t)p) % {LINE}; }}"""


def _work(type: Type) -> str:
    return c_type(type).removesuffix("_t") + "_work"


def _array(name: str, values: Array) -> str:
    type, flat = element_of(values), values.ravel()
    numbers = [c.literal(number, type) if number else "0" for number in flat]
    rows = (", ".join(numbers[start : start + 6]) for start in range(0, len(numbers), 6))
    body = textwrap.indent(",\n".join(rows), "    ")
    return f"static const {c_type(type)} {name}[{len(flat)}] ALIGNED = {{\n{body}\n}};"
