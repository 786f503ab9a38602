"""Trained models on live data."""

from spirula.stream.stream import Stream

__all__ = ["Stream"]
