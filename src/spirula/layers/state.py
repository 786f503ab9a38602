"""A state is a value: nested tuples of tensors, batch first. These work on any layer's."""

from collections.abc import Callable
from typing import Any, TypeAlias

import torch
from torch import Tensor

from spirula import ops

State: TypeAlias = tuple[Any, ...]


def map_state(function: Callable[[Tensor], Tensor], state: State) -> State:
    return tuple(
        function(part) if isinstance(part, Tensor) else map_state(function, part) for part in state
    )


def detach_state(state: State) -> State:
    """The same values with no history, for truncated backpropagation."""
    return map_state(Tensor.detach, state)


def select_rows(state: State, rows: Tensor) -> State:
    """The given rows, in that order. A row may be taken twice."""
    return map_state(lambda part: part[rows], state)


def reset_rows(state: State, rows: Tensor) -> State:
    """Put the rows marked in the boolean `rows` (batch,) at rest, which is all zeros."""

    def clear(part: Tensor) -> Tensor:
        return part.masked_fill(rows.to(part.device).view(-1, *[1] * (part.dim() - 1)), 0)

    return map_state(clear, state)


def ages(start: Tensor, time: int, lengths: Tensor | None, reset: Tensor | None) -> Tensor:
    """(batch, 1 + time): the inputs each row has read since rest, before and after each step."""
    steps = torch.arange(time + 1, device=start.device)
    read = steps if lengths is None else torch.minimum(steps, lengths[:, None])
    if reset is None:
        return start[:, None] + read
    latest = ops.last_true(torch.nn.functional.pad(ops.clear_padding(reset, lengths), (1, 0)))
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
