"""Any Gymnasium environment as a batch of trials.

Each copy is stepped and reset here, not by a vector wrapper: by default that one answers the step
after an episode's end with a reset and ignores the action, and it cannot give a reset its seed.
"""

import importlib.util
import math
from typing import Any

import numpy as np

from spirula.environments.base import MOST_STEPS, Array, Dice, Environment, Outcome
from spirula.errors import SpirulaError, check_count, require
from spirula.models.policy import ObservationKind, Spaces

_LONGEST_EPISODE = 1000  # if the environment sets no limit


class Gym(Environment):
    """A trial's episodes reset with one seed, so what `reset` draws is the task. Steps vary."""

    def __init__(self, name: str, episodes: int = 1, horizon: int | None = None) -> None:
        self.name, self.episodes, self._copies = (
            name,
            check_count("episodes", episodes, most=MOST_STEPS),
            [_make(name)],
        )
        first = self._copies[0]
        self._space, self.spaces = first.observation_space, _describe(name, first)
        limit = first.spec.max_episode_steps or getattr(first.unwrapped, "max_episode_length", 0)
        whole = episodes * (limit or _LONGEST_EPISODE)
        self.horizon = check_count(
            "horizon", whole if horizon is None else horizon, most=MOST_STEPS
        )

    def start(self, dice: Dice) -> Array:
        self._seeds, self._time = (dice.uniform() * 2**31).astype(np.int64).tolist(), 0
        self._copies += [_make(self.name) for _ in range(len(dice) - len(self._copies))]
        self._finished = np.zeros(len(dice), np.int64)  # episodes
        self._over, self._cut = np.zeros((2, len(dice)), bool)
        self._seen = flatten(
            self.spaces, [self._reset(row) for row in range(len(dice))], self._space
        )
        return self._checked(self._seen, "observation")

    def step(self, actions: Array) -> Outcome:
        rows, seen = np.flatnonzero(~self._over), []
        rewards, ended = np.zeros(len(actions)), np.zeros(len(actions), bool)
        self._time, self._over = self._time + 1, self._over.copy()
        is_late = self._time >= self.horizon
        for row, action in zip(
            rows.tolist(), self.spaces.for_environment(actions[rows]), strict=True
        ):
            observation, rewards[row], terminated, truncated, _ = self._copies[row].step(action)
            if terminated or truncated or is_late:
                self._finished[row] += 1
                ended[row], is_last = True, self._finished[row] == self.episodes
                self._over[row] = is_last or is_late
                self._cut[row] = self._over[row] and not (terminated and is_last)
                if (terminated or truncated) and not is_last:
                    observation = self._reset(row)
            seen.append(observation)
        self._seen = self._seen.copy()
        self._seen[rows] = self._checked(flatten(self.spaces, seen, self._space), "observation")
        return Outcome(self._seen, self._checked(rewards, "reward"), ended, self._over, self._cut)

    def close(self) -> None:
        for copy in self._copies:
            copy.close()

    def _reset(self, row: int) -> Any:
        copy, seed = self._copies[row], self._seeds[row]
        observation = copy.reset(seed=seed)[0]
        if self._finished[row]:
            copy.unwrapped.np_random = np.random.default_rng([seed, self._finished[row]])
        return observation

    def _checked(self, values: Array, kind: str) -> Array:
        if not np.isfinite(values).all():
            raise SpirulaError(
                f"{self.name} gave the {kind} {values[~np.isfinite(values)][0]} at step "
                f"{self._time}. Fix the environment, or wrap it so that its values are finite."
            )
        return values


def flatten(spaces: Spaces, observations: list[Any], space: Any) -> Array:
    """(rows, size), as a policy takes them. Only structured observations need Gymnasium's space."""
    if spaces.kind == "structured":
        if space is None:
            raise SpirulaError("This policy's observations have parts: pass the observation_space.")
        flat = require("gymnasium", "gym").spaces.flatten
        observations = [flat(space, observation) for observation in observations]
    values: Array = np.array(observations, np.float64 if spaces.kind != "image" else np.float32)
    if spaces.kind == "index":
        if values.size != len(values) or not ((values >= 0) & (values < spaces.size)).all():
            raise SpirulaError(f"An observation must be a number from 0 to {spaces.size - 1}.")
        values = values.reshape(-1, 1) == np.arange(spaces.size)
    if values.size != len(values) * spaces.size:
        raise SpirulaError(
            f"Expected observations of shape {spaces.shape}, not {values.shape[1:]}."
        )
    return values.reshape(len(values), spaces.size).astype(np.result_type(values, np.float32))


def _make(name: str) -> Any:
    gymnasium = require("gymnasium", "gym")
    if name.startswith("popgym-") and importlib.util.find_spec("popgym"):
        importlib.import_module("popgym")
    try:
        return gymnasium.make(name, disable_env_checker=True)
    except (gymnasium.error.DependencyNotInstalled, ImportError) as error:
        raise SpirulaError(f"{name} needs a package that is not installed: {error}") from error
    except (gymnasium.error.Error, ValueError) as error:
        raise SpirulaError(
            f"There is no environment {name!r}: {error} Name bandit, mdp or a Gymnasium id; "
            "write module:id if a module registers it."
        ) from error


def _describe(name: str, environment: Any) -> Spaces:
    kinds, seen, acted = (
        require("gymnasium", "gym").spaces,
        environment.observation_space,
        environment.action_space,
    )
    kind: ObservationKind
    if isinstance(seen, kinds.Box):
        is_image = seen.dtype == np.uint8 and len(seen.shape) == 3 and seen.shape[2] <= 4
        kind, shape = "image" if is_image else "vector", seen.shape
    elif isinstance(seen, kinds.Discrete) and seen.start == 0:
        kind, shape = "index", (int(seen.n),)
    elif seen.is_np_flattenable:
        kind, shape = "structured", (int(kinds.flatdim(seen)),)
    else:
        raise SpirulaError(
            f"{name} observes {seen}, which has no fixed size. Wrap it with "
            "gymnasium.wrappers.TransformObservation, and register that."
        )
    if isinstance(acted, kinds.Discrete):
        return Spaces(kind, shape, int(acted.n), first=int(acted.start))
    if isinstance(acted, kinds.Box) and acted.dtype.kind == "f":
        low, high = (bound.ravel().tolist() for bound in (acted.low, acted.high))
        return Spaces(
            kind, shape, math.prod(acted.shape), low=low, high=high, action_shape=acted.shape
        )
    raise SpirulaError(
        f"{name} takes actions from {acted}, and only Discrete and a Box of floats are supported. "
        "Wrap it with gymnasium.wrappers.TransformAction, and register that."
    )
