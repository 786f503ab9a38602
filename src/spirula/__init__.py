"""Sequence models that train in parallel and then run as an exact, real-time stream."""

from importlib import import_module
from typing import TYPE_CHECKING

from spirula.errors import SpirulaError

if TYPE_CHECKING:
    from spirula.layers import RTF, Layer, Sequential, detach_state, reset_rows, select_rows
    from spirula.models import SignalModel, load, save
    from spirula.ops import backend
    from spirula.stream import Stream

__all__ = [
    "RTF",
    "Layer",
    "Sequential",
    "SignalModel",
    "SpirulaError",
    "Stream",
    "backend",
    "detach_state",
    "load",
    "reset_rows",
    "save",
    "select_rows",
]


def __getattr__(name: str) -> object:
    """Names load on first use, so that the command line can answer without importing torch."""
    if name in __all__:
        for package in ("ops", "layers", "models", "stream"):
            module = import_module(f"spirula.{package}")
            if name in module.__all__:
                return getattr(module, name)
    raise AttributeError(f"module 'spirula' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
