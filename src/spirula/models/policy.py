"""A SNAIL actor and critic, and how observations, actions and rewards become their input."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, Self

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor, nn

from spirula.errors import SpirulaError
from spirula.layers import AttentionBlock
from spirula.models.inputs import Scaling
from spirula.models.snail import SNAIL

Array = NDArray[Any]
ObservationKind = Literal["vector", "index", "image", "structured"]

_RECALL = 6.0  # the attention score of a step in the same state
_FARTHEST = 10.0  # spreads from the mean; a good agent goes where random play did not


@dataclass
class Spaces:
    """What is observed, and what can be done.

    There are `actions` choices, counted from `first`, or that many numbers within `low` and `high`.
    """

    kind: ObservationKind
    shape: Sequence[int]
    actions: int
    first: int = 0
    low: Sequence[float] = ()
    high: Sequence[float] = ()
    action_shape: Sequence[int] = ()

    def __post_init__(self) -> None:
        self.shape, self.action_shape = tuple(self.shape), tuple(self.action_shape)
        self.low, self.high = tuple(self.low), tuple(self.high)
        self.size, self.is_discrete = math.prod(self.shape), not self.low

    @property
    def token_size(self) -> int:
        return self.size * (1 + (self.kind == "index")) + self.actions * (1 + self.is_discrete) + 2

    def for_environment(self, actions: Array) -> Any:
        """A policy's -1 and 1 are the bounds, where both are finite."""
        if self.is_discrete:
            return (actions + self.first).tolist()
        is_bounded = np.isfinite(self.low) & np.isfinite(self.high)
        low, high = np.where(is_bounded, self.low, -1), np.where(is_bounded, self.high, 1)
        scaled = (low + (actions + 1) / 2 * (high - low)).clip(self.low, self.high)
        return scaled.astype(np.float32).reshape(len(actions), *self.action_shape)


class Policy(nn.Module):
    """Use it through `Agent`. The critic serves only in training.

    Args:
        embedding: turns images (batch, channels, rows, columns), from 0 to 1, into vectors.
        environment, sizes: what it was trained on, as (option, size) pairs.
    """

    def __init__(
        self,
        spaces: Spaces,
        actor: SNAIL,
        critic: SNAIL,
        embedding: nn.Module | None = None,
        environment: str = "",
        sizes: Sequence[tuple[str, int]] = (),
    ) -> None:
        super().__init__()
        if actor.out_channels != spaces.actions or critic.out_channels != 1:
            raise SpirulaError(f"The actor must have {spaces.actions} outputs, and the critic one.")
        self.spaces, self.actor, self.critic, self.embedding = spaces, actor, critic, embedding
        self.environment, self.sizes = environment, sizes
        self.scaling = Scaling(spaces.size if spaces.kind in ("vector", "structured") else 0)
        self.value_scaling = Scaling(1)
        self.reward_scaling = Scaling(1)
        if not spaces.is_discrete:
            self.log_spread = nn.Parameter(torch.full((spaces.actions,), -0.5))

    def train(self, mode: bool = True) -> Self:
        """The embedding stays in evaluation mode, so that updates see what rollouts saw."""
        super().train(mode)
        if self.embedding is not None:
            self.embedding.eval()
        return self

    def tokens(
        self, observation: Array, last: tuple[Array, Array] | None, reward: Array, ended: Array
    ) -> Array:
        """(rows, token_size): the observation, the last action and reward, and the end flag.

        `last` is the step before: its tokens and its action. A discrete action comes twice, once
        weighted by its reward, and a discrete observation is repeated beside its action.
        """
        spaces, size = self.spaces, self.spaces.size
        tokens = np.zeros((len(observation), spaces.token_size), np.float32)
        tokens[:, :size] = (
            _scaled(self.scaling, observation) if self.scaling.in_channels else observation
        )
        if last is None:
            return tokens
        before, action = last
        tokens[:, -2], tokens[:, -1] = _scaled(self.reward_scaling, reward), ended
        if spaces.kind == "index":
            tokens[:, size : 2 * size] = before[:, :size]
        if spaces.is_discrete:
            rows, places = np.arange(len(action)), action - 2 - spaces.actions
            tokens[rows, places - spaces.actions], tokens[rows, places] = 1, tokens[:, -2]
        else:
            tokens[:, -2 - spaces.actions : -2] = action.clip(-_FARTHEST, _FARTHEST)
        return tokens

    @torch.no_grad()
    def start_with_recall(self) -> None:
        """Point a first attention block at the steps that were taken in the present state.

        Rewards alone take very long to find that match. What to do with it is left to learn.
        """
        size, first = self.spaces.size, self.actor.network[0]
        if self.spaces.kind == "index" and isinstance(first, AttentionBlock):
            keys = first.k_size // first.heads
            codes = F.normalize(nn.init.orthogonal_(torch.empty(keys, size)), dim=0)
            codes *= (_RECALL * keys**0.5) ** 0.5
            first.project.weight[:keys, :size] = codes
            first.project.weight[first.k_size : first.k_size + keys, size : 2 * size] = codes

    def embed(self, tokens: Tensor) -> Tensor:
        """The actor's input: tokens (..., token_size) with their images turned into vectors."""
        if self.embedding is None:
            return tokens
        pixels, rest = tokens[..., : self.spaces.size], tokens[..., self.spaces.size :]
        vectors = self.embedding(pixels.reshape(-1, *self.spaces.shape).permute(0, 3, 1, 2) / 255)
        return torch.cat([vectors.view(*rest.shape[:-1], -1), rest], dim=-1)

    def likelihood(self, outputs: Tensor, actions: Tensor) -> tuple[Tensor, Tensor]:
        """The log-probabilities of actions under the actor's outputs, and the entropies."""
        if self.spaces.is_discrete:
            logs = outputs.movedim(-1, 0).log_softmax(0)  # torch is slow on a short last axis
            return logs.gather(0, actions[None])[0], -(logs.exp() * logs).sum(0)
        normal = torch.distributions.Normal(outputs, self.log_spread.exp(), validate_args=False)
        return normal.log_prob(actions).sum(-1), normal.entropy().sum(-1)


def _scaled(scaling: Scaling, values: Array) -> Array:
    mean, spread = scaling.mean.numpy(force=True), scaling.spread.numpy(force=True)
    scaled: Array = np.minimum(np.maximum((values - mean) / spread, -_FARTHEST), _FARTHEST)
    return scaled
