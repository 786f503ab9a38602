"""The defaults of a fit, which follow from the environment and from playing it at random."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from spirula.environments import Bandit, Environment, Gym, ShardedRNG, play
from spirula.environments.base import Array, Outcome, play_randomly
from spirula.tasks.policy.options import FitPolicy
from spirula.tasks.stacks import check_step_size
from spirula.training.checkpoint import last_recipe
from spirula.training.options import Settings

_SURVEY_SEED = 2**43  # no step of training has it
_NARROWEST_DEFAULT = 256  # values that a default network keeps for each step
_MOST_TALLIED = 128  # actions; each has its own copy of the tally's network in a stream
_CHEAPLY_TALLIED = 16  # actions; with more, a tally would cost more than the rest of the stack


class Survey(NamedTuple):
    """Trials of random play."""

    observations: Array  # (steps of all trials, size), of the kinds that are scaled
    rewards: Array  # (trials, steps)
    lengths: Array

    @property
    def is_real(self) -> Array:
        real: Array = np.arange(self.rewards.shape[1]) < self.lengths[:, None]
        return real


def survey(environment: Environment, options: FitPolicy) -> Survey:
    spaces, trials = environment.spaces, _trials_for(environment, environment.horizon)
    trials = min(trials, options.trials or trials)
    # A fit that is far too large is refused now, and not after these trials.
    least = 3 * spaces.token_size + (0 if options.stack else _NARROWEST_DEFAULT)
    check_step_size(0, trials * environment.horizon * least, options.device)
    rng, seen = ShardedRNG(np.random.default_rng(_SURVEY_SEED), trials, slice(None)), []
    player = play_randomly(environment, rng)

    def act(outcome: Outcome) -> Array:
        seen.append(outcome.observation[~outcome.over, : spaces.scaled_size])
        return player(outcome)

    played = play(environment, rng, lambda: act, with_regrets=False)
    return Survey(np.concatenate(seen), played.rewards, played.lengths)


def with_defaults(options: FitPolicy, environment: Environment, random: Survey) -> FitPolicy:
    """Fill in the options that are None. A resumed run keeps those that it began with."""
    is_gym = isinstance(environment, Gym)
    defaults = _for_gym(environment, random) if is_gym else _for_paper(environment, options)
    if options.resume and options.out and (earlier := last_recipe(options.out)):
        defaults = {name: earlier.get(name) for name in defaults}
    unset = {name: value for name, value in defaults.items() if getattr(options, name) is None}
    return replace(options, **unset)


def default_trials(environment: Environment, random: Survey) -> int:
    """Trials that all end at the same step are taken to do so always, whatever their limit."""
    is_fixed = random.lengths.min() == random.lengths.max()
    return _trials_for(environment, int(random.lengths[0]) if is_fixed else environment.horizon)


def _trials_for(environment: Environment, length: int) -> int:
    steps = 4096 if isinstance(environment, Gym) else 12_800
    return int(np.clip(steps // length // 8 * 8, 16, 512))


def _for_paper(environment: Environment, options: FitPolicy) -> Settings:
    is_bandit, is_small = (
        isinstance(environment, Bandit),
        environment.spaces.actions <= _MOST_TALLIED,
    )
    stack = options.stack or ("tally(16)" if is_small else "tc(32) mlp(64)")
    if "tally" in stack.lower():
        # Only a critic that sees a bandit's task can tell at once what a pull has taught.
        smoothing = 0.6 if is_bandit and not options.blind_critic else 0.98
        rate, entropy = 0.01, 0.005
    else:  # blocks that must learn to count settle too early unless they explore for longer
        rate, entropy, smoothing = (0.004, 0.05, 0.5) if is_bandit else (0.004, 0.03, 0.85)
    return {
        "stack": stack,
        "critic_stack": "linear(16) tc(8) mlp(16)",
        "state_size": 1,
        "passes": 1,
        "learning_rate": rate,
        "discount": 1.0,
        "gae_lambda": smoothing,
        "entropy": entropy,
        "entropy_floor": 0.0,
    }


def _for_gym(environment: Environment, random: Survey) -> Settings:
    spaces, is_erratic = environment.spaces, _rewards_are_erratic(random, environment.episodes)
    is_small_choice = spaces.choices == (spaces.actions,) and spaces.actions <= _CHEAPLY_TALLIED
    has_tally = is_small_choice and (is_erratic or environment.episodes > 1)
    return {
        # Sums count, filters of a high order delay, and those of a low order smooth and fade.
        "stack": "tally(16) " * has_tally + "sum(16) tc(6, 64) tc(16) mlp(48)",
        "critic_stack": None,
        "state_size": 2,
        "passes": 2,
        "learning_rate": 0.006,
        "discount": 0.99,
        "gae_lambda": 0.6 if is_erratic else 0.9,
        "entropy": 0.01,
        "entropy_floor": 0.6,
    }


def _rewards_are_erratic(random: Survey, episodes: int) -> bool:
    """Whether rewards change often, and with little correlation from one step to the next.

    Such rewards mostly answer the latest action, and so add only noise to the credit of earlier
    ones. Smooth rewards and rare ones come from a state that many actions have made.
    """
    changes = np.diff(random.rewards)[random.is_real[:, 1:]]
    if np.count_nonzero(changes) <= 2 * episodes * len(random.rewards):
        return False
    return bool(np.square(changes).mean() > random.rewards[random.is_real].var())
