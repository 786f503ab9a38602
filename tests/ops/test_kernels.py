"""Every kernel against its reference, in outputs and gradients."""

import pytest
import torch
from helpers import against_the_reference, assert_near, random_masks

from spirula import SpirulaError, ops

DTYPES = pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
MASKS = pytest.mark.parametrize(("padded", "resets"), [(0, 0), (1, 0), (0, 1), (1, 1)])


def compare(op, tensors, *rest, tolerance):
    output = against_the_reference("auto", op, tensors, *rest, tolerance=tolerance)
    assert isinstance(output.grad_fn, torch.autograd.function.BackwardCFunction)


def tolerance_of(dtype):
    return 5e-6 if dtype == torch.float32 else 1e-11


@DTYPES
@MASKS
@pytest.mark.parametrize("directions", [1, 2])
@pytest.mark.parametrize(
    "shape",
    [(1, 1, 1), (3, 2, 5), (2, 97, 37), (5, 257, 16), (3, 1200, 19), (1, 9001, 3), (9, 700, 48)],
)
def test_convolve(shape, directions, padded, resets, dtype):
    batch, time, channels = shape
    tensors = torch.randn(shape, dtype=dtype), torch.randn(directions, channels, time, dtype=dtype)
    masks = random_masks(batch, time, padded, resets)
    compare(ops.convolve, tensors, *masks, tolerance=tolerance_of(dtype))


@DTYPES
def test_convolve_at_every_transform_size(dtype):
    for time in sorted({int(1.07**power) for power in range(20, 150)}):
        for channels in (1, 17):
            x, taps = torch.randn(1, time, channels), torch.randn(2, channels, time)
            with ops.backend("reference"):
                expected = ops.convolve(x.to(dtype), taps)
            assert_near(ops.convolve(x.to(dtype), taps), expected, tolerance_of(dtype))


@MASKS
@pytest.mark.parametrize("directions", [1, 2])
def test_convolve_with_non_finite_inputs(directions, padded, resets):
    x = torch.randn(4, 60, 18)
    x[0, 30, 1], x[1, 0, 17], x[2, 59, 3] = torch.nan, torch.inf, -torch.inf
    tensors = x, torch.randn(directions, 18, 60)
    compare(ops.convolve, tensors, *random_masks(4, 60, padded, resets), tolerance=5e-6)


@DTYPES
@pytest.mark.parametrize(("channels", "count"), [(1, 1), (6, 2), (21, 21), (21, 1), (21, 3)])
@pytest.mark.parametrize(
    ("order", "period", "length"),
    [
        (1, 2, 2),
        (3, 14, 5),
        (16, 64, 64),
        (9, 1920, 100),
        (40, 2018, 2017),
        (999, 1000, 1000),
        (3, 9000, 8000),
        (700, 1536, 1001),
        (150, 200, 200),
        (2500, 5000, 4999),
    ],
)
def test_folded_kernel(order, period, length, channels, count, dtype):
    a = torch.randn(count, order, dtype=dtype) / (2 * order)
    tensors = a, torch.randn(channels, order, dtype=dtype), torch.randn(channels, dtype=dtype)
    compare(ops.folded_kernel, tensors, period, length, dtype, tolerance=tolerance_of(dtype))


@pytest.mark.parametrize("period", [40, 46])
def test_a_pole_on_a_bin_spoils_only_its_own_lane(period):
    a, b = torch.randn(32, 3) / 9, torch.randn(32, 3)
    a[5], a[30] = torch.tensor([[-1.0, 0, 0], [1, 0, 0]])
    taps = ops.folded_kernel(a, b, b[:, 0], period, 40, torch.float32)
    assert taps.isnan().sum(1).tolist() == [40 * (row in (5, 30)) for row in range(32)]


@DTYPES
@pytest.mark.parametrize("scale", [0.0, 0.1, 3.0])
@pytest.mark.parametrize("shape", [(1, 1), (3, 2), (9, 8), (8, 13), (20, 64), (3, 65), (33, 301)])
@pytest.mark.parametrize("ceiling", [6.0, 12.0])
def test_stable_denominator(shape, scale, ceiling, dtype):
    tensors = scale * torch.randn(shape, dtype=dtype), torch.randn(shape[0], dtype=dtype)
    tolerance = max(tolerance_of(dtype), 1e-10 if ceiling == 6 else 1e-6)
    compare(ops.stable_denominator, tensors, ceiling, tolerance=tolerance)
    assert ops.is_stable(ops.stable_denominator(*tensors, ceiling)).all()


@DTYPES
@MASKS
@pytest.mark.parametrize(
    ("batch", "time", "channels", "order"),
    [(1, 1, 1, 1), (3, 5, 9, 20), (2, 41, 19, 3), (4, 100, 8, 17), (30, 300, 3, 30)],
)
def test_recur(batch, time, channels, order, padded, resets, dtype):
    a = ops.stable_denominator(torch.randn(channels, order), torch.zeros(channels), 6.0)
    b, state = torch.randn(channels, order + 1), torch.randn(batch, order, channels)
    tensors = torch.randn(batch, time, channels, dtype=dtype), b.double(), a, state.double()
    masks = random_masks(batch, time, padded, resets)
    compare(ops.recur, tensors, *masks, tolerance=tolerance_of(dtype))


@pytest.mark.parametrize("name", ["auto", "reference"])
@pytest.mark.parametrize("order", [1, 2, 5, 12])
def test_is_stable_agrees_with_the_roots(name, order):
    a = torch.randn(200, order, dtype=torch.float64) * 0.8 / order**0.5
    companion = torch.eye(order, dtype=torch.float64).roll(1, 0).repeat(200, 1, 1)
    companion[:, 0] = -a
    expected = torch.linalg.eigvals(companion).abs().amax(1) < 1
    assert 0 < expected.sum() < 200
    with ops.backend(name):
        assert torch.equal(ops.is_stable(a), expected)


@pytest.mark.parametrize(
    ("op", "shapes", "rest"),
    [
        (ops.convolve, [(1, 9, 4), (1, 2, 9)], ()),
        (ops.folded_kernel, [(2, 3), (4, 3), (1,)], (8, 8, torch.float32)),
        (ops.folded_kernel, [(4, 3), (4, 3), (4,)], (8, 9, torch.float32)),
        (ops.stable_denominator, [(4, 3), (1,)], (6.0,)),
        (ops.recur, [(2, 5, 3), (3, 3), (3, 2), (1, 2, 3)], ()),
    ],
)
def test_kernels_refuse_shapes_that_do_not_fit(op, shapes, rest):
    with pytest.raises(SpirulaError, match="Expected"):
        op(*map(torch.zeros, shapes), *rest)
