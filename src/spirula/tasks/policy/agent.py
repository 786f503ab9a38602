"""A policy at play: on a batch of trials, and one step at a time."""

import copy
from dataclasses import replace
from typing import Any, Self

import numpy as np
import torch
from torch import nn

from spirula.environments.base import Array, Environment, Outcome, ShardedRNG
from spirula.environments.gym_spaces import read, stack
from spirula.errors import SpirulaError
from spirula.layers.base import device_of
from spirula.models import Policy
from spirula.models.folder import Location, open_as
from spirula.stream import Stream

BARRED = -1e9  # the logit of an option that a mask forbids
_CPU = torch.device("cpu")


def fit_together(policy: Policy, environment: Environment, name: str) -> None:
    """Check that the policy can act in the environment, and make its actions mean what they did."""
    if not policy.spaces.suits(environment.spaces):
        raise SpirulaError(
            f"{name} has other observations or actions than {policy.environment}, as this model "
            "was trained on it."
        )
    environment.spaces = replace(environment.spaces, ends=policy.spaces.ends)


class Actor:
    """A player on a `Stream`, which is slow to make, so one actor plays many batches of trials.

    It plays on `device`, with a copy of the policy if that is elsewhere. Environments run on the
    CPU, so an actor on a GPU waits for it at every step.
    """

    def __init__(self, policy: Policy, rows: int, device: torch.device = _CPU) -> None:
        is_there = device_of(policy) == device
        self._trained, self._device = policy, device
        self.policy = policy if is_there else copy.deepcopy(policy).to(device)
        self.stream = Stream(self.policy, rows)
        self.start()

    @torch.no_grad()
    def update(self) -> None:
        """Take up the policy's present weights."""
        if self.policy is not self._trained:
            # They cross in one piece, as each transfer waits for the GPU.
            weights = list(self.policy.parameters())
            flat = torch.cat([new.flatten() for new in self._trained.parameters()]).to(self._device)
            for weight, new in zip(weights, flat.split([w.numel() for w in weights]), strict=True):
                weight.copy_(new.view_as(weight))
        self.stream.update(self.policy)

    def start(self, rng: ShardedRNG | None = None) -> Self:
        """Begin new trials. Actions are the likeliest or, given `rng`, are drawn."""
        self.stream.reset()
        self.rng = rng
        self._last: tuple[Array, Array] | None = None
        if rng is not None and self.policy.spaces.numbers:
            self._spread = np.exp(self.policy.log_spread.numpy(force=True))
        return self

    def __call__(self, outcome: Outcome) -> Array:
        policy, spaces = self.policy, self.policy.spaces
        self.tokens = x = policy.tokens(
            outcome.observation, self._last, outcome.reward, outcome.ended
        )
        if policy.embedding is not None:
            with torch.no_grad():
                x = policy.embed(torch.from_numpy(x).to(self._device)).numpy(force=True)
        outputs, self.barred = self.stream.step(x), None
        if outcome.allowed is not None:
            self.barred = np.pad(~outcome.allowed, ((0, 0), (0, spaces.numbers)))
            outputs = np.where(self.barred, BARRED, outputs)
        self.outputs = outputs
        picks = [self._pick(outputs[:, options]) for options in spaces.choice_slices]
        numbers = outputs[:, spaces.options :] if spaces.numbers else None
        if numbers is not None and self.rng is not None:
            numbers = numbers + self.rng.normal(spaces.numbers) * self._spread
        self._last = self.tokens, spaces.join(picks, numbers)
        return self._last[1]

    def _pick(self, logits: Array) -> Array:
        if self.rng is None:
            return np.asarray(logits.argmax(1))
        return self.rng.categorical(np.exp(logits - logits.max(1, keepdims=True)))


class Agent:
    """A trained policy that plays one trial, a step at a time, and remembers it until `reset`.

    Call `act` and `observe` in turn.

    Args:
        model: A `Policy`, or the folder that holds one.
        sample: Whether to sample each action, as in training. Otherwise it takes the likeliest.
        seed: The seed for those samples.
        observation_space: The environment's Gymnasium space. It is needed unless the space is a
            `Box`, or a `Discrete` that starts at 0.

    Example:
        >>> from spirula import Agent
        >>> from spirula.tasks import fit_policy
        >>> agent = Agent(fit_policy("bandit", pulls=10, arms=3, steps=2, trials=16, quiet=True))
        >>> agent.act(mask=[False, True, False])
        1
        >>> agent.observe(reward=1.0)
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
        self._rng = ShardedRNG(np.random.default_rng(seed), 1, slice(None)) if sample else None
        self._actor = Actor(self.policy, 1, device_of(self.policy))
        self.reset()

    def reset(self) -> None:
        """Forget all that has happened, to begin a new trial."""
        self._actor.start(self._rng)
        self._last: tuple[float, bool] | None = 0.0, False

    def act(self, observation: Any = (), mask: Any = None) -> Any:
        """Choose the next action.

        Args:
            observation: One observation, as the environment gave it. A bandit has none.
            mask: A flag for each discrete action, which is true if it is allowed. For several
                choices at once, give each one's flags in turn. The default is the observation's
                "action_mask", if it has one.

        Returns:
            The action, in the form that the environment's `step` takes.
        """
        if self._last is None:
            raise SpirulaError("Call observe(reward) with the last action's reward, or reset().")
        seen = stack(
            self.policy.spaces, [read(self.policy.spaces, observation, self._space)], self._space
        )
        if not np.isfinite(seen).all():
            raise SpirulaError("The observation must be finite.")
        if mask is None and isinstance(observation, dict) and self.policy.spaces.options:
            mask = observation.get("action_mask")
        allowed = None if mask is None else self.policy.spaces.read_mask(mask)[None]
        (reward, ended), self._last = (np.array([part]) for part in self._last), None
        action = self._actor(Outcome(seen, reward, ended, ended, ended, allowed))
        return self.policy.spaces.for_environment(action)[0]

    def observe(self, reward: float, ended: bool = False) -> None:
        """Report the result of the last action.

        Args:
            reward: The reward that it earned, in the environment's units.
            ended: Whether it ended an episode. The memory goes on into the next episode.
        """
        if self._last is not None:
            raise SpirulaError("There is no action to report on: call act() first.")
        if not np.isfinite(reward):
            raise SpirulaError(f"The reward must be finite, not {reward}.")
        self._last = float(reward), bool(ended)
