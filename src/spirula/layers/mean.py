"""Mean pooling, as a stream."""

import math

import torch
from torch import Tensor

from spirula import ops
from spirula.errors import check_count
from spirula.layers.base import Layer, check_state
from spirula.layers.state import State


class RunningMean(Layer):
    """The mean of the inputs so far, at each step. It keeps the shape (batch, time, channels).

    Args:
        channels: The number of channels.
    """

    in_channels: int
    out_channels: int
    place: Tensor

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.channels = self.in_channels = self.out_channels = check_count("channels", channels)
        self.register_buffer("place", torch.zeros(()))  # follows the model to its device

    @property
    def receptive_field(self) -> float:
        return math.inf

    def _forward(self, x: Tensor, lengths: Tensor | None, reset: Tensor | None) -> Tensor:
        return self._chunk(x, self._init_state(len(x)), lengths, reset)[0]

    def _init_state(self, batch_size: int) -> State:
        """The sum of the inputs, and their count."""
        total = ops.widen(self.place).new_zeros(batch_size, 1, self.channels)
        return total, total.new_zeros(batch_size, dtype=torch.int64)

    def _chunk(
        self, x: Tensor, state: State, lengths: Tensor | None, reset: Tensor | None
    ) -> tuple[Tensor, State]:
        check_state(state, (len(x), 1, self.channels), (len(x),))
        # A running sum is the filter 1 / (1 - 1/z).
        a = state[0].new_full((self.channels, 1), -1)
        b = torch.cat([-a, 0 * a], dim=1)
        sums, total = ops.recur(ops.widen(x), b, a, state[0], lengths, reset)
        counts = ops.ages(state[1], x.shape[1], lengths, reset)
        return ops.cast(sums / counts[:, 1:, None].clamp(min=1), x.dtype), (total, counts[:, -1])
