"""Stacks of layers, and their folders on disk."""

from spirula.models.block import Block
from spirula.models.folder import load, save
from spirula.models.signal import SignalModel

__all__ = ["Block", "SignalModel", "load", "save"]
