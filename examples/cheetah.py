"""The SNAIL paper's cheetah, which must run in a hidden direction or at a hidden speed.

It needs Spirula's "mujoco" extra.

    python examples/cheetah.py --goal direction --out FOLDER
"""

from pathlib import Path
from typing import Any, Literal

import gymnasium
import numpy as np
import tyro

from spirula.tasks import FitPolicy, evaluate_policy, fit_policy

STEPS = 200


class HiddenGoal(gymnasium.Wrapper):
    def __init__(self, goal: str) -> None:
        super().__init__(gymnasium.make("HalfCheetah-v5").unwrapped)
        self.kind = goal

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict]:
        first = self.env.reset(seed=seed)
        self.direction, self.speed = self.np_random.choice([-1, 1]), self.np_random.uniform(0, 2)
        return first

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict]:
        observation, _, terminated, truncated, info = self.env.step(action)
        speed = info["x_velocity"]
        progress = speed * self.direction if self.kind == "direction" else -abs(speed - self.speed)
        return observation, progress - 0.05 * np.square(action).sum(), terminated, truncated, info


def main(out: Path, goal: Literal["direction", "speed"] = "direction", minutes: float = 45) -> None:
    def make() -> gymnasium.Env:
        return gymnasium.wrappers.TimeLimit(HiddenGoal(goal), STEPS)

    policy = fit_policy(FitPolicy(make, episodes=2, minutes=minutes, out=out))
    result = evaluate_policy(policy, make)
    print("Mean return of the first and the second episode:", result["by_episode"])
    print("Random play:", result["baselines"]["random"]["by_episode"])


if __name__ == "__main__":
    tyro.cli(main)
