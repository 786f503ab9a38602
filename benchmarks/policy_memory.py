"""`fit policy` with its defaults against sb3-contrib's RecurrentPPO, on POPGym's memory tasks.

Both have one thread. RecurrentPPO gets the CPU time that Spirula's whole fit took, for each of
several settings, and the best of its scores stands.
"""

import time
from typing import Any

import gymnasium
import numpy as np
import popgym  # noqa: F401
import torch
import tyro
from common import print_machine, print_row, run_benchmark
from gymnasium.spaces import Box, flatdim, flatten
from sb3_contrib import RecurrentPPO
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

from spirula.tasks import evaluate_policy, fit_policy

TASKS = "CountRecallEasy", "AutoencodeEasy", "NoisyPositionOnlyPendulumEasy", "BattleshipEasy"
SETTINGS: dict[str, dict[str, float]] = {
    "plain": {"gae_lambda": 0.9, "ent_coef": 0.003, "n_steps": 32, "batch_size": 512},
    "low lambda": {"gae_lambda": 0.6, "ent_coef": 0.01, "n_steps": 32, "batch_size": 512},
    "exploring": {"gae_lambda": 0.6, "ent_coef": 0.05, "n_steps": 64, "batch_size": 1024},
}
EPISODES = 1000


class SameInputs(gymnasium.Wrapper):
    """The flat observation, the last action and the last reward, which Spirula's actor reads."""

    def __init__(self, name: str) -> None:
        super().__init__(gymnasium.make(name, disable_env_checker=True))
        self.extra = flatdim(self.action_space) + 1
        size = flatdim(self.env.observation_space) + self.extra
        self.observation_space = Box(-np.inf, np.inf, (size,), np.float64)

    def reset(self, **given: Any) -> tuple[np.ndarray, dict]:
        seen, info = self.env.reset(**given)
        return np.append(flatten(self.env.observation_space, seen), np.zeros(self.extra)), info

    def step(self, action: Any) -> tuple[Any, ...]:
        seen, reward, terminated, truncated, _ = self.env.step(action)
        parts = flatten(self.env.observation_space, seen), flatten(self.action_space, action)
        return np.concatenate([*parts, [reward]]), reward, terminated, truncated, {}


def recurrent_ppo(name: str, seconds: float, seed: int, **settings: float) -> tuple[float, int]:
    """The better of its greedy and its sampled mean return, and the steps that it trained for."""
    start, bonus = time.process_time(), settings["ent_coef"]

    def left() -> float:
        return max(0, 1 - (time.process_time() - start) / seconds)

    class Clock(BaseCallback):
        def _on_step(self) -> bool:
            self.model.ent_coef = bonus * left()  # it falls to zero, as Spirula's does
            return left() > 0

    copies = VecNormalize(DummyVecEnv([lambda: SameInputs(name)] * 64))
    agent = RecurrentPPO(
        *("MlpLstmPolicy", copies, lambda _: 0.005 * left()),
        **{"n_epochs": 2, "seed": seed, **settings},
        policy_kwargs={"lstm_hidden_size": 64, "net_arch": [64]},
    ).learn(10**12, Clock())

    def score(is_greedy: bool) -> float:
        tests = DummyVecEnv([lambda: SameInputs(name)] * EPISODES)
        tests.seed(10**6)
        seen, state, total, is_on = tests.reset(), None, 0.0, np.ones(EPISODES, bool)
        while is_on.any():
            actions, state = agent.predict(copies.normalize_obs(seen), state, None, is_greedy)
            seen, rewards, ended, _ = tests.step(actions)
            total, is_on = total + rewards[is_on].sum(), is_on & ~ended
        return total / EPISODES

    return max(score(True), score(False)), agent.num_timesteps


def main(
    tasks: tuple[str, ...] = TASKS, settings: tuple[str, ...] = tuple(SETTINGS), seed: int = 0
) -> None:
    torch.set_num_threads(1)
    print_machine()
    rivals = [f"RecurrentPPO, {name} (its steps)" for name in settings]
    print_row(["task", "CPU seconds", "Spirula", "random", *rivals], True)
    for task in tasks:
        name, start = f"popgym-{task}-v0", time.process_time()
        policy = fit_policy(name, seed=seed, device="cpu", quiet=True)
        seconds = time.process_time() - start
        ours = evaluate_policy(policy, name, trials=EPISODES)
        cells = [
            f"{x['return']:.3f} ± {x['interval']:.3f}" for x in (ours, *ours["baselines"].values())
        ]
        theirs = (recurrent_ppo(name, seconds, seed, **SETTINGS[one]) for one in settings)
        print_row([task, f"{seconds:.0f}", *cells, *(f"{x:.3f} ({n:,})" for x, n in theirs)])


if __name__ == "__main__":
    run_benchmark(lambda: tyro.cli(main))
