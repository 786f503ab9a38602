"""Trials played for training: what the actor read and did, and how good each action turned out."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from spirula.environments.base import Array, Environment, Outcome, ShardedRNG, play
from spirula.tasks.policy.agent import Actor


class Rollout(NamedTuple):
    """Trials by steps. Those marked + have one more step, for the state after the last action."""

    tokens: Tensor  # +
    hints: Tensor  # +, what only the critic reads
    actions: Tensor
    log_probabilities: Tensor
    rewards: Tensor  # for an informed critic, minus the regret of each action
    lengths: Tensor
    cut: Tensor
    barred: Tensor  # the actor's outputs that masks forbade; of no width, if there were none


def hint_size(environment: Environment, informed: bool) -> int:
    return 1 + informed * (1 + 2 * environment.spaces.actions)


@torch.no_grad()
def roll_out(
    actor: Actor, environment: Environment, task: ShardedRNG, choice: ShardedRNG, informed: bool
) -> Rollout:
    """A batch of trials, on the CPU. An `informed` critic is told the hidden task."""
    steps, secrets = list[tuple[Array, ...]](), []
    barred: dict[int, Array] = {}
    actor.start(choice)

    def act(outcome: Outcome) -> Array:
        # A trial that was cut short would have gone on, so its critic is shown no end.
        action = actor(outcome._replace(ended=outcome.ended & ~outcome.over))
        if actor.barred is not None:
            barred[len(steps)] = actor.barred
        steps.append((actor.tokens, actor.outputs, action))
        if informed:
            secrets.append(environment.gaps())
        return action

    played = play(environment, task, lambda: act, with_regrets=False)
    act(played.last)

    def stacked(parts: object) -> Tensor:
        return torch.from_numpy(np.stack(parts, 1))  # type: ignore[call-overload]

    tokens, outputs, actions = map(stacked, zip(*steps, strict=True))
    hints = (torch.arange(len(steps)) / environment.horizon)[:, None].expand(len(tokens), -1, 1)
    rewards = played.rewards.astype(np.float32)
    if informed:
        gaps = stacked(secrets).float()
        # Regrets rank policies as the rewards do, without the noise of drawing those.
        rewards = -gaps.gather(2, actions[..., None])[:, :-1, 0].numpy()
        # Actions are ranked by their gaps, so the critic need not learn each one's name.
        gaps, order = gaps.sort(2)
        chances = outputs.softmax(2).gather(2, order)
        hints = torch.cat([hints, (gaps * chances).sum(2, keepdim=True) * 4, gaps, chances], dim=2)
    logs = actor.policy.likelihood(outputs[:, :-1], actions[:, :-1])[0]
    facts = rewards, played.lengths, played.last.cut
    masks = np.zeros((*outputs.shape[:2], outputs.shape[2] * bool(barred)), bool)
    for step, mask in barred.items():
        masks[:, step] = mask
    rest = map(torch.from_numpy, (*facts, masks[:, :-1]))
    return Rollout(tokens, hints, actions[:, :-1], logs, *rest)


def advantages(rollout: Rollout, values: Tensor, discount: float, smoothing: float) -> Tensor:
    """Generalised advantage estimates (trials, steps), from values with one more step."""
    steps, lengths = torch.arange(values.shape[1], device=values.device), rollout.lengths[:, None]
    values = values * (steps < lengths + rollout.cut[:, None])
    errors = (rollout.rewards + discount * values[:, 1:] - values[:, :-1]) * (steps[:-1] < lengths)
    sums = errors.numpy(force=True).astype(np.float64)
    for t in reversed(range(sums.shape[1] - 1)):
        sums[:, t] += discount * smoothing * sums[:, t + 1]
    return torch.from_numpy(sums).to(errors)
