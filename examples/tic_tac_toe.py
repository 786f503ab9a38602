"""An environment with action masks: tic-tac-toe, moving first, against a random opponent.

A win earns 1 and a loss -1. The best possible mean is 191/192, about 0.995.
"""

from pathlib import Path
from typing import Any

import gymnasium
import numpy as np
import tyro

from spirula.tasks import evaluate_policy, fit_policy

SQUARES = np.arange(9).reshape(3, 3)
LINES = np.array([*SQUARES, *SQUARES.T, SQUARES.diagonal(), SQUARES[::-1].diagonal()])


class TicTacToe(gymnasium.Env):
    observation_space = gymnasium.spaces.MultiDiscrete([3] * 9)  # empty, ours or theirs
    action_space = gymnasium.spaces.Discrete(9)
    max_episode_length = 5

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        self.board = np.zeros(9, np.int64)
        return self.board, {}

    def action_masks(self) -> np.ndarray:
        return self.board == 0

    def step(self, action: int) -> tuple[np.ndarray, float, bool, bool, dict]:
        for player, reward in ((1, 1.0), (2, -1.0)):
            square = action if player == 1 else self.np_random.choice(*(self.board == 0).nonzero())
            if self.board[square]:
                raise ValueError(f"Square {square} is taken.")
            self.board[square] = player
            has_won = (self.board[LINES] == player).all(1).any()
            if has_won or self.board.all():
                return self.board, reward * has_won, True, False, {}
        return self.board, 0.0, False, False, {}


def main(out: Path, steps: int = 100) -> None:
    policy = fit_policy(TicTacToe, steps=steps, out=out)
    result = evaluate_policy(policy, TicTacToe, trials=10_000)
    print("Mean return:", result["return"])
    print("Random play:", result["baselines"]["random"]["return"])


if __name__ == "__main__":
    tyro.cli(main)
