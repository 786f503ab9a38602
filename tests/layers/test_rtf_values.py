"""Known values: the paper's definition, SciPy, and inputs on which the authors' code fails."""

import copy

import numpy as np
import pytest
import scipy.signal
import torch
from helpers import assert_near, trained, unstable_rtf
from pytest import approx  # noqa: PT013

from spirula import RTF, SpirulaError, Stream, backend


@pytest.fixture(autouse=True, params=["auto", "reference"])
def _each_backend(request):
    with backend(request.param):
        yield


def single(a, b, trunc_len):
    return RTF.from_reference({"ab": torch.tensor([a, b]), "h_0": torch.zeros(1)}, trunc_len)


def responses(layer, length):
    """The impulse response by `forward`, by `step` and by `Stream`."""
    x = torch.eye(length)[:1, :, None]
    state, steps = layer.init_state(1), []
    for t in range(length):
        y, state = layer.step(x[:, t], state)
        steps.append(y)
    return layer(x).flatten(), torch.cat(steps).flatten(), Stream(layer).chunk(x).flatten()


@pytest.mark.parametrize(
    ("a", "b", "trunc_len", "taps"),
    [
        ([-0.5], [1.0], 2, {0: 0.6667}),
        ([-0.5, 0.25], [1.0, 0.0], 4, {2: 0.4982, 3: 0.0147}),
        ([-0.5], [1.0], 3, {1: 1.0667}),
        ([-2.0], [1.0], 256, {255: -0.25}),
        (np.float32(scipy.signal.butter(4, 0.02)[1][1:]).tolist(), [1.0, 0, 0, 0], 256, {1: 5.08}),
    ],
    ids=["tap 0", "second order", "odd length", "unstable", "clustered poles"],
)
def test_folded_taps(a, b, trunc_len, taps):
    for response in responses(single(a, b, trunc_len), trunc_len):
        for tap, value in taps.items():
            assert response[tap].item() == approx(value, abs=1e-3 if value > 5 else 6e-5)


def test_gradients_flow_through_steps():
    layer = single([-0.5], [1.0], 4)
    responses(layer, 4)[1][1:].sum().backward()
    assert layer.denominator.grad.item() == approx(-3.129, abs=1e-3)
    assert layer.numerator.grad.item() == approx(1.867, abs=1e-3)


@pytest.mark.parametrize(("num_a", "bidirectional"), [(6, False), (2, False), (3, True)])
@pytest.mark.parametrize(("trunc_len", "time"), [(16, 16), (15, 15), (21, 7)])
def test_reference_weights_give_the_papers_sums(num_a, bidirectional, trunc_len, time):
    banks, period = 1 + bidirectional, trunc_len + trunc_len % 2
    weights = {"ab": torch.rand(banks * (num_a + 6), 3) * 0.6 - 0.3, "h_0": torch.randn(banks * 6)}
    a, b = weights["ab"].double().split([banks * num_a, banks * 6])
    impulse = np.eye(1, 200 * period)[0]
    taps = [
        scipy.signal.lfilter([0, *b[c]], [1, *a[c // (6 // num_a)]], impulse) for c in range(len(b))
    ]
    taps = torch.tensor(np.reshape(taps, (len(b), -1, period)).sum(1))
    taps[:, 0] += weights["h_0"]
    x, expected = torch.randn(2, time, 6), torch.zeros(2, time, 6, dtype=torch.float64)
    for t in range(time):
        for s in range(time if bidirectional else t + 1):
            expected[:, t] += x[:, s] * (taps[:6, t - s] if s <= t else taps[6:, s - t - 1])
    layer = RTF.from_reference(weights, trunc_len, bidirectional)
    assert_near(layer(x), expected, 1e-6)
    assert_near(layer.kernel(time), taps[:, :time], 1e-6)


@pytest.mark.parametrize("constraint", ["stable", "montel"])
def test_coefficients_are_scipys(constraint):
    layer = trained(RTF(4, 6, 25, num_a=2, constraint=constraint))
    x, (b, a) = torch.randn(1, 300, 4).double(), (part.detach() for part in layer.coefficients())
    assert b.shape == a.shape == (4, 7)
    expected = [scipy.signal.lfilter(b[c], a[c], x[0, :, c]) for c in range(4)]
    assert_near(layer(x)[0].T, np.array(expected), 1e-9)


@pytest.mark.parametrize(
    ("b", "a"),
    [
        scipy.signal.butter(4, 0.02),
        scipy.signal.ellip(6, 1, 50, 0.3),
        ([2.0, 1.0, -1.0, 0.5], [2.0]),
        ([3.0], [1.0]),
        ([[1.0], [-2.0]], [1.0, -0.999]),
    ],
)
@pytest.mark.parametrize("trunc_len", [7, 100])
def test_from_coefficients_is_lfilter(b, a, trunc_len):
    layer = RTF.from_coefficients(b, a, trunc_len)
    x = torch.randn(1, 400, layer.d_model).double()
    expected = [scipy.signal.lfilter(row, a, x[0, :, c]) for c, row in enumerate(np.atleast_2d(b))]
    assert_near(layer(x)[0].T, np.array(expected), 1e-8)
    assert_near(Stream(layer).chunk(x.float())[0].T, np.array(expected), 1e-6)


def test_bidirectional_identity_at_an_odd_length():
    weights = {"ab": torch.zeros(4, 1), "h_0": torch.tensor([1.0, 0.0])}
    layer = RTF.from_reference(weights, 3, bidirectional=True)
    assert layer(torch.tensor([[[1.0], [2], [3]]])).flatten().tolist() == approx([1, 2, 3], 1e-5)


@pytest.mark.parametrize("trunc_len", [2, 64, 202])
def test_a_pole_on_a_bin_is_named(trunc_len):
    with pytest.raises(SpirulaError, match=r"channels \[0\].*pole lies on the unit circle"):
        single([-1.0], [1.0], trunc_len)(torch.ones(1, 2, 1))
    with pytest.raises(SpirulaError, match="pole too close to the unit circle"):
        RTF.from_coefficients([1], [1, -1], trunc_len)


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_a_late_nan_stays_late_and_a_reset_clears_it(bad):
    layer, x = RTF.from_coefficients([1], [1], 4), torch.tensor([[[1.0], [bad], [2], [3]]])
    reset = torch.tensor([[False, False, False, True]])
    for y in (layer(x, reset=reset), layer.chunk(x, layer.init_state(1), reset=reset)[0]):
        assert y[0, [0, 3], 0].tolist() == approx([1, 3], 1e-5)
        assert not y[0, 1:3].isfinite().any()


@pytest.mark.parametrize("constraint", ["stable", "montel"])
@pytest.mark.parametrize("order", [1, 5, 80])
@pytest.mark.parametrize("size", [-64.0, 1e-30, 1e6, -1e30])
def test_raw_weights_of_any_size_stay_finite(constraint, order, size):
    layer, x = trained(RTF(3, order, 100, constraint=constraint)), torch.randn(2, 150, 3)
    layer.denominator.data.fill_(size)
    if constraint == "stable":
        layer.budget.data = torch.tensor([size, -size, 0])
    y = layer(x)
    assert all(g.isfinite().all() for g in torch.autograd.grad(y.sum(), list(layer.parameters())))
    assert_near(Stream(layer, 2).chunk(x), y, 1e-4)


@pytest.mark.parametrize("order", [8, 150])
def test_the_budget_bounds_the_gain(order):
    layer = RTF(40, order, 200)
    layer.denominator.data = 9 * torch.randn(40, order) * (torch.rand(40, order) < 3 / order)
    layer.budget.data.fill_(5)
    a = layer.coefficients()[1].detach()
    gain = torch.fft.rfft(a, 1 << 15).abs()
    assert 1e3 < (gain.amax(1) / gain.amin(1)).max() <= np.exp(12)
    assert max(np.abs(np.roots(row)).max() for row in a.numpy()) < 1


def test_unstable_channels_stop_at_the_period_and_are_named():
    layer, x = unstable_rtf(), torch.randn(2, 81, 5)
    state, stream = layer.chunk(x[:, :80], layer.init_state(2))[1], Stream(layer, 2)
    stream.chunk(x[:, :80])
    for too_far in (
        lambda: layer(x),
        lambda: layer.step(x[:, 0], state),
        lambda: stream.step(x[:, 0]),
    ):
        with pytest.raises(SpirulaError, match=r"channels \[0, 1\] are unstable"):
            too_far()
    x, reset = torch.randn(2, 200, 5), (torch.arange(200) % 80 == 0).expand(2, -1)
    expected = torch.cat([layer(part) for part in x.split(80, dim=1)], dim=1)
    assert_near(layer(x, reset=reset), expected, 1e-5)
    assert_near(layer.chunk(x, state, reset=reset)[0], expected, 1e-5)


def test_weights_refuse_another_definition():
    weights = trained(RTF(1, 1, 2)).state_dict()
    for other in (RTF(1, 1, 4), RTF(1, 1, 2, ceiling=8), RTF(1, 1, 2, constraint="none")):
        with pytest.raises(SpirulaError, match="trunc_len=2"):
            other.load_state_dict(weights, strict=False)
    RTF(1, 1, 2).half().load_state_dict(weights)


@pytest.mark.parametrize("constraint", ["stable", "none"])
@pytest.mark.parametrize(("batch", "time"), [(0, 5), (2, 0), (2, 1), (2, 9)])
def test_empty_and_long_inputs(constraint, batch, time):
    layer, x = RTF(3, 2, 8, constraint=constraint), torch.randn(batch, time, 3)
    for y in (layer(x), layer.chunk(x, layer.init_state(batch))[0]):
        assert_near(y, x * layer.direct, 1e-6)
        y.sum().backward()


def test_copies_and_averages_after_a_forward():
    layer, x = trained(RTF(3, 2, 8)), torch.randn(1, 8, 3)
    y, average = layer(x), torch.optim.swa_utils.AveragedModel(layer)
    average.update_parameters(layer)
    assert torch.equal(copy.deepcopy(layer)(x), y)
    assert torch.equal(average(x), y)


def test_kernel_dropout_drops_taps_for_the_whole_batch():
    layer, x = trained(RTF(8, 4, 200, dropout=0.25)), torch.eye(200)[:1, :, None].expand(2, -1, 8)
    y, taps = layer(x), layer.kernel(200).T
    clear = taps.abs() > 1e-3
    kept = (y[0] / taps)[clear]
    assert ((kept.abs() < 0.01) | ((kept - 4 / 3).abs() < 0.01)).all()
    assert (kept < 0.5).float().mean().item() == approx(0.25, abs=0.06)
    assert_near(y[0], y[1], 1e-6)
    with pytest.raises(SpirulaError, match="eval"):
        layer.init_state(1)
    assert_near(layer.eval()(x)[0], taps, 1e-6)
