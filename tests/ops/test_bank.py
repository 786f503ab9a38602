import numpy as np
import pytest
import scipy.signal
import torch
from helpers import assert_near, fitted_bank

from spirula import backend, ops
from spirula.ops.reference import bank


@pytest.fixture(scope="module")
def weights():
    return fitted_bank().bank.weights()


@pytest.mark.parametrize(
    ("dtype", "intervals", "backward"),
    [(torch.float32, 4, 16), (torch.float32, 0, 0), (torch.float64, 4, 16)],
)
def test_the_kernel_agrees_with_the_reference(weights, dtype, intervals, backward):
    x, lengths = torch.randn(6, 210, 32, dtype=dtype), torch.tensor([210, 1, 2, 3, 24, 97])
    x[torch.arange(210) >= lengths[:, None]] = torch.nan
    found = ops.pooled_bank(x, weights, lengths, intervals, backward)
    with backend("reference"):
        expected = ops.pooled_bank(x, weights, lengths, intervals, backward)
    assert_near(found, expected, 1e-5 if dtype == torch.float32 else 1e-10)


def test_a_feature_is_what_scipy_computes(weights):
    x = torch.randn(1, 40, 32, dtype=torch.float64)
    features = ops.pooled_bank(x, weights, None, 4, 16)[0]
    for channel, order in ((7, 1), (20, -1), (21, -1)):
        sections, curve, kernels, ramps = (w[..., channel].double().numpy() for w in weights)
        high, low, delay = ((terms[:3], [1, *terms[3:]]) for terms in sections)
        signal = x[0, :, channel].numpy()[::order]
        u = scipy.signal.lfilter(*high, signal - signal[0]) + curve[0] * signal[0]
        bent = (curve[1] * u + curve[2] * abs(u)) / np.sqrt(1 + curve[3] * abs(u))
        taps = [scipy.signal.lfilter(*low, bent - bent[0])]
        while len(taps) < bank.TAPS:
            taps.append(scipy.signal.lfilter(*delay, taps[-1]))
        y = kernels @ (np.array(taps) + bent[0])
        above = (y * ramps[:, :1] + ramps[:, 1:]).clip(0, 1)
        one, two, three = (np.roll(above, -k, axis=0) for k in (1, 2, 3))
        words = above * one * three, above * (1 - two) * (1 - three)
        values = np.concatenate([*words, (y - bank.RIVAL * y.max(0)).clip(min=0)])
        means = [part.mean(1) for part in (values, *np.split(values, 4, axis=1))]
        assert_near(features[..., channel], np.sqrt(np.array(means) + bank.FLOOR), 1e-9)


def test_gradients_reach_the_input(weights):
    x = torch.randn(1, 9, 32, requires_grad=True)
    ops.pooled_bank(x, weights, None, 4, 16).sum().backward()
    assert x.grad.isfinite().all()
    assert x.grad.any()
