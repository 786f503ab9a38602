"""Filters that are let run in float32, at the edge of that choice."""

from dataclasses import replace

import numpy as np
import pytest
import scipy.signal
import torch
from helpers import assert_near

from spirula.compiler import passes
from spirula.compiler.graph import Filter, Input
from spirula.compiler.targets.cpu import Program
from spirula.compiler.targets.long_filters import alone


@pytest.mark.parametrize("order", [2, 12])
@pytest.mark.parametrize("kind", ["leaky sums", "high-passes", "notches"])
def test_a_narrowed_filter_obeys_the_law(kind, order):
    steps, narrowed = np.arange(60_000), []
    for pole in 1 - np.logspace(-0.5, -4.5, 9):
        if kind == "leaky sums":
            b, a, x = [1, 0, 0], [1, -pole, 0], 0.7317 + 0 * steps
        elif kind == "high-passes":
            b, a, x = [1, -0.5 - pole / 2, 0], [1, -pole, 0], 101325 + np.sin(steps)
        else:
            a, b = ([1, -2 * np.cos(1) * r, r * r] for r in (pole, 0.9 + pole / 10))
            x = np.sin(steps) + 0.01 * torch.randn(len(steps)).numpy()
        b, a = (np.pad(np.float64(terms), (0, order - 2)) for terms in (b, a))
        source = Input(width=1, dtype=torch.float32)
        node = Filter(inputs=(source,), width=1, dtype=source.dtype, b=b[None], a=a[None, 1:])
        graph = passes.narrow_safe_filters(alone(node, "filter"))
        narrowed.append(graph.nodes[-1].precision == torch.float32)
        program, signal = Program(graph, 1), torch.tensor(x, dtype=torch.float32)[None, :, None]
        y = torch.cat([program([part])[0] for part in signal.tensor_split([1, 8, 40_001], 1)], 1)
        expected = scipy.signal.lfilter(b, a, signal.double().flatten())
        assert_near(y.flatten()[30_000:], expected[30_000:], 3e-5)
    assert narrowed[0]
    assert narrowed[-1] == (kind != "notches")


def test_a_state_moves_between_precisions():
    b, a, x = np.array([[1.0, 0.3]]), np.array([[-0.9999]]), torch.randn(1, 300, 1) + 1
    source = Input(width=1, dtype=torch.float32)
    node = Filter(inputs=(source,), width=1, dtype=source.dtype, b=b, a=a)
    wide, narrow = (
        Program(alone(replace(node, precision=dtype), "filter"), 1)
        for dtype in (torch.float64, torch.float32)
    )
    outputs = []
    for turn, part in enumerate(x.split(100, 1)):
        one, other = (wide, narrow) if turn % 2 else (narrow, wide)
        outputs += one([part])
        other.set_state(one.get_state(), 1)
    expected = scipy.signal.lfilter(b[0], [1, *a[0]], x.double().flatten())
    assert_near(torch.cat(outputs, 1).flatten(), expected, 1e-6)
