"""A policy at play: on a batch of trials, and one step at a time."""

from typing import Any

import numpy as np
import torch
from torch import nn

from spirula.environments.base import Array, Dice, Outcome
from spirula.environments.gym import flatten
from spirula.errors import SpirulaError
from spirula.models import Policy
from spirula.models.folder import Location, open_as
from spirula.stream import Stream


class Actor:
    """A player on a `Stream`. It takes the likeliest action or, given dice, draws one."""

    def __init__(self, policy: Policy, rows: int, dice: Dice | None) -> None:
        self.policy, self.dice, self.stream = policy, dice, Stream(policy, rows)
        self._last: tuple[Array, Array] | None = None

    def __call__(self, outcome: Outcome) -> Array:
        policy = self.policy
        self.tokens = x = policy.tokens(
            outcome.observation, self._last, outcome.reward, outcome.ended
        )
        if policy.embedding is not None:
            with torch.no_grad():
                x = policy.embed(torch.from_numpy(x).to(policy.scaling.mean.device)).cpu().numpy()
        self.outputs = outputs = self.stream.step(x)
        if self.dice is None:
            action = outputs.argmax(1) if policy.spaces.is_discrete else outputs
        elif policy.spaces.is_discrete:
            action = self.dice.pick(np.exp(outputs - outputs.max(1, keepdims=True)))
        else:
            noise = self.dice.normal(outputs.shape[1]) * np.exp(policy.log_spread.numpy(force=True))
            action = (outputs + noise).astype(np.float32)
        self._last = self.tokens, action
        return np.asarray(action)

    def reset(self) -> None:
        self.stream.reset()
        self._last = None


class Agent:
    """A trained policy that acts and observes in turn, and remembers until `reset`.

    Args:
        sample: draw actions as in training, in place of taking the likeliest.
        observation_space: Gymnasium's. It is needed only if observations have parts.
    """

    def __init__(
        self,
        model: nn.Module | Location,
        *,
        sample: bool = False,
        seed: int | None = None,
        observation_space: Any = None,
    ) -> None:
        self.policy, self._space = open_as(Policy, model), observation_space
        dice = Dice(np.random.default_rng(seed), 1, slice(None)) if sample else None
        self._actor = Actor(self.policy, 1, dice)
        self.reset()

    def reset(self) -> None:
        """Forget everything, for a new trial."""
        self._actor.reset()
        self._last: tuple[float, bool] | None = 0.0, False

    def act(self, observation: Any = ()) -> Any:
        """The action, as the environment takes it. A bandit has no observation."""
        if self._last is None:
            raise SpirulaError("Call observe(reward) with the last action's reward, or reset().")
        seen = flatten(self.policy.spaces, [observation], self._space)
        if not np.isfinite(seen).all():
            raise SpirulaError("The observation must be finite.")
        (reward, ended), self._last = (np.array([part]) for part in self._last), None
        action = self._actor(Outcome(seen, reward, ended, ended, ended))
        return self.policy.spaces.for_environment(action)[0]

    def observe(self, reward: float, ended: bool = False) -> None:
        """Report what the last action earned, and whether it ended an episode."""
        if self._last is not None:
            raise SpirulaError("There is no action to report on: call act() first.")
        if not np.isfinite(reward):
            raise SpirulaError(f"The reward must be finite, not {reward}.")
        self._last = float(reward), bool(ended)
