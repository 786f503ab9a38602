"""Inputs like the user's example, in any number of rows and steps."""

import contextlib
import itertools
import math
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from spirula import ops
from spirula.compiler.builder import graph_type
from spirula.errors import SpirulaError
from spirula.layers import Layer
from spirula.models.inputs import Scaling

_KEPT = 256  # steps of an example that values are drawn from


@dataclass(eq=False)
class Port:
    """An input or an output of `forward`."""

    shape: tuple[int, ...]  # of one step of one row
    dtype: torch.dtype
    is_held: bool = False  # it has no time axis, like a knob that stays put during a call
    seen: Tensor | None = None  # (steps, *shape), from the user's example

    def draw(self, rows: int, time: int, noise: torch.Generator, ids: int = 1) -> Tensor:
        """The example's own steps where they differ, as they are in the model's domain."""
        sizes = (rows,) if self.is_held else (rows, time)
        seen = torch.zeros(1, *self.shape, dtype=self.dtype) if self.seen is None else self.seen
        drawn = seen[torch.randint(len(seen), sizes, generator=noise)]
        if (seen != seen[0]).any():
            return drawn
        if self.dtype.is_floating_point:
            return drawn + torch.randn(drawn.shape, generator=noise).to(drawn)
        return torch.randint(ids, drawn.shape, generator=noise).to(drawn) if ids > 1 else drawn

    def flatten(self, x: Tensor, time: int) -> Tensor:
        """An input as the graph takes it: (batch, time, width), in float32, float64 or int64."""
        steps = x[:, None].expand(-1, time, *self.shape) if self.is_held else x
        return ops.cast(steps.reshape(len(x), time, math.prod(self.shape)), graph_type(x.dtype))


def ports_of(example: Any) -> Iterator[list[Port]]:
    """The ways to read an example. A 2-D input may be (batch, time) or (batch, knobs)."""
    parts = example if isinstance(example, tuple | list) else (example,)
    if not parts or not all(isinstance(part, Tensor | np.ndarray) for part in parts):
        raise SpirulaError("example must be a tensor, or a tuple with one for each input.")
    tensors = [x.detach().cpu() if isinstance(x, Tensor) else torch.tensor(x) for x in parts]
    first = next((x for x in tensors if x.dim() > 2), tensors[0])
    if first.dim() < 2 or not all(x.numel() and x.shape[:1] == first.shape[:1] for x in tensors):
        shapes = ", ".join(str(tuple(x.shape)) for x in tensors)
        raise SpirulaError(
            f"example must be (batch, time, channels), with one batch, not {shapes}."
        )

    def readings(x: Tensor) -> Iterator[Port]:
        if x.shape[:2] == first.shape[:2]:
            yield Port(tuple(x.shape[2:]), x.dtype, False, _some(x.flatten(0, 1)))
        if x is not first and (x.dim() <= 2 or x.shape[1] != first.shape[1]):
            yield Port(tuple(x.shape[1:]), x.dtype, True, _some(x))

    return map(list, itertools.product(*map(list, map(readings, tensors))))


def _some(steps: Tensor) -> Tensor:
    kept = steps[:: -(-len(steps) // _KEPT)].clone()
    return kept.nan_to_num(0, 0, 0) if kept.is_floating_point() else kept


def guess_ports(model: nn.Module) -> Iterator[list[Port]]:
    """Inputs that the model's own sizes suggest, the likeliest first."""
    weights = [x for x in list(model.parameters()) or model.buffers() if x.is_floating_point()]
    # A cast may leave a filter's weights wider than the model's others.
    dtypes = sorted({x.dtype for x in weights} or {torch.float32}, key=lambda t: t.itemsize)
    known = model.in_channels if isinstance(model, Layer) else None
    for width in [known] if known else dict.fromkeys(map(_input_width, model.modules())):
        if width == 0:
            yield [Port((), torch.int64)]
        elif width is not None:
            yield from ([_usual_port(model, width, dtype)] for dtype in dtypes)


def _usual_port(model: nn.Module, width: int, dtype: torch.dtype) -> Port:
    """A model that scales its input tells where its values lie."""
    scaling = next((part for part in model.modules() if isinstance(part, Scaling)), None)
    if scaling is None or scaling.in_channels != width:
        return Port((width,), dtype)
    noise = torch.randn(_KEPT, width, generator=torch.Generator().manual_seed(0))
    seen = scaling.mean.cpu() + scaling.spread.cpu() * noise
    dtype = torch.promote_types(dtype, torch.float32)
    return Port((width,), dtype, seen=seen.to(dtype))


def _input_width(module: nn.Module) -> int | None:
    """0 stands for token ids."""
    if isinstance(module, nn.Embedding):
        return 0
    if isinstance(module, nn.LayerNorm | nn.RMSNorm):
        return module.normalized_shape[-1]
    sizes = (getattr(module, name, None) for name in ("in_features", "in_channels", "input_size"))
    return next((size for size in sizes if isinstance(size, int)), None)


def run_forward(model: nn.Module, inputs: Sequence[Tensor]) -> Any:
    """Eagerly, in the model's own precision, and without gradients."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.no_grad())
        stack.enter_context(torch.autocast(inputs[0].device.type, enabled=False))
        if "torch._dynamo" in sys.modules:
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        return model(*inputs)
