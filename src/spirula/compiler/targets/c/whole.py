"""C that labels one whole sequence, for a classifier that reads both ways.

It is the plan of a stream, except that every buffer has room for the whole sequence.
"""

import textwrap
from collections.abc import Iterator

from spirula.compiler.graph import Filter, Graph
from spirula.compiler.loops.machine import WHOLE_SEQUENCES
from spirula.compiler.loops.plan import Call, Memories, Slot
from spirula.compiler.targets.c.interface import Interface, name_list
from spirula.compiler.targets.c.source import LINE, STACK_BYTES, Writer, c_type, element_of
from spirula.ops.codegen import c

_ROWS = 16  # a buffer's steps are a multiple of this, so that the next one starts on a cache line
_SPARE_ROWS = 24  # a tile, and then a vector, may reach past the last step


def to_labeller(graph: Graph, interface: Interface, frame: int) -> dict[str, str]:
    """The text of the header and of the source, by their file names.

    The graph reads `frame` samples a step, and its answer is its last step.
    """
    writer = _Labeller(graph, interface, frame)
    return {f"{interface.stem}.h": writer.header(), f"{interface.stem}.c": writer.source()}


class _Labeller(Writer):
    """The caller's memory holds the filters' states, then the buffers, then the input in frames."""

    def __init__(self, graph: Graph, interface: Interface, frame: int) -> None:
        super().__init__(graph, interface, WHOLE_SEQUENCES)
        self._frame, self._input = frame, interface.inputs[0]
        self._offsets = [0]  # in bytes a row
        for buffer in self._plan.arrays:
            self._offsets.append(self._offsets[-1] + buffer.pitch * buffer.type.size)
        kept = (item for arrays in self._memories.values() for item in arrays.items())
        self._state = [(name, element_of(x), -(-x.nbytes // LINE) * LINE) for name, x in kept]
        self._state_bytes = sum(size for *_, size in self._state)

    def _signature(self) -> str:
        given = f"void *work, const {self._input.element} *in, size_t samples, float *logits"
        return f"int {self._interface.name}_label({given})"

    def header(self) -> str:
        interface, framed = self._interface, 4 * self._input.width * (self._frame > 1)
        facts = interface.facts
        return interface.fill(
            "labeller.h",
            notes=textwrap.indent("\n".join(textwrap.fill(x, 97) for x in facts.notes), " * "),
            inputs=self._input.width // self._frame,
            outputs=interface.outputs[0].width,
            names="\n".join(name_list(f"{interface.prefix}_OUTPUT_NAMES", facts.output_names)),
            sample_rate=f"{facts.sample_rate or 0:.12g}",
            weight_bytes=self._weight_bytes(),
            stack_bytes=STACK_BYTES,
            fixed_bytes=LINE + self._state_bytes,
            row_bytes=self._offsets[-1] + framed,
            frame=self._frame,
            spare=_SPARE_ROWS + _ROWS,
            label="\n".join(c.wrapped(f"{self._signature()};", 0)),
        )

    def _entry_points(self) -> list[str]:
        name, prefix = self._interface.name, self._interface.prefix
        fields = [f"    {c_type(type)} {x}[{size // type.size}];" for x, type, size in self._state]
        body = [
            "if (!samples) return -1;",
            f"const ptrdiff_t steps = (ptrdiff_t)((samples - 1) / {self._frame} + 1);",
            f"const ptrdiff_t rows = (steps + {_SPARE_ROWS + _ROWS - 1}) / {_ROWS} * {_ROWS};",
            "memories *state = (memories *)memset(aligned(work), 0, sizeof *state);",
            *(
                f"{c_type(x.type)} *buffer_{i} = ({c_type(x.type)} *){self._after_state(start)};"
                for i, (x, start) in enumerate(zip(self._plan.arrays, self._offsets, strict=False))
            ),
            *(self._fill_last_frame() if self._frame > 1 else ()),
            *(line for call in self._plan.calls for line in self._call(call)),
            "int best = 0;",
            f"for (int i = 0; i < {prefix}_OUTPUTS; i++) {{",
            "    if (logits[i] - logits[i] != 0) return -1;",
            "    if (logits[i] > logits[best]) best = i;",
            "}",
            "return best;",
        ]
        lines = (part for line in body for part in c.wrapped(line, 1))
        return [
            "\n".join(["typedef struct {", *fields, "} memories;"]),
            "\n".join([*c.wrapped(f"{self._signature()} {{", 0), *lines, "}"]),
            f"size_t {name}_work_size(size_t samples) {{ return {prefix}_WORK_BYTES(samples); }}\n",
        ]

    @staticmethod
    def _after_state(row_bytes: int) -> str:
        return f"(void *)((char *)(state + 1) + {row_bytes} * rows)"

    def _fill_last_frame(self) -> list[str]:
        inputs = f"{self._interface.prefix}_INPUTS"
        return [
            "/* The last sample is held, to fill the last frame. */",
            f"float *frames = (float *){self._after_state(self._offsets[-1])};",
            f"memcpy(frames, in, samples * {inputs} * sizeof *in);",
            f"for (size_t i = samples * {inputs}; i < (size_t)steps * {self._input.width}; i++)",
            f"    frames[i] = frames[i - {inputs}];",
            "in = frames;",
        ]

    def _call(self, call: Call) -> Iterator[str]:
        kinds = [x.routine.node for x in call.arguments if isinstance(x, Memories)]
        if call is self._plan.calls[-1]:
            last = self._from_step(call, "(steps - 1)")[0]
            yield f"{self._function(call.kernel)}({last}, logits, 1);"
        elif any(isinstance(node, Filter) for node in kinds):  # its level must move this often
            span, given = Filter.SPAN, ", ".join(self._from_step(call, "t"))
            yield f"for (ptrdiff_t t = 0; t < steps; t += {span})"
            count = f"steps - t < {span} ? steps - t : {span}"
            yield f"    {self._function(call.kernel)}({given}, {count});"
        else:
            yield f"{self._function(call.kernel)}({', '.join(self._from_step(call, ''))}, steps);"

    def _from_step(self, call: Call, step: str) -> list[str]:
        """A call's arguments, with each buffer moved on by so many steps."""
        given = []
        for x in call.arguments:
            if isinstance(x, Slot):
                terms = f"buffer_{x.buffer.index}", x.column, step and f"{step} * {x.buffer.pitch}"
                given.append(" + ".join(str(term) for term in terms if term))
            else:
                given += self._arguments(x, call)
        return given
