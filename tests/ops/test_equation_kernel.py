import numpy as np
import pytest
import torch

from spirula import SpirulaError, ops
from spirula.ops.reference.equation import simulate_equation


def draw(order, inputs, is_looped, time=12):
    random = np.random.default_rng(order)
    loop = (order * is_looped,), (5 * is_looped,)
    shapes = (time, inputs), (order,), (inputs, order + 1), (1,), *loop, (order,)
    return [random.normal(size=shape) / 3 for shape in shapes]


@pytest.mark.parametrize("has_past", [False, True])
@pytest.mark.parametrize("sizes", [(1, 1, False), (5, 2, False), (1, 1, True), (3, 2, True)])
def test_the_run_and_its_derivatives(sizes, has_past):
    x, *weights = draw(*sizes)
    past = np.linspace(-1, 1, len(x)) if has_past else None
    jacobian = np.full((len(x), sum(w.size for w in weights)), np.nan)
    v = ops.simulate_equation(x, *weights, jacobian, past)

    def reference(*weights):
        return simulate_equation(
            torch.tensor(x), *weights, torch.tensor(past) if has_past else None
        )

    tensors = tuple(map(torch.tensor, weights))
    parts = torch.autograd.functional.jacobian(reference, tensors)
    np.testing.assert_allclose(v, reference(*tensors), atol=1e-12)
    np.testing.assert_allclose(jacobian, torch.cat([p.flatten(1) for p in parts], 1), atol=1e-12)
    np.testing.assert_allclose(ops.simulate_equation(x, *weights), v, atol=1e-12)


def test_arrays_that_do_not_fit_are_refused():
    given = draw(2, 1, True)
    with pytest.raises(SpirulaError, match="order 2"):
        ops.simulate_equation(*given, np.empty((12, 3)))
    with pytest.raises(SpirulaError, match="order 2"):
        ops.simulate_equation(*given[:-1], np.zeros(1))
