"""From a module's `forward` to code that runs it one block at a time.

forward -> tracing/ -> graph.py -> passes.py -> targets/ (cpu, eager torch, ONNX, C)
"""
