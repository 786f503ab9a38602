"""A stack of Spirula's layers and of ordinary modules."""

from collections import OrderedDict
from collections.abc import Callable
from typing import Self
from weakref import WeakSet

import torch
from torch import Tensor, nn

from spirula import ops
from spirula.errors import SpirulaError
from spirula.layers.base import Layer
from spirula.layers.composite import Composite, Through
from spirula.layers.wrappers import stand_in

# The files of torch.nn.modules whose members all mix steps, or would read time as channels.
_MIXING_FAMILIES = frozenset(
    {"batchnorm", "channelshuffle", "conv", "flatten", "fold", "instancenorm", "padding"}
    | {"pixelshuffle", "pooling", "rnn", "transformer", "upsampling"}
)
_MIXING_TYPES = (nn.MultiheadAttention, nn.GroupNorm, nn.LocalResponseNorm, nn.Softmax2d)
_tried: WeakSet[nn.Module] = WeakSet()  # users' modules that were seen to act on each step alone


class Sequential(Composite, nn.Sequential):
    """A `torch.nn.Sequential` that also has `chunk` and `step`, and takes `lengths` and `reset`.

    Those four features need each ordinary torch module in the stack to treat every step
    separately, as `Linear` and activations do. A `Stream` has no such limit.

    Args:
        modules: Spirula's layers and ordinary modules, in order, or one `OrderedDict` of them.

    Example:
        >>> import torch
        >>> from spirula import RTF, Sequential
        >>> model = Sequential(torch.nn.Linear(3, 16), RTF(16, 8, 64), torch.nn.GELU())
        >>> y = model(torch.randn(2, 50, 3), lengths=torch.tensor([50, 20]))
        >>> y.shape, bool(y[1, 20:].any())
        (torch.Size([2, 50, 16]), False)
    """

    def __init__(self, *modules: nn.Module | OrderedDict[str, nn.Module]) -> None:
        for module in modules:
            if not isinstance(module, nn.Module | OrderedDict):
                raise SpirulaError(f"Sequential takes modules, not {type(module).__name__}.")
        super().__init__(*modules)  # type: ignore[arg-type]

    @property
    def in_channels(self) -> int | None:  # type: ignore[override]
        """The number of input channels, or None if the first module does not tell it."""
        first = next(iter(self), None)
        return getattr(first, "in_channels" if isinstance(first, Layer) else "in_features", None)

    @property
    def out_channels(self) -> int | None:  # type: ignore[override]
        """The number of output channels, or None if no module tells it."""
        width = None
        for module in self:
            width = _width_after(module, width)
        return width

    def __add__(self, other: nn.Sequential) -> Self:
        return type(self)(*super().__add__(other))

    def __mul__(self, count: int) -> Self:
        return type(self)(*super().__mul__(count))

    def parts(self) -> list[Layer]:
        return [module for module in self if isinstance(module, Layer)]

    def _forward(self, x: Tensor, lengths: Tensor | None, reset: Tensor | None) -> Tensor:
        # A kind of layer may offer one kernel for the whole sequence, and decline with None.
        fused = getattr(next(iter(self.parts()), None), "run_fused", None)
        y = fused(list(self), x, lengths) if fused and reset is None else None
        return super()._forward(x, lengths, reset) if y is None else y

    def flow(self, x: Tensor, through: Through) -> Tensor:
        for module in self:
            x = through(module, x) if isinstance(module, Layer) else module(x)
        return x

    def _run(
        self, x: Tensor, lengths: Tensor | None, apply: Callable[[Layer, Tensor, int], Tensor]
    ) -> Tensor:
        is_watched = torch.compiler.is_compiling() or not ops.has_values(x)
        if not is_watched and x.numel() and any(map(_is_untried, self)):
            self._try_modules(x)
        return super()._run(x, lengths, apply)

    @torch.no_grad()
    def _try_modules(self, like: Tensor) -> None:
        """Check that a user's module gives the same on a few steps as on each step alone."""
        x = like.flatten(0, 1)[torch.arange(4) % like.shape[:2].numel()][None]
        if x.is_floating_point():
            noise = torch.randn(x.shape, generator=torch.Generator().manual_seed(0)).to(x)
            x = x.nan_to_num(0, 0, 0) * (1 + noise / 8) + noise / 64
        for (name, module), twin in zip(self._modules.items(), stand_in(self), strict=True):
            y = twin(x)
            if module is not None and _is_untried(module):
                alone = torch.cat([twin(step) for step in x.split(1, dim=1)], dim=1)
                slack = torch.finfo(y.dtype).eps ** 0.5 if y.is_floating_point() else 0
                allowed = slack * y.double().norm()
                if alone.shape != y.shape or (alone.double() - y.double()).norm() > allowed:
                    raise SpirulaError(
                        f"The {type(module).__name__} in module {name} does not act on each step "
                        "alone, so Sequential cannot run it in chunks or honour lengths and reset."
                    )
                _tried.add(module)
            x = y

    def _mixes_time(self, module: nn.Module) -> bool:
        """Every module here gets (batch, time, channels), so more of them can be judged."""
        if isinstance(module, Layer):
            return super()._mixes_time(module)
        if isinstance(module, nn.LayerNorm | nn.RMSNorm):
            return len(module.normalized_shape) > 1
        if isinstance(module, nn.Softmax | nn.LogSoftmax | nn.Softmin | nn.GLU):
            return module.dim not in (-1, 2)
        if isinstance(module, nn.PReLU):
            return module.num_parameters > 1
        return isinstance(module, _MIXING_TYPES) or any(
            kind.__module__.removeprefix("torch.nn.modules.") in _MIXING_FAMILIES
            for kind in type(module).__mro__
        )


def _is_untried(module: nn.Module) -> bool:
    if isinstance(module, Layer) or module in _tried:
        return False
    return not all(type(part).__module__.startswith("torch.nn.") for part in module.modules())


def _width_after(module: nn.Module, width: int | None) -> int | None:
    if isinstance(module, Layer):
        return module.out_channels or width
    for inner in module.modules():
        if isinstance(inner, nn.GLU):
            width = width and width // 2
        width = getattr(inner, "out_features", getattr(inner, "embedding_dim", width))
    return width
