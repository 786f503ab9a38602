"""Functions on any layer's state, which is nested tuples of tensors with the batch first."""

from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

import torch
from torch import Tensor

from spirula.errors import SpirulaError

State: TypeAlias = tuple[Any, ...]


def map_state(function: Callable[[Tensor], Tensor], state: State) -> State:
    """Apply a function to every tensor in a state.

    Args:
        function: A function from a tensor to a tensor. Each has the shape (batch, ...).
        state: The state of any layer.

    Returns:
        A new state with the same nesting.
    """
    return tuple(
        function(part) if isinstance(part, Tensor) else map_state(function, part) for part in state
    )


def leaves(state: State) -> Iterator[Tensor]:
    for part in state:
        yield from [part] if isinstance(part, Tensor) else leaves(part)


def detach_state(state: State) -> State:
    """Cut a state off from the autograd graph, for truncated backpropagation through time.

    Args:
        state: The state of any layer.

    Returns:
        A state with the same values, through which no gradient flows.

    Example:
        >>> import torch
        >>> from spirula import RTF, detach_state
        >>> layer = RTF(4, 8, 64)
        >>> state = layer.init_state(2)
        >>> for x in torch.randn(2, 300, 4).split(100, dim=1):
        ...     y, state = layer.chunk(x, detach_state(state))
        ...     y.square().mean().backward()
    """
    return map_state(Tensor.detach, state)


def select_rows(state: State, rows: Tensor) -> State:
    """Reorder, drop or copy the sequences of a batch in a state, as a beam search does.

    Args:
        state: The state of any layer.
        rows: Indices into the batch, of shape (new batch,). An index may appear more than once.

    Returns:
        The state of those sequences, in that order.

    Example:
        >>> import torch
        >>> from spirula import RTF, select_rows
        >>> layer = RTF(4, 8, 64)
        >>> state = select_rows(layer.init_state(2), torch.tensor([1, 1, 0]))
        >>> layer.step(torch.randn(3, 4), state)[0].shape
        torch.Size([3, 4])
    """
    return map_state(lambda part: part[rows], state)


def reset_rows(state: State, rows: Tensor) -> State:
    """Make some sequences of a batch forget their past.

    Args:
        state: The state of any layer.
        rows: A boolean mask of shape (batch,), true for the sequences to reset.

    Returns:
        A new state, which is zero for those sequences and unchanged for the others.

    Example:
        >>> import torch
        >>> from spirula import CausalConv1d, reset_rows
        >>> layer = CausalConv1d(1, 1)
        >>> _, state = layer.step(torch.ones(2, 1), layer.init_state(2))
        >>> reset_rows(state, torch.tensor([True, False]))[0].flatten()
        tensor([0., 1.])
    """

    def clear(part: Tensor) -> Tensor:
        if not isinstance(rows, Tensor) or rows.dtype != torch.bool or rows.shape != part.shape[:1]:
            raise SpirulaError(f"rows must be a boolean tensor of shape ({len(part)},).")
        return part.masked_fill(rows.to(part.device).view(-1, *[1] * (part.dim() - 1)), 0)

    return map_state(clear, state)
