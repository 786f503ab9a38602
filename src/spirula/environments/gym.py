"""Any Gymnasium environment as a batch of trials.

Each copy is stepped and reset here, not by a vector wrapper: by default that one answers the step
after an episode's end with a reset and ignores the action, and it cannot give a reset its seed.
"""

from contextlib import suppress
from typing import Any

import numpy as np

from spirula.environments.base import MOST_STEPS, Array, Environment, Outcome, ShardedRNG
from spirula.environments.gym_spaces import describe, read, stack
from spirula.environments.sources import Source, first_observation, makers_of, name_of, take_step
from spirula.errors import SpirulaError, check_count

_LONGEST_EPISODE = 1000  # if the environment sets no limit


class Gym(Environment):
    """A trial's episodes reset with one seed, so what `reset` draws is the task. Steps vary.

    Args:
        source: an id, an environment, or a function that returns one. Of a vector environment,
            each trial plays one member, which its seed picks.
        episodes, horizon: the episodes in a trial, and the most steps.
    """

    def __init__(self, source: Source, episodes: int = 1, horizon: int | None = None) -> None:
        self.name = name_of(source)
        self.episodes = check_count("episodes", episodes, most=MOST_STEPS)
        self._makers = makers_of(source)
        self._pools = [[make()] for make in self._makers]  # the copies of each member so far
        first = self._pools[0][0]
        self._space, self.spaces = first.observation_space, describe(self.name, first)
        self._has_mask_method = first.has_wrapper_attr("action_masks")
        whole = episodes * max(_time_limit(pool[0]) for pool in self._pools)
        self.horizon = check_count(
            "horizon", whole if horizon is None else horizon, most=MOST_STEPS
        )

    def start(self, rng: ShardedRNG) -> Array:
        self._seeds, self._time = (rng.uniform() * 2**31).astype(np.int64).tolist(), 0
        idle, self._copies = [pool.copy() for pool in self._pools], []
        for seed in self._seeds:
            if not idle[member := seed % len(idle)]:
                idle[member].append(self._makers[member]())
                self._pools[member] += idle[member]
            self._copies.append(idle[member].pop())
        self._finished = np.zeros(len(rng), np.int64)  # episodes
        self._over, self._cut = np.zeros((2, len(rng)), bool)
        self.allowed = None
        seen = [read(self.spaces, self._reset(row), self._space) for row in range(len(rng))]
        self._seen = stack(self.spaces, seen, self._space)
        return self._checked(self._seen, "observation")

    def step(self, actions: Array) -> Outcome:
        rows, seen = np.flatnonzero(~self._over), []
        rewards, ended = np.zeros(len(actions)), np.zeros(len(actions), bool)
        self._time, self._over = self._time + 1, self._over.copy()
        self.allowed = None if self.allowed is None else self.allowed.copy()
        is_late = self._time >= self.horizon
        for row, action in zip(
            rows.tolist(), self.spaces.for_environment(actions[rows]), strict=True
        ):
            observation, reward, terminated, truncated, info = take_step(self._copies[row], action)
            if not terminated:
                self._note_mask(row, observation, info)
            rewards[row : row + 1] = reward  # it may be an array of one number
            if terminated or truncated or is_late:
                self._finished[row] += 1
                ended[row], is_last = True, self._finished[row] == self.episodes
                self._over[row] = is_last or is_late
                self._cut[row] = self._over[row] and not (terminated and is_last)
                if (terminated or truncated) and not is_last:
                    observation = self._reset(row)
            seen.append(read(self.spaces, observation, self._space))
        self._seen = self._seen.copy()
        self._seen[rows] = self._checked(stack(self.spaces, seen, self._space), "observation")
        rewards = self._checked(rewards, "reward")
        return Outcome(self._seen, rewards, ended, self._over, self._cut, self.allowed)

    def close(self) -> None:
        for pool in self._pools:
            for copy in pool:
                copy.close()

    def _reset(self, row: int) -> Any:
        copy, seed = self._copies[row], self._seeds[row]
        observation, info = first_observation(copy, seed)
        self._note_mask(row, observation, info)
        if self._finished[row]:
            copy.unwrapped.np_random = np.random.default_rng([seed, self._finished[row]])
        return observation

    def _note_mask(self, row: int, observation: Any, info: Any) -> None:
        """Masks come as sb3-contrib, Gymnasium or PettingZoo give them."""
        if not self.spaces.options:
            return
        if self._has_mask_method:
            mask = self._copies[row].get_wrapper_attr("action_masks")()
        else:
            holders = (x for x in (info, observation) if isinstance(x, dict) and "action_mask" in x)
            mask = next(holders, {}).get("action_mask")
        if mask is not None and self.allowed is None:
            self.allowed = np.ones((len(self._copies), self.spaces.options), bool)
        if self.allowed is not None:
            self.allowed[row] = True if mask is None else self.spaces.read_mask(mask)

    def _checked(self, values: Array, kind: str) -> Array:
        if not np.isfinite(values).all():
            raise SpirulaError(
                f"{self.name} gave the {kind} {values[~np.isfinite(values)][0]} at step "
                f"{self._time}. Fix the environment, or wrap it so that its values are finite."
            )
        return values


def _time_limit(environment: Any) -> int:
    """The most steps in an episode, as a TimeLimit wrapper or the environment itself has it."""
    for name in ("_max_episode_steps", "max_episode_length"):
        with suppress(AttributeError):
            if limit := environment.get_wrapper_attr(name):
                return int(limit)
    return _LONGEST_EPISODE
