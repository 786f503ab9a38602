"""The fused stack against its reference, and against the blocks that it stands for."""

import copy

import pytest
import torch
from helpers import assert_near, trained
from torch import nn
from torch.utils.checkpoint import checkpoint

from spirula import RTF, Classifier, Sequential, SignalModel, backend, ops
from spirula.models.block import Block
from spirula.ops.cpu import threads as launcher
from spirula.ops.reference import stack as reference


def make(width=5, order=3, blocks=3, ends=(), bidirectional=False, ceiling=6.0, **options):
    middle = [
        Block(RTF(width, order, 64, bidirectional=bidirectional, ceiling=ceiling), **options)
        for _ in range(blocks)
    ]
    if ends:
        middle = [nn.Linear(ends[0], width), *middle, nn.Linear(width, ends[1])]
    model = Sequential(*middle)
    for weight in model.parameters():
        weight.data += 0.05 * torch.randn_like(weight)
    trained(model[len(model) // 2])  # so one block's filters need float64
    return model


def is_fused(y):
    return "Stack" in y.grad_fn.name()


def results(model, x, *masks):
    x = x.clone().requires_grad_()
    y = model(x, *masks)
    dy = torch.randn(y.shape, generator=torch.Generator().manual_seed(1)).to(y)
    return y, *torch.autograd.grad(y, [x, *model.parameters()], dy), *model.buffers()


def unfused(model):
    """A float64 copy whose hooks keep every kernel of the stack from running."""
    model = copy.deepcopy(model).double()
    for module in model.modules():
        module.register_forward_hook(lambda *_: None)
    return model


SIGNAL = {"width": 16, "order": 16, "ends": (1, 2), "gelu": False}
TANH = {"order": 3, "activation": "tanh", "gelu": False, "ceiling": 9.0}
CLASSIFIER = {"width": 20, "order": 4, "bidirectional": True, "norm": "batch"}


@pytest.mark.parametrize(
    ("options", "batch", "time", "dtype"),
    [
        (SIGNAL, 4, 601, torch.float32),
        (SIGNAL, 1, 1, torch.float32),
        (TANH, 1, 1300, torch.float32),
        ({**TANH, "rests": True}, 5, 9, torch.float32),
        ({**SIGNAL, "rests": True}, 2, 600, torch.float32),
        (CLASSIFIER, 5, 101, torch.float32),
        ({**TANH, "width": 1, "order": 1, "gelu": True, "norm": "batch"}, 2, 600, torch.float64),
        ({"width": 48, "order": 32, "ends": (70, 1), "blocks": 1}, 2, 50, torch.float32),
    ],
)
@pytest.mark.parametrize(("padded", "count"), [(False, 1), (True, 3)])
def test_a_stack_equals_its_blocks(
    options, batch, time, dtype, padded, count, threads, monkeypatch
):
    threads(count)
    monkeypatch.setattr(launcher, "_CYCLES_PER_THREAD", 1)
    model = make(**options).to(dtype)
    plain, x = unfused(model), torch.randn(batch, time, model.in_channels, dtype=dtype)
    lengths = torch.tensor([time * 3 // 4, time, 0, 1, time // 2][:batch]) if padded else None
    if padded:
        x[torch.arange(time) >= lengths[:, None]] = torch.nan
    actual, expected = results(model, x, lengths), results(plain, x.double(), lengths)
    assert is_fused(actual[0])
    assert not is_fused(expected[0])
    for ours, theirs in zip(actual, expected, strict=True):
        assert_near(ours, theirs, 2e-4 if dtype == torch.float32 else 1e-8)
    assert_near(actual[0], expected[0], 2e-5)
    with torch.no_grad():
        assert torch.equal(model(x, lengths), actual[0])


@pytest.mark.parametrize("options", [{**SIGNAL, "rests": True}, CLASSIFIER])
def test_the_reference_and_second_derivatives(options):
    model = make(**options)
    x, lengths, found = torch.randn(2, 12, model.in_channels), torch.tensor([12, 7]), []
    for network, given in ((model, x), (unfused(model), x.double())):
        y = network(given.requires_grad_(), lengths)
        (dx,) = torch.autograd.grad(y.sin().sum(), given, create_graph=True)
        found.append([dx, *torch.autograd.grad(dx.square().sum(), network[1].mix.weight)])
    for ours, theirs in zip(*found, strict=True):
        assert_near(ours, theirs, 1e-4)


def test_the_reference_gives_the_moments():
    weights = ops.StackWeights([], [], [])
    (form,) = {block._add_weights(weights.blocks) for block in make(**CLASSIFIER)}
    given = torch.randn(2, 9, 20), ops.StackForm(*form), weights, torch.tensor([4, 9])
    for ours, theirs in zip(ops.block_stack(*given), reference.block_stack(*given), strict=True):
        assert_near(ours, theirs, 1e-5)


@pytest.mark.parametrize("options", [CLASSIFIER, {**TANH, "norm": "batch"}])
@pytest.mark.parametrize("batch", [1, 3])
@torch.no_grad()
def test_frozen_norms(options, batch, threads, monkeypatch):
    threads(2)
    monkeypatch.setattr(launcher, "_CYCLES_PER_THREAD", 1)
    model, calls, fuse = make(**options), [], ops.block_stack
    x, lengths = torch.randn(batch, 601, model.in_channels), torch.tensor([599, 0, 20][:batch])
    model(3 * x + 1)
    before = copy.deepcopy(model.eval().state_dict())
    expected = unfused(model)(x.double(), lengths)
    monkeypatch.setattr(ops, "block_stack", lambda *a: calls.append(a) or fuse(*a))
    assert_near(model(x, lengths), expected, 2e-5)
    (given,) = calls
    assert_near(reference.block_stack(*given)[0], expected, 2e-5)
    torch.testing.assert_close(model.state_dict(), before, atol=0, rtol=0)


def test_the_stack_is_exactly_causal():
    model, x = make(**SIGNAL), torch.randn(1, 700, 1)
    before, x[0, 650] = model(x), torch.nan
    assert torch.equal(model(x)[:, :650], before[:, :650])
    assert model(x)[:, 650:].isnan().all()


def test_checkpointing_and_a_second_backward_pass():
    model, x = make(**SIGNAL), torch.randn(2, 30, 1, requires_grad=True)
    loss = model(x).sum()
    first, second = (torch.autograd.grad(loss, x, retain_graph=True)[0] for _ in range(2))
    again = torch.autograd.grad(checkpoint(model, x, use_reentrant=False).sum(), x)[0]
    assert torch.equal(first, second)
    assert torch.equal(first, again)
    model[1].mix.weight.data = model[1].mix.weight.data.clone()
    with torch.no_grad():
        model[2].mix.weight += 1
    with pytest.raises(RuntimeError, match="inplace"):
        loss.backward()


@pytest.mark.parametrize("name", ["1", "1.rtf", "1.mix", "0"])
def test_hooks_are_called(name):
    model, calls = make(**SIGNAL), []
    model.get_submodule(name).register_forward_hook(lambda *_: calls.append(name))
    model(torch.randn(1, 4, 1))
    assert calls == [name]


def test_weights_of_another_shape_never_reach_the_kernel():
    model = make(**SIGNAL)
    model[2].mix.bias.data = torch.zeros(3)
    with pytest.raises(Exception, match="Expected bias"):
        model(torch.randn(1, 4, 1))


def test_the_default_models_are_fused(monkeypatch):
    calls, fuse = [], ops.block_stack
    monkeypatch.setattr(ops, "block_stack", lambda *a: calls.append(fuse(*a)) or calls[-1])
    SignalModel(1, 2, blocks=3)(torch.randn(1, 9, 1))
    Classifier(1, "ab", width=20, blocks=3, state_size=4).logits(torch.randn(2, 9, 1))
    assert [is_fused(y) for y, _ in calls] == [True, True]


def test_a_tanh_block_is_its_formula_and_streams():
    model, x = make(**TANH, blocks=1), torch.randn(2, 90, 5)
    block = model[0]
    expected = x + block.mix(block.project(block.rtf(x)).tanh())
    with backend("reference"):
        assert_near(model(x), expected, 1e-5)
    assert_near(model.chunk(x, model.init_state(2))[0], expected, 1e-5)


@pytest.mark.parametrize("options", [{**SIGNAL, "ends": ()}, TANH])
def test_blocks_that_rest_give_zero_for_zero(options):
    model = make(**options, rests=True)
    assert not model(torch.zeros(2, 11, model.in_channels)).any()


@pytest.mark.parametrize("options", [SIGNAL, TANH])
@pytest.mark.parametrize("batch", [1, 3])
def test_a_carried_state_joins_windows(options, batch, threads, monkeypatch):
    threads(2)
    monkeypatch.setattr(launcher, "_CYCLES_PER_THREAD", 1)
    model = make(**options)
    x, rtf = torch.randn(batch, 450, model.in_channels), model[1].rtf
    carried = torch.zeros(batch, 3, 2, rtf.state_size, rtf.d_model, dtype=torch.float64)
    parts = [Block.run_fused(list(model), part, None, carried) for part in x.split([400, 2, 48], 1)]
    assert_near(torch.cat(parts, 1), model(x), 1e-5)
    for time in (2, 40):
        loss = Block.run_fused(list(model), x[:, :time], None, carried).sin().sum()
        ours, plain = (
            torch.autograd.grad(
                loss, [*model.parameters()], retain_graph=True, create_graph=is_plain
            )
            for is_plain in (False, True)  # a graph of the gradient is made by the reference
        )
        for pair in zip(ours, plain, strict=True):
            assert_near(*pair, 5e-4)
