"""Attention on torch's fused kernels, which never store the weights."""

import torch.nn.functional as F
from torch import Tensor

from spirula.ops.reference import snail as reference


def attend(qkv: Tensor, first: Tensor, heads: int, key_size: int, sees_all: bool) -> Tensor:
    """`sees_all` promises that every step is a query and `first` is zero, which needs no mask."""

    def read(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        values, size = v.shape[3], -(-max(k.shape[3], v.shape[3]) // 8) * 8  # as they need
        q, k, v = (F.pad(part, (0, size - part.shape[3])).contiguous() for part in (q, k, v))
        mask = None if sees_all else ~reference.hidden_steps(qkv.shape[1], first)
        y = F.scaled_dot_product_attention(q, k, v, mask, is_causal=sees_all, scale=1.0)
        return y[..., :values]

    return reference.attend_by(read, qkv, first, heads, key_size)
