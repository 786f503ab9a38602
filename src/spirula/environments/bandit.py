"""Bernoulli bandits with uniform chances, and the classic ways to play them."""

from collections.abc import Callable
from functools import partial

import numpy as np

from spirula.environments.base import (
    MOST_STEPS,
    Array,
    Baseline,
    Environment,
    Outcome,
    Player,
    ShardedRNG,
    play,
)
from spirula.errors import check_count
from spirula.models.spaces import Spaces

_BONUSES = (0.0, 0.05, 0.1, 0.15, 0.2, 0.25, 0.3, 0.4, 0.6, 1.0)
_TUNING_SEED, _TUNING_TRIALS = 2**41, 2000


class Bandit(Environment):
    """A trial is one episode of `pulls` steps. There is nothing to observe but the rewards."""

    def __init__(self, pulls: int = 100, arms: int = 5) -> None:
        self.horizon, self.arms = (
            check_count("pulls", pulls, most=MOST_STEPS),
            check_count("arms", arms, 2, most=10_000),
        )
        self.spaces, self.episodes = Spaces("vector", (0,), arms), 1

    def start(self, rng: ShardedRNG) -> Array:
        self._rng, self._left, self._rows = rng, self.horizon, np.arange(len(rng))
        self._chances = rng.uniform(self.arms)
        self._gaps: Array = self._chances.max(1, keepdims=True) - self._chances
        return np.zeros((len(rng), 0))

    def step(self, actions: Array) -> Outcome:
        self._left -= 1
        wins = self._rng.uniform() < self._chances[self._rows, actions]
        over = np.full(len(wins), self._left == 0)
        return Outcome(np.zeros((len(wins), 0)), wins * 1.0, over, over, np.zeros_like(over))

    def gaps(self) -> Array:
        return self._gaps

    def baselines(self) -> dict[str, Baseline]:
        ucb = partial(_ucb1, self._tuned_bonus())
        return {**super().baselines(), "thompson": _thompson, "ucb1": ucb}

    def _tuned_bonus(self) -> float:
        """The best on trials of its own."""

        def regret(bonus: float) -> float:
            rng = ShardedRNG(np.random.default_rng(_TUNING_SEED), _TUNING_TRIALS, slice(None))
            regrets = play(self, rng, lambda: _ucb1(bonus, self, rng)).regrets
            return float(np.asarray(regrets).sum())

        return min(_BONUSES, key=regret)


def play_by_index(
    bandit: Bandit, rng: ShardedRNG, index: Callable[[Array, Array], Array]
) -> Player:
    """Pull the arm with the highest index of its wins and losses, which start at one each."""
    counts, rows = np.ones((2, len(rng), bandit.arms)), np.arange(len(rng))
    arms: Array | None = None

    def act(outcome: Outcome) -> Array:
        nonlocal arms
        if arms is not None:
            counts[(outcome.reward == 0).astype(int), rows, arms] += 1
        arms = index(*counts).argmax(1)
        return np.asarray(arms)

    return act


def _thompson(bandit: Bandit, rng: ShardedRNG) -> Player:
    return play_by_index(bandit, rng, rng.generator.beta)


def _ucb1(bonus: float, bandit: Bandit, rng: ShardedRNG) -> Player:
    def index(wins: Array, losses: Array) -> Array:
        pulls = wins + losses
        step = pulls[0].sum() - 2 * bandit.arms + 1
        upper: Array = wins / pulls + bonus * np.sqrt(2 * np.log(step) / pulls)
        return upper

    return play_by_index(bandit, rng, index)
