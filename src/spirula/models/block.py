"""The RTF paper's residual block."""

from collections.abc import Callable

import torch.nn.functional as F
from torch import Tensor, nn

from spirula import ops
from spirula.layers import RTF, Composite, Layer


class Block(Composite):
    """x + GLU(Linear(GELU(RTF(x)))): the filters mix time, and the rest mixes channels."""

    def __init__(self, rtf: RTF) -> None:
        super().__init__()
        self.in_channels = self.out_channels = rtf.d_model
        self.rtf = rtf
        self.mix = nn.Linear(rtf.d_model, 2 * rtf.d_model)

    def parts(self) -> list[Layer]:
        return [self.rtf]

    def flow(self, x: Tensor, through: Callable[[Layer, Tensor], Tensor]) -> Tensor:
        both = F.linear(F.gelu(through(self.rtf, x)), self.mix.weight)
        return ops.gated_sum(x, both, self.mix.bias)
