"""One step of SOAP: Adam in given bases, and the running covariances that they come from."""

from typing import NamedTuple

import torch
from torch import Tensor

EPSILON = 1e-12


class SoapBatch(NamedTuple):
    """Weights of one shape, each taken as a matrix, and their step.

    Attributes:
        state: "mean" and "variance" (weights, rows, columns). A side that is rotated also has its
            bases, as "left" or "right", and their "left_covariance" or "right_covariance".
        betas: what the mean, and then the variance and the covariances, keep of their past.
        rate: the size of the step, with Adam's corrections.
        shrink: what weight decay leaves of each weight.
    """

    weights: list[Tensor]
    gradients: list[Tensor]
    state: dict[str, Tensor]
    betas: tuple[float, float]
    rate: float
    shrink: float


def soap_step(batch: SoapBatch) -> None:
    state, (fast, slow) = batch.state, batch.betas
    gradient = torch.stack(batch.gradients).reshape(state["mean"].shape)
    bases = state.get("left"), state.get("right")
    mean = state["mean"].lerp_(gradient, 1 - fast)
    variance = state["variance"].lerp_(_rotate(gradient, *bases).square(), 1 - slow)
    update = _rotate(mean, *bases) / variance.sqrt().add_(EPSILON)
    update = _rotate(update, *(None if basis is None else basis.mT for basis in bases))
    if batch.shrink != 1:
        torch._foreach_mul_(batch.weights, batch.shrink)
    updates = update.reshape(-1, *batch.weights[0].shape).unbind()
    torch._foreach_sub_(batch.weights, updates, alpha=batch.rate)
    for side, lines in (("left", gradient), ("right", gradient.mT)):
        if side in state:
            state[f"{side}_covariance"].baddbmm_(lines, lines.mT, beta=slow, alpha=1 - slow)


def _rotate(x: Tensor, left: Tensor | None, right: Tensor | None) -> Tensor:
    x = x if left is None else left.mT @ x
    return x if right is None else x @ right
