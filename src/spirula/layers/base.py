"""What every layer offers, and the checks of its input."""

import itertools
from abc import ABC, abstractmethod

import torch
from torch import Tensor, nn

from spirula import ops
from spirula.errors import SpirulaError, check_count
from spirula.layers.state import State, select_rows


class Layer(nn.Module, ABC):
    """A module on (batch, time, channels) that runs whole, in chunks or step by step alike.

    `lengths` (batch,) counts the real steps of each row. The rest is padding: it may hold anything,
    changes nothing, and comes out as zeros. `reset` is a boolean (batch, time): a marked row
    forgets its past before it reads that input.
    """

    in_channels: int | None  # None where any number will do
    out_channels: int | None

    @property
    @abstractmethod
    def receptive_field(self) -> float:
        """How many inputs, the current one included, can reach an output. It may be infinite."""

    @abstractmethod
    def _forward(self, x: Tensor, lengths: Tensor | None, reset: Tensor | None) -> Tensor: ...

    @abstractmethod
    def _init_state(self, batch_size: int) -> State: ...

    @abstractmethod
    def _chunk(
        self, x: Tensor, state: State, lengths: Tensor | None, reset: Tensor | None
    ) -> tuple[Tensor, State]: ...

    def _branch(self, x: Tensor, state: State) -> Tensor:
        """Right for any layer, at the cost of a copy of the state for each alternative."""
        batch, count = x.shape[:2]
        rows = torch.arange(batch, device=x.device).repeat_interleave(count)
        y = self._chunk(x.flatten(0, 1)[:, None], select_rows(state, rows), None, None)[0]
        return y.view(batch, count, y.shape[2])

    def check_streamable(self) -> None:
        """Raise if chunks and steps could not give the outputs of `forward`."""

    def forward(
        self, x: Tensor, lengths: Tensor | None = None, reset: Tensor | None = None
    ) -> Tensor:
        """Whole sequences (batch, time, channels), from rest."""
        check_input(x, ("batch", "time"), self.in_channels)
        return self._forward(x, checked_lengths(lengths, x), checked_reset(reset, x))

    def init_state(self, batch_size: int) -> State:
        """The state at rest."""
        self.check_streamable()
        return self._init_state(check_count("batch_size", batch_size, 0))

    def chunk(
        self, x: Tensor, state: State, lengths: Tensor | None = None, reset: Tensor | None = None
    ) -> tuple[Tensor, State]:
        """The next steps (batch, time, channels), of any length. `state` is left as it was."""
        check_input(x, ("batch", "time"), self.in_channels)
        self.check_streamable()
        return self._chunk(x, state, checked_lengths(lengths, x), checked_reset(reset, x))

    def step(self, x: Tensor, state: State, reset: Tensor | None = None) -> tuple[Tensor, State]:
        """One step: x is (batch, channels) and `reset` is (batch,). `Stream` is much faster."""
        check_input(x, ("batch",), self.in_channels)
        reset = checked_reset(reset, x)
        y, state = self.chunk(x[:, None], state, None, None if reset is None else reset[:, None])
        return y[:, 0], state

    def branch(self, x: Tensor, state: State) -> Tensor:
        """What `step` would give for each of the alternatives x (batch, alternatives, channels)."""
        check_input(x, ("batch", "alternatives"), self.in_channels)
        self.check_streamable()
        return self._branch(x, state)


def device_of(model: nn.Module) -> torch.device:
    return next(itertools.chain(model.parameters(), model.buffers()), torch.empty(0)).device


def check_input(x: object, axes: tuple[str, ...], channels: int | None) -> None:
    """`channels=None` also admits token ids, which have no channel axis."""
    if not isinstance(x, Tensor):
        raise SpirulaError(f"The input must be a tensor, not {type(x).__name__}.")
    if channels is None and not x.is_floating_point() and x.dim() == len(axes):
        return
    if x.dim() != len(axes) + 1 or (channels is not None and x.shape[-1] != channels):
        expected = ", ".join((*axes, str(channels or "channels")))
        raise SpirulaError(f"Expected an input of shape ({expected}), not {tuple(x.shape)}.")
    if not x.is_floating_point():
        raise SpirulaError(f"The input must be a real floating-point tensor, not {x.dtype}.")


def check_state(state: object, *shapes: tuple[int | None, ...]) -> None:
    """`state` must be a tuple of tensors of these shapes, where None is any size."""
    parts = state if isinstance(state, tuple) else ()
    if len(parts) != len(shapes) or not all(
        isinstance(part, Tensor)
        and part.dim() == len(shape)
        and all(want is None or want == size for want, size in zip(shape, part.shape, strict=True))
        for part, shape in zip(parts, shapes, strict=True)
    ):
        raise SpirulaError(
            f"Expected a state with tensors of shapes {list(shapes)}. "
            "Make it with this layer's init_state, for this batch size."
        )


def checked_reset(reset: object, x: Tensor) -> Tensor | None:
    if reset is None:
        return None
    shape = x.shape[:-1] if x.is_floating_point() else x.shape
    if not isinstance(reset, Tensor) or reset.dtype != torch.bool or reset.shape != shape:
        raise SpirulaError(f"reset must be a boolean tensor of shape {tuple(shape)}.")
    return reset.to(x.device, non_blocking=not x.is_cpu)


def checked_lengths(lengths: object, x: Tensor) -> Tensor | None:
    if lengths is None:
        return None
    batch, time = x.shape[:2]
    given = lengths if isinstance(lengths, Tensor) else torch.as_tensor(lengths)
    if given.shape != (batch,) or given.dtype not in (torch.int64, torch.int32, torch.int16):
        raise SpirulaError(f"lengths must hold one whole number for each of the {batch} rows.")
    # On an accelerator this check would stall the host.
    if given.is_cpu and ops.has_values(given) and ((given < 0) | (given > time)).any():
        raise SpirulaError(f"lengths must be from 0 to {time}, the input's length.")
    return given.to(x.device, torch.int64, non_blocking=not x.is_cpu).clamp(0, time)
