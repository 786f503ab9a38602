"""Random tabular decision processes, as in the SNAIL paper, and classic ways to play them."""

import numpy as np

from spirula.environments.base import (
    MOST_STEPS,
    Array,
    Baseline,
    Environment,
    Outcome,
    Player,
    ShardedRNG,
)
from spirula.errors import check_count
from spirula.models.spaces import Spaces

STATES, ACTIONS, STEPS = 10, 5, 10


class TabularMDP(Environment):
    """Mean rewards are N(1, 1), with unit noise. Moves are flat Dirichlet, from state 0."""

    def __init__(self, episodes: int = 10) -> None:
        self.episodes = check_count("episodes", episodes, most=MOST_STEPS // STEPS)
        self.spaces, self.horizon = Spaces("index", (STATES,), ACTIONS), episodes * STEPS

    def start(self, rng: ShardedRNG) -> Array:
        self._rng, self._time, self._rows = rng, 0, np.arange(len(rng))
        self._means = 1 + rng.normal(STATES, ACTIONS)
        self._moves = _normalised(-np.log1p(-rng.uniform(STATES, ACTIONS, STATES)))
        self._values = action_values(self._means, self._moves)
        self._state = np.zeros(len(rng), np.int64)
        return np.eye(STATES)[self._state]

    def step(self, actions: Array) -> Outcome:
        taken, self._time = (self._rows, self._state, actions), self._time + 1
        rewards = self._means[taken] + self._rng.normal()
        ended = np.full(len(rewards), self._time % STEPS == 0)
        self._state = self._rng.categorical(self._moves[taken]) * ~ended
        over = ended & (self._time == self.horizon)
        return Outcome(np.eye(STATES)[self._state], rewards, ended, over, np.zeros_like(over))

    def gaps(self) -> Array:
        values = self._values[self._time % STEPS, self._rows, self._state]
        gaps: Array = values.max(1, keepdims=True) - values
        return gaps

    def baselines(self) -> dict[str, Baseline]:
        return {**super().baselines(), "psrl": _psrl, "value_iteration": _knowing}


def action_values(means: Array, moves: Array) -> Array:
    """(steps, rows, states, actions), by value iteration over one episode."""
    values, flat = [means], moves.reshape(len(moves), STATES * ACTIONS, STATES)
    for _ in range(STEPS - 1):
        values.append(means + (flat @ values[-1].max(2)[..., None]).reshape(means.shape))
    return np.stack(values[::-1])


def _normalised(weights: Array) -> Array:
    shares: Array = weights / weights.sum(-1, keepdims=True)
    return shares


def _knowing(mdp: TabularMDP, rng: ShardedRNG) -> Player:
    return lambda _: mdp.gaps().argmin(1)


def _psrl(mdp: TabularMDP, rng: ShardedRNG) -> Player:
    """Before each episode, draw a process from the posterior, and play its best way."""
    rows, shape = np.arange(len(rng)), (len(rng), STATES, ACTIONS)
    totals, visits, moves = np.ones(shape), np.ones(shape), np.ones((*shape, STATES))
    plan, time, taken = np.zeros((0,), np.int64), 0, (rows, rows, rows)

    def act(outcome: Outcome) -> Array:
        nonlocal plan, time, taken
        state = outcome.observation.argmax(1)
        if time:
            totals[taken] += outcome.reward
            visits[taken] += 1
        if time % STEPS:
            moves[(*taken, state)] += 1
        else:
            means = totals / visits + rng.normal(STATES, ACTIONS) / np.sqrt(visits)
            plan = action_values(means, _normalised(rng.generator.standard_gamma(moves))).argmax(3)
        taken, time = (rows, state, plan[time % STEPS, rows, state]), time + 1
        return taken[2]

    return act
