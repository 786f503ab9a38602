"""SNAIL's causal attention (Mishra et al., 2018)."""

import math
from collections.abc import Mapping
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from spirula import ops
from spirula.errors import SpirulaError, check_count
from spirula.layers.base import Layer, check_input, check_state
from spirula.layers.convolution import reference_weights
from spirula.layers.plain import call_linear, is_plain
from spirula.layers.state import State


class AttentionBlock(Layer):
    """Causal self-attention, whose result is concatenated to the input, as in SNAIL.

    It maps (batch, time, input_dims) to (batch, time, input_dims + v_size).

    Args:
        input_dims: The number of input channels.
        k_size: The size of the keys and queries, over all heads.
        v_size: The size of the values, over all heads.
        heads: The number of attention heads. It must divide both sizes.
        window: The number of steps that each step can see, itself included. Without a window,
            the state grows with every step since the last reset, and the layer cannot be exported.

    Example:
        >>> import torch
        >>> from spirula import AttentionBlock
        >>> AttentionBlock(6, 8, 4, heads=2, window=16)(torch.randn(2, 50, 6)).shape
        torch.Size([2, 50, 10])
    """

    in_channels: int
    out_channels: int

    def __init__(
        self,
        input_dims: int,
        k_size: int,
        v_size: int,
        *,
        heads: int = 1,
        window: int | None = None,
    ) -> None:
        super().__init__()
        self.input_dims = self.in_channels = check_count("input_dims", input_dims)
        self.k_size, self.v_size = check_count("k_size", k_size), check_count("v_size", v_size)
        self.heads = check_count("heads", heads)
        if k_size % heads or v_size % heads:
            raise SpirulaError(f"heads must divide k_size and v_size, but {heads} does not.")
        self.window = None if window is None else check_count("window", window)
        self.out_channels = self.in_channels + self.v_size
        self.project = nn.Linear(input_dims, 2 * k_size + v_size)  # queries, keys, values

    @classmethod
    def from_reference(cls, state_dict: Mapping[str, Tensor]) -> Self:
        """Build the layer from the weights of the published PyTorch `AttentionBlock`.

        Args:
            state_dict: The published layer's `state_dict()`, from which all shapes are read.

        Returns:
            A layer with the same outputs. It takes (batch, time, channels), where the published
            one takes (batch, channels, time).
        """
        parts = [reference_weights(state_dict, f"{n}_layer.") for n in ("query", "key", "value")]
        weight, bias = map(torch.cat, zip(*parts, strict=True))
        layer = cls(weight.shape[1], len(parts[1][1]), len(parts[2][1])).to(weight)
        layer.project.load_state_dict({"weight": weight, "bias": bias})
        return layer

    @property
    def receptive_field(self) -> float:
        return self.window or math.inf

    def extra_repr(self) -> str:
        sizes = f"{self.input_dims}, {self.k_size}, {self.v_size}"
        return f"{sizes}, heads={self.heads}, window={self.window}"

    def weights(self, x: Tensor) -> Tensor:
        """Compute the attention weights, for inspection.

        Args:
            x: The input, of shape (batch, time, input_dims).

        Returns:
            The weights, of shape (batch, heads, queries, keys). Each row sums to 1.
        """
        check_input(x, ("batch", "time"), self.in_channels)
        batch, time, _ = x.shape
        steps = torch.arange(time, device=x.device)
        first = (steps + 1 - (self.window or time)).clamp(min=0).expand(batch, -1)
        qk = self._project(x)[..., : 2 * self.k_size]
        positions = torch.eye(time).to(qk).repeat(batch, 1, self.heads)  # read these as the values
        read = ops.attend(torch.cat([qk, positions], dim=2), first, self.heads, self.k_size)
        return read.view(batch, time, self.heads, time).transpose(1, 2)

    def _project(self, x: Tensor) -> Tensor:
        return call_linear(self.project, ops.working(x))

    def _read(self, qkv: Tensor, seen: Tensor, sees_all: bool = False) -> Tensor:
        """Attend from the last steps of qkv. `seen` (batch, time) counts what each can see."""
        return ops.attend(qkv, self._first(qkv.shape[1], seen), self.heads, self.k_size, sees_all)

    def _first(self, time: int, seen: Tensor) -> Tensor:
        """For each of the last steps, the index of the earliest step that it can see."""
        if self.window is not None:
            seen = seen.clamp(max=self.window)
        return torch.arange(time - seen.shape[1] + 1, time + 1, device=seen.device) - seen

    def _read_from_rest(self, qkv: Tensor, reset: Tensor | None) -> Tensor:
        return self._read(qkv, _seen_from_rest(qkv, reset), reset is None and self.window is None)

    def _forward(self, x: Tensor, lengths: Tensor | None, reset: Tensor | None) -> Tensor:
        x, project = ops.clear_padding(x, lengths), self.project
        if not is_plain(project, nn.Linear) or project.bias is None:
            return _append(x, self._read_from_rest(self._project(x), reset), lengths)
        if sees_all := reset is None and self.window is None:
            first = x.new_zeros(x.shape[:2], dtype=torch.int64)
        else:
            first = self._first(x.shape[1], _seen_from_rest(x, reset))
        given = project.weight, project.bias, first, self.heads, self.k_size, sees_all
        return ops.clear_padding(ops.append_attention(x, *given), lengths)

    def _init_state(self, batch_size: int) -> State:
        """The state is the keys and values, oldest first, and the number that are real."""
        weight, size = self.project.weight, (self.window or 1) - 1
        shape = batch_size, size, self.k_size + self.v_size
        memory = weight.new_zeros(shape, dtype=ops.working_dtype(weight.dtype))
        return memory, weight.new_zeros(batch_size, dtype=torch.int64)

    def _unpack(self, x: Tensor, state: State) -> tuple[Tensor, Tensor]:
        size = None if self.window is None else self.window - 1
        check_state(state, (x.shape[0], size, self.k_size + self.v_size), (x.shape[0],))
        return F.pad(state[0], (self.k_size, 0)), state[1].clamp(0, state[0].shape[1])

    def _chunk(
        self, x: Tensor, state: State, lengths: Tensor | None, reset: Tensor | None
    ) -> tuple[Tensor, State]:
        (past, count), x = self._unpack(x, state), ops.clear_padding(x, lengths)
        qkv = torch.cat([past, self._project(x)], dim=1)
        y = _append(x, self._read(qkv, ops.ages(count, x.shape[1], None, reset)[:, 1:]), lengths)
        count, size = ops.ages(count, x.shape[1], lengths, reset)[:, -1], past.shape[1]
        kept = qkv[..., self.k_size :]
        if self.window is None:
            # A compiled graph cannot know how much resets have freed.
            size = int(count.max()) if ops.has_values(count) and len(count) else qkv.shape[1]
            kept = F.pad(kept, (0, 0, size - past.shape[1], 0))
        return y, (ops.recent(kept, size, lengths, count), count.clamp(max=size))

    def _branch(self, x: Tensor, state: State) -> Tensor:
        (past, count), qkv = self._unpack(x, state), self._project(x)
        first = past.shape[1] - count
        read = ops.attend_apart(past.to(qkv.dtype), qkv, first, self.heads, self.k_size)
        return _append(x, read, None)


def _seen_from_rest(x: Tensor, reset: Tensor | None) -> Tensor:
    return ops.ages(x.new_zeros(x.shape[0], dtype=torch.int64), x.shape[1], None, reset)[:, 1:]


def _append(x: Tensor, read: Tensor, lengths: Tensor | None) -> Tensor:
    return torch.cat([x, ops.clear_padding(ops.cast(read, x.dtype), lengths)], dim=2)
