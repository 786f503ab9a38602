"""Scoring a policy on fresh trials, beside the classic ways to play them."""

from collections.abc import Callable
from contextlib import closing, nullcontext
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
from torch import nn

from spirula.environments import (
    Environment,
    Gym,
    ShardedRNG,
    Source,
    make_environment,
    name_of,
    play,
    sizes_of,
)
from spirula.environments.base import Array, Player
from spirula.errors import check_count
from spirula.layers.base import device_of
from spirula.models import Policy
from spirula.models.folder import Location, open_as
from spirula.tasks.policy.agent import Actor, fit_together

_TEST_STREAM = 2**44  # no step of training or validation draws from it
_MOST_STEPS = 1 << 18  # at a time


def evaluate_policy(
    model: nn.Module | Location,
    environment: Source,
    *,
    trials: int | None = None,
    seed: int = 0,
    sample: bool = False,
    plot: Location | None = None,
    overwrite: bool = False,
    **sizes: int,
) -> dict[str, Any]:
    """Score an agent on fresh trials, beside the baselines on the same trials.

    Args:
        model: A `Policy`, or the folder that holds one. It plays on the device that it is on.
        environment: "bandit", "mdp", a Gymnasium id, an environment, or a function that makes one.
        trials: The number of trials to play. The default is 10,000, or 100 on Gymnasium.
        seed: The seed from which the trials are drawn. None of them was seen in training.
        sample: Whether to sample each action. Otherwise the agent takes the likeliest.
        plot: A file for a picture of the regret or, on Gymnasium, of the reward so far.
        overwrite: Whether the picture may replace a file.
        **sizes: Any of `pulls`, `arms`, `episodes` and `horizon`. The default is as in training.

    Returns:
        The mean "return" of a trial, the half-width of its 95% "interval", and the mean return
        "by_episode". Bandits and MDPs add the "regret" against a player who knows the task, and
        the "regret_interval". "baselines" has the same figures for each baseline, by name.
        "trials" and "plot" repeat the arguments.

    Example:
        >>> from spirula.tasks import evaluate_policy, fit_policy
        >>> policy = fit_policy("bandit", pulls=10, arms=3, steps=2, trials=16, quiet=True)
        >>> sorted(evaluate_policy(policy, "bandit", trials=16)["baselines"])
        ['random', 'thompson', 'ucb1']
    """
    from spirula.tasks import pictures  # other jobs need not wait for matplotlib

    policy, seed = open_as(Policy, model).eval(), check_count("seed", seed, 0)
    trained = {name: size for name, size in policy.sizes if name in sizes_of(environment)}
    with (
        nullcontext() if plot is None else pictures.claim(Path(plot), overwrite) as picture,
        closing(make_environment(environment, **{**trained, **sizes})) as world,
    ):
        fit_together(policy, world, name_of(environment))
        usual = 100 if isinstance(world, Gym) else 10_000
        trials = check_count("trials", usual if trials is None else trials, 2)
        players: dict[str, Callable[[ShardedRNG], Player]]
        players = {name: partial(baseline, world) for name, baseline in world.baselines().items()}
        actor = cache(partial(Actor, policy, device=device_of(policy)))  # by number of rows
        players["agent"] = lambda rng: actor(len(rng)).start(rng if sample else None)
        scores = {name: Score(world, player, trials, seed) for name, player in players.items()}
        if picture is not None:
            title = "Mean reward so far" if isinstance(world, Gym) else "Mean regret so far"
            lines = {name: score.curve() for name, score in scores.items()}
            if not isinstance(world, Gym):
                del lines["random"]  # it would flatten the others
            pictures.draw(picture, [pictures.curves(lines, title)])
    figures = {name: score.figures() for name, score in scores.items()}
    return {
        **figures.pop("agent"),
        "trials": trials,
        "baselines": figures,
        "plot": plot and str(plot),
    }


class Score:
    """Sums over trials, which are played in batches."""

    def __init__(
        self, world: Environment, player: Callable[[ShardedRNG], Player], trials: int, seed: int
    ) -> None:
        self.trials, self.moments = trials, np.zeros((2, 2))  # of returns, and of regrets
        self.by_step, self.by_episode = np.zeros(world.horizon), np.zeros(world.episodes + 1)
        self.knows_regret, self.longest = not isinstance(world, Gym), 0
        size = max(1, min(_MOST_STEPS // world.horizon, 2048 if self.knows_regret else 50))
        for first in range(0, trials, size):
            streams = np.random.default_rng([seed, _TEST_STREAM, first]).spawn(2)
            rows = min(size, trials - first)
            task, choice = (ShardedRNG(one, rows, slice(None)) for one in streams)
            played = play(world, task, partial(player, choice))
            curves = played.rewards if played.regrets is None else played.regrets
            totals, steps = np.stack([played.rewards.sum(1), curves.sum(1)]), curves.shape[1]
            self.moments += totals.sum(1), np.square(totals).sum(1)
            self.by_step[:steps] += curves.sum(0)
            np.add.at(self.by_episode, played.ended.cumsum(1) - played.ended, played.rewards)
            self.longest = max(self.longest, steps)

    def curve(self) -> Array:
        return np.cumsum(self.by_step[: self.longest] / self.trials)

    def figures(self) -> dict[str, Any]:
        means, powers = self.moments / self.trials
        intervals = 1.96 * np.sqrt((powers - means**2).clip(0) / (self.trials - 1))
        regret = {"regret": float(means[1]), "regret_interval": float(intervals[1])}
        return {
            "return": float(means[0]),
            "interval": float(intervals[0]),
            **(regret if self.knows_regret else {}),
            "by_episode": (self.by_episode[:-1] / self.trials).tolist(),
        }
