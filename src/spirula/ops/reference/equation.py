"""A difference equation with a nonlinear feedback, run step by step.

A v = B x + C f(v) + constant,  f(v) = p v² + q v³ + (r + s v) tanh(exp(k) v)
"""

import torch
from torch import Tensor


def simulate_equation(
    x: Tensor, a: Tensor, b: Tensor, constant: Tensor, c: Tensor, curve: Tensor, start: Tensor,
    past: Tensor | None = None,
) -> Tensor:  # fmt: skip
    """v (time,). With `past`, the derivatives by `a` are taken there, and not at v."""
    v: list[Tensor] = []
    forces: list[Tensor] = []
    for t in range(len(x)):
        now = constant[0] + (b[:, 0] @ x[t]) + (start[t] if t < len(a) else 0)
        for k in range(min(len(a), t)):
            now = now + b[:, k + 1] @ x[t - k - 1] - a[k].detach() * v[-k - 1]
            now = now - (a[k] - a[k].detach()) * (v if past is None else past)[t - k - 1]
            now = now + c[k] * forces[-k - 1] if len(c) else now
        v.append(now)
        if len(c):
            p, q, r, s, sharpness = curve
            forces.append(p * now**2 + q * now**3 + (r + s * now) * (sharpness.exp() * now).tanh())
    return torch.stack(v)
