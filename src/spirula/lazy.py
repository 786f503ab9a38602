"""Public names that load on first use, so that the command line answers without importing torch."""

import sys
from collections.abc import Callable
from importlib import import_module


def lazy_names(package: str, *homes: str) -> Callable[[str], object]:
    """A package's `__getattr__`. It seeks the names of `__all__` in these modules, in order."""

    def find(name: str) -> object:
        if name in sys.modules[package].__all__:
            for home in homes:
                if hasattr(module := import_module(f"{package}.{home}"), name):
                    setattr(sys.modules[package], name, getattr(module, name))  # seek it only once
                    return getattr(module, name)
        raise AttributeError(f"module {package!r} has no attribute {name!r}")

    return find
