"""The RTF paper's residual block."""

from collections.abc import Callable

import torch.nn.functional as F
from torch import Tensor, nn

from spirula import ops
from spirula.layers import RTF, Composite, Layer


class Block(Composite):
    """x + GLU(Linear(GELU(RTF(x)))): the filters mix time, and the rest mixes channels.

    Without the GELU a block is smoother, and fits physical systems much more closely.
    """

    def __init__(self, rtf: RTF, *, gelu: bool = True) -> None:
        super().__init__()
        self.in_channels = self.out_channels = rtf.d_model
        self.rtf, self.gelu = rtf, gelu
        self.mix = nn.Linear(rtf.d_model, 2 * rtf.d_model)

    def parts(self) -> list[Layer]:
        return [self.rtf]

    def flow(self, x: Tensor, through: Callable[[Layer, Tensor], Tensor]) -> Tensor:
        filtered = through(self.rtf, x)
        both = ops.linear(F.gelu(filtered) if self.gelu else filtered, self.mix.weight)
        return ops.gated_sum(x, both, self.mix.bias)
