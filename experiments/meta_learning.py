"""Train an agent on one of the SNAIL paper's tasks, and score it on fresh instances."""

import json
import time
from pathlib import Path
from typing import Literal

import tyro
from gittins import gittins

from spirula.environments import Bandit
from spirula.tasks import evaluate_policy, fit_policy
from spirula.tasks.policy.use import Score

TASKS = {
    "bandit-10-5": ("bandit", {"pulls": 10, "arms": 5, "steps": 300}),
    "bandit-100-5": ("bandit", {"pulls": 100, "arms": 5}),
    "bandit-100-10": ("bandit", {"pulls": 100, "arms": 10}),
    "bandit-500-5": ("bandit", {"pulls": 500, "arms": 5}),
    "bandit-500-50": ("bandit", {"pulls": 500, "arms": 50, "steps": 500}),
    "mdp-10": ("mdp", {"episodes": 10}),
    "mdp-25": ("mdp", {"episodes": 25}),
}


def main(
    task: Literal[*TASKS],
    /,
    out: Path,
    trials: int | None = None,
    stack: str | None = None,
    blind_critic: bool = False,
    tests: int = 10_000,
) -> None:
    """`trials`, `stack` and `blind_critic` are `fit policy`'s. `tests` trials are scored."""
    (name, settings), start = TASKS[task], time.process_time()
    given = {"trials": trials, "stack": stack, "blind_critic": blind_critic}
    policy = fit_policy(name, out=out, **given, **settings)
    print(f"Training took {time.process_time() - start:.0f} s of CPU time.")
    result = evaluate_policy(policy, name, trials=tests, plot=out / "regret.png")
    scores = {"agent": result, **result["baselines"]}
    if name == "bandit":
        bandit, player = Bandit(settings["pulls"], settings["arms"]), gittins(settings["pulls"])
        scores["gittins"] = Score(bandit, lambda rng: player(bandit, rng), tests, seed=0).figures()
    for who, score in scores.items():
        shown = "return", "interval", "regret", "regret_interval"
        print(who, json.dumps({figure: round(score[figure], 3) for figure in shown}))


if __name__ == "__main__":
    tyro.cli(main)
