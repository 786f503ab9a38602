"""The untrained policy for an environment, from the stacks in the options."""

import math
import re
from contextlib import suppress
from dataclasses import replace
from typing import Any

import safetensors
import torch
from torch import nn

from spirula.environments import Environment, sizes_of
from spirula.errors import SpirulaError, check_count
from spirula.layers import RTF
from spirula.models import SNAIL, PixelEmbedding, Policy
from spirula.models.folder import CONFIG, open_as
from spirula.models.policy import encode
from spirula.models.spaces import ObservationKind, Spaces
from spirula.models.tally import Tally
from spirula.tasks.policy.agent import fit_together
from spirula.tasks.policy.rollouts import hint_size
from spirula.tasks.stacks import build_snail
from spirula.training.checkpoint import CHECKPOINT

_TALLY = re.compile(r"tally\s*\(\s*([0-9]{1,9})\s*\)", re.IGNORECASE)
_MOST_TALLIES = 1024  # for pairs of a state and an action
_WIDEST_TALLY = 1024
_PLAIN_CRITIC = "linear(16) tc(8) mlp(16)"  # beside an actor that is only a tally


def build_policy(
    environment: Environment, options: Any, embedding: nn.Module | None, informed: bool
) -> Policy:
    spaces, steps = _spaces(environment, options, embedding), environment.horizon + 1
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
        kinds = {name: getattr(options, name) for name in ("temporal", "window", "state_size")}
        network = build_snail(options.device, steps, inputs, outputs, steps, stack, **kinds)
        for layer in network.modules():
            if isinstance(layer, RTF):
                layer.start_with_long_memory()
        _start_near_zero(network.network[-1])
        return network

    actor: SNAIL | Tally
    tally, stack = _TALLY.search(options.stack), _TALLY.sub("", options.stack, count=1)
    if tally:
        others = snail(inputs, spaces.actions, stack) if stack.strip(", ") else None
        actor = _tally(spaces, inputs, steps, int(tally[1]), others)
    else:
        actor = snail(inputs, spaces.actions, stack)
    halved = re.sub(r"(?<=\()\s*\d+", lambda size: str(math.ceil(int(size[0]) / 2)), stack)
    if tally and not others:
        halved = _PLAIN_CRITIC
    critic = snail(inputs + hint_size(environment, informed), 1, options.critic_stack or halved)
    given = [(name, getattr(options, name)) for name in sizes_of(options.environment)]
    sizes = [(name, size) for name, size in given if size is not None]
    policy = Policy(spaces, actor, critic, embedding, options.environment, sizes)
    policy.start_with_recall()
    return policy


def _tally(spaces: Spaces, inputs: int, steps: int, width: int, snail: SNAIL | None) -> Tally:
    if len(spaces.choices) != 1 or spaces.numbers:
        raise SpirulaError("tally() is for a Discrete action space. Take it out of the stack.")
    by_state = spaces.kind == "index" and spaces.size * spaces.actions <= _MOST_TALLIES
    check_count("The width of tally()", width, most=_WIDEST_TALLY)
    tally = Tally(inputs, spaces.actions, spaces.size * by_state, steps, width, snail)
    _start_near_zero(tally.leave)
    return tally


def _start_near_zero(last: nn.Module) -> None:
    """Shrink a network's last layer, so that all actions start alike."""
    for weight in last.parameters():
        weight.data *= 0.01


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
