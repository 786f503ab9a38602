"""Sequence layers that give the same result on whole sequences, in chunks and step by step."""

from spirula.layers.attention import AttentionBlock
from spirula.layers.base import Layer
from spirula.layers.composite import Composite, Through
from spirula.layers.convolution import CausalConv1d, DenseBlock, ShortConv, TCBlock
from spirula.layers.mean import RunningMean
from spirula.layers.norm import Norm
from spirula.layers.plain import call_linear, is_plain
from spirula.layers.rtf import RTF
from spirula.layers.sequential import Sequential
from spirula.layers.state import State, detach_state, map_state, reset_rows, select_rows

__all__ = [
    "RTF",
    "AttentionBlock",
    "CausalConv1d",
    "Composite",
    "DenseBlock",
    "Layer",
    "Norm",
    "RunningMean",
    "Sequential",
    "ShortConv",
    "State",
    "TCBlock",
    "Through",
    "call_linear",
    "detach_state",
    "is_plain",
    "map_state",
    "reset_rows",
    "select_rows",
]
