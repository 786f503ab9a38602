"""SNAIL: temporal blocks and attention, each appending to what came before."""

import re
from typing import Literal

import torch
from torch import Tensor, nn

from spirula import ops
from spirula.errors import SpirulaError, check_choice, check_count
from spirula.layers import (
    RTF,
    AttentionBlock,
    Composite,
    Layer,
    Sequential,
    TCBlock,
    Through,
    call_linear,
)
from spirula.layers.fixed import RunningSum
from spirula.models.block import MOST_BLOCKS, FeedForward

Temporal = Literal["tc", "rtf"]

FEW_SHOT = "attention(64, 32) tc(128) attention(256, 128) tc(128) attention(512, 256)"
# How many sizes each block takes.
_SIZES = {"attention": (2, 3), "tc": (1, 2), "sum": (1,), "linear": (1,), "mlp": (1,)}


class FilterBlock(Composite):
    """A dense block with RTF filters for its convolution: any reach, in a state of fixed size."""

    in_channels: int
    out_channels: int

    def __init__(self, in_channels: int, filters: int, state_size: int, trunc_len: int) -> None:
        super().__init__()
        self.in_channels, self.filters = in_channels, check_count("filters", filters)
        self.state_size, self.trunc_len = state_size, trunc_len
        self.out_channels = in_channels + filters
        self.project = nn.Linear(in_channels, 2 * filters)
        self.rtf = RTF(2 * filters, state_size, trunc_len)

    def parts(self) -> list[Layer]:
        return [self.rtf]

    def flow(self, x: Tensor, through: Through) -> Tensor:
        filtered = through(self.rtf, call_linear(self.project, x))
        return ops.append_gated(x, filtered)


class SumBlock(Composite):
    """Appends running sums of one projection of its input, each multiplied by another.

    The sums count events without ever forgetting, and the present step picks which to read. After
    `seq_len` steps they go on as means, so they keep the size that they had in training.
    """

    in_channels: int
    out_channels: int

    def __init__(self, in_channels: int, size: int, seq_len: int) -> None:
        super().__init__()
        self.in_channels, self.size = in_channels, check_count("size", size)
        self.out_channels, self.seq_len = in_channels + size, check_count("seq_len", seq_len)
        self.write, self.read = nn.Linear(in_channels, size), nn.Linear(in_channels, size)
        self.sums = RunningSum(size + 1)  # the last counts the steps

    def parts(self) -> list[Layer]:
        return [self.sums]

    def flow(self, x: Tensor, through: Through) -> Tensor:
        terms = torch.cat([call_linear(self.write, x), x[..., :1] * 0 + 1], dim=2)
        sums, steps = through(self.sums, terms).split([self.size, 1], dim=2)
        sums = sums * (self.seq_len**0.5 / steps.clamp(min=self.seq_len))
        return torch.cat([x, sums * call_linear(self.read, x)], dim=2)


class SNAIL(Composite):
    """A stack of causal convolutions and attention (Mishra et al., 2018), with a linear output.

    It maps (batch, time, in_channels) to (batch, time, out_channels), and works out the widths
    between its blocks.

    Args:
        in_channels: The number of input channels.
        out_channels: The number of output channels.
        seq_len: The number of steps that the temporal blocks must see. Inputs may be longer.
        stack: The blocks, in order, from among `attention(keys, values[, heads])`,
            `tc(filters[, order])`, `sum(size)`, `linear(width)` and `mlp(width)`. A `sum` appends
            gated running sums, and an `mlp` is a linear layer and then a `FeedForward` block. The
            default is the paper's stack for few-shot learning.
        temporal: What each `tc` is: a `TCBlock` ("tc"), or two gated blocks of RTF filters ("rtf").
        window: The number of steps that attention sees. With one, the state has a fixed size.
        state_size: The order of the RTF filters, where a `tc` gives none of its own.

    Example:
        >>> import torch
        >>> from spirula import SNAIL
        >>> model = SNAIL(7, 5, seq_len=100, stack="linear(32) tc(32) attention(32, 32)")
        >>> model(torch.randn(2, 100, 7)).shape
        torch.Size([2, 100, 5])
    """

    in_channels: int
    out_channels: int

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        seq_len: int,
        stack: str = FEW_SHOT,
        *,
        temporal: Temporal = "tc",
        window: int | None = None,
        state_size: int = 8,
    ) -> None:
        super().__init__()
        check_choice("temporal", temporal, ("tc", "rtf"))
        self.in_channels = width = check_count("in_channels", in_channels)
        self.out_channels = check_count("out_channels", out_channels)
        self.seq_len, self.stack = check_count("seq_len", seq_len), stack
        self.temporal, self.window = temporal, window
        self.state_size = check_count("state_size", state_size)
        check_count("window", 1 if window is None else window)
        modules: list[nn.Module] = []
        for kind, (size, *more) in parse_stack(stack):
            if kind == "linear":
                modules.append(nn.Linear(width, size))
            elif kind == "sum":
                modules.append(SumBlock(width, size, seq_len))
            elif kind == "mlp":
                modules += [nn.Linear(width, size), FeedForward(size)]
            elif kind == "attention":
                heads = more[1] if len(more) > 1 else 1
                modules.append(AttentionBlock(width, size, more[0], heads=heads, window=window))
            elif temporal == "tc":
                modules.append(TCBlock(width, seq_len, size))
            else:
                order = more[0] if more else state_size
                period = max(seq_len, 2 * order)
                modules += [FilterBlock(w, size, order, period) for w in (width, width + size)]
            width = getattr(modules[-1], "out_channels", size)
        self.network = Sequential(*modules, nn.Linear(width, out_channels))

    def parts(self) -> list[Layer]:
        return [self.network]

    def flow(self, x: Tensor, through: Through) -> Tensor:
        return through(self.network, x)


def parse_stack(stack: str, ridge: bool = False) -> list[tuple[str, list[int]]]:
    """Each block's kind and sizes. Only a stack over a set of examples may have `ridge` blocks."""
    counts = {**_SIZES, "ridge": (2,)} if ridge else _SIZES
    blocks = []
    for text in re.findall(r"[^\s,][^)]*\)?", stack):
        match = re.fullmatch(
            r"([a-z]+)\s*\((\s*[0-9]{1,9}\s*(?:,\s*[0-9]{1,9}\s*)*)\)", text.lower()
        )
        sizes = [int(size) for size in match[2].split(",")] if match else []
        if not match or len(sizes) not in counts.get(match[1], ()) or 0 in sizes:
            raise SpirulaError(
                f"stack has {text!r}, which is not attention(keys, values[, heads]), "
                f"{'ridge(keys, values)' if ridge else 'tc(filters[, order]), sum(size)'}, "
                "linear(width) or mlp(width) with sizes above 0."
            )
        blocks.append((match[1], sizes))
    check_count("The number of blocks in stack", len(blocks), 0, most=MOST_BLOCKS // 8)
    return blocks
