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
    """A weight counts as a matrix: its first axis by the rest. Bases last `refresh` steps."""

    def __init__(
        self,
        groups: Iterable[dict[str, Any]],
        lr: float,
        betas: tuple[float, float] = (0.95, 0.99),
        refresh: int = 20,
        largest_side: int = 640,
    ) -> None:
        """The weights of a group either all have gradients, or none has.

        Sides longer than `largest_side` are not rotated.
        """
        self.largest_side = largest_side
        # Weights of one shape move as one batch, since small ops cost by the call.
        batches = []
        for group in groups:
            by_shape = defaultdict(list)
            for weight in group["params"]:
                by_shape[weight.shape].append(weight)
            batches += [{**group, "params": weights} for weights in by_shape.values()]
        defaults = {"lr": lr, "betas": betas, "refresh": refresh, "weight_decay": 0.0}
        super().__init__(batches, defaults)

    @torch.no_grad()
    def step(self, closure: Callable[[], float] | None = None) -> None:  # type: ignore[override]
        if closure is not None:
            raise NotImplementedError("SOAP takes no closure.")
        for group in self.param_groups:
            if any(weight.grad is not None for weight in group["params"]):
                self._update(group)

    def _update(self, group: dict[str, Any]) -> None:
        weights, (fast, slow) = group["params"], group["betas"]
        gradient = torch.stack([torch.zeros_like(w) if w.grad is None else w.grad for w in weights])
        shape, rows = gradient.shape, weights[0].shape[0] if weights[0].dim() else 1
        gradient, state = gradient.reshape(len(weights), rows, -1), self.state[weights[0]]
        if not state:
            state.update(_initial_state(gradient, self.largest_side))
        count, bases = int(state["step"].add_(1)), (state.get("left"), state.get("right"))
        mean = state["mean"].lerp_(gradient, 1 - fast)
        variance = state["variance"].lerp_(_rotate(gradient, *bases).square(), 1 - slow)
        update = _rotate(mean, *bases) / variance.sqrt().add_(1e-12)
        update = _rotate(update, *(None if basis is None else basis.mT for basis in bases))
        if group["weight_decay"] and weights[0].dim() > 1:
            torch._foreach_mul_(weights, 1 - group["lr"] * group["weight_decay"])
        rate = group["lr"] * (1 - slow**count) ** 0.5 / (1 - fast**count)
        torch._foreach_sub_(weights, update.reshape(shape).unbind(), alpha=rate)

        for side, lines in (("left", gradient), ("right", gradient.mT)):
            if side not in state:
                continue
            covariance = state[f"{side}_covariance"].baddbmm_(
                lines, lines.mT, beta=slow, alpha=1 - slow
            )
            # An eigendecomposition costs the cube of the size, so large sides wait longer.
            if (count - 1) % (group["refresh"] * (1 + lines.shape[1] // 128)) == 0:
                basis = torch.linalg.eigh(covariance.double())[1].to(gradient.dtype).contiguous()
                turn = (state[side].mT @ basis).square()
                variance.copy_(turn.mT @ variance if side == "left" else variance @ turn)
                state[side] = basis


def _rotate(x: Tensor, left: Tensor | None, right: Tensor | None) -> Tensor:
    x = x if left is None else left.mT @ x
    return x if right is None else x @ right


def _initial_state(gradient: Tensor, largest_side: int) -> dict[str, Tensor]:
    state = {name: torch.zeros_like(gradient) for name in ("mean", "variance")}
    for side, size in zip(("left", "right"), gradient.shape[1:], strict=True):
        if 1 < size <= largest_side:
            state[side] = torch.eye(size).to(gradient).repeat(len(gradient), 1, 1)
            state[f"{side}_covariance"] = torch.zeros_like(state[side])
    return {**state, "step": torch.zeros((), dtype=torch.int64)}
