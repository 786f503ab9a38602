"""The residual blocks that RTF models are made of."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import Any, Literal, get_args

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from spirula import ops
from spirula.errors import SpirulaError, check_choice, check_count, check_probability
from spirula.layers import RTF, Composite, Layer, Norm, ShortConv, Through, call_linear, is_plain
from spirula.layers.norm import NormKind

Activation = Literal["glu", "tanh"]

MOST_BLOCKS = 1024  # in a model, so that a config cannot keep a load busy for long


class Residual(Composite):
    """Computes x + Linear(mixer(x)), with an optional norm, GELU before and GLU after."""

    in_channels: int
    out_channels: int

    def __init__(
        self, width: int, mixer: dict[str, nn.Module], mix: nn.Linear, *, gelu: bool,
        norm: NormKind | None = "layer", prenorm: bool = True, dropout: float,
    ) -> None:  # fmt: skip
        """`mixer` names the modules before the Linear, in their order of use."""
        super().__init__()
        self.in_channels = self.out_channels = width
        self.gelu, self.norm, self.prenorm = gelu, norm, prenorm
        self.dropout = check_probability("dropout", dropout)
        for name, module in mixer.items():
            self.add_module(name, module)
        self.mix, self.normalize = mix, None if norm is None else Norm(width, norm)

    @abstractmethod
    def mixer(self, x: Tensor, through: Through) -> Tensor:
        """Compute the input of the last linear layer.

        :meta private:
        """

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
        hidden = self.mixer(through(norm, x) if norm and self.prenorm else x, through)
        masks = self._masks(x, hidden) if self.training and self.dropout else (None, None)
        if is_plain(self.mix, nn.Linear) and self.mix.bias is not None:
            y = ops.mix(x, hidden, self.mix.weight, self.mix.bias, *masks, gelu=self._mixes_gelu)
        else:
            y = x + self._call_mix(hidden, *masks)
        y = self._summed(y)
        return through(norm, y) if norm and not self.prenorm else y

    def _summed(self, y: Tensor) -> Tensor:
        """Adjust the residual sum, before any norm that follows it."""
        return y

    @property
    def _mixes_gelu(self) -> bool:
        """Whether a GELU comes just before the last Linear."""
        return self.gelu

    def _call_mix(self, hidden: Tensor, inner: Tensor | None, outer: Tensor | None) -> Tensor:
        hidden = F.gelu(hidden) if self._mixes_gelu else hidden
        y = call_linear(self.mix, hidden if inner is None else hidden * inner.to(hidden.dtype))
        y = y if y.shape[2] == self.out_channels else F.glu(y)
        return y if outer is None else y * outer.to(y.dtype)

    def _masks(self, x: Tensor, hidden: Tensor) -> tuple[Tensor | None, Tensor]:
        """Draw dropout's masks, for the input of the last Linear and for its output."""
        return None, ops.dropout_mask(x, self.dropout)


class Block(Residual):
    """The RTF paper's residual block, `x + GLU(Linear(GELU(rtf(x))))`.

    It keeps the shape (batch, time, rtf.d_model).

    Args:
        rtf: The block's filters.
        gelu: Whether a GELU follows the filters. Without it the block is smoother, and fits
            physical systems much more closely.
        norm: "layer" or "batch" to normalise, or None.
        prenorm: Whether the norm applies to the filters' input. Otherwise it applies to the sum.
        dropout: The dropout probability, before the last Linear and for whole channels after it.
        activation: "glu", or "tanh" for `Linear(tanh(Linear(.)))` in the place of `GLU(Linear(.))`.
        rests: Whether to subtract what the block adds when its filters output zero, so that an
            input of zeros gives zeros.

    Example:
        >>> import torch
        >>> from spirula import RTF
        >>> from spirula.models import Block
        >>> Block(RTF(16, 8, 256), norm="layer")(torch.randn(2, 50, 16)).shape
        torch.Size([2, 50, 16])
    """

    rtf: RTF
    project: nn.Linear

    def __init__(
        self,
        rtf: RTF,
        *,
        gelu: bool = True,
        norm: NormKind | None = None,
        prenorm: bool = True,
        dropout: float = 0.0,
        activation: Activation = "glu",
        rests: bool = False,
    ) -> None:
        check_choice("activation", activation, get_args(Activation))
        width, mixer = rtf.d_model, dict[str, nn.Module](rtf=rtf)
        if activation == "tanh":
            mixer["project"] = nn.Linear(width, width)
        mix = nn.Linear(width, 2 * width if activation == "glu" else width)
        super().__init__(width, mixer, mix, gelu=gelu, norm=norm, prenorm=prenorm, dropout=dropout)
        self.activation, self.rests = activation, rests

    def mixer(self, x: Tensor, through: Through) -> Tensor:
        return self._inner(through(self.rtf, x))

    def _inner(self, y: Tensor) -> Tensor:
        """What comes between the filters and the last Linear, other than a GELU just before it."""
        if self.activation == "glu":
            return y
        return call_linear(self.project, F.gelu(y) if self.gelu else y).tanh()

    def _summed(self, y: Tensor) -> Tensor:
        if not self.rests:
            return y
        zero = torch.zeros(1, 1, self.out_channels, dtype=y.dtype, device=y.device)
        return y - self._call_mix(self._inner(zero), None, None)[0, 0]

    @property
    def _mixes_gelu(self) -> bool:
        return self.gelu and self.activation == "glu"

    def _forward(self, x: Tensor, lengths: Tensor | None, reset: Tensor | None) -> Tensor:
        y = self.run_fused([self], x, lengths) if reset is None else None
        return super()._forward(x, lengths, reset) if y is None else y

    @staticmethod
    def run_fused(
        modules: Sequence[nn.Module],
        x: Tensor,
        lengths: Tensor | None,
        carried: Tensor | None = None,
    ) -> Tensor | None:
        """Run blocks of one form, with an optional Linear at either end, as one kernel.

        It returns None, and runs nothing, if the modules or the input do not suit that kernel.
        `carried` is as in `ops.block_stack`.

        :meta private:
        """
        if not (x.is_cpu and ops.has_values(x)):
            return None
        first, last = (_linear_weights(modules[end]) for end in (0, -1))
        blocks: Sequence[Any] = modules[bool(first) : len(modules) - bool(last)]
        weights: list[Tensor] = []
        forms = {
            block._add_weights(weights) if is_plain(block, Block) else None for block in blocks
        }
        if len(forms) != 1 or (shared := forms.pop()) is None:
            return None
        form, frozen = ops.StackForm(*shared), None
        norms = [block.normalize for block in blocks] if form.batch_norm else []
        if any(norm.training != norms[0].training for norm in norms):
            return None
        if norms and not norms[0].training:
            frozen = torch.stack([torch.stack([norm.mean, norm.variance]) for norm in norms])
        stack = ops.StackWeights(first, last, weights)
        result = ops.block_stack(x, form, stack, lengths, carried, frozen)
        if result is None:
            return None
        y, moments = result
        if moments is not None:
            found = iter(moments.to(y.dtype).flatten(0, 1).unbind())
            for norm in norms:
                norm.track(next(found), next(found))
        return y

    def _add_weights(self, weights: list[Tensor]) -> tuple[Any, ...] | None:
        """Append this block's weights to a stack's, and return its form's fields, if it fits."""
        parts: dict[str, Any] = self._modules  # attributes are slow to look up
        rtf, norm, is_glu = parts.get("rtf"), parts.get("normalize"), self.activation == "glu"
        if rtf is None or not is_plain(rtf, RTF) or rtf.constraint != "stable":
            return None
        if (self.training and self.dropout) or (rtf.training and rtf.dropout):
            return None
        weights += _own(rtf, "denominator", "budget", "numerator", "direct")
        if norm is not None:
            if not (is_plain(norm, Norm) and norm.kind == "batch" and self.prenorm):
                return None
            weights += _own(norm, "weight", "bias")
        for name in ("mix",) if is_glu else ("project", "mix"):
            if len(pair := _linear_weights(parts.get(name))) < 2:
                return None
            weights += pair
        activations = ("glu",) if is_glu else ("tanh", "none")
        filters = rtf.bidirectional, rtf.ceiling, rtf.period
        return activations, self.gelu, self.rests, norm is not None, *filters


def _own(module: Any, *names: str) -> list[Any]:
    """Look up a module's weights by name, several times as fast as by attribute."""
    found = module._parameters
    return [found[name] if name in found else getattr(module, name) for name in names]


def _linear_weights(module: Any) -> list[Tensor]:
    """The weight and any bias of a plain Linear. Other modules have none."""
    if not is_plain(module, nn.Linear):
        return []
    weight, bias = _own(module, "weight", "bias")
    return [weight] if bias is None else [weight, bias]


class HyenaBlock(Residual):
    """A Hyena block with RTF filters, `x + Linear(x0 * rtf(v * x1))`.

    x0, x1 and v are short causal convolutions of a projection of the normalised input. The block
    keeps the shape (batch, time, rtf.d_model).

    Args:
        rtf: The block's long filters.
        dropout: The dropout probability, for what the block adds to its input.
    """

    project: nn.Linear
    short: ShortConv
    rtf: RTF

    def __init__(self, rtf: RTF, *, dropout: float = 0.0) -> None:
        width = rtf.d_model
        mix = nn.Linear(width, width)
        mixer = {
            "project": nn.Linear(width, 3 * width),
            "short": ShortConv(3 * width),
            "rtf": rtf,
        }
        super().__init__(width, mixer, mix, gelu=False, dropout=dropout)

    def mixer(self, x: Tensor, through: Through) -> Tensor:
        projected = call_linear(self.project, x)
        x0, x1, v = through(self.short, projected).chunk(3, dim=2)
        return x0 * through(self.rtf, v * x1)


class FeedForward(Residual):
    """A Transformer's feed-forward block, `x + Linear(GELU(Linear(LayerNorm(x))))`.

    It keeps the shape (batch, time, width).

    Args:
        width: The number of channels. The hidden layer is four times as wide.
        dropout: The dropout probability, for what the block adds to its input.
    """

    project: nn.Linear

    def __init__(self, width: int, *, dropout: float = 0.0) -> None:
        self.width = check_count("width", width)
        mix, project = nn.Linear(4 * width, width), nn.Linear(width, 4 * width)
        super().__init__(width, {"project": project}, mix, gelu=True, dropout=dropout)

    def mixer(self, x: Tensor, through: Through) -> Tensor:
        return call_linear(self.project, x)
