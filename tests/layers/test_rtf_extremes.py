"""Inputs, filters and casts at which float32 alone would break the law."""

import numpy as np
import pytest
import scipy.signal
import torch
from helpers import assert_near, trained

from spirula import RTF, Stream, backend

HIGH_PASS = scipy.signal.butter(2, 0.05, "highpass")


def lfilter(b, a, x):
    return scipy.signal.lfilter(b, a, x.double().flatten())


@pytest.mark.parametrize("name", ["auto", "torch", "reference"])
@pytest.mark.parametrize("order", [5, 70])
@pytest.mark.parametrize("level", [10, 30, 100, 1e4, "fill"])
def test_a_late_loud_passage_leaves_each_prefix_exact(name, order, level):
    layer, x = trained(RTF(3, order, 5000)), torch.randn(1, 5000, 3)
    if level == "fill":
        x[:, 4000] = 9.97e36
    else:
        x[:, 4000:] *= level
    with backend(name), torch.no_grad():
        y = layer(x)
    expected = layer.chunk(x[:, :4500].double(), layer.init_state(1))[0]
    for stop in (1, 20, 300, 4000, 4001):
        assert_near(y[:, :stop], expected[:, :stop], 1e-4)


@pytest.mark.parametrize("loud", [slice(None), 21], ids=["all", "one"])
@pytest.mark.parametrize("level", [30, 1e3, 1e5, 1e30])
def test_the_same_with_a_channel_in_each_lane(loud, level):
    layer, x = trained(RTF(32, 70, 500)), torch.randn(2, 500, 32)
    x[1, 400:, loud] *= level
    y, expected = layer(x), layer.chunk(x.double(), layer.init_state(2))[0]
    for stop in (1, 20, 400, 401):
        assert_near(y[1, :stop], expected[1, :stop], 1e-4)


def test_gradients_before_a_late_loud_passage():
    layer, x = trained(RTF(3, 70, 500)), torch.randn(1, 500, 3)
    x[:, 400:] *= 1e12
    losses = layer(x)[:, :400].square().sum(), layer(x[:, :400]).square().sum()
    gradients = (torch.autograd.grad(loss, list(layer.parameters())) for loss in losses)
    for actual, expected in zip(*gradients, strict=True):
        assert_near(actual, expected, 1e-4)


@pytest.mark.parametrize("name", ["auto", "torch", "reference"])
@pytest.mark.parametrize("spare", [0, 70], ids=["recurrence", "convolution"])
def test_a_high_pass_on_a_large_offset(name, spare):
    b, a = (np.pad(terms, (0, spare)) for terms in HIGH_PASS)
    layer, x = RTF.from_coefficients(b, a, 4096), 101325 + torch.randn(1, 4096, 1)
    with backend(name):
        for y in (layer(x), Stream(layer).chunk(x)):
            assert_near(y[0, 1000:, 0], lfilter(b, a, x)[1000:], 1e-4)


def test_many_high_passes_on_a_large_offset():
    b, a = (np.tile(np.pad(terms, (0, 70)), (16, 1)) for terms in HIGH_PASS)
    x = 101325 + torch.randn(1, 2000, 16)
    expected = scipy.signal.lfilter(*HIGH_PASS, x.double(), axis=1)
    assert_near(RTF.from_coefficients(b, a, 2000)(x)[:, 1000:], expected[:, 1000:], 1e-4)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_a_cast_keeps_sharp_poles(dtype):
    (b, a), x = scipy.signal.butter(4, 0.01), torch.randn(1, 3000, 1)
    layer = RTF.from_coefficients(b, a, 4096).to(dtype)
    loaded = RTF(1, 4, 4096, constraint="none")
    loaded.load_state_dict(layer.state_dict())
    for y in (layer(x), loaded(x), Stream(layer).chunk(x)):
        assert_near(y.flatten(), lfilter(b, a, x), 1e-4)


def test_a_cast_narrows_mild_poles():
    layer = RTF.from_coefficients(*scipy.signal.butter(2, 0.3), 64).float()
    assert layer.denominator.dtype == torch.float32


@pytest.mark.parametrize("trunc_len", [8, 1024, 50_000])
@pytest.mark.parametrize(("order", "cutoff"), [(5, 0.01), (6, 0.01), (7, 0.02), (4, 40 / 24_000)])
def test_sharp_filters_are_lfilter(order, cutoff, trunc_len):
    (b, a), x = scipy.signal.butter(order, cutoff), torch.randn(1, 6000, 1)
    layer = RTF.from_coefficients(b, a, trunc_len)
    for y in (layer(x), Stream(layer).chunk(x)):
        assert_near(y.flatten(), lfilter(b, a, x), 1e-4)


def test_averaged_state_dicts_load():
    layer, x = trained(RTF(3, 5, 1002, ceiling=7.3, bidirectional=True)), torch.randn(1, 20, 3)
    saved = moving = layer.state_dict()
    mean = {name: (value + value + value) / 3 for name, value in saved.items()}
    for _ in range(300):
        moving = {name: 0.99 * value + 0.01 * saved[name] for name, value in moving.items()}
    for weights in (mean, moving, {name: value.float() for name, value in mean.items()}):
        other = RTF(3, 5, 1002, ceiling=7.3, bidirectional=True)
        other.load_state_dict(weights)
        assert_near(other(x), layer(x), 1e-3)
