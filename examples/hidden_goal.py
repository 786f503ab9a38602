"""A point must find a goal that it cannot see. Its second episode goes straight there.

python examples/hidden_goal.py --out FOLDER
"""

from pathlib import Path
from typing import Any

import gymnasium
import numpy as np
import tyro

from spirula.tasks import FitPolicy, evaluate_policy, fit_policy

STEPS, STRIDE = 20, 0.15


class HiddenGoal(gymnasium.Env):
    """The goal is on the unit circle. Only the reward, minus its distance, gives it away."""

    observation_space = gymnasium.spaces.Box(-np.inf, np.inf, (2,), np.float64)
    action_space = gymnasium.spaces.Box(-1, 1, (2,))
    max_episode_length = STEPS

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)  # a trial's episodes share a seed, and so a goal
        angle = self.np_random.uniform(0, 2 * np.pi)
        self.goal, self.place, self.time = np.array([np.cos(angle), np.sin(angle)]), np.zeros(2), 0
        return self.place, {}

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict]:
        self.place, self.time = self.place + STRIDE * action, self.time + 1
        return self.place, -float(np.hypot(*self.place - self.goal)), self.time == STEPS, False, {}


def main(out: Path, steps: int = 200) -> None:
    policy = fit_policy(FitPolicy(HiddenGoal, episodes=2, steps=steps, out=out))
    result = evaluate_policy(policy, HiddenGoal, trials=10_000)
    print("Mean return of the first and the second episode:", result["by_episode"])
    print("Random play:", result["baselines"]["random"]["by_episode"])


if __name__ == "__main__":
    tyro.cli(main)
