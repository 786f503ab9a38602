"""Layers that obey the law: any split into chunks and steps gives the result of one `forward`."""

from spirula.layers.base import Composite, Layer
from spirula.layers.rtf import RTF
from spirula.layers.sequential import Sequential
from spirula.layers.state import State, detach_state, map_state, reset_rows, select_rows

__all__ = [
    "RTF",
    "Composite",
    "Layer",
    "Sequential",
    "State",
    "detach_state",
    "map_state",
    "reset_rows",
    "select_rows",
]
