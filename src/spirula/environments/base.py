"""What every environment offers: a batch of trials that move in step.

A trial is one or more episodes of one task. The agent's memory lasts for a trial.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from spirula.models.spaces import Spaces

Array = NDArray[Any]
MOST_STEPS = 1_000_000  # in a trial


@dataclass(frozen=True)
class ShardedRNG:
    """Random numbers for some rows of a batch. A row's numbers are the same whoever plays it."""

    generator: np.random.Generator
    batch: int
    rows: slice

    def __len__(self) -> int:
        return len(range(self.batch)[self.rows])

    def uniform(self, *shape: int) -> Array:
        return self.generator.random((self.batch, *shape))[self.rows]

    def normal(self, *shape: int) -> Array:
        return self.generator.standard_normal((self.batch, *shape))[self.rows]

    def categorical(self, weights: Array) -> Array:
        """An index for each row of weights (rows, choices)."""
        bounds = weights.cumsum(1)
        picked: Array = (bounds[:, :-1] <= self.uniform(1) * bounds[:, -1:]).sum(1)
        return picked


class Outcome(NamedTuple):
    """One step of every row. A row whose trial is over repeats `over`, with no reward."""

    observation: Array  # (rows, size); after an episode that is not the last, the next one's first
    reward: Array
    ended: Array  # an episode ended
    over: Array  # the trial ended
    cut: Array  # it ended by a time limit, so its last observation still has a value
    allowed: Array | None = None  # (rows, options), if the environment masks actions


Player = Callable[[Outcome], Array]  # from the last outcome to the next actions
Baseline = Callable[[Any, ShardedRNG], Player]


class Environment(ABC):
    spaces: Spaces
    episodes: int
    horizon: int  # the most steps in a trial
    allowed: Array | None = None  # as in the latest `Outcome`

    @abstractmethod
    def start(self, rng: ShardedRNG) -> Array:
        """Begin a new trial in each row, and return the first observations."""

    @abstractmethod
    def step(self, actions: Array) -> Outcome: ...

    def gaps(self) -> Array | None:
        """(rows, actions): the mean return that each action would now lose against the best play.

        They give the hidden task away, so an actor never sees them. Most environments have none.
        """
        return None

    def baselines(self) -> dict[str, Baseline]:
        return {"random": play_randomly}

    def close(self) -> None:  # noqa: B027
        """Free what the trials hold."""


def play_randomly(environment: Environment, rng: ShardedRNG) -> Player:
    spaces = environment.spaces

    def act(outcome: Outcome) -> Array:
        if outcome.allowed is None:
            picks = [(rng.uniform() * count).astype(np.int64) for count in spaces.choices]
        else:
            picks = [rng.categorical(outcome.allowed[:, part]) for part in spaces.choice_slices]
        return spaces.join(picks, 2 * rng.uniform(spaces.numbers) - 1 if spaces.numbers else None)

    return act


class Played(NamedTuple):
    rewards: Array  # (rows, steps), zero after a trial's end
    ended: Array  # (rows, steps)
    lengths: Array
    last: Outcome
    regrets: Array | None  # (rows, steps): the gap of each action taken


def play(
    environment: Environment,
    rng: ShardedRNG,
    make_player: Callable[[], Player],
    *,
    with_regrets: bool = True,
) -> Played:
    """Run one batch of trials to their ends. Only an environment with `gaps` has regrets."""
    observation, no = environment.start(rng), np.zeros(len(rng), bool)
    outcome = Outcome(observation, np.zeros(len(rng)), no, no, no, environment.allowed)
    player = make_player()
    rewards, ended, regrets = [], [], []
    lengths, rows = np.zeros(len(rng), np.int64), np.arange(len(rng))
    while not outcome.over.all():
        lengths += ~outcome.over
        actions = player(outcome)
        if with_regrets and (gaps := environment.gaps()) is not None:
            regrets.append(gaps[rows, actions])
        outcome = environment.step(actions)
        rewards.append(outcome.reward)
        ended.append(outcome.ended)
    lost = np.stack(regrets, 1) if regrets else None
    return Played(np.stack(rewards, 1), np.stack(ended, 1), lengths, outcome, lost)
