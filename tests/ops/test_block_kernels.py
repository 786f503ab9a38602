"""The kernels around the filters against their references, in outputs and gradients."""

from functools import partial

import pytest
import torch
from helpers import against_the_reference, assert_near, random_masks

from spirula import SpirulaError, ops
from spirula.layers.convolution import steps_since_rest

DTYPES = pytest.mark.parametrize("dtype", [torch.float32, torch.float64])


def compare(op, tensors, *rest, tolerance):
    output = against_the_reference("auto", op, tensors, *rest, tolerance=tolerance)
    assert isinstance(output.grad_fn, torch.autograd.function.BackwardCFunction)


def tolerance_of(dtype):
    return 5e-6 if dtype == torch.float32 else 1e-11


STEPS = pytest.mark.parametrize("shape", [(1, 1, 1), (2, 7, 16), (3, 50, 37), (5, 900, 48)])


@DTYPES
@STEPS
@pytest.mark.parametrize(
    ("gates", "gelu", "dropout", "scale"),
    [(2, True, None, 1), (2, False, None, 30), (1, True, "steps", 30), (2, True, "channels", 1)],
)
def test_mix(shape, gates, gelu, dropout, scale, dtype, threads):
    threads(2)
    batch, time, width = shape
    shapes = shape, (batch, time, width + 3), (gates * width, width + 3), (gates * width,)
    x, hidden, weight, bias = (torch.randn(size, dtype=dtype) for size in shapes)
    masks = [torch.rand_like(hidden), torch.rand_like(x)[:, : 1 if dropout == "channels" else time]]
    compare(
        lambda *tensors: ops.mix(*tensors, *masks[: 2 * bool(dropout)], gelu=gelu),
        (x, scale * hidden, weight / width**0.5, bias),
        tolerance=4 * tolerance_of(dtype),
    )


@DTYPES
@pytest.mark.parametrize("padded", [False, True])
@pytest.mark.parametrize("shape", [(2, 7, 16), (3, 50, 37), (25, 900, 48)])
def test_batch_norm(shape, padded, dtype):
    x, lengths = 3 + torch.randn(shape, dtype=dtype), random_masks(*shape[:2], padded, False)[0]
    if padded:
        x[torch.arange(shape[1]) >= lengths[:, None]] = torch.nan
    tensors = x, *torch.randn(2, shape[2], dtype=dtype)
    against_the_reference(
        "auto",
        lambda *a: ops.batch_norm(*a)[0],
        tensors,
        lengths,
        tolerance=4 * tolerance_of(dtype),
    )
    real = x[~x.isnan().any(2)]
    for found, moment in zip(
        ops.batch_norm(*tensors, lengths)[1:],
        (real.mean(0), real.var(0, correction=0)),
        strict=True,
    ):
        assert_near(found, moment, tolerance_of(dtype))


def test_batch_norm_is_torchs_on_the_real_steps():
    x, lengths, (weight, bias) = torch.randn(3, 9, 5), torch.tensor([9, 2, 4]), torch.randn(2, 5)
    real = torch.arange(9) < lengths[:, None]
    expected = torch.nn.functional.batch_norm(x[real], None, None, weight, bias, training=True)
    assert_near(ops.batch_norm(x, weight, bias, lengths)[0][real], expected, 1e-6)


@DTYPES
@STEPS
@pytest.mark.parametrize(("lags", "resets"), [(1, False), (3, False), (4, True)])
def test_short_convolution(shape, lags, resets, dtype):
    age = steps_since_rest(random_masks(*shape[:2], False, resets)[1])
    tensors = (torch.randn(size, dtype=dtype) for size in (shape, (lags, shape[2]), shape[2:]))
    compare(ops.short_convolution, list(tensors), age, tolerance=tolerance_of(dtype))


@DTYPES
@pytest.mark.parametrize(
    "shape",
    [(1, 1, 1), (2, 1, 9), (7, 3, 1), (5, 16, 33), (13, 200, 50), (800, 129, 150), (3, 300, 700)],
)
def test_linear(shape, dtype):
    rows, inputs, outputs = shape
    sizes = (rows, inputs), (outputs, inputs), (outputs,)
    tensors = [torch.randn(size, dtype=dtype) for size in sizes]
    compare(ops.linear, tensors, tolerance=tolerance_of(dtype))


@DTYPES
@pytest.mark.parametrize("resets", [False, True])
@pytest.mark.parametrize(
    ("batch", "time", "channels", "filters", "layers", "dilation"),
    [(1, 1, 1, 1, 1, 1), (3, 6, 5, 16, 3, 1), (2, 70, 33, 19, 4, 3), (33, 400, 150, 8, 2, 1)],
)
def test_dense_stack(batch, time, channels, filters, layers, dilation, resets, dtype):
    count = sum(4 * filters * (channels + layer * filters) for layer in range(layers))
    x, weights, biases = (
        torch.randn(size, dtype=dtype)
        for size in ((batch, time, channels), (count,), (layers, 2 * filters))
    )
    reset = random_masks(batch, time, False, resets)[1]
    age = ops.ages(torch.zeros(batch).long(), time, None, reset)[:, 1:] - 1
    tensors = x, weights / channels**0.5, biases
    compare(
        ops.dense_stack, tensors, dilation, age if resets else None, tolerance=tolerance_of(dtype)
    )


@DTYPES
@pytest.mark.parametrize("window", [1, 30, 1000])
@pytest.mark.parametrize(
    ("batch", "time", "queries", "heads", "keys", "values"),
    [(1, 1, 1, 1, 1, 1), (3, 49, 49, 2, 6, 34), (2, 130, 17, 1, 70, 3), (1, 700, 700, 1, 32, 160)],
)
def test_attend(batch, time, queries, heads, keys, values, window, dtype):
    reset = random_masks(batch, time, False, True)[1]
    seen = ops.ages(torch.zeros(batch).long(), time, None, reset)[:, 1:].clamp(max=window)
    first = (torch.arange(1, time + 1) - seen)[:, -queries:]
    qkv = torch.randn(batch, time, 2 * keys + values, dtype=dtype)
    compare(ops.attend, [qkv], first, heads, keys, tolerance=tolerance_of(dtype))


@DTYPES
@pytest.mark.parametrize(
    ("shape", "width"), [((1, 1, 2, 2), 1), ((5, 3, 6, 10), 19), ((99, 1, 28, 28), 64)]
)
def test_pooled_convolution(shape, width, dtype):
    images, weight = (
        torch.randn(shape, dtype=dtype),
        torch.randn(width, shape[1], 3, 3, dtype=dtype),
    )
    images[0, :, :4] = 1  # ties
    results = []
    for name in ("auto", "reference"):
        with ops.backend(name):
            y = ops.pooled_convolution(images, weight.requires_grad_())
        results.append((y, *torch.autograd.grad(y.sin().sum(), weight)))
    assert not torch.equal(results[0][1], results[1][1]) or width == 1
    for actual, expected in zip(*results, strict=True):
        assert_near(actual, expected, 20 * tolerance_of(dtype))


@pytest.mark.parametrize(
    ("op", "shapes", "rest"),
    [
        (ops.linear, [(2, 3), (4, 5), (4,)], ()),
        (partial(ops.mix, gelu=True), [(1, 2, 3), (1, 2, 2), (5, 2), (5,)], ()),
        (ops.short_convolution, [(1, 2, 3), (3, 2), (3,)], ()),
        (ops.pooled_convolution, [(1, 3, 4, 4), (8, 1, 3, 3)], ()),
        (ops.dense_stack, [(1, 4, 3), (24,), (1, 2)], (1,)),
        (ops.attend, [(1, 4, 8), (1, 4)], (1, 4)),
    ],
)
def test_kernels_refuse_shapes_that_do_not_fit(op, shapes, rest):
    with pytest.raises(SpirulaError, match="Expected"):
        op(*map(torch.zeros, shapes), *rest)


@pytest.mark.parametrize("chance", [0.05, 0.5])
def test_a_dropout_mask_drops_its_share_and_keeps_the_mean(chance):
    mask = ops.dropout_mask(torch.empty(301, 7, 99), chance)
    assert (mask == 0).float().mean() == pytest.approx(chance, abs=0.005)
    assert mask.mean() == pytest.approx(1, abs=0.01)


@DTYPES
@STEPS
@pytest.mark.parametrize("scale", [1, 30])
def test_append_gated(shape, scale, dtype):
    tensors = torch.randn(shape, dtype=dtype), scale * torch.randn(*shape[:2], 38, dtype=dtype)
    compare(ops.append_gated, tensors, tolerance=2 * tolerance_of(dtype))
