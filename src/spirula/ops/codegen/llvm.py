"""A kernel's record as LLVM's text."""

import struct
from typing import Any

import numpy as np

from spirula.ops.codegen.values import BOOL, Body, Type, Value

_ARITHMETIC = {"add": "add", "sub": "sub", "mul": "mul", "div": "sdiv", "rem": "srem"}
_BITWISE = ("and", "or", "xor", "shl", "lshr")
_COMPARISONS = {"lt": ("olt", "slt"), "le": ("ole", "sle"), "eq": ("oeq", "eq")}


def spell(type: Type) -> str:
    if type.kind == "float":
        name = "float" if type.bits == 32 else "double"
    else:
        name = "ptr" if type.kind == "pointer" else f"i{type.bits}"
    return name if type.lanes == 1 else f"<{type.lanes} x {name}>"


def _suffix(type: Type) -> str:
    name = f"{'f' if type.kind == 'float' else 'i'}{type.bits}"
    return name if type.lanes == 1 else f"v{type.lanes}{name}"


def _literal(number: Any, type: Type) -> str:
    if type.lanes > 1:
        element = type.vector(1)
        if np.isscalar(number):
            return f"splat ({spell(element)} {_literal(number, element)})"
        return f"<{', '.join(f'{spell(element)} {_literal(x, element)}' for x in number)}>"
    if type.kind == "float":
        with np.errstate(over="ignore"):
            rounded = np.float32(number) if type.bits == 32 else number
        return f"0x{struct.pack('>d', rounded).hex()}"
    if type.kind == "pointer":
        return f"inttoptr (i64 {number} to ptr)"
    half = 1 << (type.bits - 1)
    return str((int(number) + half) % (2 * half) - half)


def _conversion(source: Type, target: Type) -> str:
    is_signed = source.bits > 8
    if "pointer" in (source.kind, target.kind):
        return "ptrtoint" if source.kind == "pointer" else "inttoptr"
    if source.kind == target.kind == "float":
        return "fpext" if target.bits > source.bits else "fptrunc"
    if source.kind == "float":
        return "fptosi"
    if target.kind == "float":
        return "sitofp" if is_signed else "uitofp"
    return "trunc" if target.bits < source.bits else "sext" if is_signed else "zext"


class Printer:
    """Variables are stack slots here, which LLVM turns into registers."""

    def __init__(self, body: Body) -> None:
        self.callees: list[Any] = []
        self._names = {value: f"%p{index}" for index, value in enumerate(body.parameters)}
        self._declarations: dict[str, None] = {}
        self._slots: list[str] = []
        self._lines: list[str] = []
        self._signature = ", ".join(map(self._typed, body.parameters))
        self._block(body.statements)

    def module(self, symbol: str) -> str:
        head = f'define void @"{symbol}"({self._signature}) nounwind "probe-stack"="inline-asm" {{'
        return "\n".join([*self._declarations, head, *self._slots, *self._lines, "ret void", "}"])

    def _name(self, value: Value) -> str:
        return _literal(value.detail, value.type) if value.op == "constant" else self._names[value]

    def _typed(self, value: Value) -> str:
        return f"{spell(value.type)} {self._name(value)}"

    def _block(self, statements: list[Value]) -> None:
        for value in statements:
            name = self._names[value] = f"%v{len(self._names)}"
            if value.op == "named":
                self._names[value] = self._name(value.operands[0])
            elif value.op == "loop":
                self._loop(value, name)
            elif value.op == "if":
                self._branch(value, name)
            elif effect := self._effect(value, name):
                self._lines.append(effect)
            else:
                self._lines.append(f"{name} = {self._expression(value, name)}")

    def _loop(self, value: Value, name: str) -> None:
        (start, stop, step), label = map(self._name, value.operands), name[1:]
        self._slots.append(f"{name}.slot = alloca i64")
        self._lines += [
            f"store i64 {start}, ptr {name}.slot\nbr label {name}.test\n{label}.test:",
            f"{name} = load i64, ptr {name}.slot",
            f"{name}.more = icmp {'sgt' if step.startswith('-') else 'slt'} i64 {name}, {stop}",
            f"br i1 {name}.more, label {name}.body, label {name}.end\n{label}.body:",
        ]
        self._block(value.detail[1])
        self._lines += [
            f"{name}.next = add nsw i64 {name}, {step}\nstore i64 {name}.next, ptr {name}.slot",
            f"br label {name}.test\n{label}.end:",
        ]

    def _branch(self, value: Value, name: str) -> None:
        condition = self._typed(value.operands[0])
        self._lines.append(f"br {condition}, label {name}.then, label {name}.else")
        for label, block in zip(("then", "else"), value.detail, strict=True):
            self._lines.append(f"{name[1:]}.{label}:")
            self._block(block)
            self._lines.append(f"br label {name}.end")
        self._lines.append(f"{name[1:]}.end:")

    def _call(self, result: str, function: str, arguments: list[str], flags: str = "") -> str:
        types = (x[: x.index(">") + 1] if x[0] == "<" else x.split()[0] for x in arguments)
        self._declarations[f"declare {result} @{function}({', '.join(types)})"] = None
        return f"call {flags} {result} @{function}({', '.join(arguments)})"

    def _effect(self, value: Value, name: str) -> str:
        """The text of an instruction that has no result, or else nothing."""
        type, op = value.type, value.op
        if op not in ("store", "set", "variable", "local", "call", "call_address", "prefetch"):
            return ""
        given = [self._typed(x) for x in value.operands]
        match op:
            case "store" if len(given) == 3:
                arguments = [given[1], given[0], "i32 1", given[2]]
                return self._call("void", f"llvm.masked.store.{_suffix(type)}.p0", arguments)
            case "store":
                return f"store {given[1]}, {given[0]}, align {type.size}"
            case "set":
                return f"store {given[1]}, ptr {self._name(value.operands[0])}"
            case "variable":
                self._slots.append(f"{name} = alloca {spell(type)}")
                return f"store {given[0]}, ptr {name}"
            case "local":
                _, element, count = value.detail
                self._slots.append(f"{name} = alloca [{count} x {spell(element)}], align 64")
                return ";"
            case "call":
                self.callees.append(value.detail)
                return self._call("void", value.detail.symbol, given)
            case "call_address":
                function = f"{name} = inttoptr {given[0]} to ptr"
                return f"{function}\ncall void {name}({', '.join(given[1:])})"
        return self._call("void", "llvm.prefetch.p0", [given[0], "i32 0", "i32 3", "i32 1"])

    def _expression(self, value: Value, name: str) -> str:
        op, type, operands = value.op, value.type, value.operands
        result, given = spell(type), [self._typed(x) for x in operands]
        source, last = operands[0].type, self._name(operands[-1])
        is_float = source.kind == "float"
        if op in _ARITHMETIC:
            return f"{f'f{op} contract' if is_float else _ARITHMETIC[op]} {given[0]}, {last}"
        if op in _BITWISE:
            return f"{op} {given[0]}, {last}"
        if op in _COMPARISONS:
            test = _COMPARISONS[op][not is_float]
            return f"{'fcmp' if is_float else 'icmp'} {test} {given[0]}, {last}"
        match op:
            case "offset":
                return f"getelementptr {spell(value.detail)}, {given[0]}, {given[1]}"
            case "load" if len(given) == 2:
                arguments = [given[0], "i32 1", given[1], f"{result} zeroinitializer"]
                return self._call(result, f"llvm.masked.load.{_suffix(type)}.p0", arguments)
            case "load":
                return f"load {result}, {given[0]}, align {type.size}"
            case "get":
                return f"load {result}, ptr {last}"
            case "fetch_add":
                return f"atomicrmw add {given[0]}, {given[1]} seq_cst"
            case "not":
                return f"xor {given[0]}, {_literal(-1, type)}"
            case "neg":
                return f"fneg {given[0]}" if is_float else f"sub {result} zeroinitializer, {last}"
            case "abs" | "sqrt" | "fma":
                intrinsic = "fabs" if op == "abs" else op
                return self._call(result, f"llvm.{intrinsic}.{_suffix(type)}", given)
            case "minimum" | "maximum":
                test = ("fcmp o" if is_float else "icmp s") + ("lt" if op == "minimum" else "gt")
                self._lines.append(f"{name}.test = {test} {given[0]}, {last}")
                return f"select {spell(BOOL.vector(type.lanes))} {name}.test, {', '.join(given)}"
            case "where":
                return f"select {', '.join(given)}"
            case "convert":
                return f"{_conversion(source, type)} {given[0]} to {result}"
            case "view":
                return f"bitcast {given[0]} to {result}"
            case "broadcast":
                self._lines.append(f"{name}.one = insertelement {result} poison, {given[0]}, i32 0")
                picks = f"<{type.lanes} x i32> zeroinitializer"
                return f"shufflevector {result} {name}.one, {result} poison, {picks}"
            case "shuffle":
                picks = _literal(value.detail, Type("int", 32, type.lanes))
                return f"shufflevector {', '.join(given)}, <{type.lanes} x i32> {picks}"
            case "lane":
                return f"extractelement {', '.join(given)}"
            case "sum" if is_float:
                function = f"llvm.vector.reduce.fadd.{_suffix(source)}"
                return self._call(result, function, [f"{result} -0.0", *given], "reassoc")
        kind = {"sum": "add", "any": "or", "max": "fmax" if is_float else "smax"}[op]
        return self._call(result, f"llvm.vector.reduce.{kind}.{_suffix(source)}", given)
