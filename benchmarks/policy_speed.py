"""Rollouts against the published blocks, and whole training against sb3-contrib's RecurrentPPO."""

import json
import tempfile
import time
from dataclasses import replace
from pathlib import Path
from typing import Any
from unittest.mock import patch

import gymnasium
import numpy as np
import torch
import tyro
from common import print_machine, print_row, print_target, published, run_benchmark, side_by_side
from sb3_contrib import RecurrentPPO
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.vec_env import VecEnv
from torch import nn

from spirula.environments import Bandit, Environment, ShardedRNG, make_environment, play
from spirula.environments.base import Outcome
from spirula.tasks import FitPolicy, fit_policy
from spirula.tasks.policy.agent import Actor
from spirula.tasks.policy.fit import PolicyTask

PAPER = "linear(32) tc(32) tc(32) attention(32, 32)"


def rng(rows: int, seed: int = 0) -> ShardedRNG:
    return ShardedRNG(np.random.default_rng(seed), rows, slice(None))


def rollouts(snail: Any, rows: int) -> dict[str, float]:
    """The paper's policy on 100 pulls, with the bandit and the sampling in both times."""
    options = FitPolicy("bandit", stack=PAPER, temporal="tc")
    bandit = Bandit(100, 5)
    policy = PolicyTask(bandit, options).model
    blocks = nn.Sequential(
        nn.Conv1d(policy.spaces.token_size, 32, 1),
        *(snail.TCBlock(32, 100, 32), snail.TCBlock(256, 100, 32)),
        *(snail.AttentionBlock(480, 32, 32), nn.Conv1d(512, 5, 1)),
    )

    def rereading() -> Any:
        history, last, choice = [], None, rng(rows)

        def act(outcome: Outcome) -> np.ndarray:
            nonlocal last
            history.append(policy.tokens(outcome.observation, last, outcome.reward, outcome.ended))
            logits = blocks(torch.from_numpy(np.stack(history, axis=2)))[..., -1]
            last = history[-1], choice.categorical(logits.softmax(1).numpy())
            return last[1]

        return act

    actor = Actor(policy, rows)

    def ours() -> None:
        actor.update()  # as in training, where the weights have moved
        play(bandit, rng(rows), lambda: actor.start(rng(rows)))

    with torch.no_grad():
        calls = {
            "ours": ours,
            "reference": lambda: play(bandit, rng(rows), rereading),
        }
        return side_by_side(calls)


class Trials(VecEnv):
    """Spirula's batch of trials for Stable-Baselines3, with the same inputs. All end together."""

    def __init__(self, world: Environment, policy: Any, rows: int) -> None:
        self.world, self.policy, self.rng, self.render_mode = world, policy, rng(rows), None
        seen = gymnasium.spaces.Box(-10, 10, (world.spaces.token_size,))
        super().__init__(rows, seen, gymnasium.spaces.Discrete(world.spaces.actions))

    def reset(self) -> np.ndarray:
        self.tokens = self.policy.tokens(self.world.start(self.rng), None, None, None)
        return self.tokens

    def step_async(self, actions: np.ndarray) -> None:
        self.actions = actions

    def step_wait(self) -> tuple[Any, ...]:
        seen, reward, ended, over, *_ = self.world.step(self.actions)
        self.tokens = self.policy.tokens(seen, (self.tokens, self.actions), reward, ended)
        return self.reset() if over.all() else self.tokens, reward, over, [{} for _ in over]

    def get_attr(self, *_: object) -> list[None]:
        return [None] * self.num_envs

    close = set_attr = env_method = env_is_wrapped = get_attr


def recurrent_ppo(
    task: PolicyTask, steps: int, seconds: float
) -> tuple[float, int, list[tuple[float, float]]]:
    """Steps a second, parameters, and the greedy return after each tenth of `seconds`."""
    options, world = task.options, task.environment
    size, wanted = task.trials * steps, sum(weight.numel() for weight in task.model.parameters())

    def make(hidden: int) -> RecurrentPPO:
        return RecurrentPPO(
            *("MlpLstmPolicy", Trials(world, task.model, task.trials), options.learning_rate),
            n_steps=steps,
            batch_size=size // options.minibatches,
            n_epochs=options.passes,
            gamma=options.discount,
            gae_lambda=options.gae_lambda,
            clip_range=options.clip,
            ent_coef=options.entropy,
            policy_kwargs={"lstm_hidden_size": hidden, "net_arch": [hidden]},
            seed=0,
        )

    def count(hidden: int) -> int:
        return sum(weight.numel() for weight in make(hidden).policy.parameters())

    agent = make(hidden := next(hidden for hidden in range(16, 512, 2) if count(hidden) >= wanted))
    test, curve = make_environment(options.environment), []

    def greedy_return() -> float:
        trials, state, total = Trials(test, task.model, 1000), None, 0.0
        seen = trials.reset()
        for _ in range(steps):
            actions, state = agent.predict(seen, state, deterministic=True)
            seen, reward, *_ = trials.step(actions)
            total += reward.mean()
        return float(total)

    class Clock(BaseCallback):
        spent, start = 0.0, time.perf_counter()

        def _on_rollout_start(self) -> None:
            self.spent += time.perf_counter() - self.start
            if self.spent > seconds * (len(curve) + 1) / 10:
                curve.append((self.spent, greedy_return()))
            self.start = time.perf_counter()

        def _on_step(self) -> bool:
            return len(curve) < 10

    agent.learn(10**12, clock := Clock())
    return agent.num_timesteps / clock.spent, count(hidden), curve


def training(name: str, steps: int, seconds: float) -> float:
    """The lead with Adam, which is what RecurrentPPO has. Neither critic sees the hidden task."""
    options = FitPolicy(name, minutes=seconds / 180, blind_critic=True, quiet=True)
    task = PolicyTask(make_environment(name), options)
    theirs, parameters, curve = recurrent_ppo(task, steps, seconds)
    best = max(score for _, score in curve)
    their_time = next(spent for spent, score in curve if score == best)
    pauses, validate = [], PolicyTask.validate

    def untimed(task: PolicyTask) -> dict[str, float]:
        """As for RecurrentPPO, the clock stops while the policy is scored."""
        start, figures = time.perf_counter(), validate(task)
        pauses.append(time.perf_counter() - start)
        return figures

    for optimizer in ("soap", "adamw"):
        with tempfile.TemporaryDirectory() as folder, patch.object(PolicyTask, "validate", untimed):
            pauses.clear()
            fit_policy(replace(options, out=folder, optimizer=optimizer))
            history = list(map(json.loads, Path(folder, "metrics.jsonl").read_text().splitlines()))
        spent = [row["seconds"] - sum(pauses[:n]) for n, row in enumerate(history)]
        ours = (history[-1]["step"] - 1) * task.trials * steps / spent[-1]
        reached = (
            t for t, row in zip(spent, history, strict=True) if row["validation_return"] >= best
        )
        rates = f"{ours:,.0f}", f"{theirs:,.0f}", f"{ours / theirs:.1f}x"
        times = f"{next(reached, np.nan):.1f}", f"{their_time:.0f}"
        print_row([f"{name}, {optimizer}", parameters, *rates, f"{best:.1f}", *times])
    return ours / theirs


def main(reference: Path, seconds: float = 40) -> None:
    print_machine()
    print_row(["trials at once", "Spirula, steps a second", "published blocks", "lead"], True)
    leads = []
    for rows in (1, 16, 128):
        times = rollouts(published(reference).snail, rows)
        leads.append(times["reference"] / times["ours"])
        print_row(
            [rows, *(f"{100 * rows / taken:,.0f}" for taken in times.values()), f"{leads[-1]:.0f}x"]
        )
    print_target("\nLeast lead in rollouts", min(leads), least=20)
    names = "environment", "parameters", "Spirula, steps a second", "RecurrentPPO", "lead"
    print_row([*names, "its best return", "Spirula's seconds to it", "its own"], True)
    leads = [training(name, 100, seconds) for name in ("bandit", "mdp")]
    print_target("\nLeast lead in training", min(leads), least=5)


if __name__ == "__main__":
    run_benchmark(lambda: tyro.cli(main))
