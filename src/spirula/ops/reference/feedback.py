"""A filter in a loop with a curve, on each channel: v = x + C/A f(v)."""

import torch
import torch.nn.functional as F
from torch import Tensor

from spirula.ops.reference.masks import clear_padding


def force(v: Tensor, curve: Tensor) -> Tensor:
    """f(v), which is zero at zero."""
    square, cube, step, kink, sharpness, level, reach = curve.unbind()

    def bend(v: Tensor) -> Tensor:
        return v * v * (square + cube * v) + (step + kink * v) * (sharpness * v).tanh()

    return bend(level + v.clamp(-reach, reach)) - bend(level)


def feed_back(
    x: Tensor, a: Tensor, c: Tensor, curve: Tensor, state: Tensor,
    lengths: Tensor | None = None, reset: Tensor | None = None,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """The state is that of C/A in the transposed direct form."""
    outputs = [x[:, :0].to(state.dtype)]
    for t, now in enumerate(clear_padding(x, lengths)[:, :, None].unbind(1)):
        before = state if reset is None else state.masked_fill(reset[:, t, None, None], 0)
        outputs.append(v := now + before[:, :1])
        after = F.pad(before[:, 1:], (0, 0, 0, 1)) + c.T * force(v, curve) - a.T * before[:, :1]
        state = after if lengths is None else after.where((t < lengths)[:, None, None], state)
    return clear_padding(torch.cat(outputs, dim=1).to(x.dtype), lengths), state
