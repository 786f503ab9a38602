"""Weights of a `SignalModel` that version 0.2.0 saved, converted so that rest is an equilibrium.

There, biases fed the filters, so a model moved until each filter had settled on its own constant
input. That constant is taken out of the filter's input, and its effect is put into the next bias.
"""

import hashlib
import math
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from spirula import ops

if TYPE_CHECKING:
    from spirula.models.signal import SignalModel


class Upgrade(NamedTuple):
    """What a stream's state from before the conversion needs."""

    fingerprint: str  # by which that state names its model
    shifts: list[ops.Array]  # (width,) for each filter in turn, to take from its history of x / A
    sums: list[float]  # of each converted weight, which show whether the model has changed since

    def applies(self, fingerprint: str, weights: Iterable[Tensor]) -> bool:
        """Whether a state with this fingerprint belongs to a model that now has these weights."""
        return fingerprint == self.fingerprint and _sums(weights) == self.sums


def _sums(weights: Iterable[Tensor]) -> list[float]:
    return sorted(math.fsum(weight.flatten().tolist()) for weight in weights)


@torch.no_grad()
def convert(model: "SignalModel", weights: dict[str, Any], prefix: str) -> Upgrade:
    """Change the model's entries in the state dict `weights`, keeping its settled response."""
    old = {key[len(prefix) :]: value for key, value in weights.items() if key.startswith(prefix)}
    wide, shifts = {key: value.double() for key, value in old.items()}, []

    def replace(key: str, value: Tensor) -> None:
        weights[prefix + key] = value.to(old[key].dtype)

    mean = wide["input_scaling.mean"]
    resting = torch.zeros_like(mean) if model.sample_rate else mean  # audio rests in silence
    replace("input_scaling.mean", resting)
    for member in range(model.members):
        first, *blocks, last = (f"networks.{member}.{i}." for i in range(model.blocks + 2))
        scaled = (resting - mean) / wide["input_scaling.spread"]
        level = F.linear(scaled, wide[first + "weight"], wide[first + "bias"])
        del weights[prefix + first + "bias"]
        for block in blocks:
            names = "denominator", "budget", "numerator", "direct"
            raw, logits, numerator, direct = (wide[f"{block}rtf.{name}"] for name in names)
            period = model.trunc_len + model.trunc_len % 2
            b, a = ops.stable_coefficients(raw, logits, numerator, direct, model.ceiling, period)
            shifts.append(level / (1 + a.sum(1)))
            mix = wide[block + "mix.weight"], wide[block + "mix.bias"]
            replace(block + "mix.bias", bias := F.linear(shifts[-1] * b.sum(1), *mix))
            level = level + F.glu(bias)
        replace(last + "bias", F.linear(level, wide[last + "weight"], wide[last + "bias"]))
    converted = (value for key, value in weights.items() if key.startswith(prefix))
    return Upgrade(
        _fingerprint(model, wide), [shift.numpy(force=True) for shift in shifts], _sums(converted)
    )


def _fingerprint(model: "SignalModel", weights: dict[str, Tensor]) -> str:
    """The hash of the model's `repr` and weights, as both were in 0.2.0."""
    width, blocks, members = model.width, model.blocks, model.members

    def linear(inputs: int, outputs: int) -> str:
        return f"Linear(in_features={inputs}, out_features={outputs}, bias=True)"

    def module(name: str, children: dict[Any, str]) -> str:
        lines = (f"({key}): {child}".replace("\n", "\n  ") for key, child in children.items())
        return f"{name}(\n  " + "\n  ".join(lines) + "\n)"

    sizes = f"{width}, {model.state_size}, {model.trunc_len}, num_a={width}"
    rtf = f"RTF({sizes}, bidirectional=False, constraint='stable')"
    block = module("Block", {"rtf": rtf, "mix": linear(width, 2 * width)})
    layers = linear(model.in_channels, width), *[block] * blocks, linear(width, model.out_channels)
    network = module("Sequential", dict(enumerate(layers)))
    listed = {0: network} if members == 1 else {f"0-{members - 1}": f"{members} x {network}"}
    children = dict.fromkeys(("input_scaling", "target_scaling"), "Scaling()")
    text = module("SignalModel", {**children, "networks": module("ModuleList", listed)})

    filters = "denominator", "numerator", "direct", "budget", "definition"
    in_block = [*(f"rtf.{name}" for name in filters), "mix.weight", "mix.bias"]
    keys = ["shares", *(f"{side}.{name}" for side in children for name in ("mean", "spread"))]
    for member in range(members):
        for place in range(blocks + 2):
            names = in_block if 0 < place <= blocks else ["weight", "bias"]
            keys += [f"networks.{member}.{place}.{name}" for name in names]
    digest = hashlib.sha256(text.encode())
    for key in keys:
        digest.update(weights[key].cpu().numpy().tobytes())
    return digest.hexdigest()
