"""Train an agent on one of the SNAIL paper's tasks, and score it on 10,000 fresh instances."""

import json
import time
from pathlib import Path
from typing import Literal

import tyro

from spirula.tasks import FitPolicy, evaluate_policy, fit_policy

POPGYM = "popgym-RepeatPreviousEasy-v0"
TASKS = {
    "bandit-10-5": ("bandit", {"pulls": 10, "arms": 5, "steps": 1000}),
    "bandit-100-5": ("bandit", {"pulls": 100, "arms": 5, "steps": 1500, "trials": 256}),
    "bandit-100-10": ("bandit", {"pulls": 100, "arms": 10, "steps": 2000, "trials": 256}),
    "bandit-500-5": ("bandit", {"pulls": 500, "arms": 5, "steps": 1000, "trials": 64}),
    "mdp-10": ("mdp", {"episodes": 10, "steps": 1500, "trials": 1024, "gae_lambda": 0.9}),
    "popgym": (POPGYM, {"steps": 100}),
    "popgym-no-memory": (POPGYM, {"steps": 100, "stack": "mlp(96)"}),
}


def main(
    task: Literal[*TASKS],
    /,
    out: Path,
    temporal: Literal["tc", "rtf"] = "rtf",
    minutes: float | None = None,
    blind_critic: bool = False,
    resume: bool = False,
) -> None:
    (name, settings), start = TASKS[task], time.monotonic()
    settings = {**settings, "steps": None, "minutes": minutes} if minutes else settings
    given = {"out": out, "temporal": temporal, "blind_critic": blind_critic, "resume": resume}
    policy = fit_policy(FitPolicy(name, **given, **settings))
    seconds = round(time.monotonic() - start)
    result = evaluate_policy(policy, name, trials=10_000, plot=out / "regret.png", overwrite=resume)
    scores = {"agent": result, **result["baselines"]}
    shown = {name: f"{one['return']:.3f} +- {one['interval']:.3f}" for name, one in scores.items()}
    print(json.dumps({**shown, "seconds": seconds}))


if __name__ == "__main__":
    tyro.cli(main)
