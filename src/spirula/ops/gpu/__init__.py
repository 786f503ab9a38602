"""Triton kernels. Only `dispatch.py` imports them, on first use."""
