"""What one cell of a table is: a number, a time, a gap or text."""

import math
import re
from collections.abc import Sequence
from enum import IntEnum, auto
from functools import lru_cache


class Kind(IntEnum):
    EMPTY = auto()
    GAP = auto()  # a word for a missing value
    NUMBER = auto()
    TIME = auto()  # a date, a time of day, or both
    TEXT = auto()


VALUES = (Kind.NUMBER, Kind.TIME)

UNIT = (
    r"(?:[pnuµμmcdhkMG]?(?:s|V|A|W|Wh|Hz|m|g|N|Nm|Pa|bar|l|L|Ω|[Oo]hm|rad)|°[CF]?|deg[CF]?|[CFK%]"
    r"|min|h|sec|rpm|RPM|ppm|ppb|psi|dB\w?|lx|lux)(?:[/*·]\w{1,4})?[²³]?"
)
_UNIT_WORD = r"(?i:(?:milli|micro)?(?:sec(?:ond)?|volt|amp(?:ere)?|watt|degree|met[er]{2})s?)"
UNIT_NAME = re.compile(rf"{UNIT}|{_UNIT_WORD}|\[.*\]|\(.*\)|-+|S|TS|RN|Smp|Avg|Sequence")

# These two are also given to Polars, whose expressions cannot look ahead.
COMMENT = r"\s*(?:#|%|//)"
SUMMARY = (
    r"(?i:\W*(?:(?:grand |sub)?totals?|sum(?:me)?|mean|average|avg|median|m(?:ax|in)(?:imum)?|count"
    r"|st(?:d|andard)?[. ]*dev(?:iation)?|std|sd|rms|variance|gesamt|mittelwert|moyenne)\W*$)"
)

DATE = (
    r"\d{4}[-/.]\d\d?[-/.]\d\d?|\d\d?[-/.]\d\d?[-/.](?:\d{4}|\d\d)"
    r"|\d\d?[- ][A-Za-z]{3,9}[- ](?:\d{4}|\d\d)|[A-Za-z]{3,9} \d\d?,? \d{4}"
)
CLOCK = r"\d{1,3}:\d\d(?::\d\d)?(?:[.,]\d+)?(?: ?[AaPp][Mm])?(?: ?(?:Z|UTC|[+-]\d\d(?::?\d\d)?))?"

_TIME = re.compile(rf"(?:{DATE})(?:(?:T|,? +|_){CLOCK})?|{CLOCK}")
_GAP = re.compile(
    r"[+-]?(nan|inf(inity)?)|n/?a|<na>|nat|null|none|\?|-+|#(n/a|nv|[a-z/0]+[!?]|##+)|err(or)?|ovf"
    r"|overload|overflow",
    re.IGNORECASE,
)
_SPACED = "\N{NO-BREAK SPACE}\N{NARROW NO-BREAK SPACE}\N{THIN SPACE}'\u2019"
_NUMBER = re.compile(
    r"(?P<sign>[-+\N{MINUS SIGN}]?)"
    r"(?P<digits>\d+(?:[.,]\d+|\.)?|[.,]\d+"
    rf"|\d{{1,3}}(?P<group>[.,{_SPACED}])\d{{3}}(?:(?P=group)\d{{3}})*(?:(?!(?P=group))[.,]\d+)?)"
    r"(?P<exponent>(?:[eE][-+\N{MINUS SIGN}]?|D[-+])\d+)?"  # Fortran writes a D
    rf"\s?(?P<unit>{UNIT})?"
)
_MAY_BE_THOUSANDS = re.compile(r"[1-9]\d{0,2}[.,]\d{3}")
_NARROW = {ord(char) + 0xFEE0: char for char in "+-.,0123456789"}  # from East Asian full width
_ZEROS = _NARROW | str.maketrans("123456789", "0" * 9)
_TRUTHS = {"true": 1.0, "false": 0.0}
_OTHER_MARK = {".": ",", ",": "."}


def kind_of(cell: str) -> Kind:
    return _kind_of_shape(cell[:200].translate(_ZEROS))


def kinds_of(cells: Sequence[str]) -> list[Kind]:
    """Return `kind_of` each cell, faster than one by one."""
    shapes = "\n".join(cells).translate(_ZEROS).split("\n")
    return list(map(_kind_of_shape, shapes) if len(shapes) == len(cells) else map(kind_of, cells))


@lru_cache(4096)
def _kind_of_shape(shape: str) -> Kind:
    if not (shape := shape[:200].strip()):
        return Kind.EMPTY
    if _NUMBER.fullmatch(shape):
        return Kind.NUMBER
    if _TIME.fullmatch(shape):
        return Kind.TIME
    return Kind.GAP if _GAP.fullmatch(shape) else Kind.TEXT


def is_comment(cell: str) -> bool:
    """Whether this starts a comment, and is not a spreadsheet's error such as #N/A."""
    return bool(re.match(COMMENT, cell)) and kind_of(cell) is Kind.TEXT


def unit_of(cell: str) -> str:
    number = _NUMBER.fullmatch(cell.strip())
    return (number and number["unit"]) or ""


def groups_thousands(cell: str) -> bool:
    """Whether a point or a comma surely separates thousands, as in 1,234.5."""
    number = _NUMBER.fullmatch(cell.strip())
    return number is not None and number["group"] in _OTHER_MARK


def certain_mark(cell: str) -> str | None:
    """The decimal mark that a number proves. 1,234 proves none, as it may be a whole number."""
    number = _NUMBER.fullmatch(cell.strip())
    if not number or (_MAY_BE_THOUSANDS.fullmatch(number["digits"]) and not number["exponent"]):
        return None
    if number["group"] in _OTHER_MARK:
        return _OTHER_MARK[number["group"]]
    return next((mark for mark in ".," if mark in number["digits"]), None)


def plain_numbers(cells: Sequence[str], mark: str | None = ".") -> list[float] | None:
    """Return the cells' values quickly, or None if one of them needs `to_number`."""
    text = "".join(cells)
    if "_" in text or (mark == "," and "." in text):  # Python would accept both
        return None
    try:
        values = list(map(float, (x.replace(",", ".") for x in cells) if mark == "," else cells))
    except ValueError:
        return None
    return None if math.inf in values or -math.inf in values else values


def to_number(cell: str, mark: str | None = ".", unit: str = "", grouped: bool = False) -> float:
    """Return a cell's value, or NaN for a gap. Anything else raises a `ValueError` with advice.

    `mark` is the table's decimal mark, if that is known. `unit` may follow the number, and
    `grouped` says that the column is known to separate thousands.
    """
    if plain := plain_numbers([cell], mark):
        return plain[0]
    if (truth := _TRUTHS.get(cell.strip().lower())) is not None:
        return truth
    number = _NUMBER.fullmatch(cell.strip().translate(_NARROW))
    if not number or number["unit"] not in (None, unit):
        if kind_of(cell) in (Kind.EMPTY, Kind.GAP) and "inf" not in cell.lower():
            return math.nan
        raise ValueError("it must be a plain, finite number")
    digits, other = number["digits"], _OTHER_MARK[mark or "."]
    is_grouped = number["group"] == other or (grouped and _MAY_BE_THOUSANDS.fullmatch(digits))
    if (other in digits and not is_grouped) or number["group"] == (mark or "."):
        raise ValueError(
            "the decimal marks disagree across the table, so use points throughout"
            if mark
            else "its comma is ambiguous, so use decimal points and no thousands separators"
        )
    digits = re.sub(f"[{other}{_SPACED}]", "", digits).replace(",", ".")
    text = f"{number['sign']}{digits}{number['exponent'] or ''}".replace("\N{MINUS SIGN}", "-")
    if math.isinf(value := float(text.replace("D", "e"))):
        raise ValueError("it must be a plain, finite number")
    return value
