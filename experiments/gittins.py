"""The finite-horizon Gittins index of a Bernoulli arm with a uniform prior, as a bandit's player.

An arm's index is the sure reward a pull at which a player would as soon retire as try the arm.
"""

import numpy as np

from spirula.environments.bandit import Bandit, play_by_index
from spirula.environments.base import Array, Baseline, Player, ShardedRNG

_LEVELS = 100  # sure rewards that are tried; the index is interpolated between them


def index_tables(pulls: int) -> list[Array]:
    """Entry `[left - 1][wins, losses]` is the index of an arm when `left` pulls remain."""
    counts = np.arange(1, pulls + 2, dtype=np.float32)
    means = counts[:, None] / (counts[:, None] + counts)
    levels = np.linspace(0, 1, _LEVELS + 1, dtype=np.float32)[:, None, None]
    surplus = np.zeros((len(levels), *means.shape), np.float32)  # of the best play over retiring
    tables = []
    for size in range(pulls, 0, -1):
        win, if_won, if_lost = means[:size, :size], surplus[:, 1:, :-1], surplus[:, :-1, 1:]
        trying = win * (1 + if_won - if_lost) + if_lost - levels
        last = (trying > 0).sum(0, keepdims=True) - 1
        above, below = (np.take_along_axis(trying, last + step, 0) for step in (0, 1))
        tables.append(((last + above / (above - below))[0] / _LEVELS).astype(np.float32))
        surplus = np.maximum(trying, 0)
    return tables


def gittins(pulls: int) -> Baseline:
    tables = index_tables(pulls)

    def player(bandit: Bandit, rng: ShardedRNG) -> Player:
        remaining = reversed(tables)
        return play_by_index(
            bandit, rng, lambda w, n: next(remaining)[w.astype(int) - 1, n.astype(int) - 1]
        )

    return player
