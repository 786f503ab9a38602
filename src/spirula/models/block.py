"""The residual block that every RTF model is made of, and its three fillings."""

from abc import abstractmethod

import torch.nn.functional as F
from torch import Tensor, nn

from spirula import ops
from spirula.errors import SpirulaError, check_chance, check_count
from spirula.layers import RTF, Composite, Layer, Norm, ShortConv, Through, call_linear, is_plain
from spirula.layers.norm import NormKind

MOST_BLOCKS = 1024  # in a model, so that a config cannot keep a load busy for long


class Residual(Composite):
    """x + Linear(filling(x)), with any of: a norm, a GELU before the Linear, and a GLU after it."""

    in_channels: int
    out_channels: int

    def __init__(
        self, width: int, filling: dict[str, nn.Module], mix: nn.Linear, *, gelu: bool,
        norm: NormKind | None = "layer", prenorm: bool = True, dropout: float,
    ) -> None:  # fmt: skip
        """`filling` names the modules before the Linear, in their order of use."""
        super().__init__()
        self.in_channels = self.out_channels = width
        self.gelu, self.norm, self.prenorm = gelu, norm, prenorm
        self.dropout = check_chance("dropout", dropout)
        for name, module in filling.items():
            self.add_module(name, module)
        self.mix, self.normalize = mix, None if norm is None else Norm(width, norm)

    @abstractmethod
    def filling(self, x: Tensor, through: Through) -> Tensor: ...

    def parts(self) -> list[Layer]:
        norm = [] if self.normalize is None else [self.normalize]
        inner = [part for part in self.children() if isinstance(part, Layer) and part not in norm]
        return norm + inner if self.prenorm else inner + norm

    def check_streamable(self) -> None:
        super().check_streamable()
        if self.training and self.dropout:
            raise SpirulaError("Dropout differs from call to call. Call eval() to stream.")

    def flow(self, x: Tensor, through: Through) -> Tensor:
        norm = self.normalize
        hidden = self.filling(through(norm, x) if norm and self.prenorm else x, through)
        masks = self._masks(x, hidden) if self.training and self.dropout else (None, None)
        if is_plain(self.mix, nn.Linear) and self.mix.bias is not None:
            y = ops.mix(x, hidden, self.mix.weight, self.mix.bias, *masks, gelu=self.gelu)
        else:
            y = x + self._call_mix(hidden, *masks)
        return through(norm, y) if norm and not self.prenorm else y

    def _call_mix(self, hidden: Tensor, inner: Tensor | None, outer: Tensor | None) -> Tensor:
        hidden = F.gelu(hidden) if self.gelu else hidden
        y = call_linear(self.mix, hidden if inner is None else hidden * inner.to(hidden.dtype))
        y = y if y.shape[2] == self.out_channels else F.glu(y)
        return y if outer is None else y * outer.to(y.dtype)

    def _masks(self, x: Tensor, hidden: Tensor) -> tuple[Tensor | None, Tensor]:
        """Dropout's factors, before the Linear and before the sum."""
        return None, ops.dropout_mask(x, self.dropout)


class Block(Residual):
    """x + GLU(Linear(GELU(RTF(x)))), as in the RTF paper.

    Args:
        gelu: without it a block is smoother, and fits physical systems much more closely.
        norm: "layer" or "batch", of the filters' input or, without `prenorm`, of the sum.
        dropout: after the GELU, and of whole channels before the sum.
    """

    rtf: RTF

    def __init__(
        self,
        rtf: RTF,
        *,
        gelu: bool = True,
        norm: NormKind | None = None,
        prenorm: bool = True,
        dropout: float = 0.0,
    ) -> None:
        width = rtf.d_model
        mix = nn.Linear(width, 2 * width)
        super().__init__(
            width, {"rtf": rtf}, mix, gelu=gelu, norm=norm, prenorm=prenorm, dropout=dropout
        )

    def filling(self, x: Tensor, through: Through) -> Tensor:
        return through(self.rtf, x)

    def _masks(self, x: Tensor, hidden: Tensor) -> tuple[Tensor, Tensor]:
        return ops.dropout_mask(hidden, self.dropout), ops.dropout_mask(x[:, :1], self.dropout)


class HyenaBlock(Residual):
    """x + Linear(x0 * RTF(v * x1)), where x0, x1 and v are short convolutions of a projection."""

    project: nn.Linear
    short: ShortConv
    rtf: RTF

    def __init__(self, rtf: RTF, *, dropout: float = 0.0) -> None:
        width = rtf.d_model
        mix = nn.Linear(width, width)
        filling = {
            "project": nn.Linear(width, 3 * width),
            "short": ShortConv(3 * width),
            "rtf": rtf,
        }
        super().__init__(width, filling, mix, gelu=False, dropout=dropout)

    def filling(self, x: Tensor, through: Through) -> Tensor:
        projected = call_linear(self.project, x)
        x0, x1, v = through(self.short, projected).chunk(3, dim=2)
        return x0 * through(self.rtf, v * x1)


class FeedForward(Residual):
    """x + Linear(GELU(Linear(x))), four times as wide inside."""

    project: nn.Linear

    def __init__(self, width: int, *, dropout: float = 0.0) -> None:
        self.width = check_count("width", width)
        mix, project = nn.Linear(4 * width, width), nn.Linear(width, 4 * width)
        super().__init__(width, {"project": project}, mix, gelu=True, dropout=dropout)

    def filling(self, x: Tensor, through: Through) -> Tensor:
        return call_linear(self.project, x)
