"""Padding and resets."""

import torch
import torch.nn.functional as F
from torch import Tensor


def clear_padding(x: Tensor, lengths: Tensor | None) -> Tensor:
    """x (batch, time, ...) with zeros from each row's length on."""
    if lengths is None:
        return x
    padding = torch.arange(x.shape[1], device=x.device) >= lengths[:, None]
    return x.masked_fill(padding[(..., *(None,) * (x.dim() - 2))], 0)


def last_true(flags: Tensor) -> Tensor:
    """For each step of flags (batch, time, ...), the latest step so far that is set, or -1."""
    steps = torch.arange(flags.shape[1], device=flags.device)
    return torch.where(flags, steps[(..., *(None,) * (flags.dim() - 2))], -1).cummax(1).values


def ages(start: Tensor, time: int, lengths: Tensor | None, reset: Tensor | None) -> Tensor:
    """(batch, 1 + time): the inputs each row has read since rest, before and after each step."""
    steps = torch.arange(time + 1, device=start.device)
    read = steps if lengths is None else torch.minimum(steps, lengths[:, None])
    if reset is None:
        return start[:, None] + read
    latest = last_true(F.pad(clear_padding(reset, lengths), (1, 0)))
    return torch.where(latest < 0, start[:, None] + read, read - latest + 1)


def recent(joined: Tensor, size: int, lengths: Tensor | None, age: Tensor | None = None) -> Tensor:
    """(batch, size, channels): the last real inputs of a history of `size` joined to a chunk.

    Inputs from before a reset, which came `age` (batch,) steps ago, are zeroed.
    """
    steps = torch.arange(size, device=joined.device)
    if lengths is None:
        kept = joined[:, joined.shape[1] - size :]
    else:
        index = (lengths[:, None] + steps)[..., None]
        kept = joined.gather(1, index.expand(-1, -1, joined.shape[2]))
    return (
        kept.clone()
        if age is None
        else kept.masked_fill((steps < size - age[:, None])[..., None], 0)
    )
