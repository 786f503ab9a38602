"""Training a `Policy` by PPO. Rollouts run on a stream, and updates on whole trials at once."""

from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from spirula.environments import Environment, Gym, ShardedRNG, make_environment, name_of, play
from spirula.layers.base import device_of
from spirula.models import Policy
from spirula.models.folder import open_as
from spirula.models.tally import Tally
from spirula.tasks.policy.agent import BARRED, Actor
from spirula.tasks.policy.networks import build_policy
from spirula.tasks.policy.options import FitPolicy
from spirula.tasks.policy.recipe import Survey, default_trials, survey, with_defaults
from spirula.tasks.policy.rollouts import Rollout, advantages, roll_out
from spirula.tasks.stacks import check_step_size
from spirula.training import processes
from spirula.training.checkpoint import last_figures
from spirula.training.optimizers import make_optimizer, rise_and_fall
from spirula.training.runner import Metric, Step, fitting, seeded, train

_OBEDIENCE = 0.05  # the weight of the loss on the chance of masked actions
_CRITIC_LAMBDA = 0.95  # the least, so that values learn of late rewards whatever the actor's is
_FLOOR_BONUS, _FLOOR_RAMP = 0.3, 0.2  # the bonus when the entropy is this far below its floor
_VALIDATION_SEED = 2**42  # no step of training has it


def fit_policy(environment: Any, embedding: nn.Module | None = None, **settings: Any) -> Policy:
    """Train an agent with memory by proximal policy optimisation (PPO).

    Args:
        environment: "bandit", "mdp", a Gymnasium id, a Gymnasium environment, or a function that
            returns one. It may also be a `FitPolicy`, which holds one of these and the options.
        embedding: An encoder for image observations, in place of the built-in one. It maps
            (batch, channels, rows, columns) to (batch, features), and is trained with the policy.
        **settings: The fields of `FitPolicy`, such as `steps`, `episodes` and `out`.

    Returns:
        The policy that did best in validation, on the CPU. With `out`, it is also saved there.

    Example:
        >>> from spirula.tasks import fit_policy
        >>> policy = fit_policy("bandit", pulls=10, arms=3, steps=2, trials=16, quiet=True)
        >>> policy.spaces.actions
        3
    """
    options = FitPolicy.of(environment, **settings)
    source = options.environment
    options = replace(options, environment=name_of(source))
    with fitting(options):
        sizes = {name: getattr(options, name) for name in ("pulls", "arms", "episodes", "horizon")}
        with closing(make_environment(source, **sizes)) as world:
            with seeded(options.seed):
                task = PolicyTask(world, options, embedding)
            return open_as(Policy, train(task, task.options))


class PolicyTask:
    validations, fingerprint = 10, "none"

    def __init__(
        self, environment: Environment, options: Any, embedding: nn.Module | None = None
    ) -> None:
        random, is_gym = survey(environment, options), isinstance(environment, Gym)
        options = with_defaults(options, environment, random)
        self.environment, self.options = environment, options
        self.informed = not is_gym and not options.blind_critic
        # Regret, where it is known, has far less noise than the return.
        self.metric = (
            Metric("validation_return", better="higher")
            if is_gym
            else Metric("validation_regret", better="lower")
        )
        self.trials = options.trials or default_trials(environment, random)
        self.default_steps = 400 if is_gym else 1000
        self.model = build_policy(environment, options, embedding, self.informed)
        widths = sum(getattr(module, "out_channels", None) or 0 for module in self.model.modules())
        if isinstance(actor := self.model.actor, Tally):
            widths += 5 * actor.width * actor.actions
        each = environment.horizon * (3 * environment.spaces.token_size + widths)
        check_step_size(
            sum(weight.numel() for weight in self.model.parameters()),
            self.trials * each,
            options.device,
        )
        self._fit_scalings(random)
        self._actor: Actor | None = None
        # A checkpoint of version 0.2.0 has no count, so its trials are taken to have been whole.
        last = last_figures(options.out) if options.resume else {}
        most = last.get("step", 0) * self.trials * environment.horizon
        self._played_before, self._played = int(last.get("environment_steps", most)), 0

    def _current_actor(self) -> Actor:
        """One actor plays this process's trials throughout, on the CPU."""
        if self._actor is None:
            self._actor = Actor(self.model, len(processes.own(range(self.trials))))
        else:
            self._actor.update()
        return self._actor

    def _fit_scalings(self, random: Survey) -> None:
        """From random play, once, so that an input means the same throughout."""
        policy, rewards = self.model, torch.from_numpy(random.rewards[random.is_real])[:, None]
        if random.observations.size:
            policy.scaling.fit(torch.from_numpy(random.observations))
        policy.reward_scaling.fit(rewards)
        reach = min(self.environment.horizon, 1 / (1 - self.options.discount + 1e-9))
        policy.value_scaling.spread.fill_((rewards.square().mean().sqrt().item() or 1) * reach**0.5)

    def optimizer(self) -> torch.optim.Optimizer:
        return make_optimizer(self.model, self.options.optimizer, self.options.learning_rate)

    def schedule(self, done: float) -> float:
        return rise_and_fall(done)

    def losses(self, step: Step) -> Iterator[Tensor]:
        options, rows = self.options, processes.own_slice()
        task, choice, order = (ShardedRNG(one, self.trials, rows) for one in step.random.spawn(3))
        processes.own_batch(range(self.trials // options.minibatches))
        rollout = roll_out(self._current_actor(), self.environment, task, choice, self.informed)
        self._played += int(rollout.lengths.sum())
        rollout = Rollout(*(field.to(device_of(self.model)) for field in rollout))
        with torch.no_grad():
            values = self._values(rollout, self.model.embed(rollout.tokens))
        real, bonus = _is_real(rollout), self._entropy_bonus(rollout, step.done)
        gains = advantages(rollout, values, options.discount, options.gae_lambda)
        smoothing = options.gae_lambda if self.informed else max(options.gae_lambda, _CRITIC_LAMBDA)
        targets = values[:, :-1] + advantages(rollout, values, options.discount, smoothing)
        gains = gains - _mean(gains, real)
        gains = gains / (_mean(gains.square(), real).sqrt() + 1e-8)
        # Minibatches are runs of neighbouring trials, so every process has a share of each.
        batches = np.arange(self.trials)[rows] * options.minibatches // self.trials
        for _ in range(options.passes):
            for batch in order.generator.permutation(options.minibatches):
                picked = slice(*batches.searchsorted([batch, batch + 1]).tolist())
                part = Rollout(*(field[picked] for field in rollout))
                yield self._loss(part, gains[picked], targets[picked], bonus)

    def _entropy_bonus(self, rollout: Rollout, done: float) -> Tensor | float:
        """The entropy's weight, which is higher while the choices are more certain than the floor.

        Where a wrong action is punished at once, a policy drops it before it has met the states
        in which that action is right, and then never tries it again.
        """
        spaces, floor = self.model.spaces, (self.options.entropy_floor or 0) * (1 - done)
        bonus: float = self.options.entropy * (1 - done)
        if not floor or spaces.numbers:
            return bonus
        real, allowed = _is_real(rollout), ~rollout.barred
        counts = (
            allowed[..., part].sum(2) if allowed.shape[2] else real * 0 + n
            for part, n in zip(spaces.choice_slices, spaces.choices, strict=True)
        )
        most = _mean(torch.stack([*counts]).log().sum(0), real)
        entropy = -_mean(rollout.log_probabilities, real)
        shortfall = ((floor - entropy / (most + 1e-8)) / _FLOOR_RAMP).clamp(0, 1)
        return bonus + _FLOOR_BONUS * (1 - done) * shortfall

    def _values(self, rollout: Rollout, inputs: Tensor) -> Tensor:
        scaled = self.model.critic(torch.cat([inputs.detach(), rollout.hints], dim=2))[..., 0]
        values: Tensor = scaled * self.model.value_scaling.spread.float()
        return values

    def _loss(
        self, rollout: Rollout, gains: Tensor, targets: Tensor, bonus: Tensor | float
    ) -> Tensor:
        policy, options = self.model, self.options
        inputs = policy.embed(rollout.tokens[:, :-1])
        outputs = policy.actor(inputs)
        logs, entropies = policy.likelihood(outputs, rollout.actions)
        unmasked = logs
        if rollout.barred.shape[2]:
            masked = outputs.masked_fill(rollout.barred, BARRED)
            logs, entropies = policy.likelihood(masked, rollout.actions)
        ratios = (logs - rollout.log_probabilities).clamp(max=10).exp()
        gained = torch.minimum(
            ratios * gains, ratios.clamp(1 - options.clip, 1 + options.clip) * gains
        )
        values = self._values(rollout._replace(hints=rollout.hints[:, :-1]), inputs)
        errors = (values - targets) / policy.value_scaling.spread.float()
        losses = errors.square() / 2 - gained - bonus * entropies
        if rollout.barred.shape[2]:  # so that it avoids such actions where no mask is given, too
            losses = losses + _OBEDIENCE * (logs - unmasked)
        return _mean(losses, _is_real(rollout))

    def validate(self) -> dict[str, float]:
        returns, regrets, actor = [], [], self._current_actor()
        # With few trials, luck would pick the best weights.
        batches = min(4, -(-64 // self.trials)) if isinstance(self.environment, Gym) else 8
        for batch in range(batches):
            random = np.random.default_rng([_VALIDATION_SEED, batch])
            rng = ShardedRNG(random, self.trials, processes.own_slice())
            played = play(self.environment, rng, actor.start)
            returns.append(played.rewards.sum(1))
            regrets += [] if played.regrets is None else [played.regrets.sum(1)]
        figures = {"validation_regret": regrets, "validation_return": returns}
        like = self.model.scaling.mean
        means = {
            name: processes.mean(torch.from_numpy(np.concatenate(parts)).to(like)).item()
            for name, parts in figures.items()
            if parts
        }
        count = int(processes.total(like.new_tensor(self._played)))
        return {**means, "environment_steps": self._played_before + count}


def _mean(values: Tensor, is_real: Tensor) -> Tensor:
    """Over the real steps of every process. Picking them out would make a GPU wait."""
    return processes.mean(values.where(is_real, 0)) / processes.mean(is_real.to(values))


def _is_real(rollout: Rollout) -> Tensor:
    return (
        torch.arange(rollout.rewards.shape[1], device=rollout.lengths.device)
        < rollout.lengths[:, None]
    )
