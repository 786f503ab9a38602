"""A signal model with a plant: its loop's kernels, its rest, and its exports."""

import numpy as np
import onnxruntime
import pytest
import torch
from helpers import assert_near, plant_model

from spirula import Stream, export_onnx, load, ops, save


def test_the_loops_kernels_match_the_reference():
    loop = plant_model().plant.loop
    x, state, weights = (torch.randn(3, rows, 2, dtype=torch.float64) for rows in (30, 2, 32))
    given, results = (x.requires_grad_(), state.requires_grad_()), []
    for name in ("auto", "reference"):
        with ops.backend(name):
            both = torch.cat(ops.feed_back(x, loop.a, loop.c, loop.curve, state), dim=1)
            results.append([both, *torch.autograd.grad(both, given, weights)])
    for fast, plain in zip(*results, strict=True):
        assert_near(fast, plain, 1e-10)


def test_rest_is_an_equilibrium():
    model = plant_model().eval()
    model.input_scaling.fit(5 + torch.randn(9, 2))
    x = model.input_scaling.mean.expand(1, 5000, 2)
    for y in (model(x), Stream(model).chunk(x)):
        assert (y - y[:, :1]).abs().max() < 1e-5


@pytest.mark.parametrize("block", [1, None])
def test_it_is_saved_and_exported(block, tmp_path):
    model, x = plant_model().eval(), torch.randn(2, 200, 2)
    save(model, tmp_path / "model")
    export_onnx(load(tmp_path / "model"), tmp_path / "model.onnx", block=block)
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    state = {
        port.name: np.zeros((2, *port.shape[1:]), "f8" if "double" in port.type else "f4")
        for port in session.get_inputs()[1:]
    }
    outputs = []
    for part in x.split(block or 70, dim=1):
        y, *after = session.run(None, {"input": part.numpy(), **state})
        state = dict(zip(state, after, strict=True))
        outputs.append(y)
    assert_near(np.concatenate(outputs, axis=1), model(x), 1e-4)
