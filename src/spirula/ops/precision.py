"""The types that ops compute in."""

import torch
from torch import Tensor


def cast(x: Tensor, dtype: torch.dtype) -> Tensor:
    return x if x.dtype == dtype else x.to(dtype)  # a needless call shows in a small layer's time


def working_dtype(dtype: torch.dtype) -> torch.dtype:
    """Half types are computed in float32."""
    return torch.float64 if dtype == torch.float64 else torch.float32


def working(x: Tensor) -> Tensor:
    return cast(x, working_dtype(x.dtype))


def wide_dtype(device: torch.device) -> torch.dtype:
    """The type of filters and their states. Slow poles need float64, which Apple's GPUs lack."""
    return torch.float32 if device.type == "mps" else torch.float64


def taps_dtype(x: Tensor) -> torch.dtype:
    """The type of taps for which every prefix of a convolution with x is exact on its own scale."""
    return torch.float32 if x.dtype.itemsize == 2 and x.is_cuda else wide_dtype(x.device)


def widen(x: Tensor) -> Tensor:
    return cast(x, wide_dtype(x.device))


def in_float64(x: Tensor) -> Tensor:
    """On its own device if that has float64, and otherwise on the CPU."""
    return (x if wide_dtype(x.device) == torch.float64 else x.cpu()).double()
