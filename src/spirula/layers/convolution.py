"""Short causal convolutions, and the blocks that SNAIL makes of them (Mishra et al., 2018)."""

from collections.abc import Mapping, Sequence
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from spirula import ops
from spirula.errors import SpirulaError, check_count
from spirula.layers.base import Layer, check_state
from spirula.layers.composite import Composite, Through
from spirula.layers.plain import is_plain
from spirula.layers.state import State


class CausalConv1d(Layer):
    """A dilated causal convolution, from (batch, time, in_channels) to (batch, time, out_channels).

    Its weight has the shape (out_channels, in_channels, kernel_size), as in `torch.nn.Conv1d`.

    Args:
        in_channels: The number of input channels.
        out_channels: The number of output channels.
        dilation: The number of steps between taps.
        kernel_size: The number of taps. The last one reads the current step.

    Example:
        >>> import torch
        >>> from spirula import CausalConv1d
        >>> layer = CausalConv1d(3, 8, dilation=4, kernel_size=3)
        >>> layer(torch.randn(2, 50, 3)).shape, layer.receptive_field
        (torch.Size([2, 50, 8]), 9)
    """

    in_channels: int
    out_channels: int

    def __init__(
        self, in_channels: int, out_channels: int, dilation: int = 1, *, kernel_size: int = 2
    ) -> None:
        super().__init__()
        self.in_channels = check_count("in_channels", in_channels)
        self.out_channels = check_count("out_channels", out_channels)
        self.dilation = check_count("dilation", dilation)
        self.kernel_size = check_count("kernel_size", kernel_size)
        self.reach = (self.kernel_size - 1) * self.dilation
        self.weight = _uniform(in_channels * kernel_size, out_channels, in_channels, kernel_size)
        self.bias = _uniform(in_channels * kernel_size, out_channels)

    @classmethod
    def from_reference(cls, state_dict: Mapping[str, Tensor], dilation: int = 1) -> Self:
        """Build the layer from the weights of the published PyTorch `CausalConv1d`.

        Args:
            state_dict: The published layer's `state_dict()`, from which all shapes are read.
            dilation: The dilation that it was built with.

        Returns:
            A layer with the same outputs. It takes (batch, time, channels), where the published
            one takes (batch, channels, time).
        """
        weight, bias = reference_weights(state_dict, "causal_conv.")
        layer = cls(weight.shape[1], len(weight), dilation, kernel_size=weight.shape[2]).to(weight)
        layer.load_state_dict({"weight": weight, "bias": bias})
        return layer

    @property
    def receptive_field(self) -> float:
        return self.reach + 1

    def extra_repr(self) -> str:
        sizes = f"{self.in_channels}, {self.out_channels}, {self.dilation}"
        return f"{sizes}, kernel_size={self.kernel_size}"

    def _mix(self, taps: Sequence[Tensor]) -> Tensor:
        y = ops.linear(torch.cat(list(taps), dim=2), self.weight.mT.flatten(1), self.bias)
        return ops.cast(y, taps[0].dtype)

    def _taps(self, x: Tensor, age: Tensor | None) -> list[Tensor]:
        lags = range(self.dilation, self.reach + 1, self.dilation)
        return [x, *(ops.delayed(x, lag, age) for lag in lags)][::-1]

    def _forward(self, x: Tensor, lengths: Tensor | None, reset: Tensor | None) -> Tensor:
        taps = self._taps(ops.clear_padding(x, lengths), steps_since_rest(reset))
        return ops.clear_padding(self._mix(taps), lengths)

    def _init_state(self, batch_size: int) -> State:
        return (_history(self.weight, batch_size, self.reach, self.in_channels),)

    def _chunk(
        self, x: Tensor, state: State, lengths: Tensor | None, reset: Tensor | None
    ) -> tuple[Tensor, State]:
        check_state(state, (x.shape[0], self.reach, self.in_channels))
        joined, age, history = _join(state[0], ops.clear_padding(x, lengths), lengths, reset)
        taps = [ops.cast(tap[:, self.reach :], x.dtype) for tap in self._taps(joined, age)]
        return ops.clear_padding(self._mix(taps), lengths), (history,)

    def _branch(self, x: Tensor, state: State) -> Tensor:
        check_state(state, (x.shape[0], self.reach, self.in_channels))
        past = state[0].to(x.dtype)[:, :: self.dilation, None].unbind(1)
        return self._mix([*(tap.expand_as(x) for tap in past), x])


class ShortConv(Layer):
    """A depthwise causal convolution, which keeps the shape (batch, time, channels).

    Args:
        channels: The number of channels, each of which has its own taps.
        kernel_size: The number of taps. The weight has the shape (kernel_size, channels).
    """

    in_channels: int
    out_channels: int

    def __init__(self, channels: int, kernel_size: int = 3) -> None:
        super().__init__()
        self.channels = self.in_channels = self.out_channels = check_count("channels", channels)
        self.kernel_size = check_count("kernel_size", kernel_size)
        self.weight = _uniform(kernel_size, kernel_size, channels)
        self.bias = _uniform(kernel_size, channels)

    @property
    def receptive_field(self) -> float:
        return self.kernel_size

    def _forward(self, x: Tensor, lengths: Tensor | None, reset: Tensor | None) -> Tensor:
        x, age = ops.clear_padding(x, lengths), steps_since_rest(reset)
        return ops.clear_padding(ops.short_convolution(x, self.weight, self.bias, age), lengths)

    def _init_state(self, batch_size: int) -> State:
        return (_history(self.weight, batch_size, self.kernel_size - 1, self.channels),)

    def _chunk(
        self, x: Tensor, state: State, lengths: Tensor | None, reset: Tensor | None
    ) -> tuple[Tensor, State]:
        check_state(state, (x.shape[0], self.kernel_size - 1, self.channels))
        joined, age, history = _join(state[0], ops.clear_padding(x, lengths), lengths, reset)
        y = ops.short_convolution(joined, self.weight, self.bias, age)[:, self.kernel_size - 1 :]
        return ops.clear_padding(ops.cast(y, x.dtype), lengths), (history,)


class DenseBlock(Layer):
    """SNAIL's gated convolution, `tanh(conv(x)) * sigmoid(conv(x))`, concatenated to its input.

    It maps (batch, time, in_channels) to (batch, time, in_channels + filters). Both convolutions
    have two taps, and share one weight of shape (4 * filters, in_channels): the past tap comes
    first, and within each tap the filters of the tanh come first. The state holds what past inputs
    will add to later outputs, so its size does not depend on `in_channels`.

    Args:
        in_channels: The number of input channels.
        filters: The number of channels to add.
        dilation: The number of steps between the two taps.

    Example:
        >>> import torch
        >>> from spirula import DenseBlock
        >>> DenseBlock(3, 8, dilation=2)(torch.randn(2, 50, 3)).shape
        torch.Size([2, 50, 11])
    """

    in_channels: int
    out_channels: int

    def __init__(self, in_channels: int, filters: int, dilation: int = 1) -> None:
        super().__init__()
        self.in_channels = check_count("in_channels", in_channels)
        self.filters = check_count("filters", filters)
        self.dilation = check_count("dilation", dilation)
        self.out_channels = self.in_channels + self.filters
        self.weight = _uniform(2 * in_channels, 4 * filters, in_channels)
        self.bias = _uniform(2 * in_channels, 2 * filters)

    @classmethod
    def from_reference(cls, state_dict: Mapping[str, Tensor], dilation: int = 1) -> Self:
        """Build the layer from the weights of the published PyTorch `DenseBlock`.

        Args:
            state_dict: The published layer's `state_dict()`, from which all shapes are read.
            dilation: The dilation that it was built with.

        Returns:
            A layer with the same outputs. It takes (batch, time, channels), where the published
            one takes (batch, channels, time).
        """
        weights = _dense_weights(state_dict, "")
        rows, channels = weights["weight"].shape
        layer = cls(channels, rows // 4, dilation).to(weights["weight"])
        layer.load_state_dict(weights)
        return layer

    @property
    def receptive_field(self) -> float:
        return self.dilation + 1

    def extra_repr(self) -> str:
        return f"{self.in_channels}, {self.filters}, {self.dilation}"

    def _forward(self, x: Tensor, lengths: Tensor | None, reset: Tensor | None) -> Tensor:
        return _run_stack([self], x, lengths, reset)

    def _init_state(self, batch_size: int) -> State:
        return (_history(self.weight, batch_size, self.dilation, 2 * self.filters),)

    def _chunk(
        self, x: Tensor, state: State, lengths: Tensor | None, reset: Tensor | None
    ) -> tuple[Tensor, State]:
        check_state(state, (x.shape[0], self.dilation, 2 * self.filters))
        x = ops.clear_padding(x, lengths)
        past, present = ops.linear(ops.working(x), self.weight).chunk(2, dim=2)
        joined, age, history = _join(state[0], past, lengths, reset)
        pre = present + self.bias + ops.delayed(joined, self.dilation, age)[:, self.dilation :]
        return ops.clear_padding(ops.append_gated(x, pre), lengths), (history,)

    def _branch(self, x: Tensor, state: State) -> Tensor:
        check_state(state, (x.shape[0], self.dilation, 2 * self.filters))
        present = ops.linear(ops.working(x), self.weight[2 * self.filters :], self.bias)
        return ops.append_gated(x, present + state[0][:, :1])


class TCBlock(Composite):
    """SNAIL's temporal convolution block: dense blocks with dilations of 1, 2, 4 and so on.

    It maps (batch, time, in_channels) to (batch, time, out_channels). It has ceil(log2(seq_len))
    dense blocks, and each adds `filters` channels.

    Args:
        in_channels: The number of input channels.
        seq_len: The number of steps that an output must be able to see. Inputs may be longer.
        filters: The number of channels that each dense block adds.

    Example:
        >>> import torch
        >>> from spirula import TCBlock
        >>> TCBlock(3, seq_len=16, filters=8)(torch.randn(2, 50, 3)).shape
        torch.Size([2, 50, 35])
    """

    in_channels: int
    out_channels: int

    def __init__(self, in_channels: int, seq_len: int, filters: int) -> None:
        super().__init__()
        self.in_channels = check_count("in_channels", in_channels)
        self.seq_len, self.filters = (
            check_count("seq_len", seq_len),
            check_count("filters", filters),
        )
        layers = range((self.seq_len - 1).bit_length())
        self.blocks = nn.ModuleList(
            DenseBlock(in_channels + i * filters, filters, 2**i) for i in layers
        )
        self.out_channels = self.in_channels + len(layers) * self.filters

    @classmethod
    def from_reference(cls, state_dict: Mapping[str, Tensor]) -> Self:
        """Build the layer from the weights of the published PyTorch `TCBlock`.

        Args:
            state_dict: The published layer's `state_dict()`, from which all shapes are read.

        Returns:
            A layer with the same outputs. It takes (batch, time, channels), where the published
            one takes (batch, channels, time).
        """
        count = max(1, len(state_dict) // 4)
        blocks = [_dense_weights(state_dict, f"blocks.{index}.") for index in range(count)]
        rows, channels = blocks[0]["weight"].shape
        layer = cls(channels, 2**count, rows // 4).to(blocks[0]["weight"])
        for block, weights in zip(layer.parts(), blocks, strict=True):
            block.load_state_dict(weights)
        return layer

    def parts(self) -> list[Layer]:
        return list(self.dense_blocks())

    def dense_blocks(self) -> list[DenseBlock]:
        """List the dense blocks.

        Returns:
            The blocks, in order of increasing dilation.
        """
        return [block for block in self.blocks if isinstance(block, DenseBlock)]

    def flow(self, x: Tensor, through: Through) -> Tensor:
        for block in self.parts():
            x = through(block, x)
        return x

    def _forward(self, x: Tensor, lengths: Tensor | None, reset: Tensor | None) -> Tensor:
        if all(is_plain(block, DenseBlock) for block in self.blocks):
            return _run_stack(self.dense_blocks(), x, lengths, reset)
        return super()._forward(x, lengths, reset)


def steps_since_rest(reset: Tensor | None) -> Tensor | None:
    """Count the earlier steps that each step can see, as a tensor of (batch, time)."""
    if reset is None:
        return None
    start = reset.new_zeros(reset.shape[0], dtype=torch.int64)
    return ops.ages(start, reset.shape[1], None, reset)[:, 1:] - 1


def reference_weights(state_dict: Mapping[str, Tensor], prefix: str) -> tuple[Tensor, Tensor]:
    for key in (prefix + "weight", prefix + "bias"):
        if key not in state_dict:
            raise SpirulaError(f"These are not the published block's weights: {key!r} is missing.")
    return state_dict[prefix + "weight"].detach(), state_dict[prefix + "bias"].detach()


def _dense_weights(state_dict: Mapping[str, Tensor], prefix: str) -> dict[str, Tensor]:
    pairs = (reference_weights(state_dict, f"{prefix}causal_conv{n}.causal_conv.") for n in (1, 2))
    weight, bias = map(torch.cat, zip(*pairs, strict=True))
    return {"weight": weight.permute(2, 0, 1).flatten(0, 1), "bias": bias}


def _uniform(fan_in: int, *shape: int) -> nn.Parameter:
    """Initialise a weight as `torch.nn.Conv1d` does."""
    return nn.Parameter(torch.empty(shape).uniform_(-(fan_in**-0.5), fan_in**-0.5))


def _history(weight: Tensor, *shape: int) -> Tensor:
    return weight.new_zeros(shape, dtype=ops.working_dtype(weight.dtype))


def _join(
    history: Tensor, x: Tensor, lengths: Tensor | None, reset: Tensor | None
) -> tuple[Tensor, Tensor | None, Tensor]:
    """Return the history followed by x, how far back each step sees, and the next history."""
    size, joined = history.shape[1], torch.cat([history, x], dim=1)
    if reset is None:
        return joined, None, ops.recent(joined, size, lengths)
    ages = ops.ages(
        reset.new_full(reset.shape[:1], size, dtype=torch.int64), x.shape[1], lengths, reset
    )
    return joined, F.pad(ages[:, 1:] - 1, (size, 0)), ops.recent(joined, size, lengths, ages[:, -1])


def _run_stack(
    blocks: Sequence[DenseBlock], x: Tensor, lengths: Tensor | None, reset: Tensor | None
) -> Tensor:
    x = ops.clear_padding(x, lengths)
    if not blocks:
        return x
    weights = torch.cat([block.weight.flatten() for block in blocks])
    biases = torch.stack([block.bias for block in blocks])
    y = ops.dense_stack(x, weights, biases, blocks[0].dilation, steps_since_rest(reset))
    return ops.clear_padding(y, lengths)
