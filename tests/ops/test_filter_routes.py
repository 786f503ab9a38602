"""Each route of the RTF layer against the reference, at the edge of where it is chosen."""

import numpy as np
import pytest
import scipy.signal
import torch
from helpers import assert_near

from spirula import ops


def direct_form_two(b, a, x):
    """In float32, on rows of coefficients and x (time, channels)."""
    b, a, x = (np.float32(values) for values in (b.T[::-1], a.T[:0:-1], x))
    w = np.zeros((len(a) + len(x), x.shape[1]), np.float32)
    for t, value in enumerate(x):
        w[len(a) + t] = value - (a * w[t : t + len(a)]).sum(0)
    return sum(b[j] * w[j : j + len(x)] for j in range(len(b)))


@pytest.mark.parametrize("kind", ["leaky sums", "notches"])
def test_a_state_that_fits_float32_obeys_the_law(kind):
    poles, steps = 1 - np.logspace(-0.5, -4, 40)[:, None], np.arange(6000)[:, None]
    if kind == "leaky sums":
        b, a, x = [1, 0] + 0 * poles, [1, -1] * poles ** [0, 1], 0.7317 + 0 * steps
    else:
        a, b = ([1, -2 * np.cos(1), 1] * r ** [0, 1, 2] for r in (poles, 0.9 + poles / 10))
        x = np.sin(steps) + 0.01 * torch.randn(6000, 1).numpy()
    x = np.float32(x).repeat(40, 1)
    actual, fitting = direct_form_two(b, a, x), 0
    for c in range(40):
        if ops.state_fits_float32(torch.tensor(b[c : c + 1]), torch.tensor(a[c : c + 1])):
            expected = scipy.signal.lfilter(b[c], a[c], np.float64(x[:, c]))
            assert_near(actual[3000:, c], expected[3000:], 1e-4)
            fitting += 1
    assert 0 < fitting < 40
