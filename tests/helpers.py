"""What many tests share."""

import torch

TOLERANCE = {torch.float32: 1e-4, torch.float64: 1e-9}


def assert_near(actual, expected, tolerance):
    """Relative L2 error, the measure that the law uses."""
    actual, expected = torch.as_tensor(actual).detach(), torch.as_tensor(expected).detach()
    assert actual.shape == expected.shape
    error, size = (actual.double() - expected.double()).norm(), expected.double().norm()
    assert error <= tolerance * size + 1e-12, f"error {error:.3g} against a norm of {size:.3g}"


def random_masks(batch, time, padded, resets):
    lengths = torch.randint(time + 1, (batch,)) if padded else None
    return lengths, torch.rand(batch, time) < 3 / (time + 3) if resets else None
