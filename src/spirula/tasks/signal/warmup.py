"""A run's starting state, from its first measured outputs."""

import copy
import math
from typing import NamedTuple

import numpy as np
import scipy
import torch
from torch import Tensor

from spirula.models import SignalModel
from spirula.ops import Array
from spirula.tasks.signal.equation import on_one_thread

_LONGEST_PAST, _PAST_ROWS = (
    2048,
    1 << 17,
)  # for one run, and for all runs that are searched together


class Start(NamedTuple):
    past: Array  # (time, inputs), to run the model through first
    offset: Array  # (targets,), to add to every output; it is zero except for an integrator


def infer_start(model: SignalModel, u: Array, y: Array) -> Start:
    """The start of a run whose first inputs are u (time, inputs), and first outputs y.

    y may hold NaN. Audio starts in silence.
    """
    pasts, offsets = infer_starts(model, u[None], y[None])
    return Start(pasts[0], offsets[0])


@on_one_thread
@torch.inference_mode(False)
@torch.enable_grad()
def infer_starts(model: SignalModel, u: Array, y: Array) -> Start:
    """The likeliest unseen inputs before each of a batch of runs, given the outputs that followed.

    Searching over inputs, not over states, keeps the model among the states it was trained in.
    """
    if model.sample_rate or not np.isfinite(y).any():
        return Start(u[:, :0], np.zeros((len(u), model.out_channels)))
    model = copy.deepcopy(model).cpu().eval().requires_grad_(False)
    x, targets = torch.tensor(u, dtype=torch.float64), torch.tensor(y, dtype=torch.float64)
    known, spread = targets.isfinite(), model.target_scaling.spread
    counts = known.sum(1, keepdim=True)
    summed = torch.tensor([place in model.integrators for place in range(model.out_channels)])
    length = min(model.trunc_len, _LONGEST_PAST, max(16, _PAST_ROWS // len(x)))
    length += max(model.dead_time, default=0)
    shape = len(x), 1 + length, x.shape[2]

    def past(noise: Tensor) -> Tensor:
        return model.input_scaling.undo(noise[:, :1] + noise[:, 1:])  # white noise about a level

    def residuals(noise: Tensor) -> tuple[Tensor, Tensor]:
        residual = (targets - model(torch.cat([past(noise), x], dim=1))[:, length:]).where(known, 0)
        offset = summed * residual.sum(1, keepdim=True) / counts.clamp(min=1)
        return known * (residual - offset) / spread, offset[:, 0]

    def negative_log_posterior(flat: Array) -> tuple[float, Array]:
        noise = torch.tensor(flat.reshape(shape), requires_grad=True)
        variance = residuals(noise)[0].square().sum(1, keepdim=True) / counts.clamp(min=1)
        value = (counts * (variance + 1e-12).log()).sum() + noise.square().sum()
        return value.item(), torch.autograd.grad(value, noise)[0].flatten().numpy()

    found = scipy.optimize.minimize(
        negative_log_posterior,
        np.zeros(math.prod(shape)),
        jac=True,
        method="L-BFGS-B",
        options={"maxiter": 100, "maxfun": 150},
    )
    noise = torch.from_numpy(found.x.reshape(shape))
    return Start(past(noise).numpy(), residuals(noise)[1].numpy())
