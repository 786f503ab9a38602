"""What a column's name says of its role."""

import re

from spirula.data.selection import loose

SECONDS = {
    **dict.fromkeys(["s", "sec", "secs", "second", "seconds"], 1.0),
    **dict.fromkeys(["ms", "msec", "millis", "milliseconds"], 1e-3),
    **dict.fromkeys(["us", "μs", "usec", "micros", "microseconds"], 1e-6),
    "ns": 1e-9,
    **dict.fromkeys(["min", "minutes"], 60.0),
    **dict.fromkeys(["h", "hr", "hours"], 3600.0),
    **dict.fromkeys(["d", "days"], 86400.0),
}
_TIME = re.compile(
    r"(?:(?:elapsed|relative|rel|test|date|unix|epoch)[ _.]*)?"
    r"(?P<word>time[ _]?stamp|time|t|elapsed|epoch|zeit|temps|tiempo|время|時間|时间|x_value|x-axis"
    r"|seconds?|millis|micros)"
    rf"(?:[ _/(\[,]+(?:in )?(?P<unit>{'|'.join(SECONDS)})[)\]]?)?"
)
_LABEL = re.compile(r"(class[ _]?)?labels?|class|target|y")
_IDENTIFIER = re.compile(
    r"(.*[\W_])?(id|idx|index|name|no|nr|number)\.?|unnamed: 0(\.\d+)?|__index_level_\d__|#"
    r"|(sample|subject|patient|participant|user|trial|run|row|record|series|case|file)(id|name)?"
    r"|date|time|timestamp|notes?|comments?|remarks?|fold|split|session"
)
_MARKER = re.compile(r"(.*[\W_])?(id|marker|mark|event|flag|status|state|tag|mode|code|label)s?")
_CHANNELS = re.compile(r"source|channels?|signals?")


def is_time(name: str) -> bool:
    """A capital T alone is a temperature."""
    return name.strip() != "T" and _TIME.fullmatch(loose(name)) is not None


def seconds_in(name: str) -> float | None:
    """The seconds in a unit of time, or in the unit that a time column's name gives."""
    match = _TIME.fullmatch(name := loose(name))
    return SECONDS.get((match["unit"] or match["word"]) if match else name.strip("[]()"))


def is_label(name: str) -> bool:
    return _LABEL.fullmatch(loose(name).strip("# ")) is not None


def is_identifier(name: str) -> bool:
    """Whether a column tells sequences apart or describes them, and so holds no sample."""
    return _IDENTIFIER.fullmatch(loose(name)) is not None


def is_marker(name: str) -> bool:
    """Whether a column may well have words among its numbers."""
    return _MARKER.fullmatch(loose(name)) is not None


def lists_channels(name: str) -> bool:
    """Whether this starts the row in which an instrument's settings name its channels."""
    return _CHANNELS.fullmatch(loose(name)) is not None
