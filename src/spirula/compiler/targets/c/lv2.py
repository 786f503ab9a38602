"""The sources of an LV2 plug-in around exported C."""

import torch

from spirula.compiler.targets.c.interface import Channel, Interface
from spirula.errors import SpirulaError
from spirula.ops.codegen import FLOAT32

_MOST_PORTS = 64


def to_lv2(interface: Interface) -> dict[str, str]:
    """The text of each file but the model's own two. Held inputs become knobs."""
    if not interface.facts.sample_rate:
        raise SpirulaError(
            "A plug-in must know its sample rate, and this model was not fitted to audio. "
            "Give it with --sample-rate (sample_rate=)."
        )
    channels = interface.inputs + interface.outputs
    if any(x.type != FLOAT32 for x in channels):
        raise SpirulaError("A plug-in reads and writes sound, and this model has token ids.")
    if (count := sum(x.width for x in channels)) > _MOST_PORTS:
        raise SpirulaError(f"A plug-in has at most {_MOST_PORTS} channels, not {count}.")
    ports = [*(port for x in channels for port in _ports(x, x in interface.inputs)), _LATENCY]
    described = (f"[\n        lv2:index {i} ;\n{text}\n    ]" for i, text in enumerate(ports))
    span = "done, count", "0, 1"  # a knob has one value
    reads = (
        f"read_ports(port, self->{x.name}, {x.macro}, {span[x.port.is_held]})"
        for x in interface.inputs
    )
    checks = (f"is_finite(self->{y.name}, count * {y.macro})" for y in interface.outputs)
    writes = (
        f"write_ports(port, self->{y.name}, {y.macro}, done, count, fine)"
        for y in interface.outputs
    )
    words = {
        "ports": " , ".join(described),
        "port_count": len(ports),
        "frames": "\n".join(f"    float {x.name}[BLOCK * {x.macro}];" for x in channels),
        "arguments": ", ".join(f"self->{x.name}" for x in channels),
        "reads": "\n".join(f"        port = {call};" for call in reads),
        "checks": " &&\n            ".join(checks),
        "writes": "\n".join(f"        port = {call};" for call in writes),
    }
    files = "Makefile", "manifest.ttl", "lv2-plugin.c"
    return {file: interface.fill(file, **words) for file in files}


_LATENCY = """\
        a lv2:OutputPort, lv2:ControlPort ;
        lv2:symbol "latency" ; lv2:name "Latency" ;
        lv2:designation lv2:latency ; lv2:portProperty lv2:reportsLatency, lv2:integer"""


def _ports(channel: Channel, is_input: bool) -> list[str]:
    """A knob's range is 0 to 1, or wider if the example's values are."""
    ports, port = [], channel.port
    seen = (
        torch.zeros(1, channel.width)
        if port.seen is None
        else port.seen.reshape(-1, channel.width).float()
    )
    for i, values in enumerate(seen.T.tolist()):
        symbol = channel.name + (f"_channel_{i + 1}" if channel.width > 1 else "")
        way, rate = "Input" if is_input else "Output", "Control" if port.is_held else "Audio"
        lines = [
            f"a lv2:{way}Port, lv2:{rate}Port",
            f'lv2:symbol "{symbol}"',
            f'lv2:name "{symbol}"',
        ]
        if port.is_held:
            bounds = {"default": values[0], "minimum": min(0, *values), "maximum": max(1, *values)}
            lines += [f"lv2:{word} {value:e}" for word, value in bounds.items()]
        text = " ;\n".join(f"        {line}" for line in lines)
        ports.append(text)
    return ports
