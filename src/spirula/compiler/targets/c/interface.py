"""What the caller of exported C sees: its names, its ports and its header."""

import math
import re
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass, field
from importlib import resources
from string import Template
from typing import NamedTuple

import torch

from spirula.compiler.builder import graph_type
from spirula.compiler.tracing import Port
from spirula.errors import SpirulaError
from spirula.ops.codegen import FLOAT32, INT32, Type
from spirula.ops.codegen.c import wrapped


@dataclass
class Facts:
    """What a model knows of its data."""

    input_names: Sequence[str] = ()
    output_names: Sequence[str] = ()
    sample_rate: float | None = None  # in hertz
    latency: int = 0  # frames by which the outputs lag the data that it was fitted to
    notes: list[str] = field(default_factory=list)  # our own sentences, never a user's text


class Channel(NamedTuple):
    """One argument of `process`."""

    name: str
    macro: str  # of its width
    width: int
    type: Type
    port: Port

    @property
    def element(self) -> str:
        return "float" if self.type == FLOAT32 else "int32_t"


class Interface:
    def __init__(
        self, stem: str, inputs: Sequence[Port], outputs: Sequence[Port], facts: Facts
    ) -> None:
        words = re.findall(r"[A-Za-z0-9]+", stem)
        if not re.fullmatch(r"[A-Za-z0-9_. +-]+", stem) or not words:
            raise SpirulaError(
                f"Cannot name C after {stem!r}. Use ASCII letters, digits, spaces and _ . + -"
            )
        self.stem, self.facts = stem, facts
        self.name = "_".join(["model"] * words[0][0].isdigit() + words)
        self.prefix = self.name.upper()
        self.inputs = self._channels(inputs, "in", "INPUTS")
        self.outputs = self._channels(outputs, "out", "OUTPUTS")

    def _channels(self, ports: Sequence[Port], name: str, macro: str) -> list[Channel]:
        channels = []
        for i, port in enumerate(ports):
            number, is_whole = f"_{i}" if i else "", graph_type(port.dtype) == torch.int64
            sizes = math.prod(port.shape), INT32 if is_whole else FLOAT32
            channels.append(Channel(name + number, f"{self.prefix}_{macro}{number}", *sizes, port))
        return channels

    @property
    def parameters(self) -> str:
        """Those of `process`, but for the count of frames."""
        inputs = (f"const {x.element} *{x.name}" for x in self.inputs)
        outputs = (f"{y.element} *{y.name}" for y in self.outputs)
        return ", ".join([f"{self.name}_state *state", *inputs, *outputs])

    def fill(self, template: str, **words: object) -> str:
        """The text of one of the files in templates/."""
        text = (resources.files(__package__) / "templates" / f"{template}.in").read_text()
        return Template(text).substitute(words, name=self.name, PREFIX=self.prefix)

    def header(self, fields: Sequence[str], **sizes: int) -> str:
        """`sizes` are the bytes of the state, the weights and the stack."""
        facts, ports = self.facts, self.inputs + self.outputs
        notes = "\n".join(textwrap.fill(note, 97) for note in facts.notes)
        channels = [
            *(f"#define {x.macro} {x.width} /* {_meaning(x)} */" for x in ports),
            *name_list(f"{self.prefix}_INPUT_NAMES", facts.input_names),
            *name_list(f"{self.prefix}_OUTPUT_NAMES", facts.output_names),
        ]
        process = wrapped(f"void {self.name}_process({self.parameters}, size_t frames);", 0)
        return self.fill(
            "header.h",
            notes=textwrap.indent(notes, " * "),
            channels="\n".join(channels),
            sample_rate=f"{facts.sample_rate or 0:.12g}",
            latency=facts.latency,
            fields=textwrap.indent("\n".join(fields), "    "),
            process="\n".join(process),
            **sizes,
        )


def _meaning(channel: Channel) -> str:
    kind = "floats" if channel.type == FLOAT32 else "whole numbers"
    if channel.port.is_held:
        return f"{kind} in `{channel.name}`, which hold for a whole call"
    return f"{kind} in a frame of `{channel.name}`"


def name_list(macro: str, names: Sequence[str]) -> list[str]:
    listed = "".join(f"    {string(name)}, \\\n" for name in names)
    return [f"#define {macro} {{ \\\n{listed}}}"] if names else []


def string(text: str) -> str:
    """A literal of the text in UTF-8. Escapes keep out quotes, trigraphs and line breaks."""
    data = text.encode(errors="backslashreplace")
    plain = (chr(n) if 32 <= n < 127 and chr(n) not in '"\\?' else f"\\{n:03o}" for n in data)
    return f'"{"".join(plain)}"'
