"""Each route of the RTF layer against the reference, at the edge of where it is chosen."""

from unittest import mock

import pytest
import torch
from helpers import against_the_reference, random_masks, trained

from spirula import RTF, ops
from spirula.ops.cpu import convolution, convolution_in_lanes, folded_in_lanes, from_rest
from spirula.ops.cpu import threads as launcher
from spirula.ops.cpu.lanes import WIDE


def compare(layer, x, *masks, tolerance=2e-5):
    """Returns whether the recurrence made the outputs."""
    weights = dict(layer.named_parameters())

    def call(x, *values):
        return torch.func.functional_call(
            layer, dict(zip(weights, values, strict=True)), (x, *masks)
        )

    tensors = x, *(weight.detach() for weight in weights.values())
    with mock.patch.object(from_rest, "backward", wraps=from_rest.backward) as recurrence:
        against_the_reference("auto", call, tensors, tolerance=tolerance)
    return recurrence.called


@pytest.mark.parametrize(
    ("shape", "both_ways"), [((9, 150, 19), True), ((1, 3000, 17), False), ((5, 700, 2), False)]
)
def test_the_orders_on_either_side_of_the_choice(shape, both_ways):
    _, time, channels = shape
    ways = 1 + both_ways
    last = max(n for n in range(1, 65) if ops.recurrence_is_faster(shape, n, ways, time))
    for order in (last, last + 1):
        layer = trained(RTF(channels, order, time, bidirectional=both_ways))
        assert compare(layer, torch.randn(shape), tolerance=1e-4) == (order == last)


@pytest.mark.parametrize("recurs", [True, False])
@pytest.mark.parametrize(("padded", "resets"), [(0, 0), (1, 1)])
@pytest.mark.parametrize(
    ("shape", "options"),
    [((7, 130, 3), {"bidirectional": True}), ((3, 65, 38), {"num_a": 2}), ((2, 1, 38), {})],
)
def test_both_routes_on_threads(shape, options, padded, resets, recurs, threads, monkeypatch):
    threads(2)
    monkeypatch.setattr(launcher, "_CYCLES_PER_THREAD", 1)
    monkeypatch.setattr(ops, "recurrence_is_faster", lambda *_: recurs)
    layer, masks = (
        trained(RTF(shape[2], 5, 130, **options)),
        random_masks(*shape[:2], padded, resets),
    )
    assert compare(layer, torch.randn(shape), *masks) == recurs


def lanes_used(layer, x, *masks):
    """Compares, and returns whether the fold and the convolution had a filter in each lane."""
    convolution._schedule.cache_clear()
    with (
        mock.patch.object(folded_in_lanes, "launch", wraps=folded_in_lanes.launch) as fold,
        mock.patch.object(convolution_in_lanes, "space", wraps=convolution_in_lanes.space) as space,
    ):
        assert not compare(layer, x, *masks, tolerance=1e-4)
    return fold.called, space.called


@pytest.mark.parametrize("time", [154, 206], ids=["smooth", "prime"])
@pytest.mark.parametrize("count", [1, 2])
def test_the_channels_on_either_side_of_lanes(time, count, threads, monkeypatch):
    threads(count)
    monkeypatch.setattr(launcher, "_CYCLES_PER_THREAD", 1)
    rules = (
        lambda n: folded_in_lanes.is_faster(n, 70, time, torch.float32, count),
        lambda n: convolution_in_lanes.is_faster(2, time, time, n, 2 * WIDE, count),
    )
    for index, rule in enumerate(rules):
        first = next(filter(rule, range(1, 99)))
        for channels in range(max(1, first - 1), first + 1):
            used = lanes_used(trained(RTF(channels, 70, time)), torch.randn(2, time, channels))
            assert used[index] == (channels == first)


@pytest.mark.parametrize(
    ("time", "period", "expected"),
    [
        (4096, 4096, (True, True)),
        (4097, 4098, (True, False)),
        (300, 600, (True, True)),  # the longest period whose samples are kept for backward
        (300, 602, (True, True)),
        (50, 32768, (True, True)),
        (50, 32770, (False, True)),
    ],
)
def test_the_lengths_on_either_side_of_lanes(time, period, expected, threads):
    threads(1)
    layer = trained(RTF(2 * WIDE, 65, period, bidirectional=True))
    assert lanes_used(layer, torch.randn(1, time, 2 * WIDE)) == expected


@pytest.mark.parametrize("channels", [1, 2, 3, 4])
@pytest.mark.parametrize("recurs", [True, False])
def test_rows_of_few_channels(channels, recurs, monkeypatch):
    """Both routes move these by shuffles. The last rows and steps fill no whole vector."""
    monkeypatch.setattr(ops, "recurrence_is_faster", lambda *_: recurs)
    layer = trained(RTF(channels, 5, 150, bidirectional=True))
    assert compare(layer, torch.randn(19, 150, channels)) == recurs


def test_the_recurrences_gradients_on_either_side_of_float32():
    """Each tile of channels picks its precision. These poles pass the limit between two tiles."""
    layer = trained(RTF(38, 5, 500))
    layer.denominator.data.zero_()[:, 0] = -torch.linspace(2.7, 3.8, 38)
    layer.budget.data.fill_(3)
    safe = ops.safe_in_float32(*layer.coefficients())
    assert safe[:16].all()
    assert not safe[-6:].any()
    assert compare(layer, torch.randn(3, 2000, 38), tolerance=1e-4)


@pytest.mark.parametrize("order", [1, 9, 64])
@pytest.mark.parametrize("period", [66, 1022, 20_000])
@pytest.mark.parametrize("ceiling", [6.0, 9.0])
def test_squaring_folds_as_the_bins_do(order, period, ceiling):
    tensors = tuple(trained(RTF(11, order, period)).double().state_dict().values())
    raw, numerator, direct, logits = tensors[:4]
    tolerance = 1e-9 if ceiling == 6 else 1e-6
    weights = raw, logits, numerator, direct
    against_the_reference(
        "auto", ops.stable_coefficients, weights, ceiling, period, tolerance=tolerance
    )
