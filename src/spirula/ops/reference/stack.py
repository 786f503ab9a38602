"""A stack of residual blocks, each x + step(filter(x)), where `step` acts on each step alone."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from spirula.ops.reference import filters
from spirula.ops.reference.masks import clear_padding
from spirula.ops.reference.norms import EPSILON, batch_norm

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "glu": F.glu,
    "tanh": torch.tanh,
    "none": lambda x: x,
}


class StackForm(NamedTuple):
    """What the blocks of a stack share.

    Attributes:
        activations: the step function is a Linear and then an activation, for each of these.
        gelu: whether a GELU comes before the first Linear.
        rests: whether the step function's value at zero is taken off, so that zero gives zero.
        batch_norm: whether the filters' input is normalised by batch norm.
        bidirectional, ceiling, period: as in `RTF`, whose constraint is "stable".
    """

    activations: tuple[str, ...]
    gelu: bool
    rests: bool
    batch_norm: bool
    bidirectional: bool
    ceiling: float
    period: int

    @property
    def weights_per_block(self) -> int:
        return 4 + 2 * self.batch_norm + 2 * len(self.activations)


class StackWeights(NamedTuple):
    """A stack's weights.

    Attributes:
        first, last: the weight and any bias of a Linear before or after the blocks, or nothing.
        blocks: for one block after another, its filters' raw denominator, budget, numerator and
            direct term, any norm's scale and shift, and each Linear's weight and bias.
    """

    first: list[Tensor]
    last: list[Tensor]
    blocks: list[Tensor]


def block_stack(
    x: Tensor,
    form: StackForm,
    weights: StackWeights,
    lengths: Tensor | None,
    past: Tensor | None = None,
    frozen: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """The output, and the mean and variance (norms, 2, width) of each norm's input.

    `past` (batch, blocks, 2, order, width) has the last inputs and then the last outputs of each
    filter before x, the oldest first. Without it they are zeros. `frozen` has moments that take
    the place of the batch's.
    """
    x = clear_padding(x, lengths)
    x = F.linear(x, *weights.first) if weights.first else x
    moments, rest = [x.new_empty(0, 2, x.shape[2])], iter(weights.blocks)
    for block in range(len(weights.blocks) // form.weights_per_block):
        y, own = x, [next(rest) for _ in range(4)]
        if frozen is not None:
            mean, variance = frozen[block]
            y = F.batch_norm(x.mT, mean, variance, next(rest), next(rest), eps=EPSILON).mT
        elif form.batch_norm:
            y, found = batch_norm(x, next(rest), next(rest), lengths)
            moments.append(found[None])
        y = _filter(y, form, own, lengths, None if past is None else past[:, block])
        y = F.pad(y, (0, 0, 0, 1))  # a step of zeros, which gives the value at rest
        y = F.gelu(y) if form.gelu else y
        for name in form.activations:
            y = ACTIVATIONS[name](F.linear(y, next(rest), next(rest)))
        x = x + (y[:, :-1] - y[:, -1:] if form.rests else y[:, :-1])
    x = F.linear(x, *weights.last) if weights.last else x
    return clear_padding(x, lengths), torch.cat(moments)


def _filter(
    x: Tensor,
    form: StackForm,
    weights: Sequence[Tensor],
    lengths: Tensor | None,
    past: Tensor | None,
) -> Tensor:
    raw, budget, numerator, direct = weights
    b, a = filters.stable_coefficients(raw, budget, numerator, direct, form.ceiling, form.period)
    (channels, order), time = a.shape, x.shape[1]

    def from_rest(x: Tensor, b: Tensor) -> Tensor:
        return filters.recur(x, b, a, b.new_zeros(len(x), order, channels), None, None)[0]

    taps = from_rest(F.pad(b.new_ones(1, 1, channels), (0, 0, 0, time - 1)), b)[0].T
    y = filters.convolve(x, taps.to(x.dtype).unflatten(0, (-1, x.shape[2])), lengths, None)
    if past is None:
        return y
    inputs, outputs = F.pad(past, (0, 0, 0, time)).unfold(2, order + 1, 1).flip(4).unbind(1)
    echo = (inputs * b).sum(3) - (outputs[..., 1:] * a).sum(3)
    return y + from_rest(echo, torch.eye(1, order + 1).to(b)).to(x.dtype)
