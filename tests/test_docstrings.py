"""Every public name documents its arguments, shapes and result, and its example runs."""

import dataclasses
import doctest
import importlib
import inspect
import re

import docstring_parser
import pytest

PACKAGES = ["spirula", "spirula.layers", "spirula.models", "spirula.tasks", "spirula.estimators"]
READERS = {
    "spirula.data.records": ["open_record", "read_blocks", "read_record", "write_blocks"],
    "spirula.data.classes": ["read_classes", "read_queries"],
    "spirula.data.images": ["prepare_image"],
    "spirula.data.sequences.listops": ["write_listops"],
}
ARRAY = re.compile(r"Tensor|ndarray|ArrayLike")
SHAPE = re.compile(r"\(.*,.*\)|shape", re.DOTALL)


def is_ours(thing):
    return getattr(thing, "__module__", "").startswith("spirula")


def public_names():
    """Each public class and function, under the first name that reaches it."""
    modules = {name: importlib.import_module(name).__all__ for name in PACKAGES} | READERS
    found = {}
    for module, names in modules.items():
        for name in names:
            if is_ours(thing := getattr(importlib.import_module(module), name)):
                found.setdefault(thing, f"{module}.{name}")
    return {name: thing for thing, name in found.items()}


def public_members(kind):
    """The methods and properties that Spirula defines. Torch's and scikit-learn's have docs."""
    foreign = {name for base in kind.__mro__ if not is_ours(base) for name in vars(base)}
    for name in {name for base in kind.__mro__ if is_ours(base) for name in vars(base)}:
        if not name.startswith("_") and (name == "forward" or name not in foreign):
            member = getattr(kind, name, None)
            is_code = inspect.isroutine(member) or isinstance(member, property)
            is_generated = re.fullmatch(r"set_\w+_request", name)  # by scikit-learn
            if is_code and not is_generated and ":meta private:" not in str(inspect.getdoc(member)):
                yield name, member


def described_arguments(thing, parsed):
    entries = list(parsed.params)
    if dataclasses.is_dataclass(thing):  # each field has a docstring of its own
        for base in filter(dataclasses.is_dataclass, thing.__mro__):
            entries += docstring_parser.parse_from_object(base).params
    return {
        name.strip(" *\\"): entry.description or ""
        for entry in entries
        for name in entry.arg_name.split(",")
    }


def gaps(thing):
    """What the docstring of a class, function, method or property lacks."""
    text = thing.__doc__ if inspect.isclass(thing) else inspect.getdoc(thing)
    if not text:
        return ["a docstring"]
    if isinstance(thing, property):
        is_array = ARRAY.search(str(inspect.signature(thing.fget).return_annotation))
        return ["its shape"] if is_array and not SHAPE.search(text) else []
    if inspect.isclass(thing) and issubclass(thing, Exception):
        return []
    parsed = docstring_parser.google.parse(text)
    described, lacks = described_arguments(thing, parsed), []
    is_inherited = inspect.isclass(thing) and not is_ours(thing.__init__)
    signature = inspect.Signature() if is_inherited else inspect.signature(thing)
    for name, parameter in signature.parameters.items():
        if name != "self" and not described.get(name):
            lacks.append(f"the argument {name}")
        elif ARRAY.search(str(parameter.annotation)) and not SHAPE.search(described[name]):
            lacks.append(f"the shape of {name}")
    if not inspect.isclass(thing) and signature.return_annotation not in (None, "None"):
        if not parsed.returns:
            lacks.append("a Returns section")
        elif ARRAY.search(str(signature.return_annotation)):
            result = f"{parsed.returns.type_name} {parsed.returns.description}"
            lacks += [] if SHAPE.search(result) else ["the shape of its result"]
    return lacks


PUBLIC = public_names()
MAIN = [
    name
    for name in PUBLIC
    if re.fullmatch(r"spirula\.(\w+|estimators\.\w+|tasks\.fit_\w+)", name) and "Error" not in name
]


@pytest.mark.parametrize("name", PUBLIC)
def test_a_public_name_is_documented(name):
    thing = PUBLIC[name]
    has_methods = inspect.isclass(thing) and not dataclasses.is_dataclass(thing)
    members = dict(public_members(thing)) if has_methods else {}
    lacks = {"it": gaps(thing)} | {key: gaps(member) for key, member in members.items()}
    if name in MAIN and ">>>" not in (thing.__doc__ or ""):
        lacks["it"].append("an example")
    lines = [f"{key} lacks {', '.join(parts)}" for key, parts in sorted(lacks.items()) if parts]
    if lines:
        pytest.fail(f"{name}: {'; '.join(lines)}", pytrace=False)


def test_gaps_are_found():
    def scale(x: "Tensor", factor: float) -> "Tensor":  # noqa: F821
        """Multiply a signal.

        Args:
            x: The signal.
        """

    assert gaps(scale) == ["the shape of x", "the argument factor", "a Returns section"]
    assert gaps(lambda: None) == ["a docstring"]


def examples():
    for name, thing in PUBLIC.items():
        own = vars(thing) if inspect.isclass(thing) else {}
        parts = {f"{name}.{key}": getattr(thing, key) for key in own if not key.startswith("_")}
        for label, part in ({name: thing} | parts).items():
            if ">>>" in (part.__doc__ or ""):
                yield pytest.param(part.__doc__, id=label)


@pytest.mark.parametrize("text", list(examples()))
def test_an_example_runs(text, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    example = doctest.DocTestParser().get_doctest(text, {}, "example", None, 0)
    assert not doctest.DocTestRunner(optionflags=doctest.ELLIPSIS).run(example).failed
