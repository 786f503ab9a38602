"""What every layer offers, and the checks of its input."""

import itertools
from abc import ABC, abstractmethod

import torch
from torch import Tensor, nn

from spirula import ops
from spirula.errors import SpirulaError, check_count
from spirula.layers.state import State, select_rows


class Layer(nn.Module, ABC):
    """The base class of all sequence layers, which take inputs of shape (batch, time, channels).

    A layer can run on whole sequences (`forward`), on consecutive pieces (`chunk`) or on single
    steps (`step`). Any split of a sequence gives the outputs and gradients of one `forward`, to a
    relative error of 1e-4 in float32. The state between pieces is an explicit value, which the
    layer never keeps. For fast inference, wrap the layer in a `Stream`.

    Attributes:
        in_channels: The number of input channels, or None if the layer takes any number.
        out_channels: The number of output channels, or None if that depends on the input.

    Example:
        >>> import torch
        >>> from spirula import RTF
        >>> layer, x = RTF(4, 8, 64, init="xavier"), torch.randn(2, 50, 4)
        >>> first, state = layer.chunk(x[:, :49], layer.init_state(2))
        >>> last, state = layer.step(x[:, 49], state)
        >>> torch.allclose(last, layer(x)[:, 49], atol=1e-4)
        True
    """

    in_channels: int | None  # None where any number will do
    out_channels: int | None

    @property
    @abstractmethod
    def receptive_field(self) -> float:
        """The number of input steps that can affect one output. It may be `math.inf`."""

    @abstractmethod
    def _forward(self, x: Tensor, lengths: Tensor | None, reset: Tensor | None) -> Tensor: ...

    @abstractmethod
    def _init_state(self, batch_size: int) -> State: ...

    @abstractmethod
    def _chunk(
        self, x: Tensor, state: State, lengths: Tensor | None, reset: Tensor | None
    ) -> tuple[Tensor, State]: ...

    def _branch(self, x: Tensor, state: State) -> Tensor:
        """This works for any layer, at the cost of copying the state for each alternative."""
        batch, count = x.shape[:2]
        rows = torch.arange(batch, device=x.device).repeat_interleave(count)
        y = self._chunk(x.flatten(0, 1)[:, None], select_rows(state, rows), None, None)[0]
        return y.view(batch, count, y.shape[2])

    def check_streamable(self) -> None:
        """Raise a `SpirulaError` if `chunk` and `step` could not reproduce `forward`."""

    def forward(
        self, x: Tensor, lengths: Tensor | None = None, reset: Tensor | None = None
    ) -> Tensor:
        """Run whole sequences, starting from the zero state.

        Args:
            x: The input, of shape (batch, time, in_channels).
            lengths: The number of real steps in each sequence, of shape (batch,). Later steps are
                padding, which may hold any values and gives zeros in the output.
            reset: A boolean mask of shape (batch, time). Where it is true, the sequence forgets
                its past before it reads that step.

        Returns:
            The output, of shape (batch, time, out_channels).
        """
        check_input(x, ("batch", "time"), self.in_channels)
        return self._forward(x, checked_lengths(lengths, x), checked_reset(reset, x))

    def init_state(self, batch_size: int) -> State:
        """Make the state from which `chunk` and `step` start.

        Args:
            batch_size: The number of sequences.

        Returns:
            Nested tuples of zero tensors, each with the batch as its first axis.
        """
        self.check_streamable()
        return self._init_state(check_count("batch_size", batch_size, 0))

    def chunk(
        self, x: Tensor, state: State, lengths: Tensor | None = None, reset: Tensor | None = None
    ) -> tuple[Tensor, State]:
        """Run the next steps of a batch of sequences. Gradients flow through the state.

        Args:
            x: The next inputs, of shape (batch, time, in_channels), for any number of steps.
            state: The result of `init_state`, or of the previous call. It is not modified.
            lengths: The number of real steps of each sequence in this chunk, of shape (batch,).
            reset: A boolean mask of shape (batch, time), as in `forward`.

        Returns:
            The output, of shape (batch, time, out_channels), and the new state.
        """
        check_input(x, ("batch", "time"), self.in_channels)
        self.check_streamable()
        return self._chunk(x, state, checked_lengths(lengths, x), checked_reset(reset, x))

    def step(self, x: Tensor, state: State, reset: Tensor | None = None) -> tuple[Tensor, State]:
        """Run one step of a batch of sequences. Without gradients, `Stream.step` is much faster.

        Args:
            x: The next input, of shape (batch, in_channels).
            state: The result of `init_state`, or of the previous call. It is not modified.
            reset: A boolean mask of shape (batch,), true for the sequences that start again here.

        Returns:
            The output, of shape (batch, out_channels), and the new state.
        """
        check_input(x, ("batch",), self.in_channels)
        reset = checked_reset(reset, x)
        y, state = self.chunk(x[:, None], state, None, None if reset is None else reset[:, None])
        return y[:, 0], state

    def branch(self, x: Tensor, state: State) -> Tensor:
        """Try several alternatives for the next step, without advancing the state.

        Args:
            x: The alternative inputs, of shape (batch, alternatives, in_channels).
            state: The state before that step.

        Returns:
            What `step` would output for each, of shape (batch, alternatives, out_channels).
        """
        check_input(x, ("batch", "alternatives"), self.in_channels)
        self.check_streamable()
        return self._branch(x, state)


def device_of(model: nn.Module) -> torch.device:
    return next(itertools.chain(model.parameters(), model.buffers()), torch.empty(0)).device


def check_input(x: object, axes: tuple[str, ...], channels: int | None) -> None:
    """With `channels=None`, token ids are accepted too. They have no channel axis."""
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
