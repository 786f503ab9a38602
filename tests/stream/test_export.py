import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import scipy.signal
import torch
from helpers import assert_near, spirula, trained, unstable_rtf
from modules import FUSED, Pedal, pedal_inputs
from test_stream import MODELS as STREAMED
from torch import nn

from spirula import (
    RTF,
    SNAIL,
    AttentionBlock,
    Classifier,
    LanguageModel,
    Sequential,
    SignalModel,
    SpirulaError,
    export_onnx,
    save,
)


def scaled_signal_model():
    model = STREAMED["signal"]()
    model.input_scaling.fit(3 * torch.randn(9, 5) + 1)
    model.target_scaling.fit(100 * torch.randn(9, 2) - 50)
    return model


def clustered_poles():
    b, a = scipy.signal.butter(8, 0.05)
    return RTF.from_coefficients(np.tile(b, (5, 1)), a, 4096)


MODELS = {
    "clustered poles": clustered_poles,
    "wrapped": lambda: Sequential(nn.Dropout(), nn.Tanh(), STREAMED["signal"](), nn.Tanh()),
    "layer": lambda: trained(RTF(5, 40, 64)),
    "signal": scaled_signal_model,
    "snail": lambda: SNAIL(5, 3, 16, "tc(4) attention(6, 9, 3) tc(2)", window=20),
    "snail on rtf": STREAMED["window"],
    "classifier": lambda: trained(Classifier(5, "abc", width=9, blocks=2, bidirectional=False)),
    "every op": STREAMED["every op"],
}


@pytest.mark.parametrize("block", [1, 50, None])
@pytest.mark.parametrize("name", MODELS)
def test_the_state_feeds_back_for_thousands_of_steps(name, block, tmp_path):
    model, x, path = MODELS[name]().eval(), torch.randn(2, 3000, 5), tmp_path / "model.onnx"
    export_onnx(model, path, block=block)
    onnx.checker.check_model(path, full_check=True)
    assert {node.domain for node in onnx.load(path).graph.node} == {""}

    assert_near(streamed(path, x, block), model(x), 1e-4)


@pytest.mark.parametrize("name", FUSED)
def test_a_users_module(name, tmp_path):
    model, x, path = FUSED[name]().eval(), torch.randn(2, 200, 4), tmp_path / "model.onnx"
    export_onnx(model, path, example=x)
    onnx.checker.check_model(path, full_check=True)
    assert_near(streamed(path, x, None), model(x), 1e-4)


def test_several_inputs_and_outputs(tmp_path):
    model, inputs = Pedal(), pedal_inputs(2, 30)
    export_onnx(model, tmp_path / "model.onnx", example=inputs)
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    feeds = dict(zip(["input", "input_1", "input_2"], (x.numpy() for x in inputs), strict=True))
    slot = session.get_inputs()[3]
    feeds["state_0"] = np.zeros((2, *slot.shape[1:]), "f8" if "double" in slot.type else "f4")
    for y, expected in zip(session.run(["output", "output_1"], feeds), model(*inputs), strict=True):
        assert_near(y, expected, 1e-4)


def test_a_default_signal_model_is_float32_throughout(tmp_path):
    model, x = SignalModel(1, 1), 101325 + torch.randn(2, 100, 1)
    model.input_scaling.fit(x[0].double())
    export_onnx(model, tmp_path / "model.onnx")
    graph = onnx.shape_inference.infer_shapes(onnx.load(tmp_path / "model.onnx")).graph
    kinds = {value.type.tensor_type.elem_type for value in (*graph.input, *graph.value_info)}
    assert onnx.TensorProto.DOUBLE not in kinds
    assert_near(streamed(tmp_path / "model.onnx", x, None), model(x), 1e-5)


@pytest.mark.parametrize("name", ["layer", "snail"])
def test_a_late_nan_stays_late(name, tmp_path):
    model, x = MODELS[name](), torch.randn(2, 16, 5)
    x[0, 5, 2] = torch.nan
    export_onnx(model, tmp_path / "model.onnx", block=8)
    np.testing.assert_allclose(
        streamed(tmp_path / "model.onnx", x, 8), model(x).detach(), atol=1e-3
    )


def streamed(path, x, block):
    session, outputs = onnxruntime.InferenceSession(path), []
    state = {
        slot.name: np.zeros((2, *slot.shape[1:]), "f8" if "double" in slot.type else "f4")
        for slot in session.get_inputs()[1:]
    }
    for part in x.split(block, dim=1) if block else x.tensor_split([1, 2, 9, 73], dim=1):
        y, *rest = session.run(
            ["output", *(f"next_{key}" for key in state)], {"input": part.numpy(), **state}
        )
        outputs.append(y)
        state = dict(zip(state, rest, strict=True))
    return np.concatenate(outputs, axis=1)


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: AttentionBlock(2, 2, 2), "without a window"),
        (lambda: RTF(2, 2, 8, bidirectional=True), "bidirectional"),
        (unstable_rtf, r"channels \[0, 1\] are unstable"),
        (lambda: Sequential(RTF(2, 2, 8), nn.Hardshrink()), "in Hardshrink"),
    ],
)
def test_a_refusal_gives_the_reason(make, reason, tmp_path):
    with pytest.raises(SpirulaError, match=reason):
        export_onnx(make(), tmp_path / "model.onnx")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("flags", ["", "--block 16"])
def test_the_example_needs_neither_torch_nor_spirula(flags, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model, x = scaled_signal_model(), torch.randn(100, 5)
    save(model, "model")
    np.savetxt("x.txt", x)
    assert spirula(f"export model --out model.onnx {flags}") == 0
    example = Path(__file__).parents[2] / "examples" / "run_onnx.py"
    program = (
        "import runpy, sys; sys.modules.update(torch=None, spirula=None, onnx=None, llvmlite=None);"
        f"runpy.run_path({json.dumps(str(example))}, run_name='__main__')"
    )
    printed = subprocess.check_output(
        [sys.executable, "-c", program, "model.onnx", "x.txt"], text=True
    )
    assert_near(np.loadtxt(printed.splitlines()), model(x[None])[0], 1e-4)


@pytest.mark.parametrize("block", [1, 50])
def test_a_language_model_takes_token_ids(block, tmp_path):
    model, ids = trained(LanguageModel(11, width=8, blocks=2)), torch.randint(11, (2, 300))
    export_onnx(model, tmp_path / "model.onnx", block=block)
    assert_near(streamed(tmp_path / "model.onnx", ids, block), model(ids), 1e-4)


@pytest.mark.parametrize("block", [1, 64, None])
def test_slow_poles_keep_a_float32_state(block, tmp_path):
    model = RTF.from_coefficients(np.full((2, 1), 1e-3), [1, -0.9999], 2**18).float()
    x = torch.full((2, 4096 if block == 1 else 64_000, 2), 0.7317)
    export_onnx(model, tmp_path / "model.onnx", block=block)
    kinds = {
        value.type.tensor_type.elem_type for value in onnx.load(tmp_path / "model.onnx").graph.input
    }
    assert kinds == {onnx.TensorProto.FLOAT}
    assert_near(streamed(tmp_path / "model.onnx", x, block), model(x), 1e-5)


def test_a_float64_model_exports_in_float32(tmp_path):
    model, x = trained(RTF(5, 2, 32)).double(), torch.randn(2, 90, 5)
    export_onnx(model, tmp_path / "model.onnx")
    assert_near(streamed(tmp_path / "model.onnx", x, None), model(x.double()), 1e-4)
