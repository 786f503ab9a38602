"""Streams on other devices. On a GPU, "triton" replays their steps as a CUDA graph."""

import numpy as np
import pytest
import torch
from helpers import assert_near, trained
from modules import FUSED
from test_gpu_ops import DEVICE, HAS_GPU, NEEDS_TRITON
from test_law import MODELS, inputs_for

from spirula import LanguageModel, Stream, backend, ops
from spirula.compiler.targets.eager import Eager
from spirula.stream import stream as module


@pytest.mark.parametrize("forced", ["torch", "triton"][: 1 + HAS_GPU])
@pytest.mark.parametrize("name", sorted(MODELS.keys() - {"unstable"}))
def test_a_stream_is_forward(name, forced, monkeypatch):
    if not HAS_GPU:
        monkeypatch.setattr(module, "make_runner", Eager)
    model = MODELS[name]()
    x, reset = inputs_for(model, 3, 150), torch.zeros(3, 150).bool()
    reset[1, 30] = True
    expected, x = model(x, reset=reset), x.to(DEVICE)
    with backend(forced):
        stream = Stream(model.to(DEVICE), 3)
        outputs = [stream.chunk(x[:, :29]), stream.chunk(x[:, :0]), stream.step(x[:, 29])[:, None]]
        stream.reset([1])
        outputs += [stream.step(x[:, t])[:, None] for t in range(30, 70)]
        assert (stream._runner._recorded is not None) == (forced == "triton")
        stream.select(np.array([2, 0, 1]))
        outputs.append(stream.chunk(x[[2, 0, 1], 70:])[[1, 2, 0]])
    assert_near(torch.cat(outputs, dim=1).cpu(), expected, 1e-4)


@NEEDS_TRITON
@pytest.mark.parametrize("rows", [2, 5])
def test_a_step_is_a_few_kernels_and_takes_new_weights(rows, monkeypatch):
    if not HAS_GPU:
        monkeypatch.setattr(module, "make_runner", Eager)
    sizes = {"width": 6, "blocks": 1, "state_size": 3}
    old, new = (trained(LanguageModel(7, **sizes)).to(DEVICE).eval() for _ in range(2))
    ids, stream = torch.randint(7, (rows, 4), device=DEVICE), Stream(old, rows)
    launches, run_step = [], ops.run_step
    monkeypatch.setattr(ops, "run_step", lambda *given: launches.append(run_step(*given)))
    with backend("triton"):
        stream.step(ids[:, 0])
        assert len(launches) == {2: 9, 5: 8}[rows] * (1 + HAS_GPU)  # a GPU records them too
        stream.update(new)
        stream.reset()
        outputs = [stream.step(x) for x in ids.T]
    assert_near(torch.stack(outputs, dim=1), new(ids), 1e-5)


@pytest.mark.parametrize("name", FUSED)
def test_a_users_module(name, monkeypatch):
    if not HAS_GPU:
        monkeypatch.setattr(module, "make_runner", Eager)
    model, x = FUSED[name]().eval().to(DEVICE), torch.randn(2, 40, 4, device=DEVICE)
    stream = Stream(model, 2, example=x)
    assert_near(torch.cat([*map(stream.chunk, x.split(17, dim=1))], dim=1), model(x), 1e-4)
