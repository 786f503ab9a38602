"""Sequence models that train in parallel and then run as an exact, real-time stream."""

from importlib import import_module
from typing import TYPE_CHECKING

from spirula.errors import SpirulaError

if TYPE_CHECKING:
    from spirula.layers import (
        RTF,
        AttentionBlock,
        CausalConv1d,
        DenseBlock,
        Layer,
        Sequential,
        TCBlock,
        detach_state,
        reset_rows,
        select_rows,
    )
    from spirula.models import SNAIL, FewShotModel, SignalModel, load, save
    from spirula.ops import backend
    from spirula.stream import Stream, export_onnx
    from spirula.tasks.learner import Learner

__all__ = [
    "RTF",
    "SNAIL",
    "AttentionBlock",
    "CausalConv1d",
    "DenseBlock",
    "FewShotModel",
    "Layer",
    "Learner",
    "Sequential",
    "SignalModel",
    "SpirulaError",
    "Stream",
    "TCBlock",
    "backend",
    "detach_state",
    "export_onnx",
    "load",
    "reset_rows",
    "save",
    "select_rows",
]


def __getattr__(name: str) -> object:
    """Names load on first use, so that the command line can answer without importing torch."""
    if name in __all__:
        for package in ("ops", "layers", "models", "stream", "tasks.learner"):
            module = import_module(f"spirula.{package}")
            if hasattr(module, name):
                return getattr(module, name)
    raise AttributeError(f"module 'spirula' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
