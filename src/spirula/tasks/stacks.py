"""What the fits of residual stacks have in common."""

from typing import Any

import torch

from spirula.data.memory import check_memory
from spirula.ops import process_count
from spirula.stream.runners import first_weight
from spirula.training.options import Precision
from spirula.training.runner import mixed_precision

_WIDE = 256  # narrower blocks gain too little over the fused float32 kernels


def products_in(precision: Precision, model: Any) -> torch.autocast:
    device = first_weight(model).device
    is_narrow = precision == "auto" and device.type == "cpu" and model.width < _WIDE
    return mixed_precision(device, "float32" if is_narrow else precision)


def check_step_size(weights: float, values: float) -> None:
    """Each weight has a gradient and the optimiser's averages; `values` are kept for backward."""
    size = 4 * (4 * weights + values / process_count())
    check_memory("A training step", size, "use a smaller batch, model or length")
