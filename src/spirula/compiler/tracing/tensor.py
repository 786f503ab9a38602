"""The tensor that `forward` is given. Every op on it is recorded, by a rule or else by trial."""

import inspect
import linecache
import sys
from collections.abc import Callable
from contextvars import ContextVar
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from spirula.compiler.builder import Builder
from spirula.compiler.tracing import movement
from spirula.compiler.tracing.decompositions import DECOMPOSITIONS
from spirula.compiler.tracing.rules import RULES, FinalState, cast, values_of
from spirula.compiler.tracing.signals import NoRuleError, Signal, UnstreamableError
from spirula.compiler.tracing.stepwise import stepwise
from spirula.errors import SpirulaError

_LIBRARIES = str(Path(torch.__file__).parent), str(Path(__file__).parents[2])
_ALIASES = {
    **{"truediv": "div", "true_divide": "div", "divide": "div", "rtruediv": "rdiv"},
    **{"radd": "add", "rmul": "mul", "multiply": "mul", "subtract": "sub", "negative": "neg"},
    **{"iadd": "add_", "isub": "sub_", "imul": "mul_", "itruediv": "div_", "idiv": "div_"},
    **{"getitem": "indexing", "ipow": "pow_", "absolute": "abs", "special_expit": "sigmoid"},
}
_BRANCHES = tuple, list, dict
_SIZES = frozenset({"shape", "size"})
# These read a tensor's shape and type, and none of its values.
_FACTS = _SIZES | frozenset(
    {"dim", "ndim", "ndimension", "dtype", "device", "layout", "numel", "nelement", "len", "hash"}
    | {"stride", "element_size", "requires_grad", "grad_fn", "grad", "get_device", "names", "repr"}
    | {"zeros_like", "ones_like", "empty_like", "full_like", "new_zeros", "new_ones", "new_empty"}
    | {"new_full", "new_tensor", "result_type", "itemsize", "storage_offset", "format"}
)
_CASTS = frozenset(
    {"to", "type", "type_as", "float", "double", "half", "bfloat16", "long", "cpu", "cuda"}
    | {"contiguous", "detach", "data", "clone", "requires_grad_", "as_tensor"}
)


class TraceError(SpirulaError):
    """The model has no stream."""

    def __init__(self, problem: str) -> None:
        super().__init__(f"Cannot stream this model: {problem}.")


class Recording:
    """One run of `forward` on traced tensors."""

    def __init__(self) -> None:
        self.build, self.depth = Builder(), 0
        self.thresholds: dict[int, str] = {}  # lengths that the user's code compared its own with

    def run(self, name: str, record: Callable[[], Any], otherwise: Callable[[], Any]) -> Any:
        """Traced results from `record`. If it fails, they are those of `otherwise`, and spoiled.

        A spoiled value is refused only where it reaches an output, so that it may be logged.
        """
        if self.depth:  # inside a decomposition, which is blamed as a whole
            return _map(wrap, record())
        self.build.origin, self.depth = locate(name), 1
        try:
            return _map(wrap, record())
        except UnstreamableError as error:
            problem = f"{self.build.origin} {error}"
            return _map(lambda x: spoil(x, problem), otherwise())
        finally:
            self.depth = 0


recording: ContextVar[Recording] = ContextVar("recording")


def locate(name: str) -> str:
    """The op, with the module that it is in and the user's line that led to it."""
    frame: Any = sys._getframe(1)
    module = ""
    while frame and frame.f_code.co_name != "run_forward":
        path = frame.f_code.co_filename
        if not path.startswith(_LIBRARIES):
            text = linecache.getline(path, frame.f_lineno).strip()
            return f"{name}{module} at {path}:{frame.f_lineno}" + (f" (`{text}`)" if text else "")
        if not module and frame.f_code.co_name == "forward":
            owner = frame.f_locals.get("self")
            module = f" in {type(owner).__name__}" if isinstance(owner, nn.Module) else ""
        frame = frame.f_back
    return name + module


class Length(int):
    """The size of a time axis. It notes what it is compared with, so both sides can be traced."""

    _excess = 0  # over the input's length

    def _shifted(self, by: Any, result: Any) -> Any:
        if type(by) is not int or result is NotImplemented:
            return result
        (length := Length(result))._excess = self._excess + by
        return length

    def __add__(self, other: Any) -> Any:
        return self._shifted(other, int.__add__(self, other))

    def __sub__(self, other: Any) -> Any:
        return self._shifted(-other, int.__sub__(self, other))

    def _note(self, other: Any) -> int:
        if type(other) in (int, float) and not sys._getframe(2).f_code.co_filename.startswith(
            _LIBRARIES
        ):
            active = recording.get(None)
            if active and abs(other) < 2**40:
                active.thresholds.setdefault(int(other) - self._excess, locate("a comparison"))
        return int(self)

    # fmt: off
    def __lt__(self, other: Any) -> Any: return self._note(other) < other
    def __le__(self, other: Any) -> Any: return self._note(other) <= other
    def __gt__(self, other: Any) -> Any: return self._note(other) > other
    def __ge__(self, other: Any) -> Any: return self._note(other) >= other
    def __eq__(self, other: Any) -> Any: return self._note(other) == other
    def __ne__(self, other: Any) -> Any: return self._note(other) != other
    # fmt: on

    __radd__, __hash__ = __add__, int.__hash__


class Traced(Tensor):
    signal: Signal | None  # None once it is spoiled
    example: Tensor
    problem: str
    is_final_state = False

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = _name_of(func), kwargs or {}
        if name in _FACTS or name.startswith("is_") or (name == "type" and len(args) == 1):
            result = func(*map(example_of, args), **_map(example_of, kwargs))
            return (
                _with_lengths(args[0], result, *args[1:], *kwargs.values())
                if name in _SIZES
                else result
            )
        if (active := recording.get(None)) is None:  # it was kept after the trace
            return func(*_map(example_of, args), **_map(example_of, kwargs))
        if name == "setitem":
            name, func = "assignment_", _assign
        elif name.endswith("_") and name not in _CASTS:
            func = getattr(Tensor, name[:-1], None) or _on_a_copy(func)
        elif kwargs.get("inplace"):
            name, kwargs = name + "_", kwargs | {"inplace": False}
        else:
            return _apply(active, name, func, args, kwargs)
        # Nothing is changed in place. The name is bound to the new value instead.
        result = _apply(active, name[:-1], func, args, kwargs)
        if isinstance(args[0], Traced) and isinstance(result, Traced):
            vars(args[0]).update(vars(result.to(args[0].dtype)))
            return args[0]
        if name not in ("add_", "sub_", "mul_", "div_"):
            raise TraceError(
                f"{locate(name[:-1])} writes into a tensor that is not made from the input"
            )
        return result


def _assign(x: Tensor, index: Any, value: Any) -> Tensor:
    y = x.clone()
    y[index] = value
    return y


def _on_a_copy(func: Callable[..., Any]) -> Callable[..., Any]:
    return lambda x, *given, **named: func(x.clone(), *given, **named)


@cache
def _name_of(func: Any) -> str:
    name: str = func.__self__.__name__ if func.__name__ == "__get__" else func.__name__
    name = name.strip("_") if name.startswith("__") else name
    return _ALIASES.get(name, name)


@cache
def _signature(function: Callable[..., Any]) -> inspect.Signature:
    return inspect.signature(function)


def _call(function: Callable[..., Any], *given: Any, **named: Any) -> Any:
    """Arguments that a rule does not know are left to the next way of recording the op."""
    try:
        return function(*given, **named)
    except TypeError:
        try:
            _signature(function).bind(*given, **named)
        except TypeError:
            raise NoRuleError from None
        raise


def _apply(active: Recording, name: str, func: Any, args: Any, kwargs: Any) -> Any:
    def on_example() -> Any:
        result = func(*_map(example_of, args), **_map(example_of, kwargs))
        leaves = result if isinstance(result, tuple | list) else [result]
        if not all(isinstance(leaf, Tensor) for leaf in leaves):
            raise TraceError(f"{locate(name)} reads the values of a tensor into Python")
        return result

    traced: list[Traced] = []
    _map(lambda x: traced.append(x) if isinstance(x, Traced) else None, (args, kwargs))
    if name in ("view_as", "reshape_as", "expand_as", "type_as", "to"):  # only the first counts
        args, traced = (args[0], *_map(example_of, args[1:])), traced[: isinstance(args[0], Traced)]
    if not traced:
        return on_example()
    for x in traced:
        if x.signal is None:
            if x.is_final_state and name == "detach":
                return x
            return _map(lambda y: spoil(y, x.problem), on_example())  # noqa: B023
    if name == "where" and getattr(func, "__objclass__", None) and len(args) == 3:
        args, func = (args[1], args[0], args[2]), torch.where  # the method has another order

    def record() -> Any:
        given, named = _map(signal_of, args), _map(signal_of, kwargs)
        is_alone = len(traced) == 1 and args and traced[0] is args[0]
        try:
            if name in _CASTS and is_alone:
                values = on_example()
                is_same = values.dtype == args[0].dtype and name != "clone"
                return args[0] if is_same else cast(active.build, given[0], values)
            if name in movement.NAMES and is_alone:
                return movement.move(
                    active.build,
                    given[0],
                    lambda x: func(x, *_map(_beside(x), given[1:]), **named),
                    name,
                )
            if name in RULES:
                return _call(RULES[name], active.build, *given, **named)
        except NoRuleError:
            pass
        try:
            if name in DECOMPOSITIONS:
                return _call(DECOMPOSITIONS[name], *args, **kwargs)
        except NoRuleError:
            pass
        return stepwise(active.build, func, (given, named), on_example())

    return active.run(name, record, on_example)


def _beside(x: Tensor) -> Callable[[Any], Any]:
    return lambda index: index.to(x.device) if isinstance(index, Tensor) else index


def _map(function: Callable[[Any], Any], tree: Any) -> Any:
    """Torch's own pytree would take most of a trace's time."""
    if type(tree) is dict:
        return tree and {key: _map(function, item) for key, item in tree.items()}
    if not isinstance(tree, _BRANCHES) or isinstance(tree, torch.Size | dict):
        return function(tree)
    items = [_map(function, x) if isinstance(x, _BRANCHES) else function(x) for x in tree]
    return type(tree)(*items) if hasattr(tree, "_fields") else type(tree)(items)


def example_of(x: Any) -> Any:
    return x.example if isinstance(x, Traced) else int(x) if isinstance(x, Length) else x


def signal_of(x: Any) -> Any:
    return x.signal if isinstance(x, Traced) else example_of(x)


def _shell(values: Tensor) -> Traced:
    """A tensor of another subclass cannot become one of ours, and only its sizes are read here."""
    plain = values if type(values) is Tensor else torch.empty(values.shape, dtype=values.dtype)
    return plain.as_subclass(Traced)


def wrap(x: Any) -> Any:
    if isinstance(x, FinalState):
        origin = recording.get().build.origin
        state = spoil(x.values, f"the last state of {origin} is used, which needs the whole length")
        state.is_final_state = True
        return state
    if not isinstance(x, Signal):
        return x
    traced = _shell(x.values)
    traced.signal, traced.example = x, values_of(x)
    return traced


def spoil(values: Tensor, problem: str) -> Traced:
    traced = _shell(values)
    traced.signal, traced.example, traced.problem = None, values, problem
    return traced


def _with_lengths(x: Traced, size: Any, axis: int | None = None) -> Any:
    if (
        x.signal is None
        or x.signal.steps.is_held
        or sys._getframe(2).f_code.co_filename.startswith(_LIBRARIES)
    ):
        return size
    times = x.signal.steps.times
    sizes = [Length(n) if np.ptp(times, i).max() else n for i, n in enumerate(x.example.shape)]
    return torch.Size(sizes) if axis is None else sizes[axis]
