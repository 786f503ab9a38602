"""Layers that obey the law: any split into chunks and steps gives the result of one `forward`."""

from spirula.layers.attention import AttentionBlock
from spirula.layers.base import Composite, Layer
from spirula.layers.convolution import CausalConv1d, DenseBlock, ShortConv, TCBlock
from spirula.layers.mean import RunningMean
from spirula.layers.norm import Norm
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
    "detach_state",
    "map_state",
    "reset_rows",
    "select_rows",
]
