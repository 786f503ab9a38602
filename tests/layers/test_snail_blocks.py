"""SNAIL's blocks against the paper's equations, and on inputs where the published code fails."""

import math

import pytest
import torch
import torch.nn.functional as F
from helpers import assert_near
from pytest import approx  # noqa: PT013

from spirula import (
    SNAIL,
    AttentionBlock,
    CausalConv1d,
    DenseBlock,
    Sequential,
    SpirulaError,
    Stream,
    TCBlock,
    backend,
)
from spirula.layers.state import leaves


@pytest.fixture(autouse=True, params=["auto", "reference"])
def _each_backend(request):
    with backend(request.param):
        yield


def causal(x, weight, bias, dilation):
    return F.conv1d(
        F.pad(x.mT, ((weight.shape[2] - 1) * dilation, 0)), weight, bias, dilation=dilation
    ).mT


def assert_same_with_gradients(layer, x, expected):
    weights, y = torch.randn_like(expected), layer(x)
    assert_near(y, expected, 1e-5)
    assert_near(*(torch.autograd.grad(z, x, weights)[0] for z in (y, expected)), 1e-5)


@pytest.mark.parametrize(("kernel_size", "dilation"), [(1, 1), (2, 1), (3, 4), (2, 50)])
def test_causal_conv(kernel_size, dilation):
    weights = {
        "causal_conv.weight": torch.randn(5, 3, kernel_size),
        "causal_conv.bias": torch.randn(5),
    }
    x = torch.randn(2, 20, 3, requires_grad=True)
    layer = CausalConv1d.from_reference(weights, dilation)
    assert_same_with_gradients(layer, x, causal(x, *weights.values(), dilation))


def test_tc_block_from_reference_weights():
    x, weights = torch.randn(2, 11, 3, requires_grad=True), {}
    expected = x
    for layer in range(3):
        halves = []
        for n in (1, 2):
            prefix = f"blocks.{layer}.causal_conv{n}.causal_conv."
            own = {"weight": torch.randn(4, 3 + 4 * layer, 2) / 2, "bias": torch.randn(4)}
            weights |= {prefix + name: value for name, value in own.items()}
            halves.append(causal(expected, *own.values(), 2**layer))
        expected = torch.cat([expected, halves[0].tanh() * halves[1].sigmoid()], dim=2)
    assert_same_with_gradients(TCBlock.from_reference(weights), x, expected)
    first = {name.removeprefix("blocks.0."): value for name, value in weights.items()}
    assert_near(DenseBlock.from_reference(first)(x), expected[..., :7], 1e-5)


def attention_from(q, k, v):
    layers = {"query": q, "key": k, "value": v}
    weights = {f"{name}_layer.weight": value for name, value in layers.items()}
    biases = {f"{name}_layer.bias": torch.zeros(len(value)) for name, value in layers.items()}
    return AttentionBlock.from_reference(weights | biases)


def test_attention_from_reference_weights():
    x, q, k, v = torch.randn(2, 60, 3, requires_grad=True), *torch.randn(13, 3).split([4, 4, 5])
    read = F.scaled_dot_product_attention(x @ q.T, x @ k.T, x @ v.T, is_causal=True)
    assert_same_with_gradients(attention_from(q, k, v), x, torch.cat([x, read], dim=2))


def test_heads_and_window():
    layer, x = AttentionBlock(3, 4, 6, heads=2, window=7), torch.randn(2, 60, 3, requires_grad=True)
    q, k, v = (
        p.unflatten(2, (2, -1)).transpose(1, 2) for p in layer.project(x).split([4, 4, 6], 2)
    )
    read = F.scaled_dot_product_attention(q, k, v, torch.ones(60, 60).tril().triu(-6).bool())
    assert_same_with_gradients(layer, x, torch.cat([x, read.transpose(1, 2).flatten(2)], dim=2))
    assert layer.chunk(x, layer.init_state(2))[1][0].shape == (2, 6, 10)


def test_export_keeps_the_causal_mask():
    layer, x = (
        attention_from(*torch.tensor([[[0.0]], [[0.0]], [[1.0]]])),
        torch.tensor([[[0.0], [2]]]),
    )
    for run in (layer, torch.export.export(layer, (x,)).module()):
        assert run(x)[0, :, 1].tolist() == approx([0, 1])


def test_half_attention_does_not_overflow():
    layer = attention_from(torch.ones(64, 1), torch.ones(64, 1), torch.ones(1, 1))
    with torch.autocast("cpu", torch.float16):
        assert layer(torch.full((1, 1, 1), 32.0)).tolist() == [[[32, 32]]]
    assert layer.half()(torch.full((1, 1, 1), 32.0).half()).tolist() == [[[32, 32]]]


@pytest.mark.parametrize(
    "make", [lambda: AttentionBlock(2, 3, 4), lambda: TCBlock(2, 16, 3), lambda: CausalConv1d(2, 2)]
)
def test_a_late_nan_stays_late_and_a_reset_clears_it(make):
    layer, x, reset = make(), torch.randn(1, 30, 2), torch.arange(30)[None] == 20
    expected, x[0, 10, 0] = layer(x, reset=reset), torch.nan
    for y in (layer(x, reset=reset), layer.chunk(x, layer.init_state(1), reset=reset)[0]):
        assert y[0, 11].isnan().any()
        assert_near(y[0, :10], expected[0, :10], 1e-6)
        assert_near(y[0, 20:], expected[0, 20:], 1e-6)


@pytest.mark.parametrize(("seq_len", "layers"), [(1, 0), (2, 1), (8, 3), (9, 4), (2**29, 29)])
def test_layer_count(seq_len, layers):
    block = TCBlock(2, seq_len, 3)
    assert block(torch.randn(1, 5, 2)).shape[2] == block.out_channels == 2 + 3 * layers


@pytest.mark.parametrize("value", [0, -1, 2.5])
def test_bad_sizes_are_named(value):
    for name, make in {
        "seq_len": lambda: TCBlock(2, value, 3),
        "filters": lambda: DenseBlock(2, value),
        "dilation": lambda: CausalConv1d(2, 2, value),
        "k_size": lambda: AttentionBlock(2, value, 3),
        "window": lambda: AttentionBlock(2, 2, 2, window=value),
        "heads": lambda: AttentionBlock(2, 4, 3, heads=2),
        "stack": lambda: SNAIL(2, 2, 4, f"tc({value})"),
    }.items():
        with pytest.raises(SpirulaError, match=name):
            make()


@pytest.mark.parametrize(
    "make",
    [
        lambda: TCBlock(2, 13, 3),
        lambda: AttentionBlock(2, 3, 4, window=9),
        lambda: Sequential(
            CausalConv1d(2, 3, kernel_size=4), TCBlock(3, 4, 2), AttentionBlock(7, 2, 2, window=3)
        ),
    ],
)
def test_the_receptive_field_is_the_gradients_reach_without_holes(make):
    layer, x = make().double(), torch.randn(1, 40, 2, dtype=torch.float64, requires_grad=True)
    reached = torch.autograd.grad(layer(x)[0, -1].sum(), x)[0][0].any(1)
    assert torch.equal(reached, torch.arange(40) >= 40 - layer.receptive_field)


@pytest.mark.parametrize(("batch", "time"), [(0, 4), (2, 0)])
def test_empty_inputs(batch, time):
    model, x = (
        Sequential(CausalConv1d(2, 2), SNAIL(2, 3, 4, "tc(2) attention(2, 2)")),
        torch.randn(batch, time, 2),
    )
    assert model(x).shape == model.chunk(x, model.init_state(batch))[0].shape == (batch, time, 3)


def test_the_papers_stack_works_out_its_widths():
    widths = [block.out_channels for block in list(SNAIL(69, 5, 26).network)[:-1]]
    assert widths == [101, 741, 869, 1509, 1765]


def test_rtf_blocks_have_no_length_limit_and_a_fixed_state():
    model = SNAIL(2, 3, 8, "tc(4) attention(2, 2)", temporal="rtf", window=5)
    x, rest = torch.randn(1, 500, 2), model.init_state(1)
    y, state = model.chunk(x, rest)
    assert model.receptive_field == math.inf
    assert [part.shape for part in leaves(state)] == [part.shape for part in leaves(rest)]
    assert_near(Stream(model).chunk(x), y, 1e-5)
