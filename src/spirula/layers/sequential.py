"""A stack of Spirula's layers and of ordinary modules that act on each time step alone."""

from collections.abc import Callable, Iterator

from torch import Tensor, nn

from spirula.errors import SpirulaError
from spirula.layers.base import Composite, Layer

# The files of torch.nn.modules whose members all mix steps, or would read time as channels.
_MIXING_FAMILIES = frozenset(
    {"batchnorm", "channelshuffle", "conv", "flatten", "fold", "instancenorm", "padding"}
    | {"pixelshuffle", "pooling", "rnn", "transformer", "upsampling"}
)
_MIXING_TYPES = (nn.MultiheadAttention, nn.GroupNorm, nn.LocalResponseNorm, nn.Softmax2d)


def mixes_time(module: nn.Module) -> bool:
    """Whether this module, apart from its children, is known not to act on each step alone."""
    if isinstance(module, nn.LayerNorm | nn.RMSNorm):
        return len(module.normalized_shape) > 1
    if isinstance(module, nn.Softmax | nn.LogSoftmax | nn.Softmin | nn.GLU):
        return module.dim not in (-1, 2)
    if isinstance(module, nn.PReLU):
        return module.num_parameters > 1
    return isinstance(module, (Layer, *_MIXING_TYPES)) or any(
        kind.__module__.removeprefix("torch.nn.modules.") in _MIXING_FAMILIES
        for kind in type(module).__mro__
    )


class Sequential(Composite):
    """Like `torch.nn.Sequential`, with `lengths`, `reset`, `chunk` and `step`."""

    def __init__(self, *modules: nn.Module) -> None:
        super().__init__()
        for index, module in enumerate(modules):
            if not isinstance(module, nn.Module):
                raise SpirulaError(f"Sequential takes modules, not {type(module).__name__}.")
            self.add_module(str(index), module)
        first = modules[0] if modules else None
        self.in_channels = getattr(
            first, "in_channels" if isinstance(first, Layer) else "in_features", None
        )
        self.out_channels = None
        for module in modules:
            self.out_channels = _width_after(module, self.out_channels)

    def __iter__(self) -> Iterator[nn.Module]:
        return (module for module in self._modules.values() if module is not None)

    def __len__(self) -> int:
        return len(self._modules)

    def __getitem__(self, index: int) -> nn.Module:
        return list(self)[index]

    def parts(self) -> list[Layer]:
        return [module for module in self if isinstance(module, Layer)]

    def flow(self, x: Tensor, through: Callable[[Layer, Tensor], Tensor]) -> Tensor:
        for module in self:
            x = through(module, x) if isinstance(module, Layer) else module(x)
        return x

    def check_streamable(self) -> None:
        super().check_streamable()
        self._check_stepwise("stream")

    @property
    def receptive_field(self) -> float:
        self._check_stepwise("work out its receptive field")
        return super().receptive_field

    def _forward(self, x: Tensor, lengths: Tensor | None, reset: Tensor | None) -> Tensor:
        if lengths is not None or reset is not None:
            self._check_stepwise("honour lengths or reset")
        return super()._forward(x, lengths, reset)

    def _check_stepwise(self, purpose: str) -> None:
        for index, module in enumerate(self):
            for inner in () if isinstance(module, Layer) else module.modules():
                if mixes_time(inner):
                    raise SpirulaError(
                        f"Sequential cannot {purpose}: the {type(inner).__name__} in module "
                        f"{index} mixes time steps, and keeps no state between calls. Use "
                        "Spirula's layers for that, nested only in spirula.Sequential."
                    )


def _width_after(module: nn.Module, width: int | None) -> int | None:
    if isinstance(module, Layer):
        return module.out_channels or width
    for inner in module.modules():
        if isinstance(inner, nn.GLU):
            width = width and width // 2
        width = getattr(inner, "out_features", getattr(inner, "embedding_dim", width))
    return width
