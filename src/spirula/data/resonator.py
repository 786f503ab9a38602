"""A simulated nonlinear resonator: a mass on a spring that stiffens as it stretches."""

import numpy as np
from numpy.typing import NDArray

_SUBSTEPS = 8
_FREQUENCY, _DAMPING, _STIFFENING = 0.6, 0.08, 0.05  # the frequency is in radians a sample


def simulate(length: int, seed: int) -> NDArray[np.float64]:
    """Return a random force and the position that it causes, as an array (length, 2)."""
    noise = np.random.default_rng(seed).standard_normal(length + 2)
    forces = np.convolve(noise, [0.25, 0.5, 0.25], "valid")
    position, velocity, positions = 0.0, 0.0, []
    for force in forces.tolist():
        for _ in range(_SUBSTEPS):
            pull = force - position - _STIFFENING * position**3 - 2 * _DAMPING * velocity
            velocity += pull * _FREQUENCY / _SUBSTEPS
            position += velocity * _FREQUENCY / _SUBSTEPS
        positions.append(position)
    return np.stack([forces, positions], axis=1)
