"""The optimiser and the schedules that jobs share."""

import math

import torch
from torch import nn

from spirula.layers import RTF
from spirula.training.options import Optimizer
from spirula.training.soap import SOAP

_LARGEST_NORM = 1.0  # the largest norm of the gradient
_LARGEST_SIDE = 256  # rotating a longer side costs more time than it saves


def make_optimizer(
    model: nn.Module,
    kind: Optimizer,
    rate: float,
    decay: float = 0.0,
    *,
    filter_rate: float | None = None,
    filter_decay: float = 0.0,
) -> torch.optim.Optimizer:
    """Only matrices decay, and filters have settings of their own. The gradient is clipped."""
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    filters = {w for layer in model.modules() if isinstance(layer, RTF) for w in layer.parameters()}
    groups = [
        {
            "params": [w for w in weights if (w in filters, w.dim() > 1) == (is_filter, is_matrix)],
            "lr": filter_rate or rate if is_filter else rate,
            "weight_decay": (filter_decay if is_filter else decay) * is_matrix,
        }
        for is_filter in (False, True)
        for is_matrix in (False, True)
    ]
    optimizer: torch.optim.Optimizer
    if kind == "soap":
        optimizer = SOAP(groups, rate, largest_side=_LARGEST_SIDE)
    else:
        optimizer = torch.optim.AdamW(groups, rate, fused=True)

    def clip_gradient(*_: object) -> None:
        gradients = [gradient for weight in weights if (gradient := weight.grad) is not None]
        if gradients:
            norm = torch.linalg.vector_norm(torch.stack(torch._foreach_norm(gradients)))
            if not (
                norm.is_cpu and norm <= _LARGEST_NORM
            ):  # on a GPU, reading the value would stall
                torch._foreach_mul_(gradients, (_LARGEST_NORM / (norm + 1e-6)).clamp(max=1))

    optimizer.register_step_pre_hook(clip_gradient)
    return optimizer


def rise_and_fall(done: float, power: float = 1) -> float:
    """A short warm-up, then a decay to zero."""
    return min(0.02 + 50 * done, math.pow(1 - done, power))


def cosine(done: float, warmup: float) -> float:
    if done < warmup:
        return max(0.01, done / warmup)
    return (1 + math.cos(math.pi * (done - warmup) / (1 - warmup))) / 2
