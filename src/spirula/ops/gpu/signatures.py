"""The types of kernels that keep memos, which torch's compiler reads before Triton is imported."""

from typing import Protocol

import torch
from torch import Tensor


class Convolution(Protocol):
    @staticmethod
    def forward(
        x: Tensor, taps: Tensor, lengths: Tensor | None, reset: Tensor | None
    ) -> tuple[Tensor, Tensor, Tensor, Tensor]: ...

    @staticmethod
    def backward(
        dy: Tensor, norms: Tensor, blurred: Tensor, ends: Tensor, x: Tensor, taps: Tensor,
        lengths: Tensor | None, reset: Tensor | None,
    ) -> tuple[Tensor, Tensor]: ...  # fmt: skip


class FoldedKernel(Protocol):
    @staticmethod
    def forward(
        a: Tensor, b: Tensor, h0: Tensor, period: int, length: int, dtype: torch.dtype
    ) -> tuple[Tensor, Tensor]: ...

    @staticmethod
    def backward(
        dtaps: Tensor, memo: Tensor, a: Tensor, b: Tensor, h0: Tensor, period: int, length: int,
        dtype: torch.dtype,
    ) -> tuple[Tensor, Tensor, Tensor]: ...  # fmt: skip
