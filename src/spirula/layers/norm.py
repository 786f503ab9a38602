"""Layer and batch norm that know about padding."""

from typing import Literal, get_args

import torch
from torch import Tensor, nn

from spirula import ops
from spirula.errors import SpirulaError, check_choice, check_count
from spirula.layers.base import Layer, check_state
from spirula.layers.state import State

NormKind = Literal["layer", "batch"]

_LEAST_MOMENTUM = 0.03


class Norm(Layer):
    """Layer or batch norm that ignores padding. It keeps the shape (batch, time, channels).

    Args:
        channels: The number of channels.
        kind: "layer" normalises the channels of each step. "batch" normalises each channel over
            the real steps of the batch, in all processes. After `eval()`, batch norm uses its
            running averages instead, and can then stream.
    """

    in_channels: int
    out_channels: int
    mean: Tensor
    variance: Tensor
    batches: Tensor

    def __init__(self, channels: int, kind: NormKind = "layer") -> None:
        super().__init__()
        check_choice("norm", kind, get_args(NormKind))
        self.channels = self.in_channels = self.out_channels = check_count("channels", channels)
        self.kind = kind
        self.weight, self.bias = map(nn.Parameter, (torch.ones(channels), torch.zeros(channels)))
        if kind == "batch":
            self.register_buffer("mean", torch.zeros(channels))
            self.register_buffer("variance", torch.ones(channels))
            self.register_buffer("batches", torch.zeros((), dtype=torch.int64))

    @property
    def receptive_field(self) -> float:
        return 1

    def extra_repr(self) -> str:
        return f"{self.channels}, {self.kind!r}"

    def check_streamable(self) -> None:
        if self.kind == "batch" and self.training:
            raise SpirulaError("Batch norm in training reads the future. Call eval() to stream.")

    def frozen(self) -> tuple[Tensor, Tensor]:
        """Return the scale and shift that a batch norm applies after `eval()`.

        :meta private:
        """
        return ops.frozen_batch_norm(self.weight, self.bias, self.mean, self.variance)

    def track(self, mean: Tensor, variance: Tensor) -> None:
        """Move a batch norm's running averages toward one batch's statistics.

        :meta private:
        """
        count, running = self.batches.add_(1), self.mean
        # The momentum starts high, so that even a short run forgets the initial values.
        momentum: Tensor | float
        if count.is_cpu and ops.has_values(count):  # Python's arithmetic costs far less
            momentum = max(3 / (int(count) + 2), _LEAST_MOMENTUM)
        else:
            momentum = (3 / (count + 2)).clamp(min=_LEAST_MOMENTUM).to(running)
        running.lerp_(mean.to(running), momentum)
        self.variance.lerp_(variance.to(running), momentum)

    def _forward(self, x: Tensor, lengths: Tensor | None, reset: Tensor | None) -> Tensor:
        if self.kind == "batch" and self.training:
            y, mean, variance = ops.batch_norm(x, self.weight, self.bias, lengths)
            self.track(mean, variance)
            return y
        x = ops.clear_padding(x, lengths)
        if self.kind == "layer":
            return ops.clear_padding(ops.layer_norm(x, self.weight, self.bias), lengths)
        scale, shift = self.frozen()
        return ops.clear_padding(ops.cast(torch.addcmul(shift, x, scale), x.dtype), lengths)

    def _init_state(self, batch_size: int) -> State:
        return ()

    def _chunk(
        self, x: Tensor, state: State, lengths: Tensor | None, reset: Tensor | None
    ) -> tuple[Tensor, State]:
        check_state(state)
        return self._forward(x, lengths, reset), ()
