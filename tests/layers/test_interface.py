"""Arguments, shapes, states and `Sequential`."""

import copy
import math

import pytest
import torch
from helpers import assert_near, trained, unstable_rtf
from torch import nn

from spirula import (
    RTF,
    Sequential,
    SpirulaError,
    Stream,
    detach_state,
    load,
    reset_rows,
    save,
    select_rows,
)
from spirula.layers import Composite
from spirula.layers.state import leaves


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *[("d_model", value) for value in (0, -1, 2.5, "4", True)],
        *[("state_size", 0), ("trunc_len", 2), ("num_a", 3), ("num_a", 0), ("dropout", 1.0)],
        *[("bidirectional", "no"), ("init", "ones"), ("constraint", None), ("ceiling", 13)],
    ],
)
def test_a_bad_argument_is_named(name, value):
    with pytest.raises(SpirulaError, match=name):
        RTF(**{"d_model": 4, "state_size": 2, "trunc_len": 8, name: value})


@pytest.mark.parametrize(("init", "bound"), [("zeros", 0), ("xavier", 1 / 4), ("montel", 1 / 16)])
def test_initialisations(init, bound):
    layer = RTF(64, 16, 32, init=init)
    for weight in (layer.denominator, layer.numerator):
        assert 0.95 * bound <= weight.abs().max() <= bound


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda f, x: f(x[..., :1]), r"\(batch, time, 2\), not \(2, 3, 1\)"),
        (lambda f, x: f(x[0]), r"\(batch, time, 2\)"),
        (lambda f, x: f(x.long()), "floating-point"),
        (lambda f, x: f(x.numpy()), "must be a tensor"),
        (lambda f, x: f(x, torch.tensor([1, 4])), "from 0 to 3"),
        (lambda f, x: f(x, torch.tensor([1.0, 2.0])), "lengths"),
        (lambda f, x: f(x, torch.tensor([1])), "lengths"),
        (lambda f, x: f(x, reset=torch.ones(2, 3)), "boolean"),
        (lambda f, x: f.step(x, f.init_state(2)), r"\(batch, 2\)"),
        (lambda f, x: f.step(x[:, 0], f.init_state(2), torch.ones(2, 1).bool()), r"\(2,\)"),
        (lambda f, x: f.chunk(x, f.init_state(3)), "batch size"),
        (lambda f, x: f.chunk(x, None), "init_state"),
        (lambda f, x: Stream(f, 3).chunk(x), "Expected 3 rows"),
        (lambda f, x: Stream(f, 2).step(x[:, 0].long()), "floating-point"),
        (lambda f, x: Stream(f, 2).reset([2]), "among 2 rows"),
        (lambda f, x: Stream(nn.ModuleList([f])), "forward"),
        (lambda f, x: Stream(RTF(2, 1, 4, bidirectional=True)), "bidirectional"),
        (lambda f, x: RTF.from_reference({}, 4), "'ab'"),
        (lambda f, x: RTF.from_coefficients([1], [0, 1], 4), "first coefficient"),
        (lambda f, x: RTF.from_coefficients([1], [1, -2], 256), "grow too fast"),
    ],
)
def test_bad_input_is_explained(call, message):
    with pytest.raises(SpirulaError, match=message):
        call(RTF(2, 1, 4), torch.zeros(2, 3, 2))


@pytest.mark.parametrize(
    "module",
    [
        *(nn.Conv1d(4, 4, 1), nn.BatchNorm1d(4), nn.LayerNorm([4, 4]), nn.Softmax(1)),
        *(nn.AvgPool1d(1), nn.Sequential(RTF(4, 1, 4)), nn.TransformerEncoderLayer(4, 1, 4)),
    ],
    ids=lambda module: type(module).__name__,
)
def test_sequential_refuses_to_chunk_what_mixes_time(module):
    model, x = Sequential(RTF(4, 1, 4), module), torch.randn(1, 4, 4)
    assert model(x).shape == x.shape
    for call in (lambda: model.init_state(1), lambda: model(x, [2])):
        with pytest.raises(SpirulaError, match="module 1 mixes time"):
            call()


def test_sequential_knows_its_sizes_and_takes_tokens():
    model = trained(Sequential(nn.Embedding(9, 4), RTF(4, 2, 8), nn.Linear(4, 6), nn.GLU()))
    assert (model.out_channels, model.receptive_field, len(model)) == (3, math.inf, 4)
    assert Sequential(nn.Tanh()).receptive_field == 1
    tokens, stream = torch.randint(9, (2, 5)), Stream(nn.Sequential(*model), 2)
    expected = model(tokens)
    assert_near(model.step(tokens[:, 0], model.init_state(2))[0], expected[:, 0], 1e-5)
    assert_near(torch.stack([stream.step(t) for t in tokens.T], dim=1), expected, 1e-5)


def test_sequential_slices_and_appends_as_torchs_does(tmp_path):
    model, x = Sequential(nn.Linear(3, 4), trained(RTF(4, 2, 8))), torch.randn(1, 9, 3)
    assert model.append(nn.Linear(4, 2)).out_channels == 2
    model.insert(1, nn.Tanh())
    start, end = model[:2], model[2:]
    assert (type(end), end.in_channels, len(start + end)) == (Sequential, 4, 4)
    assert_near(end.chunk(start(x), end.init_state(1))[0], model(x), 1e-5)
    save(end, tmp_path)
    assert torch.equal(load(tmp_path)(start(x)), model(x))


def test_a_composite_finds_its_parts_in_any_order_and_refuses_what_bypasses_them():
    class Two(Composite):
        in_channels = out_channels = 4

        def __init__(self, flow):
            super().__init__()
            self.a, self.b, self.function = trained(RTF(4, 2, 8)), trained(RTF(4, 3, 8)), flow

        def parts(self):
            return [self.b, self.a]

        def flow(self, x, through):
            return self.function(self, x, through)

    model, x = Two(lambda m, x, through: through(m.b, through(m.a, x).tanh())), torch.randn(1, 9, 4)
    state = model.chunk(x[:, :5], model.init_state(1))[1]
    assert_near(model.chunk(x[:, 5:], state)[0], model(x)[:, 5:], 1e-5)
    direct = Two(lambda m, x, through: through(m.b, m.a(x)))
    with pytest.raises(SpirulaError, match="does not apply its RTF with through"):
        direct.chunk(x, direct.init_state(1))
    model.gru = nn.GRU(4, 4)
    with pytest.raises(SpirulaError, match="GRU in module gru mixes time"):
        model.init_state(1)


def test_states_are_values():
    model, x = Sequential(trained(RTF(5, 3, 9)), unstable_rtf()), torch.randn(3, 20, 5)
    weights = {name: value.clone() for name, value in model.state_dict().items()}
    state = model.chunk(x[:, :10], model.init_state(3))[1]
    before, expected = [part.clone() for part in leaves(state)], model(x)[:, 10:]
    assert_near(model.chunk(x[:, 10:], state)[0], expected, 1e-5)
    assert all(map(torch.equal, leaves(state), before))
    assert not any(part.requires_grad for part in leaves(detach_state(state)))

    rows = torch.tensor([2, 2, 0])
    assert_near(model.chunk(x[rows, 10:], select_rows(state, rows))[0], expected[rows], 1e-5)
    y = model.chunk(x[:, 10:], reset_rows(state, torch.tensor([True, False, False])))[0]
    assert_near(y, torch.cat([model(x[:1, 10:]), expected[1:]]), 1e-5)
    torch.testing.assert_close(model.state_dict(), weights, rtol=0, atol=0)


@pytest.mark.parametrize("target", [torch.float64, "meta"])
def test_long_memory_may_start_after_a_move(target):
    plain = RTF(4, 4, 64)
    layer = copy.deepcopy(plain).to(target)
    for each in (plain, layer):
        torch.manual_seed(0)
        each.start_with_long_memory()
    if target != "meta":
        assert_near(layer.kernel(64).float(), plain.kernel(64), 1e-4)
    assert all(weight.is_meta == (target == "meta") for weight in layer.parameters())


@pytest.mark.parametrize("steps", [1, 9])
def test_a_users_code_that_mixes_time_is_refused_in_chunks(steps):
    from modules import Of

    x, count = torch.randn(1, steps, 4), []
    fine = Sequential(RTF(4, 2, 8), Of(lambda m, x: m.drop(x).sin(), drop=torch.nn.Dropout()))
    fine.chunk(x, fine.init_state(1))
    assert fine[1].drop.training
    fine[1].register_forward_hook(lambda *_: count.append(1))
    fine.chunk(x, fine.init_state(1))
    assert count == [1]  # it is tried only once
    mixing = Sequential(RTF(4, 2, 8), Of(lambda m, x: x.cumsum(1)))
    for call in (lambda: mixing.chunk(x, mixing.init_state(1)), lambda: mixing(x, [1])):
        with pytest.raises(SpirulaError, match="Of in module 1 does not act on each step alone"):
            call()
