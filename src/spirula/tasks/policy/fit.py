"""Training a `Policy` by PPO. Rollouts run on a stream, and updates on whole trials at once."""

import math
import re
from collections.abc import Iterator
from contextlib import closing, suppress
from dataclasses import replace
from typing import Any

import numpy as np
import safetensors
import torch
from torch import Tensor, nn

from spirula.environments import (
    Environment,
    Gym,
    ShardedRNG,
    make_environment,
    name_of,
    play,
    sizes_of,
)
from spirula.environments.base import Array, Outcome, play_randomly
from spirula.errors import SpirulaError
from spirula.layers import RTF
from spirula.layers.base import device_of
from spirula.models import SNAIL, PixelEmbedding, Policy
from spirula.models.folder import CONFIG, open_as
from spirula.models.policy import encode
from spirula.models.spaces import ObservationKind, Spaces
from spirula.tasks.policy.agent import BARRED, Actor, fit_together
from spirula.tasks.policy.options import FitPolicy
from spirula.tasks.policy.rollouts import Rollout, advantages, hint_size, roll_out
from spirula.tasks.stacks import build_snail, check_step_size
from spirula.training import processes
from spirula.training.checkpoint import CHECKPOINT, last_figures
from spirula.training.optimizers import make_optimizer, rise_and_fall
from spirula.training.runner import Metric, Step, fitting, seeded, train

_OBEDIENCE = 0.05
_VALIDATION_SEED, _SCALING_SEED = 2**42, 2**43  # no step of training has these


def fit_policy(environment: Any, embedding: nn.Module | None = None, **settings: Any) -> Policy:
    """Train an agent, and return the best weights, which are also saved in any `options.out`.

    `options.environment` is a name, a Gymnasium environment, or a function that returns one.
    `embedding` turns image observations into vectors, in place of the built-in one.
    """
    options = FitPolicy.of(environment, **settings)
    source = options.environment
    options = replace(options, environment=name_of(source)).with_preset()
    with fitting(options):
        sizes = {name: getattr(options, name) for name in ("pulls", "arms", "episodes", "horizon")}
        with closing(make_environment(source, **sizes)) as environment:
            with seeded(options.seed):
                task = PolicyTask(environment, options, embedding)
            return open_as(Policy, train(task, options))


class PolicyTask:
    validations, fingerprint = 10, "none"

    def __init__(
        self, environment: Environment, options: Any, embedding: nn.Module | None = None
    ) -> None:
        self.environment, self.options, is_gym = environment, options, isinstance(environment, Gym)
        self.informed = not is_gym and not options.blind_critic
        # Regret, where it is known, has far less noise than the return.
        self.metric = (
            Metric("validation_return", better="higher")
            if is_gym
            else Metric("validation_regret", better="lower")
        )
        steps = 4096 if is_gym else 12_800
        self.trials = options.trials or int(np.clip(steps // environment.horizon // 8 * 8, 16, 512))
        self.default_steps = 200 if is_gym else 1000
        self.model = _build(environment, options, embedding, self.informed)
        widths = sum(getattr(module, "out_channels", None) or 0 for module in self.model.modules())
        each = environment.horizon * (3 * environment.spaces.token_size + widths)
        check_step_size(
            sum(weight.numel() for weight in self.model.parameters()),
            self.trials * each,
            options.device,
        )
        self._fit_scalings()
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

    def _fit_scalings(self) -> None:
        """From random play, once, so that an input means the same throughout."""
        rng, seen = ShardedRNG(np.random.default_rng(_SCALING_SEED), self.trials, slice(None)), []
        policy, player = self.model, play_randomly(self.environment, rng)

        def act(outcome: Outcome) -> Array:
            seen.append(outcome.observation[~outcome.over, : policy.scaling.in_channels])
            return player(outcome)

        played = play(self.environment, rng, lambda: act, with_regrets=False)
        real = np.arange(played.rewards.shape[1]) < played.lengths[:, None]
        rewards = torch.from_numpy(played.rewards[real])[:, None]
        if policy.scaling.in_channels:
            policy.scaling.fit(torch.from_numpy(np.concatenate(seen)))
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
        gains = advantages(rollout, values, options.discount, options.gae_lambda)
        targets, real = values[:, :-1] + gains, _is_real(rollout)
        gains = gains - _mean(gains, real)
        gains = gains / (_mean(gains.square(), real).sqrt() + 1e-8)
        # Minibatches are runs of neighbouring trials, so every process has a share of each.
        batches = np.arange(self.trials)[rows] * options.minibatches // self.trials
        for _ in range(options.passes):
            for batch in order.generator.permutation(options.minibatches):
                picked = slice(*batches.searchsorted([batch, batch + 1]).tolist())
                part = Rollout(*(field[picked] for field in rollout))
                yield self._loss(part, gains[picked], targets[picked], step.done)

    def _values(self, rollout: Rollout, inputs: Tensor) -> Tensor:
        rest = self.model.critic(torch.cat([inputs.detach(), rollout.hints], dim=2))[..., 0]
        values: Tensor = rollout.best + rest * self.model.value_scaling.spread.float()
        return values

    def _loss(self, rollout: Rollout, gains: Tensor, targets: Tensor, done: float) -> Tensor:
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
        values = self._values(
            rollout._replace(hints=rollout.hints[:, :-1], best=rollout.best[:, :-1]), inputs
        )
        errors = (values - targets) / policy.value_scaling.spread.float()
        losses = errors.square() / 2 - gained - options.entropy * (1 - done) * entropies
        if rollout.barred.shape[2]:  # so that it avoids such actions where no mask is given, too
            losses = losses + _OBEDIENCE * (logs - unmasked)
        return _mean(losses, _is_real(rollout))

    def validate(self) -> dict[str, float]:
        returns, regrets, actor = [], [], self._current_actor()
        for batch in range(1 if isinstance(self.environment, Gym) else 8):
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


def _spaces(environment: Environment, options: Any, embedding: nn.Module | None) -> Spaces:
    """A resumed run reads and acts as it did. Version 0.2.0 took most images for vectors."""
    if not options.resume:
        return environment.spaces
    spaces, checkpoint = environment.spaces, options.out / CHECKPOINT
    if (options.out / CONFIG).exists():
        policy = open_as(Policy, options.out, external=embedding)
        fit_together(policy, environment, options.environment)
        return policy.spaces
    if spaces.pixels and checkpoint.exists():
        with suppress(safetensors.SafetensorError), safetensors.safe_open(checkpoint, "pt") as file:
            if embedding is None and "model/embedding.network.0.weight" not in file.keys():  # noqa: SIM118
                kind: ObservationKind = "vector" if spaces.kind == "image" else spaces.kind
                return replace(spaces, kind=kind, image=())
    return spaces


def _build(
    environment: Environment, options: Any, embedding: nn.Module | None, informed: bool
) -> Policy:
    spaces = _spaces(environment, options, embedding)
    inputs = spaces.token_size
    if image := spaces.pixels:
        shape = image.channels, image.rows, image.columns
        embedding = PixelEmbedding(*shape) if embedding is None else embedding
        with torch.no_grad():
            vectors = encode(embedding.eval(), torch.zeros(1, *shape))
        inputs += vectors.shape[1] - math.prod(shape)
    elif embedding is not None:
        raise SpirulaError(f"An embedding is for images, and {options.environment} shows none.")

    def snail(inputs: int, outputs: int, stack: str) -> SNAIL:
        kinds = {
            "temporal": options.temporal,
            "window": options.window,
            "state_size": options.state_size,
        }
        steps = environment.horizon + 1
        network = build_snail(options.device, steps, inputs, outputs, steps, stack, **kinds)
        for layer in network.modules():
            if isinstance(layer, RTF):
                layer.start_with_long_memory()
        for weight in network.network[-1].parameters():
            weight.data *= 0.01  # so that all actions start alike
        return network

    halved = re.sub(r"(?<=\()\s*\d+", lambda size: str(math.ceil(int(size[0]) / 2)), options.stack)
    actor = snail(inputs, spaces.actions, options.stack)
    critic = snail(inputs + hint_size(environment, informed), 1, options.critic_stack or halved)
    given = [(name, getattr(options, name)) for name in sizes_of(options.environment)]
    sizes = [(name, size) for name, size in given if size is not None]
    policy = Policy(spaces, actor, critic, embedding, options.environment, sizes)
    policy.start_with_recall()
    return policy
