"""Sharing work among the processes that `torchrun` or `accelerate launch` started.

All draw the same batch and each takes its own rows, so any number of them computes what one would.
"""

from collections.abc import Iterable
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn

from spirula.errors import SpirulaError
from spirula.ops import process_count

Rows = TypeVar("Rows", bound=Any)


def index() -> int:
    return dist.get_rank() if process_count() > 1 else 0


def own_slice() -> slice:
    return slice(index(), None, process_count())


def own(rows: Rows) -> Rows:
    """This process's share. No row is in two shares, and a share may be empty."""
    share: Rows = rows[own_slice()]
    return share


def own_batch(rows: Rows) -> Rows:
    if len(rows) < process_count():
        raise SpirulaError(
            f"A batch of {len(rows)} cannot be shared among {process_count()} processes. "
            "Make it larger."
        )
    return own(rows)


def total(value: Tensor) -> Tensor:
    """The sum over processes, without a gradient."""
    value = value.detach().clone()
    if process_count() > 1:
        dist.all_reduce(value)
    return value


def mean(values: Tensor) -> Tensor:
    """The mean of every process's values. Its gradient is this process's part of the whole."""
    if process_count() == 1:
        return values.mean()
    part = values.sum()
    whole, size = total(torch.stack([part, part.new_full((), values.numel())]))
    result: Tensor = (whole + (part - part.detach())) / size
    return result


def synchronize(model: nn.Module) -> None:
    """Add up the gradients, and give every process the first one's buffers."""
    if process_count() > 1:
        _sum_in_place(weight.grad for weight in model.parameters() if weight.grad is not None)
        for buffer in model.buffers():
            if buffer.is_floating_point():
                dist.broadcast(buffer, 0)


def _sum_in_place(tensors: Iterable[Tensor]) -> None:
    parts = list(tensors)
    flat = total(torch.cat([part.flatten() for part in parts]))
    for part, values in zip(parts, flat.split([part.numel() for part in parts]), strict=True):
        part.copy_(values.view(part.shape))
