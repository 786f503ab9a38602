"""How far `RTF.from_reference` is from the authors' layer, in outputs and gradients."""

import itertools
from pathlib import Path

import torch
import tyro
from common import published

from spirula import RTF


def main(reference: Path) -> None:
    """Args:
    reference: a folder whose published_code.py loads the authors' code.
    """
    torch.manual_seed(0)
    worst = 0.0
    choices = (8, 2), (False, True), ("xavier", "montel"), ((64, 64), (63, 40), (1000, 998))
    for num_a, both, init, (trunc_len, time) in itertools.product(*choices):
        theirs = published(reference).rtf.RTF(8, 6, trunc_len, num_a, 0, both, init=init).double()
        ours = RTF.from_reference(theirs.state_dict(), trunc_len, both)
        x, results = torch.randn(3, time, 8, dtype=torch.float64, requires_grad=True), []
        for layer in (ours, theirs):
            y = layer(x)
            gradients = torch.autograd.grad(y.square().sum(), [x, *layer.parameters()])
            results.append((y, torch.cat([gradient.flatten() for gradient in gradients])))
        for actual, expected in zip(*results, strict=True):
            worst = max(worst, ((actual - expected).norm() / expected.norm()).item())
    print(f"Worst relative difference in float64: {worst:.1e}")


if __name__ == "__main__":
    tyro.cli(main)
