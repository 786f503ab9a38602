"""The rows that a network is trained and validated on."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from spirula.models import SignalModel
from spirula.models.block import Block
from spirula.ops import Array
from spirula.tasks.signal.equation import bridged
from spirula.tasks.signal.recipe import Recipe
from spirula.tasks.signal.runs import Runs
from spirula.tasks.signal.warmup import infer_starts
from spirula.training import processes

_WARM_UP = 64  # the rows that tell a run's starting state
_WALKS, _WINDOWS_A_WALK = 4, 16
_LEAD_ROWS = 1 << 17  # that a validation runs before its stretches, all together


def _with_pasts(runs: Runs, model: SignalModel) -> list[Array]:
    """Each run's inputs, after the past that by this model explains its first outputs."""
    x = np.tile(runs.input_mean, (len(runs.x), _WARM_UP, 1))
    y = np.full((len(x), _WARM_UP, runs.targets), np.nan)
    for place, (u, measured) in enumerate(runs.measured):
        rows = min(_WARM_UP, len(u))
        x[place, :rows] = u[:rows]
        y[place, :rows] = measured[:rows] + 0 * runs.training_targets(place)[:rows]
    pasts = infer_starts(model, x, y).past
    return [np.concatenate([past, u]) for past, (u, _) in zip(pasts, runs.measured, strict=True)]


class Validation:
    """The held-out stretches, each run freely after a long lead.

    Attributes:
        inputs: each run's, after the past that by the plant explains its first outputs.
        measured: their targets, (rows, targets), end to end.
    """

    def __init__(self, runs: Runs, plant: SignalModel) -> None:
        self.inputs = inputs = _with_pasts(runs, plant)
        self._spread, self._lengths = runs.target_spread, [r.stop - r.start for _, r in runs.held]
        lead = min(max(4 * plant.trunc_len, _LEAD_ROWS // len(runs.held)), max(map(len, inputs)))
        length = lead + max(self._lengths)
        self._x = np.full((len(runs.held), length, runs.inputs), np.nan)
        self._y = np.full((len(runs.held), length, runs.targets), np.nan)
        for index, (place, rows) in enumerate(runs.held):
            y = runs.measured[place][1]
            x = inputs[place][: len(inputs[place]) - len(y) + rows.stop][-length:]
            self._x[index, -len(x) :] = x
            self._y[index, -min(length, rows.stop) :] = y[: rows.stop][-length:]
        self.measured = self._held(self._y)

    @torch.no_grad()
    def predict(self, model: SignalModel) -> Array:
        """Like `measured`. An integrator starts each stretch from the outputs just before it."""
        resting = model.input_scaling.mean
        x = torch.from_numpy(self._x).to(resting.device)
        y = model(x.where(x.isfinite(), resting)).numpy(force=True)
        for index, length in enumerate(self._lengths):
            for output in model.integrators:
                misses = (self._y - y)[index, :-length, output]
                before = misses[np.isfinite(misses)][-_WARM_UP // 4 :]
                y[index, :, output] += before.mean() if len(before) else 0
        return self._held(y)

    def figures(self, predicted: Array) -> dict[str, float]:
        squares = np.ma.masked_where(np.isnan(self.measured), (predicted - self.measured) ** 2)
        return {
            "validation_relative_rmse": float(np.sqrt((squares / self._spread**2).mean())),
            "validation_rmse": float(np.sqrt(squares.mean())),
        }

    def error(self, model: SignalModel) -> float:
        return self.figures(self.predict(model))["validation_relative_rmse"]

    def _held(self, values: Array) -> Array:
        return np.concatenate([own[-n:] for own, n in zip(values, self._lengths, strict=True)])


class Tape:
    """All runs end to end, as what a network reads and what it should add to the plant.

    Training walks along it in windows, carrying the filters' state, so that a network is scored
    long after it started and cannot drift. A few walks take turns, for variety between steps.
    """

    @torch.no_grad()
    def __init__(
        self, runs: Runs, inputs: Sequence[Array], model: SignalModel, recipe: Recipe
    ) -> None:
        self._recipe, device = recipe, model.shares.device
        parts = [_rows(runs, place, x, model) for place, x in enumerate(inputs)]
        self._x, self._y, self._scored, self._summed = (
            torch.tensor(np.concatenate(part), dtype=torch.float32, device=device)
            for part in zip(*parts, strict=True)
        )
        self._is_whole = len(self._x) <= recipe.batch_size * recipe.window
        self._integrators = torch.tensor(model.integrators, device=device)
        self._walks: dict[int, tuple[Array, Tensor]] = {}
        self._count = 0

    def restart(self) -> None:
        self._walks, self._count = {}, 0

    def loss(self, network: torch.nn.Module, random: np.random.Generator) -> Tensor:
        """The RMS error on the next windows; with integrators, its mean with that of their sums."""
        if self._is_whole:
            rows = torch.arange(len(self._x), device=self._x.device)[None]
            y = network(self._x[None])
        else:
            rows, y = self._walk(network, random)
        miss, scored = y - self._y[rows], self._scored[rows]
        loss = _rms(known := miss * scored)
        if self._recipe.emphasis:
            loss = loss + self._recipe.emphasis * _rms(known[:, 1:] - 0.85 * known[:, :-1])
        if not len(self._integrators):
            return loss
        drift = (miss * self._summed[rows])[..., self._integrators].cumsum(1)
        scored = scored[..., self._integrators]
        start = (drift * scored).sum(1, keepdim=True) / scored.sum(1, keepdim=True).clamp(min=1)
        return (loss * _rms((drift - start) * scored)).sqrt()

    def _walk(self, network: torch.nn.Module, random: np.random.Generator) -> tuple[Tensor, Tensor]:
        recipe, modules, turn = self._recipe, list(network.children()), self._count % _WALKS
        is_new = self._count // _WALKS % _WINDOWS_A_WALK == 0
        self._count += 1
        if is_new or turn not in self._walks:
            starts = processes.own_batch(random.integers(len(self._x), size=(recipe.batch_size, 1)))
            shape = len(starts), recipe.blocks, 2, recipe.state_size, recipe.width
            carried, lead = (
                torch.zeros(shape, dtype=torch.float64),
                self._rows(starts, -recipe.memory, 0),
            )
            with torch.no_grad():
                can_carry = Block.run_fused(modules, self._x[lead], None, carried) is not None
            if not can_carry:  # as on a GPU, where each window is given its own lead
                rows = self._rows(starts, -recipe.memory, recipe.window)
                return rows[:, recipe.memory :], network(self._x[rows])[:, recipe.memory :]
            self._walks[turn] = starts, carried
        starts, carried = self._walks[turn]
        self._walks[turn] = starts + recipe.window, carried
        rows = self._rows(starts, 0, recipe.window)
        y = Block.run_fused(modules, self._x[rows], None, carried)
        assert y is not None
        return rows, y

    def _rows(self, starts: Array, first: int, last: int) -> Tensor:
        rows = torch.from_numpy((starts + np.arange(first, last)) % len(self._x))
        return rows.to(self._x.device, non_blocking=True)


def _rows(runs: Runs, place: int, u: Array, model: SignalModel) -> tuple[Array, ...]:
    """A run's features, the network's targets, the rows scored, and the rows that are summed."""
    device, measured = model.shares.device, runs.measured[place][1]
    x = model.features(torch.from_numpy(u[None]).to(device))[0].numpy(force=True)
    y = model.target_scaling(torch.tensor(measured, device=device)).numpy(force=True)
    summed = ~(np.isnan(runs.training_targets(place)) & np.isfinite(y))
    summed[: max(1, min(model.trunc_len, len(y) // 16), *model.dead_time)] = (
        False  # the start is a guess
    )
    scored = summed & np.isfinite(y)
    for output in model.integrators:
        assert model.integrator is not None
        y[:, output] = (
            np.diff(bridged(y[:, output]), prepend=0) / model.integrator.b[output, 0].item()
        )
    y, scored, summed = (
        np.pad(part, [(len(u) - len(y), 0), (0, 0)]) for part in (y, scored, summed)
    )
    if model.plant:
        y = (
            y - x[:, model.in_channels :] - model.plant.level.numpy(force=True)
        ) / model.plant.error.numpy(force=True)
    return x, np.where(summed, np.nan_to_num(y), 0), scored, summed


def _rms(values: Tensor) -> Tensor:
    return processes.mean(values.square()).add(1e-24).sqrt()  # the root's slope is infinite at 0
