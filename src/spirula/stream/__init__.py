"""Trained models on live data, here or in another runtime."""

from spirula.stream.export import export_c, export_lv2, export_onnx
from spirula.stream.stream import Stream

__all__ = ["Stream", "export_c", "export_lv2", "export_onnx"]
