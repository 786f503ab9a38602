"""A state is a value: nested tuples of tensors, batch first. These work on any layer's."""

from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

import torch
from torch import Tensor

from spirula.errors import SpirulaError

State: TypeAlias = tuple[Any, ...]


def map_state(function: Callable[[Tensor], Tensor], state: State) -> State:
    return tuple(
        function(part) if isinstance(part, Tensor) else map_state(function, part) for part in state
    )


def leaves(state: State) -> Iterator[Tensor]:
    for part in state:
        yield from [part] if isinstance(part, Tensor) else leaves(part)


def detach_state(state: State) -> State:
    """The same values with no history, for truncated backpropagation."""
    return map_state(Tensor.detach, state)


def select_rows(state: State, rows: Tensor) -> State:
    """The given rows, in that order. A row may be taken twice."""
    return map_state(lambda part: part[rows], state)


def reset_rows(state: State, rows: Tensor) -> State:
    """Put the rows marked in the boolean `rows` (batch,) at rest, which is all zeros."""

    def clear(part: Tensor) -> Tensor:
        if not isinstance(rows, Tensor) or rows.dtype != torch.bool or rows.shape != part.shape[:1]:
            raise SpirulaError(f"rows must be a boolean tensor of shape ({len(part)},).")
        return part.masked_fill(rows.to(part.device).view(-1, *[1] * (part.dim() - 1)), 0)

    return map_state(clear, state)
