"""Sharing work among the processes that `torchrun` or `accelerate launch` started.

All draw the same batch and each takes its own rows, so any number of them computes what one would.
"""

import os
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from spirula.errors import SpirulaError
from spirula.ops import process_count

Rows = TypeVar("Rows", bound=Any)
Value = TypeVar("Value")

# Launchers give the number of processes in one of these.
_SIZES = "WORLD_SIZE", "PMI_SIZE", "OMPI_COMM_WORLD_SIZE", "MV2_COMM_WORLD_SIZE"


def join(device: torch.device) -> None:
    """Join the process group, if there is one, with the backend that suits the device."""
    if all(os.environ.get(name, "1") == "1" for name in _SIZES):
        return
    if device.index is not None and int(os.environ.get("LOCAL_WORLD_SIZE", "1")) > 1:
        raise SpirulaError(f"Several processes cannot share {device}. With cuda, each has its own.")
    from accelerate import PartialState  # one process need not wait for this import

    PartialState(cpu=device.type == "cpu")


def index() -> int:
    return dist.get_rank() if process_count() > 1 else 0


def own_slice() -> slice:
    return slice(index(), None, process_count())


def own(rows: Rows) -> Rows:
    """Return this process's shard of the rows. Shards do not overlap, and may be empty."""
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
    """The mean of every process's values. Its gradient is right once averaged over processes."""
    if process_count() == 1:
        return values.mean()
    part = values.sum()
    whole, size = total(torch.stack([part, part.new_full((), values.numel())]))
    result: Tensor = (whole + process_count() * (part - part.detach())) / size
    return result


def agree(value: Value) -> Value:
    """Broadcast the first process's value to all of them. It also acts as a barrier."""
    values = [value]
    if process_count() > 1:
        dist.broadcast_object_list(values)
    return values[0]


def sharing_gradients(model: nn.Module) -> Callable[[Iterator[Tensor]], Iterator[Tensor]]:
    """A wrapper for iterators of losses, after whose `backward` all processes have one gradient."""
    if process_count() == 1:
        return iter
    # A step may leave parts of the model out, such as the members that are not in training.
    shared = DistributedDataParallel(_NextLoss(model), find_unused_parameters=True)
    return lambda losses: iter(partial(shared, losses), None)


class _NextLoss(nn.Module):
    """DDP watches one `forward`, and a task reaches its model by many methods. This wraps them."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model
        # DDP prints a warning if it seeks unused weights and finds none, so this one is never used.
        self.unused = nn.Parameter(next(model.parameters()).new_zeros(1))

    def forward(self, losses: Iterator[Tensor]) -> Tensor | None:
        return next(losses, None)
