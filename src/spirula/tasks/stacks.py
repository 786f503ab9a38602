"""What the fits of residual stacks have in common."""

from typing import Any

import torch

from spirula.data.memory import check_memory
from spirula.errors import SpirulaError
from spirula.layers.base import device_of
from spirula.models import SNAIL
from spirula.models.folder import Unfilled
from spirula.ops import process_count
from spirula.training.devices import choose_device, mixed_precision
from spirula.training.options import Precision

_WIDE = 256  # narrower blocks gain too little over the fused float32 kernels
_SMALLER = "use a smaller batch, model or length"


def products_in(precision: Precision, model: Any) -> torch.autocast:
    device = device_of(model)
    is_narrow = precision == "auto" and device.type == "cpu" and model.width < _WIDE
    return mixed_precision(device, "float32" if is_narrow else precision)


def build_snail(device: str, steps: int, *arguments: Any, **named: Any) -> SNAIL:
    """`SNAIL(*arguments, **named)`, if it passes `check_snail`."""
    check_snail(device, steps, *arguments, **named)
    return SNAIL(*arguments, **named)


def check_snail(
    device: str, steps: int, *arguments: Any, kind: type[torch.nn.Module] = SNAIL, **named: Any
) -> None:
    """Refuse a SNAIL that cannot train on batches of so many steps on the device.

    Its sizes come from the user's text, so it is first built without any memory.
    """
    try:
        with torch.device("meta"), Unfilled():
            outline = kind(*arguments, **named)
    except RuntimeError as error:
        if "overflow" not in str(error):
            raise
        raise SpirulaError("The stack has too many weights to count. Use a smaller one.") from error
    widths = sum(getattr(module, "out_channels", None) or 0 for module in outline.modules())
    check_step_size(sum(weight.numel() for weight in outline.parameters()), steps * widths, device)


def check_step_size(weights: float, values: float, device: str) -> None:
    """Refuse a training step that the device's memory cannot hold.

    Each weight has a gradient and the optimiser's averages; `values` are kept for backward.
    """
    size, chosen = 4 * (4 * weights + values / process_count()), choose_device(device)
    if chosen.type != "cuda":
        check_memory("A training step", size, _SMALLER)
    elif size > (limit := torch.cuda.get_device_properties(chosen).total_memory):
        raise SpirulaError(
            f"A training step would take {size / 2**30:,.1f} GiB, and the GPU has "
            f"{limit / 2**30:,.1f} GiB; {_SMALLER}."
        )
    check_memory("The model", 4 * weights, "use a smaller one")  # it is built on the host
