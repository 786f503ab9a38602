import subprocess
import sys

import pytest
import torch
from helpers import assert_near
from torch import nn

from spirula import backend
from spirula.ops.cpu import soap as kernels
from spirula.training.optimizers import make_optimizer
from spirula.training.soap import SOAP

SHAPES = [(), (1,), (7,), (50,), (1, 9), (19, 1), (19, 5), (19, 5), (3, 4, 5), (50, 3), (50, 45)]


@pytest.mark.parametrize("count", [1, 2])
def test_the_kernel_takes_the_references_steps(count, threads, monkeypatch):
    """Both start from one state, as eigenvectors would magnify their rounding."""
    threads(count)
    monkeypatch.setattr(kernels, "_WORTH_SHARING", 1)
    found = []
    for name in ("auto", "reference"):
        torch.manual_seed(0)
        weights = [nn.Parameter(torch.randn(shape)) for shape in SHAPES]
        optimizer = SOAP([{"params": weights, "weight_decay": 0.5}], 0.1, largest_side=40)
        for step in range(26):
            for weight in weights[:7] + weights[8:]:
                weight.grad = torch.randn(weight.shape)
            with backend(name if step > 21 else "reference"):
                optimizer.step()
        states = optimizer.state_dict()["state"].values()
        found.append([*weights, *(value for state in states for value in state.values())])
    assert not torch.equal(found[0][6], found[1][6])
    for ours, theirs in zip(*found, strict=True):
        assert_near(ours, theirs, 1e-5)


def test_autograd_notices_the_step():
    weight = nn.Parameter(torch.ones(3))
    loss, weight.grad = weight.square().sum(), torch.ones(3)
    SOAP([{"params": [weight]}], 0.1).step()
    with pytest.raises(RuntimeError, match="inplace"):
        loss.backward()


@pytest.mark.parametrize(("given", "clipped"), [(0.1, 0.1), (30.0, 0.5)])
def test_gradients_are_clipped_to_a_norm_of_one(given, clipped):
    model = nn.Linear(3, 1)
    for weight in model.parameters():
        weight.grad = torch.full_like(weight, given)
    make_optimizer(model, "soap", 0.1).step()
    assert model.bias.grad.item() == pytest.approx(clipped)


def test_soap_leaves_torchs_compiler_unloaded():
    program = (
        "import sys, torch; from spirula.training.soap import SOAP;"
        "weight = torch.ones(3, requires_grad=True); weight.sum().backward();"
        "soap = SOAP([{'params': [weight]}], 0.1); soap.step(); soap.zero_grad();"
        "soap.load_state_dict(soap.state_dict()); sys.exit('torch._dynamo' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", program], check=True)
