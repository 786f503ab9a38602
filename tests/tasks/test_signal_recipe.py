"""What `fit signal` makes of a record: plants, validation, recipes and rest."""

import dataclasses

import numpy as np
import pytest
import torch
from scipy.signal import lfilter

from spirula import SignalModel, Stream, load
from spirula.tasks import FitSignal, inspect_model, pictures
from spirula.tasks.signal import ensemble, trials
from spirula.tasks.signal.plants import fit_plants
from spirula.tasks.signal.recipe import Recipe, propose
from spirula.tasks.signal.runs import Runs
from spirula.tasks.signal.training import fit_runs
from spirula.tasks.signal.validation import Validation, is_clearly_smaller, rms
from spirula.tasks.signal.warmup import infer_start
from spirula.training.runner import fitting

SMALL = {"width": 4, "blocks": 1, "quiet": True}


def steps(rows, seed=0, hold=10):
    return np.random.default_rng(seed).uniform(-1, 1, rows // hold).repeat(hold)


def lag(u):
    return lfilter([0, 0.1], [1, -0.9], u)


def with_friction(u):
    speed, speeds = 0.0, []
    for force in u:
        speed = 0.95 * speed + 0.05 * force - 0.015 * np.tanh(20 * speed)
        speeds.append(speed)
    return np.array(speeds)


def record(system, seed=0, rows=1500):
    """A run that does not start at rest."""
    u = steps(rows + 300, seed)
    y = system(u) + 1e-3 * np.random.default_rng(seed).normal(size=len(u))
    return u[300:, None], y[300:, None]


def free_run_error(model, u, y):
    past, offset = infer_start(model, u[:50], y[:50])
    with torch.no_grad():
        predicted = model(torch.tensor(np.concatenate([past, u]))[None])[0, len(past) :]
    return rms((predicted.numpy() + offset - y)[50:]) / y.std()


def fit(runs, folder, description=(), **settings):
    options = FitSignal("unused", out=folder, **SMALL, **settings)
    with fitting(options):
        return fit_runs(runs, options, **dict(description))


@pytest.mark.parametrize(
    ("system", "is_found"),
    [
        (lambda u: lag(np.roll(u, 30)), lambda model: 28 <= model.dead_time[0] <= 31),
        (lambda u: np.cumsum(lag(u)) / 10, lambda model: model.integrates),
        (lambda u: lag(u + 0.5 * u**2), lambda model: model.plant.has_curves),
        (with_friction, lambda model: model.plant.has_loop),
    ],
    ids=["dead time", "integrator", "valve", "friction"],
)
def test_a_plant_is_found_and_holds_on_another_run(system, is_found):
    runs = Runs([record(system)], 0.1, is_audio=False)
    model = min(fit_plants(runs, None), key=lambda m: rms(Validation(runs, m).residuals(m)))
    assert is_found(model)
    assert free_run_error(model, *record(system, seed=1)) < 0.03
    y = model(model.input_scaling.mean.expand(1, 3000, 1))
    assert (y - y[:, :1]).abs().max() < 1e-9


def test_a_linear_system_is_saved_as_one_from_runs_with_gaps(tmp_path):
    runs = [record(lag, seed, rows=200) for seed in range(4)]
    for _, y in runs:
        y[60:90] = y[::7] = np.nan
    fitted = fit(runs, tmp_path / "model", steps=10)
    model = load(tmp_path / "model")
    assert fitted.is_linear
    assert (model.members, model.plant.order) == (0, 1)
    assert free_run_error(model, *record(lag, seed=9)) < 0.01


def test_validation_is_spread_and_never_trained_on():
    runs = Runs([record(lag, seed) for seed in range(2)], 0.1, is_audio=False)
    assert [place for place, _ in runs.held] == [0, 0, 1, 1]
    assert sum(np.isnan(runs.training_targets(place)).sum() for place in range(2)) == 300


def test_audio_gives_silence_for_silence_and_returns_to_it(tmp_path):
    u = 0.2 * np.random.default_rng(0).normal(size=(4000, 1))
    y = 0.1 + np.tanh(9 * u)
    fit([(u, y)], tmp_path / "model", {"sample_rate": 8000}, steps=100, learning_rate=0.05)
    model = load(tmp_path / "model")
    assert model.members == 1
    stream, silence = Stream(model), np.zeros((1, 100_000, 1))
    assert np.abs(stream.chunk(silence)).max() < 1e-6
    assert np.abs(stream.chunk(u[None])).max() > 0.1
    assert np.abs(stream.chunk(silence)[:, -100:]).max() < 1e-4


def test_slow_inputs_get_a_low_order_and_slow_numerators():
    def recipe(hold):
        u = steps(4000, hold=hold)
        runs = Runs([(u[:, None], lag(u)[:, None])], 0.1, is_audio=False)
        return propose(runs, fit_plants(runs, 0)[0], 0.0, FitSignal("unused", out="unused"))[0]

    quick, slow = recipe(1), recipe(200)
    assert (quick.state_size, quick.numerator_rate) == (16, 1)
    assert (slow.state_size, slow.numerator_rate < 0.3) == (2, True)


@pytest.mark.parametrize(("best_steps", "plan"), [(300, (8, 2400)), (10**6, (3, 30_000))])
def test_trials_tell_how_long_a_member_trains(best_steps, plan, monkeypatch):
    @dataclasses.dataclass
    class Task:
        recipe: Recipe
        model = torch.nn.Identity()

    def error(task, _):
        return (
            abs(np.log(task.recipe.steps / task.recipe.members / best_steps))
            - task.recipe.has_plant
        )

    monkeypatch.setattr(trials, "_try", error)
    recipes = [Recipe(2, 64, 256, 8, 30_000, has_plant=has_plant) for has_plant in (False, True)]
    chosen, _ = trials.choose(recipes, Task, 10_000, FitSignal("unused", out="unused"))
    assert (chosen.has_plant, chosen.members, chosen.steps) == (True, *plan)


def test_a_small_gain_counts_only_on_many_independent_residuals():
    noise = np.random.default_rng(0).normal(size=(2000, 1))
    drift = noise.cumsum(0)
    assert is_clearly_smaller(0.95 * noise, noise)
    assert not is_clearly_smaller(0.95 * drift, drift)


@pytest.mark.parametrize(("noise", "kept"), [(1e-3, 1), (1.0, 4)])
def test_an_ensemble_keeps_only_the_members_that_lower_its_error(noise, kept):
    u = np.random.default_rng(0).normal(size=(2000, 1))
    model = SignalModel(1, 1, width=4, blocks=1, state_size=2, members=5).eval()
    model.shares[:] = torch.tensor([0.25] * 4 + [0])  # the last has not been trained
    for network in model.networks:
        for weight in network[-1].parameters():
            weight.data = noise * torch.randn_like(weight)
    validation = Validation(Runs([(u, 0.1 * u)], 0.1, is_audio=False), model)
    pruned = ensemble.prune(model, validation)
    assert (pruned.members, len(pruned.networks), float(pruned.shares.sum())) == (kept, kept, 1)
    assert rms(validation.residuals(pruned)) < 1.01 * rms(validation.residuals(model))


def test_inspect_gives_the_response_at_the_working_level(monkeypatch):
    """This tanh has a gain of 5 at rest, and of about 0.8 on average over unit noise."""

    class Relay(SignalModel):
        def flow(self, x, through):
            return (5 * x).tanh() + 0 * super().flow(x, through)

    gains = []
    monkeypatch.setattr(pictures, "bode", lambda _, lines, __: gains.extend(lines.values()) or [])
    inspect_model(Relay(1, 1, width=2, blocks=1, state_size=2))
    assert 0.3 < abs(gains[0]).max() < 1.5
