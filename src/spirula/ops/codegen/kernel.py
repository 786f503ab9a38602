"""A recorded kernel, which Python or another kernel calls."""

import functools
import hashlib
from collections.abc import Callable
from typing import Any, ParamSpec

import numpy as np
from torch import Tensor

from spirula.ops.codegen.control import as_argument
from spirula.ops.codegen.llvm import Printer
from spirula.ops.codegen.values import INT64, Body, record, recording

Sizes = ParamSpec("Sizes")


class Kernel:
    """It is compiled, or read from the cache, when it is first run. It releases the GIL."""

    def __init__(self, name: str, build: Callable[[], None], description: str = "") -> None:
        self.name, self.description, self.body = name.lstrip("_"), description, Body()
        token = recording.set(self.body)
        try:
            build()
        finally:
            recording.reset(token)

    def __call__(self, *arguments: Any) -> None:
        """Run on numbers, tensors and arrays. Inside another kernel, record a call instead.

        A tensor or array stands for its address, and None for a null one. Strides are ignored.
        """
        if recording.get() is None:
            self.run(*map(_address, arguments))
            return
        pairs = zip(arguments, self.body.parameters, strict=True)
        record("call", INT64, *(as_argument(x, own.type) for x, own in pairs), detail=self)

    @functools.cached_property
    def run(self) -> Callable[..., None]:
        """The call with the least overhead. It takes only numbers, and addresses as numbers."""
        from spirula.ops.codegen import jit

        return jit.python_function(self.address, tuple(x.type for x in self.body.parameters))

    @functools.cached_property
    def address(self) -> int:
        """Where the compiled C function is."""
        from spirula.ops.codegen import jit

        printer = self._printer
        callees = {callee.symbol: callee.address for callee in printer.callees}
        return jit.load(self.symbol, printer.module(self.symbol), callees)

    @functools.cached_property
    def symbol(self) -> str:
        """A name that follows from the code, so that the cache is never stale."""
        return f"{self.name}_{hashlib.sha256(self._printer.module('').encode()).hexdigest()[:24]}"

    @functools.cached_property
    def _printer(self) -> Printer:
        return Printer(self.body)


def kernel(build: Callable[Sizes, None]) -> Callable[Sizes, Kernel]:
    """Make a function that builds a kernel return it, once for each set of its arguments."""

    @functools.wraps(build)
    def make(*sizes: Sizes.args, **named: Sizes.kwargs) -> Kernel:
        return Kernel(build.__name__, lambda: build(*sizes, **named), build.__doc__ or "")

    cached: Any = functools.lru_cache(maxsize=1024)(make)
    return cached  # type: ignore[no-any-return]


def _address(x: Any) -> Any:
    if isinstance(x, Tensor):
        return x.data_ptr()
    return x.ctypes.data if isinstance(x, np.ndarray) else x or 0
