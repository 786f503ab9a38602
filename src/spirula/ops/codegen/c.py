"""A kernel's record as C99 that a person can read.

Its vectors have as many lanes as the compiler's target offers. So a kernel must step through them
by `Lanes`, and may use neither masks nor shuffles.
"""

import math
import re
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from spirula.ops.codegen.c_helpers import Helpers
from spirula.ops.codegen.control import Lanes, scalar
from spirula.ops.codegen.kernel import Kernel
from spirula.ops.codegen.values import INT64, Type, Value

_ATOM, _UNARY, _PRODUCT, _SUM, _LOOSE = range(5)  # from the tightest binding
_OPERATORS = {
    **{"mul": ("*", _PRODUCT), "div": ("/", _PRODUCT), "rem": ("%", _PRODUCT)},
    **{"add": ("+", _SUM), "sub": ("-", _SUM), "and": ("&", _LOOSE), "or": ("|", _LOOSE)},
    **{"shl": ("<<", _LOOSE), "lshr": (">>", _LOOSE)},
    **{"lt": ("<", _LOOSE), "le": ("<=", _LOOSE), "eq": ("==", _LOOSE)},
}
_MEMORY = "memory"
_LONGEST_EXPRESSION, _WIDTH = 72, 100  # characters


def literal(number: float, type: Type) -> str:
    if type.kind != "float":
        return str(int(number))
    with np.errstate(over="ignore"):
        rounded = np.float32(number) if type.bits == 32 else np.float64(number)
    if math.isfinite(rounded):
        return str(rounded) + ("f" if type.bits == 32 else "")
    return "NAN" if math.isnan(rounded) else "INFINITY" if rounded > 0 else "-INFINITY"


def wrapped(line: str, depth: int) -> list[str]:
    """An indented statement. A long one is broken where the fewest brackets are open."""
    lines, indent = [], "    " * depth
    while len(indent + line) > _WIDTH:
        gaps = [
            m.start() for m in re.finditer(r"(?<=,) | (?=[-+*/=?&] )", line[: _WIDTH - len(indent)])
        ]
        if not (gaps := [gap for gap in gaps if gap > _WIDTH // 3]):
            break
        nesting = {i: sum(map(line[:i].count, "([")) - sum(map(line[:i].count, ")]")) for i in gaps}
        gap = min(reversed(gaps), key=nesting.__getitem__)
        lines.append(indent + line[:gap])
        line, indent = line[gap + 1 :], "    " * (depth + 1)
    return [*lines, indent + line]


class _Text(NamedTuple):
    """An expression. One that is the same in every lane stays a scalar for as long as it can."""

    code: str
    binding: int = _ATOM
    is_vector: bool = False
    reads: frozenset[object] = (
        frozenset()
    )  # variables and memory, which a later statement may change
    offset: str = ""  # of an address, whose `code` is the pointer that it starts from

    def within(self, binding: int) -> str:
        return self.code if self.binding <= binding else f"({self.code})"


def function(kernel: Kernel, name: str, helpers: Helpers, qualifiers: str = "static") -> str:
    """The kernel's definition. What it needs is added to `helpers`."""
    printer = _Printer(kernel, helpers)
    summary = kernel.description.split("\n")[0]
    head = "\n".join(wrapped(f"{qualifiers} void {name}({printer.signature}) {{", 0))
    return "\n".join([f"/* {summary} */", head, *printer.lines, "}"])


def _blocks(value: Value) -> list[list[Value]]:
    return [value.detail[1]] if value.op == "loop" else [*value.detail] if value.op == "if" else []


def _walk(statements: list[Value]) -> Iterator[tuple[Value, list[Value]]]:
    for value in statements:
        yield value, statements
        for block in _blocks(value):
            yield from _walk(block)


def _source(value: Value) -> Value:
    """C spreads a scalar over a vector by itself."""
    return _source(value.operands[0]) if value.op == "broadcast" else value


def _operands(value: Value) -> list[Value]:
    return [_source(x) for x in value.operands[value.op == "named" :]]


def _root(address: Value) -> Value:
    return _root(address.operands[0]) if address.op == "offset" else address


class _Printer:
    """`lanes` is given for a named function, whose last value is returned."""

    def __init__(
        self, kernel: Kernel, helpers: Helpers, result: Value | None = None, lanes: str = ""
    ) -> None:
        self.lines: list[str] = []
        self._helpers, self._counts = helpers, Counter[str]()
        self._homes = dict(_walk(kernel.body.statements))
        self._live = self._live_values(result)
        self._users: dict[Value, list[Value]] = {}
        for value in self._live:
            for operand in _operands(value):
                self._users.setdefault(operand, []).append(value)
        is_wide = any(x.type.lanes > 1 and x.type.bits == 64 for x in self._live)
        self._lanes = lanes or ("WIDE_LANES" if is_wide else "LANES")
        self._whole = "ptrdiff_t" if result is None else "int64_t"  # an index, or a float's bits
        self._written = {_root(x.operands[0]) for x in self._live if x.op == "store"}
        self._texts: dict[Value, _Text] = {}
        self._waiting: dict[Value, None] = {}  # not yet printed, as their one user may hold them
        self._depth, self._result = 1, result
        self.signature = ", ".join(map(self._parameter, kernel.body.parameters))
        self._block(kernel.body.statements)
        if result is not None:
            self._line(f"return {self._take(result).code};")

    def _live_values(self, result: Value | None) -> set[Value]:
        """An unused value would be a warning."""
        live, sets = set[Value](), dict[Value, list[Value]]()
        for value in self._homes:
            if value.op == "set":
                sets.setdefault(value.operands[0], []).append(value)
        effects = [x for x in self._homes if x.op in ("store", "loop", "if")]
        stack = effects if result is None else [result]
        while stack:
            if (value := stack.pop()) not in live:
                live.add(value)
                stack += _operands(value) + sets.get(value, [])
        return live

    def _type(self, type: Type, is_vector: bool) -> str:
        if type == INT64.vector(type.lanes) and not is_vector:
            return self._whole
        return self._helpers.type(type, self._lanes if is_vector else "")

    def _type_of(self, value: Value, is_vector: bool) -> str:
        """A vector's comparison has lanes as wide as those that it compared."""
        if value.type.kind != "bool" or not is_vector:
            return self._type(value.type, is_vector)
        while value.type.kind == "bool":
            value = value.operands[0]
        return self._type(Type("int", value.type.bits), True)

    def _fresh(self, name: str) -> str:
        self._counts[name] += 1
        return name if self._counts[name] == 1 else f"{name}_{self._counts[name]}"

    def _pointer(self, address: Value) -> str:
        root = _root(address)
        return (
            f"{'' if root in self._written else 'const '}{self._helpers.type(root.detail[1], '')} *"
        )

    def _parameter(self, value: Value) -> str:
        is_pointer, is_vector = value.op == "pointer", value.type.lanes > 1
        name = self._fresh(value.detail[0] if is_pointer else value.detail)
        self._texts[value] = _Text(name, is_vector=is_vector)
        if value not in self._live:
            self._line(f"(void){name};")
        return (
            self._pointer(value) if is_pointer else self._type(value.type, is_vector) + " "
        ) + name

    def _line(self, line: str) -> None:
        self.lines += wrapped(line, self._depth)

    def _take(self, value: Value) -> _Text:
        if value.op != "constant":
            self._waiting.pop(value, None)
            return self._texts[value]
        if isinstance(value.detail, range):
            return self._call("lanes", value.type, True)
        code = self._lanes if isinstance(value.detail, Lanes) else literal(value.detail, value.type)
        return _Text(code, _UNARY if code[0] == "-" else _ATOM)

    def _declare(self, value: Value) -> None:
        text = self._take(value)
        if value.op == "offset":
            name = self._fresh(f"{self._texts[_root(value)].code}_at")
            self._line(f"{self._pointer(value)}{name} = {_address(text)};")
        else:
            name = self._fresh("index" if value.type == INT64 else "v")
            self._line(f"const {self._type_of(value, text.is_vector)} {name} = {text.code};")
        self._texts[value] = _Text(name, is_vector=text.is_vector)

    def _before_changing(self, place: object) -> None:
        for value in [x for x in self._waiting if place is None or place in self._texts[x].reads]:
            self._declare(value)

    def _block(self, statements: list[Value]) -> None:
        for value in statements:
            if value not in self._live:
                continue
            given = [self._take(x) for x in _operands(value)]
            if value.op in ("store", "variable", "set", "loop", "if"):
                self._statement(value, given)
                continue
            text = self._expression(value, given)
            reads = text.reads.union(*(x.reads for x in given))
            self._texts[value], self._waiting[value] = text._replace(reads=reads), None
            users = self._users.get(value, [])
            is_held = len(users) == 1 and self._homes[users[0]] is statements
            # A loop reads its bounds at every turn.
            is_held = is_held and not (reads and users[0].op == "loop")
            if value is not self._result and not (is_held and len(text.code) < _LONGEST_EXPRESSION):
                self._declare(value)

    def _nested(self, head: str, statements: list[Value]) -> None:
        self._line(head)
        self._depth += 1
        self._block(statements)
        self._depth -= 1

    def _statement(self, value: Value, given: list[_Text]) -> None:
        is_vector = value.type.lanes > 1
        last = self._vector(given[-1], value.type) if is_vector else given[-1]
        changed = {"store": _MEMORY, "set": value.operands[0], "variable": value}.get(value.op)
        self._before_changing(changed)
        match value.op:
            case "store" if is_vector:
                store = self._helper("store", value.type, True)
                self._line(f"{store}({_address(given[0])}, {last.code});")
            case "store":
                self._line(f"{given[0].code}[{given[0].offset or 0}] = {last.code};")
            case "variable":
                self._texts[value] = _Text(name := self._fresh(value.detail), is_vector=is_vector)
                self._line(f"{self._type(value.type, is_vector)} {name} = {last.code};")
            case "set" if last.code != given[0].code:
                self._line(f"{given[0].code} = {last.code};")
            case "loop":
                self._texts[value] = _Text(i := self._fresh(value.detail[0]))
                start, stop, step = given
                onward = f"{i}++" if step.code == "1" else f"{i} += {step.code}"
                head = f"for (ptrdiff_t {i} = {start.code}; {i} < {stop.within(_SUM)}; {onward}) {{"
                self._nested(head, value.detail[1])
                self._counts[value.detail[0]] -= 1
                self._line("}")
            case "if":
                self._nested(f"if ({last.code}) {{", value.detail[0])
                if value.detail[1]:
                    self._nested("} else {", value.detail[1])
                self._line("}")

    def _helper(self, name: str, type: Type, is_vector: bool) -> str:
        spelled = self._type(type, is_vector)
        return self._helpers.function(name, type, self._lanes if is_vector else "", spelled)

    def _call(self, name: str, type: Type, is_vector: bool, *given: _Text) -> _Text:
        arguments = ", ".join(x.code for x in given)
        return _Text(f"{self._helper(name, type, is_vector)}({arguments})", _ATOM, is_vector)

    def _vector(self, text: _Text, type: Type) -> _Text:
        return text if text.is_vector else self._call("splat", type, True, text)

    def _expression(self, value: Value, given: list[_Text]) -> _Text:
        op, type, first = value.op, value.type, given[0]
        is_vector, source = any(x.is_vector for x in given), value.operands[0].type
        if op in _OPERATORS:
            return self._operator(value, *given)
        match op:
            case "offset":
                term = given[1].within(_PRODUCT if given[1].code[0] != "-" else _ATOM)
                index = f"{first.offset} + {term}" if first.offset else given[1].within(_SUM)
                return _Text(first.code, offset=index)
            case "load" if type.lanes > 1:
                loaded = self._call("load", type, True, _Text(_address(first)))
                return loaded._replace(reads=frozenset([_MEMORY]))
            case "load":
                return _Text(f"{first.code}[{first.offset or 0}]", reads=frozenset([_MEMORY]))
            case "get":
                return first._replace(reads=frozenset(value.operands))
            case "neg":
                return _Text(f"-{first.within(_ATOM)}", _UNARY, is_vector)
            case "where" if not first.is_vector:
                a, b = (self._vector(x, type) if is_vector else x for x in given[1:])
                code = f"{first.code} ? {a.within(_SUM)} : {b.within(_SUM)}"
                return _Text(code, _LOOSE, is_vector)
            case "where" | "minimum" | "maximum" | "abs" | "sqrt":
                alike = (self._vector(x, type) if is_vector else x for x in given)
                return self._call(op, type, is_vector, *alike)
            case "sum" | "max":
                whole = self._call(op, source, True, self._vector(first, source))
                return whole._replace(is_vector=False)
            case "convert" if is_vector:
                return _Text(f"CONVERT({first.code}, {self._type(type, True)})", _ATOM, True)
            case "convert":
                return _Text(f"({self._type(type, False)}){first.within(_UNARY)}", _UNARY)
            case "view":
                names = (self._type(one, is_vector) for one in (source, type))
                return _Text(f"{self._helpers.view(*names)}({first.code})", _ATOM, is_vector)
            case "named":
                return _Text(f"{self._named(value, is_vector)}({first.code})", _ATOM, is_vector)
        raise NotImplementedError(f"{op} has no form in C.")

    def _operator(self, value: Value, a: _Text, b: _Text) -> _Text:
        (symbol, binding), is_vector = _OPERATORS[value.op], a.is_vector or b.is_vector
        if value.type.kind == "bool" and value.op in ("and", "or") and not is_vector:
            symbol *= 2
        left, right = a.within(min(binding, _SUM)), b.within(min(binding - 1, _SUM))
        if value.type.kind == "int" and self._result is not None:
            # These work on a float's bits, where C's signed numbers may not overflow.
            unsigned = self._type(Type("unsigned", value.type.bits), is_vector)
            right = f"({unsigned}){b.within(_UNARY)}" if not b.code.isdigit() else b.code
            code = f"({unsigned}){a.within(_UNARY)} {symbol} {right}"
            return _Text(f"({self._type(value.type, is_vector)})({code})", _UNARY, is_vector)
        if value.type.kind == "bool" and is_vector:
            return _Text(f"({self._type_of(value, True)})({left} {symbol} {right})", _UNARY, True)
        return _Text(f"{left} {symbol} {right}", binding, is_vector)

    def _named(self, value: Value, is_vector: bool) -> str:
        """Define the function for this type, once."""
        spelled, results = self._type(value.type, is_vector), []
        name = f"{value.detail.__name__.lstrip('_')}_{spelled}"
        if name not in self._helpers.definitions:
            type = value.type if is_vector else value.type.vector(1)
            body = Kernel(name, lambda: results.append(value.detail(scalar(type, "x"))))
            printer = _Printer(body, self._helpers, results[0], self._lanes)
            head = f"static inline {spelled} {name}({printer.signature}) {{"
            self._helpers.definitions[name] = "\n".join([head, *printer.lines, "}"])
        return name


def _address(text: _Text) -> str:
    return f"&{text.code}[{text.offset}]" if text.offset else text.code
