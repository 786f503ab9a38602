import copy
import json
import pickle
import subprocess
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import released_states
import torch
from helpers import TOLERANCE, assert_near, trained, unstable_rtf
from torch import nn

from spirula import (
    RTF,
    SNAIL,
    AttentionBlock,
    CausalConv1d,
    DenseBlock,
    Sequential,
    SignalModel,
    SpirulaError,
    Stream,
    load,
    save,
)
from spirula.compiler.loops.machine import ANY_MACHINE
from spirula.compiler.targets.cpu import Program
from spirula.compiler.targets.eager import Eager
from spirula.layers import Composite, ShortConv
from spirula.models import Block

RELEASED = Path(__file__).parent / "released"


@pytest.mark.parametrize("trunc_len", [6, 64, 66, 600, 5001])
def test_unstable_channels_stream_exactly_across_resets(trunc_len):
    layer, time = unstable_rtf(trunc_len=trunc_len).double(), 3 * trunc_len
    x, reset = torch.randn(2, time, 5).double(), torch.zeros(2, time, dtype=torch.bool)
    reset[0, ::trunc_len] = reset[1, trunc_len // 3 :: trunc_len] = True
    cuts = (reset.any(0) | (torch.rand(time) < 0.02)).nonzero()[:, 0].tolist()
    stream, outputs = Stream(layer, 2), []
    for start, stop in zip(cuts, [*cuts[1:], time], strict=True):
        stream.reset(reset[:, start])
        outputs.append(stream.chunk(x[:, start:stop]))
    assert_near(torch.cat(outputs, dim=1), layer(x, reset=reset), 1e-9)


def test_a_stream_is_a_frozen_copy_in_evaluation_mode():
    layer, x = trained(RTF(3, 4, 16, dropout=0.5)), torch.randn(1, 500, 3, requires_grad=True)
    stream = Stream(layer)
    assert layer.training
    expected = layer.eval()(x)
    layer.numerator.data.zero_()
    first = stream.chunk(x)
    stream.reset()
    second = torch.stack([stream.step(x[:, t]) for t in range(500)], dim=1)
    assert not first.requires_grad
    assert_near(first, expected, 1e-5)
    assert_near(second, expected, 1e-5)


class Doubled(Composite):
    in_channels = out_channels = 5

    def __init__(self):
        super().__init__()
        self.inner = DenseBlock(5, 5, 3)

    def parts(self):
        return [self.inner]

    def flow(self, x, through):
        return 2 * through(self.inner, x)[..., 5:]


class Unknown(DenseBlock):
    """A subclass."""


MODELS = {
    "signal": lambda: trained(SignalModel(5, 2, width=19, blocks=2, state_size=9, members=2)),
    "snail": lambda: SNAIL(5, 3, 16, "linear(7) tc(4) attention(6, 9, 3) tc(20) attention(3, 2)"),
    "window": lambda: trained(SNAIL(5, 3, 16, "tc(4) attention(6, 9)", temporal="rtf", window=70)),
    "every op": lambda: trained(
        Sequential(
            *(nn.Linear(5, 70, bias=False), nn.LayerNorm(70), nn.GELU(), Block(RTF(70, 2, 8))),
            *(nn.Sequential(nn.Dropout(), nn.GLU(), nn.RMSNorm(35)), nn.SiLU(), nn.ReLU()),
            *(
                CausalConv1d(35, 3, 2, kernel_size=3),
                nn.Sigmoid(),
                AttentionBlock(3, 2, 2, window=1),
            ),
        )
    ),
    "mixed": lambda: trained(
        Sequential(
            nn.Tanh(),
            RTF(5, 3, 9),
            nn.Hardshrink(0.01),
            Doubled(),
            released_states.Difference(5),
            Unknown(5, 2, 4),
            nn.GELU("tanh"),
        )
    ),
    "high order": lambda: trained(Sequential(Block(RTF(5, 200, 256)), nn.Linear(5, 2))),
    "unstable": lambda: unstable_rtf(trunc_len=3000),
}


@pytest.fixture(params=MODELS)
def model(request):
    return MODELS[request.param]().eval().requires_grad_(False)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_blocks_of_changing_size_as_numpy(model, dtype):
    x, stream = torch.randn(2, 2600, 5, dtype=dtype), Stream(model.to(dtype), 2)
    frozen = x.numpy().copy()
    frozen.flags.writeable = False
    outputs = [stream.chunk(part) for part in np.split(frozen, [3, 4, 4, 1100, 1165, 2500], axis=1)]
    assert all(type(y) is np.ndarray and y.dtype == frozen.dtype for y in outputs)
    assert_near(np.concatenate(outputs, axis=1), model(x), TOLERANCE[dtype])


def test_rows_are_reset_reordered_and_forked(model):
    x, more, rows = torch.randn(3, 75, 5), torch.randn(4, 70, 5), [2, 0, 2, 1]
    stream = Stream(model, 3)
    stream.chunk(x)
    stream.select(rows)
    stream.reset([3])
    expected = model(torch.cat([x[rows], more], dim=1))[:, 75:]
    expected[3] = model(more[3:])[0]
    assert_near(np.stack([stream.step(t) for t in more.numpy().swapaxes(0, 1)], 1), expected, 1e-4)


def test_a_saved_or_copied_state_goes_on(model, tmp_path):
    x, stream = torch.randn(2, 200, 5), Stream(model, 2)
    stream.chunk(x[:, :131])
    stream.save_state(tmp_path / "state")
    restored, copied = Stream(model), copy.deepcopy(stream)
    restored.load_state(tmp_path / "state")
    expected = stream.chunk(x[:, 131:])
    assert torch.equal(restored.chunk(x[:, 131:]), expected)
    assert torch.equal(copied.chunk(x[:, 131:]), expected)

    next(model.parameters()).add_(1e-3)
    with pytest.raises(SpirulaError, match="not a state of this model"):
        Stream(model).load_state(tmp_path / "state")
    (tmp_path / "state").write_bytes(b"short")
    with pytest.raises(SpirulaError, match="damaged"):
        stream.load_state(tmp_path / "state")


def test_a_state_moves_to_another_process(tmp_path):
    model, x = MODELS["snail"](), torch.ones(1, 5)
    stream = Stream(model)
    stream.chunk(torch.randn(1, 100, 5))
    save(model, tmp_path / "model")
    stream.save_state(tmp_path / "state")
    program = (
        "import torch, spirula; s = spirula.Stream(spirula.load('model')); s.load_state('state');"
        "print(s.step(torch.ones(1, 5)).tolist())"
    )
    printed = subprocess.check_output([sys.executable, "-c", program], cwd=tmp_path)
    assert json.loads(printed) == stream.step(x).tolist()


def test_streams_on_two_threads_are_independent(model):
    x = torch.randn(2, 1, 300, 5)

    def run(signal):
        stream = Stream(model)
        return torch.cat([stream.chunk(block) for block in signal.split(7, dim=1)], dim=1)

    with ThreadPoolExecutor(2) as pool:
        assert all(map(torch.equal, pool.map(run, x), map(run, x)))


def test_a_large_batch_is_split_among_threads(threads):
    model, x = MODELS["snail"](), torch.randn(301, 40, 5)
    threads(3)
    assert_near(Stream(model, 301).chunk(x), model(x), 1e-4)


def test_steps_allocate_no_state_and_silence_reaches_zero():
    stream, x = Stream(RTF.from_coefficients([1], [1, -0.9], 8)), torch.zeros(1, 1).double()
    outputs = torch.empty(6000).double()
    for _ in range(3000):  # Python's own free lists fill up
        stream.step(x)
    stream.step(x + 1)
    tracemalloc.start()
    for t in range(6000):
        outputs[t] = stream.step(x)
    grown = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert grown < 4096
    assert outputs[4000] == pytest.approx(0.9**4001, rel=1e-9, abs=0)
    assert outputs[-1] == 0  # and never a denormal number on the way


def test_a_late_nan_stays_late():
    model, x = MODELS["window"](), torch.randn(1, 20, 5)
    x[0, 10] = torch.nan
    stream = Stream(model)
    assert_near(stream.chunk(x)[:, :10], model(x[:, :10]), 1e-5)
    stream.reset()
    assert_near(stream.chunk(x[:, :10]), model(x[:, :10]), 1e-5)


def test_a_nan_is_lost_to_a_short_convolution_after_its_taps():
    layer, x = ShortConv(3), torch.randn(1, 100, 3)
    x[0, 5, 1] = torch.nan
    assert Stream(layer).chunk(x).isnan().sum() == layer(x).isnan().sum() == 3


def test_a_late_loud_value_does_not_leak_into_earlier_attention():
    layer, x = AttentionBlock(3, 4, 4), torch.randn(1, 8, 3)
    x[0, 7] = 1e35
    assert_near(Stream(layer).chunk(x)[:, :7], layer(x[:, :7]), 1e-5)


@pytest.mark.parametrize("cast", [torch.float32, torch.bfloat16, torch.float16])
def test_a_cast_leaves_the_scalings_wide(cast):
    model, x = SignalModel(1, 1, blocks=1), 101325 + torch.randn(1, 50, 1, dtype=torch.float64)
    model.input_scaling.fit(x[0])
    expected, tolerance = model(x), 1e-5 if cast == torch.float32 else 0.05
    assert_near(model.to(cast)(x), expected, tolerance)
    assert_near(Stream(model).chunk(x), expected, tolerance)


def test_a_stream_survives_read_only_memory():
    """As joblib hands it to a worker."""
    model, x, buffers = MODELS["snail"](), torch.randn(256, 9, 5), []
    (stream := Stream(model, 256)).chunk(x)
    data = pickle.dumps(stream, protocol=5, buffer_callback=buffers.append)
    copied = pickle.loads(data, buffers=[bytes(buffer.raw()) for buffer in buffers])
    assert torch.equal(copied.chunk(x), stream.chunk(x))


def test_threads_that_share_a_stream_take_turns():
    model, x = MODELS["snail"](), torch.ones(2, 50, 5)
    stream = Stream(model, 2)
    calls = [lambda: stream.chunk(x), lambda: stream.select([1, 0])] * 20
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda call: call(), calls))
    assert_near(stream.chunk(x), model(torch.ones(2, 1050, 5))[:, 1000:], 1e-4)


def test_every_target_has_the_same_state(model):
    x, stream = torch.randn(2, 160, 5), Stream(model, 2)
    stream.chunk(x[:, :90])
    state, graph = stream._runner.get_state(), stream._graph
    assert state.keys() == graph.layout.keys()
    if isinstance(stream._runner, Program):
        for other in (Eager(graph, 2, torch.device("cpu")), Program(graph, 2, ANY_MACHINE)):
            other.set_state(state, 2)
            assert_near(other([x[:, 90:]])[0], model(x)[:, 90:], 1e-4)
            stream._set_state(other.get_state(), 2)
            assert_near(stream.chunk(x), model(torch.cat([x, x], 1))[:, 160:], 1e-4)


@pytest.mark.parametrize("width", ["avx512", "avx2"])
@pytest.mark.parametrize("name", released_states.MODELS)
def test_a_released_state_goes_on(name, width):
    model, x = released_states.make(name), torch.randn(2, 50, 3)
    stream = Stream(model)
    stream.load_state(RELEASED / f"{name}-{width}.safetensors")
    assert_near(stream.chunk(x), released_states.read_start(model).chunk(x), 1e-5)


@pytest.mark.parametrize("width", ["avx512", "avx2"])
def test_a_released_signal_models_state_goes_on(width):
    model = load(RELEASED / "../../models/released/v1/signal")
    stream, x = Stream(model), released_states.waves(1, 8, model.in_channels)
    stream.load_state(RELEASED / f"signal-{width}.safetensors")
    expected = [
        -326.58945,
        -330.06784,
        -335.92926,
        -341.29486,
        -345.01846,
        -349.55405,
        -356.75156,
        -359.26511,
    ]
    assert_near(stream.chunk(x).flatten(), torch.tensor(expected), 1e-5)


def test_an_odd_gate_is_refused():
    with pytest.raises(SpirulaError, match="even"):
        Stream(Sequential(nn.Linear(3, 5), nn.GLU()))


def test_modules_of_different_types():
    model, x = (
        Sequential(RTF.from_coefficients([1], [1, -0.5], 16), nn.PReLU()),
        torch.randn(1, 9, 1),
    )
    assert_near(Stream(model).chunk(x.numpy().astype(">f4")), model(x), 1e-6)
