"""SOAP (Vyas et al., 2024): Adam in the eigenvectors of each weight's gradient covariance.

A filter's neighbouring taps see almost the same input, so their gradients are strongly correlated
and Adam crawls. Rotating them apart is what lets a small model reach a recording's noise floor.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor


class SOAP(torch.optim.Optimizer):
    """For small weights: each side of a matrix is decomposed every `refresh` steps."""

    def __init__(
        self,
        parameters: Iterable[Tensor],
        lr: float,
        betas: tuple[float, float] = (0.95, 0.99),
        refresh: int = 20,
    ) -> None:
        # Weights of one shape move as one batch, since small ops cost by the call.
        by_shape = defaultdict(list)
        for parameter in parameters:
            by_shape[parameter.shape].append(parameter)
        groups = [{"params": group} for group in by_shape.values()]
        super().__init__(groups, {"lr": lr, "betas": betas, "refresh": refresh})

    @torch.no_grad()
    def step(self, closure: Callable[[], float] | None = None) -> None:  # type: ignore[override]
        if closure is not None:
            raise NotImplementedError("SOAP takes no closure.")
        for group in self.param_groups:
            weights, (fast, slow) = group["params"], group["betas"]
            gradient = torch.stack([weight.grad for weight in weights])
            shape, gradient = gradient.shape, gradient.view(len(weights), len(weights[0]), -1)
            state = self.state[weights[0]]
            if not state:
                state.update(_initial_state(gradient))
            count = int(state["step"].add_(1))
            left, right = state["left"], state["right"]
            mean = state["mean"].lerp_(gradient, 1 - fast)
            variance = state["variance"].lerp_((left.mT @ gradient @ right).square_(), 1 - slow)
            update = left @ (left.mT @ mean @ right).div_(variance.sqrt().add_(1e-12)) @ right.mT
            rate = group["lr"] * (1 - slow**count) ** 0.5 / (1 - fast**count)
            torch._foreach_sub_(weights, update.view(shape).unbind(), alpha=rate)

            state["rows"].baddbmm_(gradient, gradient.mT, beta=slow, alpha=1 - slow)
            state["columns"].baddbmm_(gradient.mT, gradient, beta=slow, alpha=1 - slow)
            if (count - 1) % group["refresh"] == 0:
                for side, covariance in (("left", "rows"), ("right", "columns")):
                    basis = torch.linalg.eigh(state[covariance].double())[1]
                    state[side] = basis.to(gradient.dtype).contiguous()
                turn_left, turn_right = state["left"].mT @ left, right.mT @ state["right"]
                state["variance"] = turn_left.square() @ variance @ turn_right.square()


def _initial_state(gradient: Tensor) -> dict[str, Any]:
    left, right = (
        torch.eye(size).to(gradient).repeat(len(gradient), 1, 1) for size in gradient.shape[1:]
    )
    return {
        "step": torch.zeros((), dtype=torch.int64),
        "mean": torch.zeros_like(gradient),
        "variance": torch.zeros_like(gradient),
        "rows": torch.zeros_like(left),
        "columns": torch.zeros_like(right),
        "left": left,
        "right": right,
    }
