"""Users' own modules: what streams, and how the rest is refused."""

import pickle
import re

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import TOLERANCE, assert_near, trained
from modules import FUSED, Of, Pedal, Recurrent, pedal_inputs, rtf, weights
from torch import nn
from torch.optim.swa_utils import AveragedModel

from spirula import RTF, LanguageModel, SignalModel, SpirulaError, Stream, export_onnx, load, save
from spirula.compiler.targets.cpu import Program


def in_pieces(stream, x):
    steps = [stream.step(x[:, t])[:, None] for t in range(3)]
    return torch.cat([*steps, *map(stream.chunk, x[:, 3:].tensor_split([9, 9, 130], 1))], dim=1)


@pytest.mark.parametrize("name", FUSED)
def test_a_module_fuses_and_streams_exactly(name):
    model, x = FUSED[name](), torch.randn(3, 200, 4)
    stream = Stream(model, 3, example=x[:1, :20])
    assert isinstance(stream._runner, Program)
    assert model.training
    assert_near(in_pieces(stream, x), model.eval()(x), 1e-5)


@pytest.mark.parametrize("name", ["activations", "lstm", "norms"])
def test_in_float64(name):
    model, x = FUSED[name]().double().eval(), torch.randn(1, 200, 4).double()
    assert_near(in_pieces(Stream(model, example=x), x), model(x), TOLERANCE[x.dtype])


@pytest.mark.parametrize("name", FUSED)
def test_a_module_saves_and_loads(name, tmp_path):
    model, blank, x = FUSED[name]().eval(), FUSED[name](), torch.randn(1, 40, 4)
    before = [weight.clone() for weight in blank.parameters()]
    save(model, tmp_path)
    assert torch.equal(load(tmp_path, external=blank)(x), model(x))
    assert all(map(torch.equal, blank.parameters(), before))
    with pytest.raises(SpirulaError, match=r"external=module"):
        load(tmp_path)


def test_another_module_is_not_taken_for_the_saved_one(tmp_path):
    save(Of(None, conv=nn.Conv1d(4, 4, 2, dilation=2), act=nn.Tanh()), tmp_path)
    for other, reason in [
        (Of(None, conv=nn.Conv1d(4, 4, 2), act=nn.Tanh()), "dilation"),
        (Of(None, conv=nn.Conv1d(4, 4, 2, dilation=2), act=nn.ReLU()), "class Tanh"),
        (Of(None, conv=nn.Conv1d(4, 5, 2, dilation=2), act=nn.Tanh()), "size mismatch"),
    ]:
        with pytest.raises(SpirulaError, match=reason):
            load(tmp_path, external=other)


def test_several_inputs_and_outputs():
    model, (x, moving, knobs) = Pedal(), pedal_inputs(2, 50)
    stream = Stream(model, 2, example=pedal_inputs(1, 2))  # so knobs look like (batch, time)
    start = stream.chunk(x[:, :49], moving[:, :49], knobs)
    last = stream.step(x[:, 49].numpy(), moving[:, 49].numpy(), knobs.numpy())
    for first, step, expected in zip(start, last, model(x, moving, knobs), strict=True):
        assert_near(torch.cat([first, torch.from_numpy(step)[:, None]], 1), expected, 1e-5)
    with pytest.raises(SpirulaError, match="takes 3 inputs"):
        stream.chunk(x)
    with pytest.raises(SpirulaError, match="of 50 steps"):
        stream.chunk(x, moving[:, :3], knobs)


def test_tokens_beside_a_signal_and_a_dictionary_of_outputs():
    def forward(m, ids, x):
        y = m.rtf(m.embed(ids)) + x[..., None]
        return {"logits": y, "best": y.argmax(-1)}

    model, inputs = (
        Of(forward, embed=nn.Embedding(7, 4), rtf=rtf()),
        (torch.randint(7, (1, 30)), torch.randn(1, 30)),
    )
    stream, expected = Stream(model, example=inputs), model(*inputs)
    with pytest.raises(SpirulaError, match="from 0 to 6"):
        stream.chunk(inputs[0] - 1, inputs[1])
    found = stream.chunk(*inputs)
    assert_near(found["logits"], expected["logits"], 1e-5)
    assert torch.equal(found["best"], expected["best"])


def test_a_recurrent_layers_last_state_stays_in_the_stream():
    lstm, x = nn.LSTM(4, 3, batch_first=True), torch.randn(1, 9, 4)
    y, state = Stream(lstm).chunk(x)
    assert state == (None, None)
    assert_near(y, lstm(x)[0], 1e-5)


def test_a_module_that_keeps_its_own_state_is_left_alone():
    def forward(m, x):
        y, m.hidden = m.gru(x, m.hidden)
        m.loudness = y.square().mean()  # not an output, so it may read the future
        return y

    model, x = Of(forward, gru=nn.GRU(4, 3, batch_first=True), hidden=None), torch.randn(1, 140, 4)
    found = in_pieces(Stream(model), x)
    assert model.hidden is None
    assert_near(found, model(x), 1e-5)


@pytest.mark.parametrize(
    "wrap",
    [lambda m: torch.compile(m, backend="eager"), AveragedModel],
    ids=["compiled", "averaged"],
)
def test_wrappers(wrap, tmp_path):
    model, x = trained(SignalModel(4, 1, blocks=1)), torch.randn(1, 140, 4)
    assert_near(in_pieces(Stream(wrap(model)), x), model(x), 1e-5)
    assert_near(
        in_pieces(Stream(Of(lambda m, x: m.inner(x), inner=wrap(model))), x), model(x), 1e-5
    )
    save(wrap(model), tmp_path)
    assert torch.equal(load(tmp_path)(x), model(x))


def assign(m, x):
    y = m.rtf(x).clone()
    y[..., 0] = x[..., 1]
    return y


@pytest.mark.parametrize(
    ("forward", "name"),
    [
        (lambda m, x: m.rtf(torch.sin(m.rtf(x))) + x, "sin"),
        (lambda m, x: m.rtf(x.mT.sort(1).values.mT), "sort"),
        (lambda m, x: torch.einsum("btc,cd->btd", m.rtf(x), m.matrix), "einsum"),
        (lambda m, x: torch.atan2(m.rtf(x), F.pad(x, (0, 0, 1, -1), value=1.0)), "atan2"),
        (lambda m, x: m.rtf(torch.fft.rfft(x, 6).abs()), "fft_rfft"),
        (assign, "assignment"),
    ],
)
def test_another_stepwise_op_streams_in_torch_and_is_not_exported(forward, name, tmp_path):
    model, x = Of(forward, rtf=rtf(), matrix=weights(4, 2)), torch.randn(2, 140, 4)
    assert_near(in_pieces(Stream(model, 2), x), model(x), 1e-4)
    with pytest.raises(SpirulaError, match=rf"{name} at .*test_modules.py:\d+ .* no ONNX form"):
        export_onnx(model, tmp_path / "model.onnx")


def by_a_loop(m, x):
    return torch.stack([x[:, t] * t for t in range(x.shape[1])], 1)


@pytest.mark.parametrize(
    ("forward", "op"),
    [
        (lambda m, x: x - x.mean(1, keepdim=True), "mean"),
        (lambda m, x: x / x.abs().max(), "max"),
        (lambda m, x: x - x.mean(0), "mean"),
        (lambda m, x: x.softmax(1), "softmax"),
        (lambda m, x: x.cummax(1).values, "cummax"),
        (lambda m, x: m.rtf(x.flip(1)).flip(1), "flip"),
        (lambda m, x: x.roll(1, 1), "roll"),
        (lambda m, x: x - x[:, -1:], "indexing"),
        (lambda m, x: x[:, 1:] - x[:, :-1], "indexing"),
        (lambda m, x: x[:, ::2], "indexing"),
        (lambda m, x: m.same(x.mT).mT, "conv1d"),
        (lambda m, x: m.valid(x.mT).mT, "conv1d"),
        (lambda m, x: m.valid(F.pad(x.mT, (2, 0), "replicate")).mT, "pad"),
        (lambda m, x: m.both(x)[0], "gru"),
        (lambda m, x: m.gru(x)[1].transpose(0, 1) + x, "gru"),
        (lambda m, x: m.gru(x.transpose(0, 1))[0].transpose(0, 1), "gru"),
        (lambda m, x: m.instance(x.mT).mT, "instance_norm"),
        (lambda m, x: F.scaled_dot_product_attention(x, x, x), "scaled_dot_product_attention"),
        (lambda m, x: x / x.shape[1], "div"),
        (lambda m, x: x * len(x), "mul"),
        (lambda m, x: x + torch.arange(x.shape[1])[:, None], "add"),
        (lambda m, x: x * 2 if x.shape[1] > 500 else x, "a comparison"),
        (lambda m, x: x if x.sum() > 0 else -x, "bool"),
        (lambda m, x: x * x[0, 0, 0].item(), "item"),
        (lambda m, x: torch.from_numpy(x.numpy()), "numpy"),
        (lambda m, x: x + torch.randn_like(x), "randn_like"),
        (lambda m, x: F.dropout(x), "dropout"),
        (by_a_loop, "indexing"),
    ],
)
def test_a_refusal_names_the_op_and_the_line(forward, op):
    parts = {
        **{"rtf": rtf(), "same": nn.Conv1d(4, 4, 3, padding="same"), "valid": nn.Conv1d(4, 4, 3)},
        **{
            "gru": nn.GRU(4, 4, batch_first=True),
            "both": nn.GRU(4, 2, batch_first=True, bidirectional=True),
        },
        "instance": nn.InstanceNorm1d(4),
    }
    with pytest.raises(SpirulaError) as refusal:
        Stream(Of(forward, **parts))
    line = forward.__code__.co_firstlineno + (forward is by_a_loop)
    assert re.search(rf"{op}( in \w+)? at \S*test_modules.py:{line} ", str(refusal.value)), (
        refusal.value
    )


def test_what_fools_the_trace_fails_the_check(tmp_path):
    def forward(m, x):
        y = x * 1.5
        y[..., :2].mul_(2)  # the trace does not see this reach y
        return y

    for make in (Stream, lambda model: export_onnx(model, tmp_path / "model.onnx")):
        with pytest.raises(SpirulaError, match="differs from forward"):
            make(Of(forward))
    assert not list(tmp_path.iterdir())


def test_a_length_limit_is_no_branch():
    def forward(m, x):
        assert x.shape[1] <= 40
        return m.rtf(x)

    model, x = Of(forward, rtf=rtf()), torch.randn(1, 140, 4)
    assert_near(in_pieces(Stream(model), x), model.rtf(x), 1e-5)


def test_an_unknown_input_asks_for_an_example():
    with pytest.raises(SpirulaError, match="Pass example=x"):
        Stream(nn.Tanh())
    with pytest.raises(SpirulaError, match="fails on inputs like the example"):
        Stream(nn.Linear(3, 2), example=np.zeros((1, 9, 4), np.float32))


class LowRank(nn.Linear):
    def __init__(self, plain):
        super().__init__(plain.in_features, plain.out_features)
        self.load_state_dict(plain.state_dict())
        self.down, self.up = weights(plain.in_features, 1), weights(1, plain.out_features)

    def forward(self, x):
        return super().forward(x) + 0.1 * x @ self.down @ self.up


@pytest.mark.parametrize("name", ["language", "signal", "classifier", "snail", "snail on rtf"])
def test_hooks_fire_and_subclasses_count(name, tmp_path):
    from test_law import MODELS, inputs_for

    model, fired = MODELS[name](), set()
    x = inputs_for(model, 2, 140)
    called = [
        part for part in model.modules() if not isinstance(part, nn.ModuleList | nn.ModuleDict)
    ]
    plain, hooks = (
        model(x),
        [part.register_forward_hook(lambda m, *_: fired.add(m)) for part in called],
    )
    assert_near(model(x), plain, 1e-4)
    assert fired >= {part for part in called if type(part).__name__ != "Scaling"}
    for hook in hooks:
        hook.remove()
    for path, part in list(model.named_modules()):
        if type(part) is nn.Linear and part.bias is not None:
            model.set_submodule(path, LowRank(part))
    next(part for part in model.modules() if isinstance(part, LowRank)).register_forward_hook(
        lambda _, __, y: y / 2
    )
    (y := model(x)).square().sum().backward()
    assert all(part.up.grad.any() for part in model.modules() if isinstance(part, LowRank))
    assert_near(in_pieces(Stream(model, 2), x), y, 1e-4)
    save(model, tmp_path)
    assert torch.equal(load(tmp_path, external=model)(x), y)


def test_update_takes_new_weights_and_keeps_the_state():
    for order in (2, 40):
        old, new = (trained(SignalModel(4, 2, blocks=2, state_size=order)) for _ in range(2))
        x, stream = torch.randn(2, 80, 4), Stream(old, 2)
        stream.chunk(x[:, :37])
        stream.update(new)
        state = old.chunk(x[:, :37], old.init_state(2))[1]
        assert_near(stream.chunk(x[:, 37:]), new.chunk(x[:, 37:], state)[0], 1e-4)
    with pytest.raises(SpirulaError, match="another state"):
        stream.update(SignalModel(4, 2, blocks=3))


def test_update_widens_a_filter_that_has_become_sharp():
    layer, x = RTF(4, 2, 4096, ceiling=12), torch.randn(1, 3000, 4) + 1
    stream = Stream(layer)
    stream.chunk(x[:, :9])
    state = layer.chunk(x[:, :9], layer.init_state(1))[1]
    with torch.no_grad():
        (
            layer.denominator.copy_(torch.tensor([-6.0, 4.0])),
            layer.budget.fill_(2),
            layer.numerator.fill_(1e-4),
        )
    stream.update(layer)
    assert_near(stream.chunk(x), layer.chunk(x, state)[0], 1e-5)


def test_a_stream_pickles_with_its_state():
    for model in (Recurrent(nn.GRU), trained(LanguageModel(7, width=8, blocks=1))):
        x = torch.randint(7, (1, 30)) if isinstance(model, LanguageModel) else torch.randn(1, 30, 4)
        (stream := Stream(model)).chunk(x)
        assert torch.equal(pickle.loads(pickle.dumps(stream)).chunk(x), stream.chunk(x))


def test_a_model_with_time_last_is_told_to_transpose():
    model = nn.Sequential(nn.ConstantPad1d((2, 0), 0), nn.Conv1d(4, 4, 3))
    with pytest.raises(SpirulaError, match="wrap it in a module that transposes"):
        Stream(model, example=torch.randn(1, 4, 100))
