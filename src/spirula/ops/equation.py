"""A difference equation with a nonlinear feedback. `reference/equation.py` defines it."""

import numpy as np

from spirula.errors import SpirulaError
from spirula.ops.cpu.equation import CURVE, FORCES, simulate
from spirula.ops.cpu.runtime import Array


def simulate_equation(
    x: Array, a: Array, b: Array, constant: Array, c: Array, curve: Array, start: Array,
    jacobian: Array | None = None, past: Array | None = None,
) -> Array:  # fmt: skip
    """The free run v (time,) of A v = B x + C f(v) + constant, in float64.

    Args:
        x: (time, inputs).
        a, b, constant: (order,) from lag 1, (inputs, order + 1) from lag 0, and (1,).
        c, curve: (order,) from lag 1, and f's five weights. Both are empty in a linear equation.
        start: (order,), added in the first steps in the place of the unknown past.
        jacobian: contiguous float64 (time, weights). It is filled with v's derivatives by the
            arguments from `a` to `start`.
        past: (time,), where the derivatives by `a` are taken. By default it is v itself.
    """
    (time, inputs), order, is_looped = x.shape, len(a), len(c) > 0
    v = np.empty(time)
    given = x, a, b, constant, c, curve, start, v if past is None else past
    *arrays, past = (np.ascontiguousarray(part, np.float64) for part in given)
    shapes = (order,), (inputs, order + 1), (1,), (order * is_looped,), (CURVE * is_looped,)
    fits = [part.shape for part in (*arrays[1:], past)] == [*shapes, (order,), (time,)]
    if jacobian is not None:
        fits &= jacobian.shape == (time, sum(part.size for part in arrays[1:]))
        fits &= jacobian.dtype == np.float64 and jacobian.flags.c_contiguous
    if not fits:  # kernels check no bounds
        raise SpirulaError(f"These arrays do not fit an equation of order {order}.")
    forces = np.empty((time * is_looped, FORCES))
    run = simulate(is_looped, jacobian is not None)
    run(*arrays, v, past, forces, jacobian, time, inputs, order)
    return v
