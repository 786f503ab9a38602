"""The windows that a network is trained on, and its loss."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from spirula.models import SignalModel
from spirula.models.block import Block
from spirula.ops import Array
from spirula.tasks.signal.equation import bridged
from spirula.tasks.signal.recipe import Recipe
from spirula.tasks.signal.runs import Runs
from spirula.training import processes

_WALKS, _WINDOWS_A_WALK = 4, 16
_EMPHASIS = 0.5  # a compromise between no pre-emphasis and the usual 0.85


def emphasised(audio: Tensor, share: float = 0.85) -> Tensor:
    """Apply a first-order pre-emphasis filter. The result is (batch, time - 1, channels)."""
    return audio[:, 1:].sub(audio[:, :-1], alpha=share)


def audio_loss(residuals: Tensor) -> Tensor:
    """The loss with pre-emphasis, since the ear weighs the treble more than its energy does."""
    return _rms(emphasised(residuals, _EMPHASIS))


class _Rows(NamedTuple):
    """Training data. Each field is (time, channels), or (windows, time, channels)."""

    features: Tensor
    targets: Tensor  # what the network should give, or zero if that is not known
    scored: Tensor  # 1 where the target was measured and is not held out, and otherwise 0
    summed: Tensor  # the same for an integrator, and 1 also where a gap was bridged


class WindowSampler:
    """All runs end to end, as what a network reads and what it should add to the plant.

    Training walks along it in windows, carrying the filters' state, so that a network is scored
    long after it started and cannot drift. A few walks take turns, for variety between steps.
    """

    @torch.no_grad()
    def __init__(
        self, runs: Runs, inputs: Sequence[Array], model: SignalModel, recipe: Recipe
    ) -> None:
        self._recipe, self._is_audio, self._integrators = recipe, runs.is_audio, model.integrators
        parts = zip(*(_rows(runs, place, x, model) for place, x in enumerate(inputs)), strict=True)
        self._length = sum(map(len, inputs))
        self._is_whole = self._length <= recipe.batch_size * recipe.window
        # The start is repeated after the end, so that a window may begin anywhere.
        rows = np.arange(self._length + (recipe.memory + recipe.window) * (not self._is_whole))
        looped = (
            np.concatenate(part, dtype=np.float32).take(rows, 0, mode="wrap") for part in parts
        )
        self._rows = _Rows(*(torch.from_numpy(part).to(model.shares.device) for part in looped))
        self._walks: dict[int, tuple[Array, Tensor]] = {}
        self._count = 0

    def restart(self) -> None:
        """Forget the walks, whose states belong to one network."""
        self._walks, self._count = {}, 0

    def loss(self, network: nn.Module, random: np.random.Generator) -> Tensor:
        """The RMS error on the next windows; with integrators, its mean with that of their sums."""
        if self._is_whole:
            starts, length, y = np.zeros(1, int), self._length, network(self._rows.features[None])
        else:
            (starts, y), length = self._walk(network, random), self._recipe.window
        residual = y - self._cut(self._rows.targets, starts, length)
        scored = self._cut(self._rows.scored, starts, length)
        loss = (audio_loss if self._is_audio else _rms)(residual * scored)
        if not self._integrators:
            return loss
        summed = self._cut(self._rows.summed, starts, length)
        drift, scored = (residual * summed).cumsum(1), scored * (summed.sum(1, keepdim=True) > 0)
        start = (drift * scored).sum(1, keepdim=True) / scored.sum(1, keepdim=True).clamp(min=1)
        return (loss * _rms((drift - start) * scored)).sqrt()

    def _walk(self, network: nn.Module, random: np.random.Generator) -> tuple[Array, Tensor]:
        """Where the next windows start, and the network's outputs on them."""
        recipe, modules, turn = self._recipe, list(network.children()), self._count % _WALKS
        is_new = self._count // _WALKS % _WINDOWS_A_WALK == 0
        self._count += 1
        if is_new or turn not in self._walks:
            starts = processes.own_batch(random.integers(self._length, size=recipe.batch_size))
            shape = len(starts), recipe.blocks, 2, recipe.state_size, recipe.width
            carried = torch.zeros(shape, dtype=torch.float64)
            x = self._cut(
                self._rows.features, starts - recipe.memory, recipe.memory + recipe.window
            )
            with torch.no_grad():
                can_carry = (
                    Block.run_fused(modules, x[:, : recipe.memory], None, carried) is not None
                )
            if not can_carry:  # as on a GPU, where each window is given its own lead
                return starts, network(x)[:, recipe.memory :]
            self._walks[turn] = starts, carried
        starts, carried = self._walks[turn]
        self._walks[turn] = starts + recipe.window, carried
        x = self._cut(self._rows.features, starts, recipe.window)
        y = Block.run_fused(modules, x, None, carried)
        assert y is not None
        return starts, y

    def _cut(self, values: Tensor, starts: Array, length: int) -> Tensor:
        return torch.stack([values[row : row + length] for row in (starts % self._length).tolist()])


def _rows(runs: Runs, place: int, u: Array, model: SignalModel) -> list[Array]:
    """A run's `_Rows`. Its inputs u start with an inferred past."""
    device, measured = model.shares.device, runs.measured[place][1]
    x = model.features(torch.from_numpy(u[None]).to(device))[0].numpy(force=True)
    y = model.target_scaling(torch.tensor(measured, device=device)).numpy(force=True)
    usable = ~(np.isnan(runs.training_targets(place)) & np.isfinite(y))
    # The first outputs depend mostly on that past, which is a guess.
    usable[: max(1, min(model.trunc_len, len(y) // 16), *model.dead_time)] = False
    scored, summed = usable & np.isfinite(y), np.zeros_like(usable)
    for output in model.integrators:
        assert model.integrator is not None
        gain = model.integrator.b[output, 0].item()
        y[:, output] = np.diff(bridged(y[:, output]), prepend=0) / gain
        summed[:, output] = usable[:, output]
    y, scored, summed = (
        np.pad(part, [(len(u) - len(y), 0), (0, 0)]) for part in (y, scored, summed)
    )
    if model.plant:
        level, error = (part.numpy(force=True) for part in (model.plant.level, model.plant.error))
        y = (y - level - x[:, model.in_channels :]) / error
    return [x, np.where(scored | summed, y, 0), scored, summed]


def _rms(values: Tensor) -> Tensor:
    return processes.mean(values.square()).add(1e-24).sqrt()  # the root's slope is infinite at 0
