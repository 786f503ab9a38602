"""SOAP (Vyas et al., 2024): Adam in the eigenvectors of each weight's gradient covariance.

A filter's neighbouring taps see almost the same input, so their gradients are strongly correlated
and Adam crawls. Rotating them apart is what lets a small model reach a recording's noise floor.
"""

import inspect
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from spirula import ops


class SOAP(torch.optim.Optimizer):
    """SOAP, which treats each weight as a matrix, and renews its bases every `refresh` steps."""

    # Torch wraps these to hide them from its compiler, whose import takes a second.
    add_param_group = inspect.unwrap(torch.optim.Optimizer.add_param_group)
    state_dict = inspect.unwrap(torch.optim.Optimizer.state_dict)
    load_state_dict = inspect.unwrap(torch.optim.Optimizer.load_state_dict)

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
        self.largest_side, self._move = largest_side, ops.SoapStep()
        # Weights of one shape are updated as one batch, since each call has a fixed cost.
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
        groups = [g for g in self.param_groups if any(w.grad is not None for w in g["params"])]
        counts = [self._count_step(group["params"]) for group in groups]
        self._move([*map(self._batch, groups, counts)])
        for group, count in zip(groups, counts, strict=True):
            if (count - 1) % group["refresh"] == 0:
                _refresh(self.state[group["params"][0]], (count - 1) // group["refresh"])

    def zero_grad(self, set_to_none: bool = True) -> None:
        for weight in (weight for group in self.param_groups for weight in group["params"]):
            weight.grad = None if set_to_none or weight.grad is None else torch.zeros_like(weight)

    def _count_step(self, weights: list[Tensor]) -> int:
        if not (state := self.state[weights[0]]):
            state.update(_initial_state(weights, self.largest_side))
        state["step"].fill_(count := state["step"].item() + 1)
        return int(count)

    def _batch(self, group: dict[str, Any], count: int) -> ops.SoapBatch:
        weights, (fast, slow) = group["params"], group["betas"]
        gradients = [torch.zeros_like(w) if (g := w.grad) is None else g for w in weights]
        rate = group["lr"] * (1 - slow**count) ** 0.5 / (1 - fast**count)
        shrink = 1 - group["lr"] * group["weight_decay"] * (weights[0].dim() > 1)
        return ops.SoapBatch(weights, gradients, self.state[weights[0]], (fast, slow), rate, shrink)


def _refresh(state: dict[str, Tensor], turns: int) -> None:
    """Take new bases from the covariances, and carry the variance over to them."""
    for side in ("left", "right"):
        # An eigendecomposition costs the cube of the size, so large sides wait longer.
        if side in state and turns % (1 + state[side].shape[1] // 128) == 0:
            covariance, variance = state[f"{side}_covariance"], state["variance"]
            basis = torch.linalg.eigh(covariance.double())[1].to(variance.dtype)
            turn = (state[side].mT @ basis).square()
            variance.copy_(turn.mT @ variance if side == "left" else variance @ turn)
            state[side].copy_(basis)


def _initial_state(weights: list[Tensor], largest_side: int) -> dict[str, Tensor]:
    like, rows = weights[0], len(weights[0]) if weights[0].dim() else 1
    shape = len(weights), rows, like.numel() // rows
    state = {name: like.new_zeros(shape) for name in ("mean", "variance")}
    for side, size in zip(("left", "right"), shape[1:], strict=True):
        if 1 < size <= largest_side:
            state[side] = torch.eye(size).to(like).repeat(len(weights), 1, 1)
            state[f"{side}_covariance"] = torch.zeros_like(state[side])
    return {**state, "step": torch.zeros((), dtype=torch.int64)}
